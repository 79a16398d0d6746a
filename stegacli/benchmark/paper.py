"""The paper suite: both published methods and their ablations, at sizes that a CPU can train."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import numpy as np

from stegacli.api.embed import embed
from stegacli.api.fit import fit
from stegacli.benchmark.context import BenchmarkClip, BenchmarkContext, read_center_square
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, encode_png
from stegacli.nerv.model import load_model
from stegacli.schemes.image.learned.retriever import ResNetShape
from stegacli.schemes.image.learned.tile_training import MAX_TILE_MARGIN
from stegacli.schemes.image.learned.training import train_image_model
from stegacli.settings import PaperOptions

ABLATION_VIDEO_NAME = "carphone_pristine.mp4"
ABLATION_VARIANTS = {
    "no mask": PaperOptions(mask="none"),
    "constant α": PaperOptions(),
    "rising α": PaperOptions(rising_alpha=True),
    "constant α, on Adam's update": PaperOptions(mask="update"),
    "constant α, no attention": PaperOptions(attention=False),
}
REPORTED_EMBED_FIELDS = ("clean_psnr", "video_psnr", "hidden_psnr", "unpaired_psnr", "seconds")
MAX_TRAINING_IMAGE_COUNT = 500


@dataclass(frozen=True)
class ExperimentScale:
    # StegaNeRV
    frame_count: int
    max_frame_side: int
    parameter_count: int
    hidden_image_side: int
    unet_widths: tuple[int, ...]
    # The foveated image model
    image_model_side: int
    losses_and_bit_counts: tuple[tuple[str, int], ...]  # One model is trained for each pair.
    retriever_shape: ResNetShape
    retriever_name: str

    caveat: str = ""  # Appended to the method of each table that compares variants.


QUICK_SCALE = ExperimentScale(
    frame_count=4,
    max_frame_side=66,
    parameter_count=100_000,
    hidden_image_side=16,
    unet_widths=(32, 48),
    image_model_side=32,
    losses_and_bit_counts=(("metameric", 8), ("mse", 8)),
    retriever_shape=ResNetShape(
        embedding_size=32, hidden_sizes=(32, 64, 64, 128), depths=(1, 1, 1, 1), layer_type="basic"
    ),
    retriever_name="ResNet-10",
    caveat=" Too short to rank them: see --full.",
)
FULL_SCALE = ExperimentScale(
    frame_count=16,
    max_frame_side=176,
    parameter_count=500_000,
    hidden_image_side=64,
    unet_widths=PaperOptions.widths,
    image_model_side=256,
    losses_and_bit_counts=(("metameric", 200), ("mse", 200), ("mse", 500)),
    retriever_shape=ResNetShape(),
    retriever_name="ResNet-50",
)
# With --full, StegaNeRV also runs once at this larger scale.
LARGE_SCALE = replace(
    FULL_SCALE, frame_count=24, max_frame_side=320, parameter_count=1_000_000, hidden_image_side=128
)


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    if context.is_full:
        yield _measure_large_steganerv(context.allocate_time(0.25), LARGE_SCALE)
    scale = FULL_SCALE if context.is_full else QUICK_SCALE
    if find_spec("transformers") and len(context.images) > 1:
        yield from _run_nerv_experiments(context.allocate_time(0.4 if context.is_full else 0.75), scale)
        yield _compare_losses(context, scale)
    else:
        yield from _run_nerv_experiments(context, scale)
        context.progress.note('Comparing the losses needs two photos, and pip install ".[models]". Skipped.')


def _measure_large_steganerv(context: BenchmarkContext, scale: ExperimentScale) -> Table:
    clip = context.prepare_clip(scale.frame_count, scale.max_frame_side)
    image_directory = context.write_random_crops(clip.frame_count, scale.hidden_image_side)
    paper_options = PaperOptions(widths=scale.unet_widths, keep_failed=True)
    result = embed(
        clip.path,
        image_directory,
        context.allocate_path(),
        settings=context.make_settings(preset="paper", size=scale.parameter_count, paper=paper_options),
        progress=context.make_progress("StegaNeRV"),
    )
    return Table(
        "paper-pictures",
        f"StegaNeRV with {scale.hidden_image_side}×{scale.hidden_image_side} images",
        f"A NeRV of {result.parameters:,} parameters, and {clip.description}, each with a crop. "
        "The time includes the fit.",
        [{name: getattr(result, name) for name in REPORTED_EMBED_FIELDS}],
    )


def _run_nerv_experiments(context: BenchmarkContext, scale: ExperimentScale) -> Iterator[Table]:
    """Fit one NeRV to a clip with random least significant bits, and run two experiments on it."""
    source_clip = context.prepare_clip(scale.frame_count, scale.max_frame_side, ABLATION_VIDEO_NAME)
    frames = np.stack(list(source_clip.video.read_frames()))
    bits = np.random.default_rng(0).integers(2, size=frames.shape, dtype=np.uint8)
    clip = context.write_clip(frames & 0xFE | bits, len(frames), source_clip.description)

    model_path = context.allocate_path(".safetensors")
    fit_context = context.allocate_time(1 / (len(ABLATION_VARIANTS) + 1))
    settings = fit_context.make_settings(preset="paper", size=scale.parameter_count)
    fit_result = fit(clip.path, model_path, settings=settings, progress=context.make_progress("NeRV"))
    model_description = f"A NeRV of {fit_result.parameters:,} parameters, fitted to {clip.description}"

    rendered_frames = load_model(Input(model_path), context.device).render_frames()
    yield Table(
        "paper-low-bits",
        "Hiding in the lowest bit, erased by a fit",
        f"{model_description}, with a random lowest bit in every sample. Chance is 50%.",
        [
            _measure_lsb_accuracy("the video", clip.video.read_frames(), bits),
            _measure_lsb_accuracy("its NeRV", rendered_frames, bits),
        ],
        Chart(series=("read_from",), values=("bits_right",)),
    )
    yield Table(
        "paper-steganerv",
        "StegaNeRV's mask and attention",
        f"{model_description}, with a {scale.hidden_image_side}-pixel crop in each frame. "
        f"Unpaired is the best that the decoder makes of the source or the clean fit.{scale.caveat}",
        _measure_ablation_variants(context, scale, clip, model_path),
        Chart(series=("variant",), values=("video_psnr", "hidden_psnr", "unpaired_psnr")),
    )


def _measure_lsb_accuracy(source_name: str, frames: Iterable[Pixels], expected_bits: np.ndarray) -> Row:
    accuracy = fmean(np.mean(frame & 1 == bits) for frame, bits in zip(frames, expected_bits, strict=True))
    return {"read_from": source_name, "bits_right": 100 * accuracy}


def _measure_ablation_variants(
    context: BenchmarkContext, scale: ExperimentScale, clip: BenchmarkClip, model_path: Path
) -> list[Row]:
    image_directory = context.write_random_crops(clip.frame_count, scale.hidden_image_side)
    rows: list[Row] = []
    for index, (variant_name, variant) in enumerate(ABLATION_VARIANTS.items()):
        paper_options = replace(variant, widths=scale.unet_widths, keep_failed=True)
        variant_context = context.allocate_time(1 / (len(ABLATION_VARIANTS) - index))
        result = embed(
            model_path,
            image_directory,
            context.allocate_path(),
            source=clip.path,
            settings=variant_context.make_settings(paper=paper_options),
            progress=context.make_progress(variant_name),
        )
        rows.append(
            {"variant": variant_name} | {name: getattr(result, name) for name in REPORTED_EMBED_FIELDS}
        )
    return rows


def _compare_losses(context: BenchmarkContext, scale: ExperimentScale) -> Table:
    side = scale.image_model_side
    images = context.images[:MAX_TRAINING_IMAGE_COUNT]
    training_directory = context.allocate_path()
    training_directory.mkdir()
    for index, image in enumerate(images):
        pixels = read_center_square(image, side + MAX_TILE_MARGIN)
        (training_directory / f"{index}.png").write_bytes(encode_png(pixels))

    rows: list[Row] = []
    for index, (loss, bit_count) in enumerate(scale.losses_and_bit_counts):
        model_context = context.allocate_time(1 / (len(scale.losses_and_bit_counts) - index))
        result = train_image_model(
            training_directory,
            context.allocate_path(),
            side=side,
            bits=bit_count,
            validation=context.validation_directory,
            loss=loss,
            retriever=scale.retriever_shape,
            settings=model_context.make_settings(),
            progress=context.make_progress(f"{loss}, {bit_count} bits"),
        )
        rows.append(
            {
                "loss": loss,
                "bits": bit_count,
                "steps": result.step,
                "bits_right": 100 * result.bit_accuracy,
                "psnr": result.psnr,
                "ssim": result.ssim,
                "metameric": result.metameric,
                "seconds": result.seconds,
            }
        )
    validation_set = context.validation_directory or "a tenth, held out"
    return Table(
        "paper-losses",
        "The foveated paper's model: metameric loss against MSE",
        f"At {side}×{side}, read by a {scale.retriever_name}, from {len(images)} photos. "
        f"Measured on {validation_set}.{scale.caveat}",
        rows,
        Chart(series=("loss", "bits"), values=("bits_right", "psnr", "metameric")),
    )
