"""The device suite: the speed of each job on a GPU, with the target for an H100."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from importlib.util import find_spec

import torch

from stegacli.api.embed import embed
from stegacli.api.fit import fit
from stegacli.api.image_embed import image_embed
from stegacli.api.render import render
from stegacli.api.reveal import reveal
from stegacli.benchmark.context import BenchmarkClip, BenchmarkContext, read_center_square
from stegacli.benchmark.tables import Row, Table
from stegacli.crypto.keys import Key
from stegacli.perceptual.autoencoder import load_autoencoder
from stegacli.progress import Progress
from stegacli.schemes.image.learned.full_size_training import FullSizeTrainer
from stegacli.schemes.image.learned.retriever import ResNetShape
from stegacli.schemes.image.learned.tile_training import MAX_TILE_MARGIN, TileTrainer
from stegacli.schemes.image.learned.training import create_image_model
from stegacli.schemes.model.steganerv import embedder
from stegacli.settings import PaperOptions, Settings
from stegacli.training.cuda_graph import disable_cuda_graphs
from stegacli.training.loop import measure_step_seconds

TARGET_PSNR_DB = 35
FIRST_FIT_TIME_FRACTION = 0.04
MAX_FIRST_FIT_SECONDS = 4
MAX_FIT_SECONDS = 600
FIT_TIME_GROWTH = 1.5
COVER_SIDE = 256
STEGANERV_FRAME_COUNT = 4
IMAGE_MODEL_BIT_COUNT = 200


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    clip = (
        context.prepare_clip() if context.is_full else context.prepare_clip(max_frame_count=4, max_side=176)
    )
    rows = [
        _measure_time_to_target(context.allocate_time(0.25), clip, use_cuda_graphs=True),
        _measure_time_to_target(context.allocate_time(0.4), clip, use_cuda_graphs=False),
        *_measure_video_jobs(context, clip),
        _measure_image_embedding(context),
        *_measure_steganerv_steps(context),
    ]
    if find_spec("transformers"):
        rows += _measure_image_model_steps(context)
    else:
        context.progress.note('The foveated model needs pip install ".[models]". Skipped.')
    yield Table(
        "device-jobs",
        "Each job on this device",
        f"On {context.device}, with {clip.description}. One run each, through the Python API. "
        "Only CUDA has graphs.",
        rows,
    )


def _measure_time_to_target(context: BenchmarkContext, clip: BenchmarkClip, use_cuda_graphs: bool) -> Row:
    """Measure the time that a fit needs to reach `TARGET_PSNR_DB`.

    The schedule of a fit depends on its time limit, so each attempt is a complete fit with a higher limit.
    """
    job_name = f"fit to {TARGET_PSNR_DB} dB, {'with' if use_cuda_graphs else 'without'} graphs"
    time_limit = min(MAX_FIRST_FIT_SECONDS, FIRST_FIT_TIME_FRACTION * context.remaining_seconds)
    progress = context.make_progress(job_name)
    with nullcontext() if use_cuda_graphs else disable_cuda_graphs():
        while True:
            settings = Settings(seconds=time_limit, device=str(context.device), keep_poor=True)
            result = fit(clip.path, context.allocate_path(), settings=settings, progress=progress)
            if result.video_psnr >= TARGET_PSNR_DB:
                break
            time_limit = FIT_TIME_GROWTH * max(time_limit, result.seconds)
            if time_limit > min(context.remaining_seconds, MAX_FIT_SECONDS):
                job_name += " (not reached)"
                break
    return {
        "job": job_name,
        "seconds": result.seconds,
        "psnr": result.video_psnr,
        "target_on_an_H100": "15 s",
    }


def _measure_throughput(job_name: str, item_count: int, run_job: Callable[[], object]) -> Row:
    start_time = time.monotonic()
    run_job()
    seconds = time.monotonic() - start_time
    return {"job": job_name, "seconds": seconds, "a_second": item_count / seconds}


def _measure_video_jobs(context: BenchmarkContext, clip: BenchmarkClip) -> Iterator[Row]:
    device = str(context.device)
    key = Key.new()
    progress = context.make_progress("Commands")
    model_path = context.allocate_path(".safetensors")
    settings = Settings(epochs=5 if context.is_full else 1, device=device)
    image_directory = context.write_random_crops(clip.frame_count, side=128 if context.is_full else 32)
    result = embed(clip.path, image_directory, model_path, key=key, settings=settings, progress=progress)
    yield {
        "job": f"embed, {clip.frame_count} pictures, --epochs {settings.epochs}",
        "seconds": result.seconds,
        "psnr": result.hidden_psnr,
    }
    yield _measure_throughput(
        "reveal",
        clip.frame_count,
        lambda: reveal(model_path, context.allocate_path(), key=key, device=device, progress=progress),
    )
    yield _measure_throughput(
        "render",
        clip.frame_count,
        lambda: render(model_path, context.allocate_path(".mp4"), device=device, progress=progress),
    )


def _measure_image_embedding(context: BenchmarkContext) -> Row:
    cover_count = 32 if context.is_full else 2
    cover_directory = context.write_random_crops(cover_count, COVER_SIDE)
    key = Key.new()

    def embed_in_covers() -> None:
        image_embed(
            cover_directory,
            "test",
            context.allocate_path(),
            key=key,
            device=str(context.device),
            progress=context.make_progress("Commands"),
        )

    job_name = f"image-embed, {cover_count} photos of {COVER_SIDE}×{COVER_SIDE}"
    return _measure_throughput(job_name, cover_count, embed_in_covers) | {"target_on_an_H100": "100 a second"}


class _UpdateTimeRecorder(Progress):
    """Records the time of each update. Training sends updates from after its first step to after its last."""

    def __init__(self) -> None:
        self.times_by_stage: dict[str, list[float]] = defaultdict(list)

    def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
        self.times_by_stage[stage].append(time.monotonic())


def _measure_steganerv_steps(context: BenchmarkContext) -> Iterator[Row]:
    clip = context.prepare_clip(STEGANERV_FRAME_COUNT, max_side=1280 if context.is_full else 64)
    epoch_count = 10 if context.is_full else 3
    settings = Settings(
        size="S" if context.is_full else 50_000,
        epochs=epoch_count,
        device=str(context.device),
        preset="paper",
        paper=PaperOptions(keep_failed=True),
    )
    image_directory = context.write_random_crops(1, side=128)
    recorder = _UpdateTimeRecorder()
    embed(
        clip.path,
        image_directory,
        context.allocate_path(),
        key=Key.new(),
        settings=settings,
        progress=recorder,
    )
    for stage, step_fraction in (
        (embedder.JOINT_TUNING_STAGE, embedder.JOINT_STEP_FRACTION),
        (embedder.DECODER_FITTING_STAGE, embedder.DECODER_STEP_FRACTION),
    ):
        update_times = recorder.times_by_stage[stage]
        step_count = round(step_fraction * epoch_count * clip.frame_count)
        step_seconds = (update_times[-1] - update_times[0]) / max(1, step_count - 1)
        yield _make_step_row(f"StegaNeRV, {stage.lower()}", step_seconds)


def _measure_image_model_steps(context: BenchmarkContext) -> Iterator[Row]:
    side = 256 if context.is_full else 32
    autoencoder = load_autoencoder(None, context.device)
    model = create_image_model(side, IMAGE_MODEL_BIT_COUNT, autoencoder, None, ResNetShape(), context.device)
    pixels = read_center_square(context.images[0], side + MAX_TILE_MARGIN)
    images = [torch.tensor(pixels).permute(2, 0, 1)]

    tile_trainer = TileTrainer(model, autoencoder, images, from_scratch=True)
    step_seconds = measure_step_seconds(lambda: tile_trainer.compute_step(0), tile_trainer.optimizers)
    yield _make_step_row("foveated model, on tiles", step_seconds)

    tile_trainer.transfer_weights(model)
    full_size_trainer = FullSizeTrainer(model, autoencoder, images, "metameric")
    step_seconds = measure_step_seconds(
        lambda: full_size_trainer.compute_step(0), [full_size_trainer.optimizer]
    )
    yield _make_step_row(f"foveated model, at {side}×{side}", step_seconds)


def _make_step_row(stage_name: str, step_seconds: float) -> Row:
    return {"job": f"a step of {stage_name}", "seconds": step_seconds, "a_second": 1 / step_seconds}
