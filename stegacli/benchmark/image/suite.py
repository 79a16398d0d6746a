"""The image suite: capacity against quality, and robustness, of stegacli and of third-party tools."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from stegacli.benchmark.context import BenchmarkContext, read_center_square
from stegacli.benchmark.image.edits import DISTORTION_CHAINS, EDIT_CHAINS, measure_robustness
from stegacli.benchmark.image.watermarkers import (
    Watermarker,
    list_capacity_cases,
    list_chain_cases,
    list_edit_cases,
)
from stegacli.benchmark.tables import Cell, Chart, Row, Table
from stegacli.coding.convolutional import BitArray
from stegacli.errors import ReadBackError
from stegacli.media.distortions import treat
from stegacli.media.image.image_io import Pixels
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.metrics import psnr, ssim
from stegacli.perceptual.cost import convert_to_batch
from stegacli.perceptual.metameric import metameric_loss

COVER_SIDE = 256
DISTORTIONS = {
    "clean": [],
    "jpeg_80": ["jpeg_80"],
    "jpeg_50": ["jpeg_50"],
    "resize_55": ["resize_55"],
    "brightness_90": ["brightness_90"],
    "resize_62_jpeg_70": DISTORTION_CHAINS["resize_62_jpeg_70"],
}
ALEXNET_CHECKPOINT_NAME = "alexnet-owt-7be5be79.pth"

LpipsMetric = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
SamplesByColumn = dict[str, list[float | None]]


@dataclass
class CaseSamples:
    """The measurements of one tool at one payload size: for each table and column, a sample per cover."""

    quality: SamplesByColumn = field(default_factory=lambda: defaultdict(list))
    accuracy: SamplesByColumn = field(default_factory=lambda: defaultdict(list))
    exact: SamplesByColumn = field(default_factory=lambda: defaultdict(list))


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    yield from _measure_square_covers(context.allocate_time(0.5))
    yield measure_robustness(
        context.allocate_time(0.4),
        "image-chains",
        "a chain of treatments",
        list_chain_cases(context),
        DISTORTION_CHAINS,
    )
    yield measure_robustness(
        context, "image-edits", "an edit, and then JPEG 75", list_edit_cases(context), EDIT_CHAINS
    )


def _measure_square_covers(context: BenchmarkContext) -> Iterator[Table]:
    samples_by_case, cover_count = _collect_samples(context)
    quality_rows = []
    accuracy_rows = []
    exact_rows = []
    for (tool_name, bit_count), samples in samples_by_case.items():
        labels: Row = {"tool": tool_name, "bits": bit_count}
        quality_rows.append(labels | _aggregate_samples(samples.quality, fmean))
        accuracy_rows.append(labels | _aggregate_samples(samples.accuracy, fmean))
        exact_rows.append(labels | _aggregate_samples(samples.exact, sum))

    method = (
        f"The centre squares of {cover_count} photos at {COVER_SIDE}×{COVER_SIDE}, "
        "with random bits, net of encryption overhead."
    )
    distortion_chart = Chart(series=("tool", "bits"), values=tuple(DISTORTIONS))
    yield Table(
        "image-capacity",
        "Capacity against quality",
        f"{method} Times are for a call in a running process.",
        quality_rows,
        Chart(
            series=("tool",),
            values=("psnr", "ssim", "metameric", "lpips"),
            x="bits",
            logarithmic=("bits", "metameric"),
        ),
    )
    yield Table(
        "image-accuracy",
        "Bits right, in percent, before error correction",
        f"{method} For stegacli these are the coded bits. Peers are told the length and the original size.",
        accuracy_rows,
        distortion_chart,
    )
    yield Table(
        "image-exact",
        f"Photos out of {cover_count} that give the exact payload",
        method,
        exact_rows,
        distortion_chart,
    )


def _collect_samples(context: BenchmarkContext) -> tuple[dict[tuple[str, int], CaseSamples], int]:
    """Run trials until the time is up. Return the samples by tool and bit count, and the cover count."""
    lpips = _load_lpips()
    rng = np.random.default_rng(0)
    cases = list_capacity_cases(context)
    samples_by_case: dict[tuple[str, int], CaseSamples] = defaultdict(CaseSamples)
    cover_count = 0
    for image in context.progress.track("Marking photos", context.images, len(context.images)):
        cover = TaggedImage(read_center_square(image, COVER_SIDE))
        start_time = time.monotonic()
        cover_count += 1
        for case in cases:
            for bit_count in case.bit_counts:
                bits = rng.integers(2, size=bit_count, dtype=np.uint8)
                _run_trial(case.watermarker, cover, bits, lpips, samples_by_case[case.name, bit_count])
        if context.remaining_seconds < time.monotonic() - start_time:
            break
    return samples_by_case, cover_count


def _aggregate_samples(samples_by_column: SamplesByColumn, aggregate: Callable[[list[float]], Cell]) -> Row:
    row: Row = {}
    for column, samples in samples_by_column.items():
        values = [sample for sample in samples if sample is not None]
        row[column] = aggregate(values) if values else None
    return row


def _run_trial(
    watermarker: Watermarker,
    cover: TaggedImage,
    bits: BitArray,
    lpips: LpipsMetric | None,
    samples: CaseSamples,
) -> None:
    """Embed `bits` in `cover`, extract them after each distortion, and append the results to `samples`."""
    start_time = time.monotonic()
    try:
        stego = watermarker.embed_bits(cover, bits)
    except ReadBackError:
        for name in DISTORTIONS:
            samples.exact[name].append(0)
        return
    embedding_seconds = time.monotonic() - start_time
    for column, value in _measure_quality(stego.color, cover.color, lpips).items():
        samples.quality[column].append(value)
    samples.quality["write_seconds"].append(embedding_seconds)

    for name, chain in DISTORTIONS.items():
        copy = TaggedImage(treat(stego.color, *chain))
        start_time = time.monotonic()
        extracted_bits = watermarker.extract_bits(copy)
        if name == "clean":
            samples.quality["read_seconds"].append(time.monotonic() - start_time)
        accuracy = watermarker.measure_raw_accuracy(copy)
        samples.accuracy[name].append(None if accuracy is None else 100 * accuracy)
        samples.exact[name].append(int(extracted_bits is not None and np.array_equal(extracted_bits, bits)))


def _measure_quality(stego: Pixels, cover: Pixels, lpips: LpipsMetric | None) -> dict[str, float]:
    quality = {
        "psnr": psnr(stego, cover),
        "ssim": ssim(stego, cover),
        "metameric": metameric_loss(stego, cover),
    }
    if lpips:
        quality["lpips"] = lpips(_convert_to_lpips_input(stego), _convert_to_lpips_input(cover)).item()
    return quality


def _convert_to_lpips_input(pixels: Pixels) -> torch.Tensor:
    """Return a batch of one image, with values from -1 to 1."""
    return 2 * (convert_to_batch(pixels, torch.device("cpu")) / 255) - 1


def _load_lpips() -> LpipsMetric | None:
    """Return the LPIPS metric, or None if it is not installed or would download its weights."""
    checkpoint_path = Path(torch.hub.get_dir(), "checkpoints", ALEXNET_CHECKPOINT_NAME)
    if not (find_spec("lpips") and checkpoint_path.exists()):
        return None
    return import_module("lpips").LPIPS(net="alex", verbose=False)
