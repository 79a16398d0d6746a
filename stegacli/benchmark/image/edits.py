"""The image suite's robustness trials on whole images: edits, and chains of distortions."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from statistics import fmean

import numpy as np

from stegacli.benchmark.context import BenchmarkContext
from stegacli.benchmark.image.watermarkers import EDIT_TRIAL_BIT_COUNT, WatermarkerCase
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.errors import ReadBackError
from stegacli.media.distortions import EDITS, treat
from stegacli.media.image.image_io import limit_size, read_image_metadata, read_srgb_pixels
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.metrics import psnr
from stegacli.schemes.image.dct_qim.band_allocation import MESSENGER_MAX_SIDE
from stegacli.schemes.registry import get_image_codecs

EDIT_CHAINS = {name: [name, "jpeg_75"] for name in EDITS}
# The embedder simulates none of these when it chooses its strength.
DISTORTION_CHAINS = {
    "_".join(chain): chain
    for chain in (
        ["jpeg_75", "jpeg_60"],
        ["resize_62", "jpeg_70"],
        ["gamma_85", "jpeg_80"],
        ["gamma_115", "jpeg_80"],
        ["jpeg_45"],
        ["jpeg_80", "resize_75", "brightness_110", "jpeg_60"],
    )
}
SEEDS_PER_IMAGE = 100


def measure_robustness(
    context: BenchmarkContext,
    table_name: str,
    description: str,
    cases: list[WatermarkerCase],
    chains: dict[str, list[str]],
) -> Table:
    """Count the images whose exact payload survives each of `chains`, for each of `cases`.

    Each case embeds the first of its `bit_counts`. `description` completes the table's title.
    """
    rng = np.random.default_rng(0)
    image_count = 0
    exact_counts: dict[str, Counter[str]] = defaultdict(Counter)
    psnrs: dict[str, list[float]] = defaultdict(list)
    for source in context.progress.track("Editing photos", context.images, len(context.images)):
        size = limit_size(read_image_metadata(source).size, MESSENGER_MAX_SIDE)
        cover = TaggedImage(read_srgb_pixels(source, size)[..., :3])
        if get_image_codecs()["crop"].get_payload_capacity(cover.size) < EDIT_TRIAL_BIT_COUNT // 8:
            context.progress.note(f"Left out of the edits, as too small for --survive crop: {source}")
            continue
        start_time = time.monotonic()
        image_count += 1
        for case in cases:
            bits = rng.integers(2, size=case.bit_counts[0], dtype=np.uint8)
            with suppress(ReadBackError):  # A failed embedding counts as a failure of every chain.
                stego = case.watermarker.embed_bits(cover, bits)
                psnrs[case.name].append(psnr(stego.color, cover.color))
                for chain_index, (chain_name, chain) in enumerate(chains.items()):
                    seed = SEEDS_PER_IMAGE * image_count + chain_index
                    copy = TaggedImage(treat(stego.color, *chain, seed=seed))
                    extracted_bits = case.watermarker.extract_bits(copy)
                    if extracted_bits is not None and np.array_equal(extracted_bits, bits):
                        exact_counts[case.name][chain_name] += 1
        if context.remaining_seconds < time.monotonic() - start_time:
            break

    rows = []
    for case in cases:
        mean_psnr_db = fmean(psnrs[case.name]) if psnrs[case.name] else None
        row: Row = {"tool": case.name, "bits": case.bit_counts[0], "psnr": mean_psnr_db}
        for chain_name in chains:
            row[chain_name] = exact_counts[case.name][chain_name] if image_count else None
        rows.append(row)
    return Table(
        table_name,
        f"Photos out of {image_count} that give the exact payload after {description}",
        f"Whole photos, at up to {MESSENGER_MAX_SIDE:,} pixels.",
        rows,
        Chart(series=("tool",), values=tuple(chains)),
    )
