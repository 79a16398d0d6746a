"""The video suite: quality against fitting time and hidden image size, and robustness of the images."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from stegacli.api.embed import embed
from stegacli.api.fit import fit
from stegacli.benchmark.context import BenchmarkClip, BenchmarkContext, LabeledProgress
from stegacli.benchmark.rate_distortion import measure_rate_distortion
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.errors import ReadBackError
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, read_srgb_pixels
from stegacli.media.video.reader import open_video
from stegacli.media.video.writer import MP4, write_video
from stegacli.metrics import psnr, ssim
from stegacli.nerv.fitting.segment_fitting import FITTING_STAGE
from stegacli.nerv.model import load_model
from stegacli.nerv.segment import ModelSegment
from stegacli.progress import Progress
from stegacli.schemes.model.decoder import extract_images, get_default_decoder_path
from stegacli.schemes.model.decoder_file import load_decoder
from stegacli.schemes.model.layout import DetailCapacity
from stegacli.training.precision import QuantizationSpec, round_to_precision
from stegacli.training.weights import round_weights

QUICK_FRAME_COUNT = 8
QUICK_MAX_FRAME_SIDE = 1280
HIDDEN_IMAGE_SIDES = (128, 320, 512, 1088)
MAX_CAPACITY_FRACTION = 0.95
PRUNED_FRACTIONS = (0.1, 0.4)
CRF_VALUES = (10, 23)
CURVE_POINT_COUNT = 10
SSIM_FRAME_COUNT = 3
# Each image size gets one time slot, of which measurement takes a third. The robustness trials get two.
EMBEDDING_TIME_FRACTION = 0.67
ROBUSTNESS_TIME_SLOTS = 2


@dataclass(frozen=True)
class StegoModel:
    """A model in the scratch directory, and the square images that are hidden in it."""

    path: Path
    image_directory: Path
    image_side: int


class PsnrCurveRecorder(LabeledProgress):
    """Records the running PSNR of a fit at up to `CURVE_POINT_COUNT` evenly spaced points."""

    def __init__(self, parent: Progress) -> None:
        super().__init__(parent, "Clean fit")
        self._start_time = time.monotonic()
        self.points: list[Row] = []

    def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
        super().update(stage, done, psnr)
        is_point_due = (done or 0) * CURVE_POINT_COUNT >= len(self.points) + 1
        if stage == FITTING_STAGE and psnr and is_point_due:
            self.points.append({"seconds": time.monotonic() - self._start_time, "video_psnr": psnr})


def prepare_main_clip(context: BenchmarkContext) -> BenchmarkClip:
    if context.is_full:
        return context.prepare_clip()
    return context.prepare_clip(QUICK_FRAME_COUNT, QUICK_MAX_FRAME_SIDE)


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    clip = prepare_main_clip(context)
    clean_model_path = context.allocate_path(".safetensors")
    recorder = PsnrCurveRecorder(context.progress)
    settings = context.allocate_time(0.2).make_settings()
    fit_result = fit(clip.path, clean_model_path, settings=settings, progress=recorder)
    final_point: Row = {
        "seconds": fit_result.seconds,
        "video_psnr": fit_result.video_psnr,
        "worst_patch_psnr": fit_result.worst_patch_psnr,
    }
    yield Table(
        "video-time",
        "Video PSNR against time",
        f"One fit to {clip.description}: the running mean in training, and last, the saved model.",
        [*recorder.points, final_point],
        Chart(series=(), values=("video_psnr",), x="seconds"),
    )

    yield measure_rate_distortion(context.allocate_time(0.2), clip, clean_model_path)

    size_table, stego_models = _measure_image_sizes(context, clip, clean_model_path, fit_result.video_psnr)
    yield size_table
    if stego_models:
        yield _measure_robustness(context, clip, stego_models[0])


def _measure_image_sizes(
    context: BenchmarkContext, clip: BenchmarkClip, clean_model_path: Path, clean_psnr_db: float
) -> tuple[Table, list[StegoModel]]:
    """Hide images of each size in the clean model. Return the table, and the models that were written."""
    capacity_pixels = DetailCapacity.from_video_shape(clip.size, clip.frame_count).max_pixels
    rows = []
    stego_models = []
    for index, side in enumerate(HIDDEN_IMAGE_SIDES):
        image_count = min(clip.frame_count, int(MAX_CAPACITY_FRACTION * capacity_pixels / side**2))
        row: Row = {"side": side, "pictures": image_count, "clean_psnr": clean_psnr_db}
        rows.append(row)
        if image_count == 0:
            continue
        image_directory = context.write_random_crops(image_count, side)
        stego_model = StegoModel(context.allocate_path(".safetensors"), image_directory, side)
        remaining_slots = len(HIDDEN_IMAGE_SIDES) - index + ROBUSTNESS_TIME_SLOTS
        try:
            embed(
                clean_model_path,
                image_directory,
                stego_model.path,
                source=clip.path,
                settings=context.allocate_time(EMBEDDING_TIME_FRACTION / remaining_slots).make_settings(),
                progress=context.make_progress(str(side)),
            )
        except ReadBackError:
            row["revealed"] = 0
            continue
        model = load_model(Input(stego_model.path), context.device)
        row["parameters"] = model.parameter_count
        row |= _measure_quality(context, clip, model.render_frames(), stego_model, include_ssim=True)
        stego_models.append(stego_model)
    table = Table(
        "video-sizes",
        "Quality by hidden image size",
        "That fit, with a square crop for each frame, or as many as the capacity allows. "
        f"Video SSIM is from {SSIM_FRAME_COUNT} frames.",
        rows,
        Chart(series=(), values=("video_psnr", "hidden_psnr", "hidden_ssim"), x="side"),
    )
    return table, stego_models


def _measure_robustness(context: BenchmarkContext, clip: BenchmarkClip, stego_model: StegoModel) -> Table:
    rows: list[Row] = [
        {"change": name} | _measure_quality(context, clip, frames, stego_model, include_ssim=False)
        for name, frames in _generate_distorted_videos(context, stego_model.path)
    ]
    side = stego_model.image_side
    return Table(
        "video-survival",
        "What the hidden images survive",
        f"The model with {side}×{side} hidden images, changed afterwards, with no further training. Pruning "
        "zeroes the smallest values of each of the network's tensors.",
        rows,
        Chart(series=("change",), values=("video_psnr", "hidden_psnr", "revealed")),
    )


def _generate_distorted_videos(
    context: BenchmarkContext, model_path: Path
) -> Iterator[tuple[str, Iterable[Pixels]]]:
    """Yield the name of each distortion of the model or of its rendering, and the resulting frames."""
    model = load_model(Input(model_path), context.device)

    def render_modified(modify_segment: Callable[[ModelSegment], None]) -> Iterator[Pixels]:
        for segment in map(model.load_segment, range(len(model.segment_ranges))):
            modify_segment(segment)
            yield from map(segment.render_frame, range(len(segment)))

    yield "float16, as saved", model.render_frames()
    yield "8-bit weights", render_modified(_quantize_segment)
    for fraction in PRUNED_FRACTIONS:
        yield f"{fraction:.0%} pruned", render_modified(partial(_prune_segment, fraction=fraction))
    for crf in CRF_VALUES:
        encoded_path = context.allocate_path(".mp4")
        encoding = replace(MP4, codec_options=MP4.codec_options | {"crf": str(crf)})
        write_video(encoded_path, encoding, model.render_frames(), model.size, model.playback)
        yield f"H.264 at CRF {crf}", open_video(Input(encoded_path), context.progress).read_frames()


def _quantize_segment(segment: ModelSegment) -> None:
    round_weights(segment.network, "int8")
    segment.detail_values = round_to_precision(segment.detail_values, "int8", QuantizationSpec((2,)))


def _prune_segment(segment: ModelSegment, fraction: float) -> None:
    """Zero the `fraction` of each tensor's values that have the smallest magnitudes."""
    for tensor in segment.network.state_dict().values():
        threshold = np.quantile(tensor.abs().cpu().numpy(), fraction)
        tensor[tensor.abs() < threshold] = 0


