"""The `fit` command: fitting a model to a video."""

from dataclasses import dataclass
from pathlib import Path

import torch

from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files.inputs import Input, InputSource
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.transaction import stage_output
from stegacli.media.video.reader import open_video
from stegacli.nerv import detail
from stegacli.nerv.fitting.job import open_training_job
from stegacli.nerv.fitting.time_budget import TimeBudget
from stegacli.nerv.fitting.video_fitting import VideoFitter
from stegacli.nerv.model import load_model, write_model
from stegacli.progress import NO_PROGRESS, EmbeddingLoad, Progress
from stegacli.schemes.model.layout import DetailCapacity
from stegacli.schemes.model.presets import select_preset
from stegacli.settings import Settings
from stegacli.training.devices import select_device
from stegacli.training.precision import check_precision

DEFAULT_MODEL_PATH = "model.safetensors"


@dataclass(frozen=True)
class FitResult:
    model: Path | None  # None for stdout.
    video_psnr: float
    parameters: int
    seconds: float
    worst_patch_psnr: float | None  # The mean PSNR of each frame's worst 64×64 patch.


@wrap_api_call
def fit(
    video: InputSource,
    output: OutputDestination = DEFAULT_MODEL_PATH,
    *,
    settings: Settings | None = None,
    detail_depth: int = 0,
    precision: str = "float16",
    discard: bool = False,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> FitResult:
    """Fit a model with no payload to `video`, and write it to `output`.

    `detail_depth` is the number of values per block in a detail layer, which stores the network's residual.
    """
    settings = settings or Settings()
    time_budget = TimeBudget(settings.seconds)
    preset = select_preset(settings)
    source = Input.from_source(video)
    check_precision(precision)
    device = select_local_device(settings)
    target = Output.for_model(output, force)
    source_video = open_video(source, progress, discard)

    size = source_video.metadata.size
    segment_length = min(source_video.metadata.frame_count, preset.get_max_segment_length(size, settings))
    capacity = DetailCapacity.from_video_shape(size, segment_length)
    max_depth = capacity.max_depth if capacity.blocks_per_frame else 0
    if not 0 <= detail_depth <= max_depth:
        raise InputError(
            f"{source}: cannot hold a detail layer of depth {detail_depth} (--detail)",
            f"Use a depth from 0 to {max_depth}.",
        )

    with open_training_job(
        source_video, None, target, preset, settings, device, time_budget, progress
    ) as job:
        fitter = VideoFitter(job, precision, detail_depth)
        model = fitter.model
        segment_count = len(model.segment_ranges)
        parameters_per_pattern = (
            capacity.blocks_per_frame * len(model) + detail.SAMPLES_PER_BLOCK * segment_count
        )
        job.report_plan(model, EmbeddingLoad(detail_parameters=detail_depth * parameters_per_pattern))
        fitter.fit_segments()
        with stage_output(target) as temporary_path:
            write_model(temporary_path, model, map(model.read_segment_tensors, range(segment_count)))
            saved_model = load_model(Input(temporary_path), device)
    return FitResult(
        model=target.path,
        video_psnr=saved_model.psnr,
        parameters=saved_model.parameter_count,
        seconds=time_budget.elapsed_seconds,
        worst_patch_psnr=saved_model.patch_psnr,
    )


def select_local_device(settings: Settings) -> torch.device:
    """Return the device for this process. With a cluster, `settings.device` applies only to the workers."""
    return select_device(None if settings.cluster else settings.device)
