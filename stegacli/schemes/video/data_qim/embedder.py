"""Quantization index modulation: moving each value of a frame onto the lattice of its bit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from stegacli.coding.convolutional import BitArray
from stegacli.coding.erasure import ErasureCode
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.video.planes import LUMA_BLACK_LEVEL, LUMA_WHITE_LEVEL, YuvFrame
from stegacli.metrics import convert_mse_to_psnr
from stegacli.schemes.video.data_qim.grid import PatchGrid
from stegacli.schemes.video.data_qim.layout import (
    MAX_STRIPE_FRAMES,
    SYMBOL_INDEX_BYTES,
    KeyedDither,
    StripeLayout,
)

MIN_PSNR_DB = 42.05
LUMA_RANGE = LUMA_WHITE_LEVEL - LUMA_BLACK_LEVEL
ROUNDING_VARIANCE = 1 / 12
# The largest mean squared perturbation of a frame before rounding, in luma levels.
MAX_POWER = LUMA_RANGE**2 / 10 ** (MIN_PSNR_DB / 10) - ROUNDING_VARIANCE
# Each level of local texture lets a value move this many levels beyond the limit for flat regions.
TEXTURE_MASKING_GAIN = 3
TEXTURE_FLOOR = 0.3  # Added to the contrast before its logarithm is taken.


@dataclass(frozen=True)
class QimStrength:
    """The lattice step, and the largest displacement of a value without texture, both in luma levels."""

    step: float
    flat_region_limit: float


class VideoQimEmbedder:
    """Embeds in frames, and accumulates the error that this causes."""

    def __init__(self, grid: PatchGrid, strength: QimStrength) -> None:
        self._grid = grid
        self._strength = strength
        self.frame_count = 0
        self._mse_sum = 0.0

    @property
    def psnr_db(self) -> float:
        """The luma PSNR of the frames so far, relative to the luma range of 219 levels."""
        return convert_mse_to_psnr(self._mse_sum / self.frame_count * (255 / LUMA_RANGE) ** 2)

    def estimate_max_patches(self, frames: Sequence[YuvFrame]) -> int:
        """Return how many patches can be marked within MAX_POWER in frames like `frames`.

        The power that flat regions do not use is spent on more patches.
        """
        limits = []
        for frame in frames:
            cells = self._grid.measure_cells(frame.luma.astype(np.float32))
            limits.append(self._compute_displacement_limits(cells))
        half_step = self._strength.step / 2
        clip_limits = np.minimum(limits, half_step)
        # This is the power of displacements that are uniform in ±half_step, and clipped to ±clip_limits.
        power = float(np.mean(clip_limits**2 * (1 - 2 * clip_limits / (3 * half_step))))
        marked_fraction = min(1, MAX_POWER / max(power, half_step**2 / 6))
        return int(self._grid.patch_count * marked_fraction)

    def embed_frame(self, frame: YuvFrame, offsets: FloatArray) -> YuvFrame:
        """Move each value toward its lattice, whose `offsets` are in steps, as far as masking allows."""
        grid = self._grid
        step = self._strength.step
        luma = frame.luma.astype(np.float32)
        cells = grid.measure_cells(luma)
        residuals = offsets - grid.select_values(cells, len(offsets)) / step
        limits = grid.select_values(self._compute_displacement_limits(cells), len(offsets))
        displacements = (step * (residuals - np.rint(residuals))).clip(-limits, limits)

        perturbation = grid.synthesize_perturbation(displacements, luma)
        perturbation *= frame.luma > LUMA_BLACK_LEVEL  # Black bars stay black.
        power = _compute_power(perturbation)
        if power > MAX_POWER:
            perturbation *= (MAX_POWER / power) ** 0.5
        np.rint(perturbation, out=perturbation)
        self._mse_sum += _compute_power(perturbation)
        self.frame_count += 1

        np.add(luma, perturbation, out=luma)
        luma.clip(0, 255, out=luma)
        return replace(frame, luma=luma.astype(np.uint8))

    def _compute_displacement_limits(self, cells: FloatArray) -> FloatArray:
        """Return how far each of `cells` may move, in luma levels. Black cells may not move."""
        limits = self._strength.flat_region_limit + TEXTURE_MASKING_GAIN * _measure_texture(cells)
        return np.where(cells < LUMA_BLACK_LEVEL + 0.5, 0, limits)


def generate_frame_offsets(
    layout: StripeLayout, dither: KeyedDither, ciphertext: bytes
) -> Iterator[FloatArray]:
    """Yield the lattice offsets of each successive message, for `embed_frame`. The iterator is infinite."""
    header = layout.header
    for stripe_index in count():
        if stripe_index == 0 or not header.is_single_stripe:
            stripe_bits = _encode_stripe(layout, ciphertext, stripe_index)
        first_sequence_index = stripe_index % 2 * MAX_STRIPE_FRAMES
        for sequence_index in range(first_sequence_index, first_sequence_index + header.frame_count):
            bits = np.empty(header.value_count, np.float32)
            bits[layout.known_indices] = layout.get_known_bits(sequence_index)
            bits[layout.data_indices] = stripe_bits[layout.get_bit_indices(sequence_index)]
            yield np.add(dither.get_offsets(sequence_index, header.value_count), bits / 2)


def _encode_stripe(layout: StripeLayout, ciphertext: bytes, stripe_index: int) -> BitArray:
    """Return the concatenated LDPC codewords of a stripe. Each holds one indexed erasure-code symbol."""
    header = layout.header
    erasure_code = ErasureCode(len(ciphertext), header.symbol_bytes)
    first_symbol_index = stripe_index * header.codeword_count
    blocks = [
        symbol_index.to_bytes(SYMBOL_INDEX_BYTES) + erasure_code.encode_symbol(ciphertext, symbol_index)
        for symbol_index in range(first_symbol_index, first_symbol_index + header.codeword_count)
    ]
    return layout.block_code.encode_blocks(blocks, layout.codeword_bits).ravel()


def _compute_power(perturbation: FloatArray) -> float:
    return float(np.vdot(perturbation, perturbation)) / perturbation.size


def _measure_texture(cells: FloatArray) -> FloatArray:
    """Return the local contrast around each cell.

    The mean is geometric, so that a single edge does not make a flat region count as textured.
    """
    log_contrast = np.log(np.abs(cells - _compute_local_mean(cells)) + TEXTURE_FLOOR)
    return np.subtract(np.exp(_compute_local_mean(log_contrast)), TEXTURE_FLOOR, dtype=np.float32)


def _compute_local_mean(cells: FloatArray) -> FloatArray:
    """Return `cells` after a 3×3 box filter."""
    padded_cells = np.pad(cells, 1, "edge")
    vertical_sums = padded_cells[:-2] + padded_cells[1:-1] + padded_cells[2:]
    window_sums = vertical_sums[:, :-2] + vertical_sums[:, 1:-1] + vertical_sums[:, 2:]
    return np.divide(window_sums, 9, dtype=np.float32)