def _measure_quality(
    context: BenchmarkContext,
    clip: BenchmarkClip,
    frames: Iterable[Pixels],
    stego_model: StegoModel,
    include_ssim: bool,
) -> Row:
    """Measure `frames` against `clip`, and the images extracted from them against their originals."""
    frame_psnrs = []
    frame_ssims = []
    ssim_stride = math.ceil(clip.frame_count / SSIM_FRAME_COUNT)

    def measure_frames() -> Iterator[Pixels]:
        frame_pairs = zip(frames, clip.video.read_frames(), strict=True)
        tracked_pairs = context.progress.track("Measuring", frame_pairs, clip.frame_count)
        for index, (frame, source_frame) in enumerate(tracked_pairs):
            frame_psnrs.append(psnr(frame, source_frame))
            if include_ssim and index % ssim_stride == 0:
                frame_ssims.append(ssim(frame, source_frame))
            yield frame

    decoder = load_decoder(Input(get_default_decoder_path(stego_model.path)), context.device)
    measured_frames = measure_frames()
    extracted_images = extract_images(measured_frames, decoder).images
    # Extraction stops at the last hidden image, but the remaining frames must be measured too.
    for _ in measured_frames:
        pass

    image_pairs = []
    for index, extracted_image in extracted_images.items():
        original_path = stego_model.image_directory / decoder.images[index].name
        image_pairs.append((read_srgb_pixels(Input(original_path)), extracted_image))
    row: Row = {
        "revealed": len(extracted_images),
        "video_psnr": fmean(frame_psnrs),
        "hidden_psnr": fmean(psnr(*pair) for pair in image_pairs) if image_pairs else None,
    }
    if include_ssim:
        row["video_ssim"] = fmean(frame_ssims)
        row["hidden_ssim"] = fmean(ssim(*pair) for pair in image_pairs)
    return row
