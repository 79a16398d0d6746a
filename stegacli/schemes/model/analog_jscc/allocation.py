"""The allocation of frames, code values and code power to the images that will be embedded."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stegacli.errors import InputError
from stegacli.media.image.image_io import Pixels, Size, read_image_metadata, read_srgb_pixels
from stegacli.metrics import convert_mse_to_psnr, convert_psnr_to_mse
from stegacli.nerv.detail import SAMPLES_PER_BLOCK
from stegacli.nerv.model import NervModel
from stegacli.progress import EmbeddingLoad, PlannedImage, Progress
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.analog_jscc.spectrum import PLANE_COUNT, TileCodec, TileSpectrum
from stegacli.schemes.model.layout import (
    DEFAULT_VALUES_PER_PIXEL,
    MIN_VALUES_PER_PIXEL,
    DetailCapacity,
    TileLayout,
    plan_tile_layout,
)

# Codes are lengthened until the truncation of the spectrum alone leaves the images at these PSNRs.
TARGET_MEAN_PSNR_DB = 50
TARGET_MIN_PSNR_DB = 43
CODE_LENGTH_GROWTH_FACTOR = 1.2
# If an image stays below this PSNR, the minimum code length per pixel grows, which downscales the images.
DOWNSCALE_THRESHOLD_PSNR_DB = 28
MIN_CODE_LENGTH_GROWTH_FACTOR = 1.5

# Three rules set the code's power. Each takes precedence over the previous one.
# 1. The power is this far below the fit's own error, which costs the video 0.07 dB.
CODE_POWER_MARGIN_DB = 17.8
# 2. The rounding noise in the extracted images stays between these PSNRs.
MIN_NOISE_PSNR_DB = 46
MAX_NOISE_PSNR_DB = 56
# 3. The code alone never takes a frame below this PSNR.
MIN_CODE_PSNR_DB = 48

# With 0, all tiles have the same noise. With 1, they have the same power, which maximizes the mean PSNR.
POWER_EQUALIZATION_EXPONENT = 0.5
MIN_RELATIVE_COST = 0.05
FRAME_ERROR_FLOOR = 1e-3


@dataclass(frozen=True)
class CodeAllocation:
    named_images: list[NamedImage]
    original_sizes: list[Size]
    # The pixels of each image, at its size in `layout`.
    images: list[Pixels]
    capacity: DetailCapacity
    layout: TileLayout
    # The spectrum of each tile in `layout`.
    spectra: list[TileSpectrum]

    def summarize_payload(self, model: NervModel) -> EmbeddingLoad:
        """Return the summary of this allocation that is reported before training starts."""
        image_frame_pairs = {(tile.image_index, tile.frame_index) for tile in self.layout.tiles}
        frame_counts = Counter(image_index for image_index, _ in image_frame_pairs)
        planned_images = tuple(
            PlannedImage(
                image.name, self.original_sizes[index], self.layout.image_sizes[index], frame_counts[index]
            )
            for index, image in enumerate(self.named_images)
        )
        segment_ends = _list_segment_ends(model)
        max_capacity = DetailCapacity.from_segments(model.size, segment_ends, model.detail_depth)
        used_fraction = _count_pixels(self.original_sizes) / max_capacity.max_pixels

        # Each pattern adds one value to every block, and every segment stores a copy of the pattern.
        block_count = self.capacity.blocks_per_frame * self.capacity.frame_count
        segment_count = segment_ends.index(self.capacity.frame_count) + 1
        parameters_per_pattern = block_count + SAMPLES_PER_BLOCK * segment_count
        return EmbeddingLoad(
            planned_images, self.layout.depth * parameters_per_pattern, min(1, used_fraction)
        )

    def create_codecs(self, frame_errors: list[float], frame_size: Size, noise_std: float) -> list[TileCodec]:
        """Choose the gains of each tile, given the fit's mean squared error in each frame.

        A detailed tile needs more power to reach the same error, and receives part of that extra power.
        """
        tiles = self.layout.tiles
        unit_error_energies = np.array(
            [spectrum.compute_code_energy(1, noise_std) for spectrum in self.spectra]
        )
        costs = unit_error_energies / [tile.area for tile in tiles]
        relative_errors = np.maximum(costs / costs.mean(), MIN_RELATIVE_COST) ** POWER_EQUALIZATION_EXPONENT

        # The code's mean square in each frame, if each tile's error were exactly its relative error.
        width, height = frame_size
        frame_indices = [tile.frame_index for tile in tiles]
        frame_energies = np.bincount(frame_indices, unit_error_energies / relative_errors, len(frame_errors))
        frame_powers = frame_energies / (3 * width * height)

        mean_power_ratio = float(np.mean(frame_powers / np.maximum(frame_errors, FRAME_ERROR_FLOOR)))
        base_error = mean_power_ratio * 10 ** (CODE_POWER_MARGIN_DB / 10)
        base_error = max(base_error, convert_psnr_to_mse(MAX_NOISE_PSNR_DB))
        base_error = min(base_error, convert_psnr_to_mse(MIN_NOISE_PSNR_DB))

        max_code_power = convert_psnr_to_mse(MIN_CODE_PSNR_DB)
        codecs = []
        for tile, spectrum, relative_error in zip(tiles, self.spectra, relative_errors, strict=True):
            error_at_max_power = frame_powers[tile.frame_index] / max_code_power
            target_error = relative_error * max(base_error, error_at_max_power)
            codecs.append(spectrum.create_codec(target_error, noise_std))
        return codecs


def allocate_codes(named_images: list[NamedImage], model: NervModel, progress: Progress) -> CodeAllocation:
    """Read `named_images` and plan their layout in `model`, with longer codes if they have fine detail."""
    original_sizes = [read_image_metadata(image.source).size for image in named_images]
    capacity = DetailCapacity.from_segments(
        model.size, _list_segment_ends(model), model.detail_depth, _count_pixels(original_sizes)
    )
    allocation: CodeAllocation | None = None
    values_per_pixel = DEFAULT_VALUES_PER_PIXEL
    min_values_per_pixel = MIN_VALUES_PER_PIXEL
    while layout := plan_tile_layout(original_sizes, capacity, values_per_pixel, min_values_per_pixel):
        if allocation is not None and allocation.layout.image_sizes == layout.image_sizes:
            images = allocation.images
        else:
            images = _read_images(named_images, layout.image_sizes, progress)
        spectra = [
            TileSpectrum(images[tile.image_index][tile.region], code_length)
            for tile, code_length in zip(layout.tiles, layout.code_lengths, strict=True)
        ]
        allocation = CodeAllocation(named_images, original_sizes, images, capacity, layout, spectra)

        # At `PLANE_COUNT` values per pixel, a code holds every coefficient and cannot improve.
        psnrs_db = _compute_noiseless_psnrs(allocation)
        is_target_met = fmean(psnrs_db) >= TARGET_MEAN_PSNR_DB and min(psnrs_db) >= TARGET_MIN_PSNR_DB
        if not is_target_met and layout.depth < capacity.max_depth and values_per_pixel < PLANE_COUNT:
            values_per_pixel *= CODE_LENGTH_GROWTH_FACTOR
        elif min(psnrs_db) < DOWNSCALE_THRESHOLD_PSNR_DB and min_values_per_pixel < PLANE_COUNT:
            min_values_per_pixel *= MIN_CODE_LENGTH_GROWTH_FACTOR
            values_per_pixel = min_values_per_pixel
        else:
            break
    if allocation is None:
        subject = "an image" if len(named_images) == 1 else f"{len(named_images):,} images"
        raise InputError(
            f"{model.source}: has no capacity for {subject}, at any size",
            "Use a longer or larger video, or hide fewer.",
        )
    return allocation


def _list_segment_ends(model: NervModel) -> list[int]:
    return [frame_range.stop for frame_range in model.segment_ranges]


def _count_pixels(sizes: list[Size]) -> int:
    return sum(width * height for width, height in sizes)


def _read_images(named_images: list[NamedImage], sizes: list[Size], progress: Progress) -> list[Pixels]:
    images = (read_srgb_pixels(image.source, size) for image, size in zip(named_images, sizes, strict=True))
    return list(progress.track("Reading hidden images", images, len(named_images)))


def _compute_noiseless_psnrs(allocation: CodeAllocation) -> list[float]:
    """Return each image's PSNR from truncation alone, capped where rounding noise would dominate."""
    image_errors = [0.0] * len(allocation.images)
    for tile, spectrum in zip(allocation.layout.tiles, allocation.spectra, strict=True):
        width, height = allocation.layout.image_sizes[tile.image_index]
        image_errors[tile.image_index] += spectrum.truncation_error * tile.area / (width * height)
    return [min(MAX_NOISE_PSNR_DB, convert_mse_to_psnr(error)) for error in image_errors]
