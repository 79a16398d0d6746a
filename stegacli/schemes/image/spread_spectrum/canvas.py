"""A key's patterns, on a canvas that is larger than any image at its working size. No pattern is tiled.

The pilots are a few sinusoids at keyed frequencies, from which the extractor estimates scale, rotation and
translation. Each coded bit is spread over chips across the whole canvas. The polarity of a block's chips
depends on the image content in that block, so a mark that is copied to another image does not decode.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import compute_dct_basis
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream

ComplexArray = NDArray[np.complex64]

CANVAS_SIDE = 1280
BLOCK_SIDE = 32
BLOCKS_PER_SIDE = CANVAS_SIDE // BLOCK_SIDE
# In cycles per pixel. Lower frequencies are visible as blotches, and JPEG removes higher ones from a
# downscaled copy.
MIN_FREQUENCY = 0.055
MAX_FREQUENCY = 0.18
# The MDCT orders of a block that are computed. They extend just past MAX_FREQUENCY.
MDCT_ORDER_COUNT = 12
PILOT_COUNT = 96
# Edges and text concentrate their energy on the frequency axes, so pilots stay more than this many cycles
# per canvas away from them.
PILOT_AXIS_CLEARANCE = 6

# A block's polarity depends on its DCT coefficients of orders below this.
CONTENT_ORDER_COUNT = 3
# The polarity saturates above about this amplitude plus this fraction of the norm of those coefficients.
POLARITY_SOFTNESS = 5.0
POLARITY_SOFTNESS_FRACTION = 0.08
# The bias gives a flat block a positive polarity.
POLARITY_BIAS = 6.0

_MDCT_FREQUENCIES = np.hypot(*(np.mgrid[:MDCT_ORDER_COUNT, :MDCT_ORDER_COUNT] + 0.5)) / (2 * BLOCK_SIDE)
# The MDCT coefficients of a block that serve as chips.
BAND_MASK = (_MDCT_FREQUENCIES >= MIN_FREQUENCY) & (_MDCT_FREQUENCIES < MAX_FREQUENCY)


class _ChipPatterns(NamedTuple):
    """The keyed patterns of the blocks. The first two axes are the block's row and column."""

    ranks: NDArray[np.int64]  # a permutation of all chips
    signs: FloatArray
    content_signs: FloatArray


class KeyedCanvas:
    """The pilots and chips of one key. Every plane is aligned with the canvas's top left corner."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        stream = KeyedStream(secret, "crop level 1 pilots")
        # (pilots, 2): cycles per canvas along y and along x.
        self.pilot_cycles = _draw_pilot_cycles(stream)
        phases_in_cycles = np.frombuffer(stream.draw_bytes(PILOT_COUNT), np.uint8) / 256
        self.pilot_phasors: ComplexArray = np.exp(2j * np.pi * phases_in_cycles).astype(np.complex64)

    def measure_pilots(self, plane: FloatArray) -> ComplexArray:
        """Return the complex amplitude of each pilot in `plane`, relative to its keyed phase."""
        return measure_amplitudes(plane, self.pilot_cycles / CANVAS_SIDE) / self.pilot_phasors

    def synthesize_pilots(self, amplitudes: FloatArray, shape: tuple[int, ...]) -> FloatArray:
        """Apply the transpose of the real part of `measure_pilots`."""
        y_waves, x_waves = build_separable_waves(self.pilot_cycles / CANVAS_SIDE, shape)
        return ((y_waves * (amplitudes * self.pilot_phasors)) @ x_waves.T).real

    def compute_polarities(self, luma: FloatArray) -> FloatArray:
        """Return each block's polarity, from −1 to 1. Its magnitude is the confidence in its sign."""
        padded = np.pad(luma, [(0, -side % BLOCK_SIDE) for side in luma.shape], "edge")
        row_count, column_count = (side // BLOCK_SIDE for side in padded.shape)
        blocks = padded.reshape(row_count, BLOCK_SIDE, column_count, BLOCK_SIDE).swapaxes(1, 2)
        basis = compute_dct_basis(BLOCK_SIDE, CONTENT_ORDER_COUNT).astype(np.float32)
        basis[0] *= 2**0.5  # All cosines then have the same amplitude.
        content = basis @ blocks @ basis.T
        # Natural images have less energy at higher orders, which this weighting equalizes.
        content *= np.hypot(*np.ogrid[:CONTENT_ORDER_COUNT, :CONTENT_ORDER_COUNT]) / CONTENT_ORDER_COUNT
        correlations = (content * self._patterns.content_signs[:row_count, :column_count]).sum((2, 3))
        softness = POLARITY_SOFTNESS + POLARITY_SOFTNESS_FRACTION * np.linalg.norm(content, axis=(2, 3))
        return np.tanh((correlations + POLARITY_BIAS) / softness).astype(np.float32)

    def extract_chips(self, plane: FloatArray, polarities: FloatArray) -> FloatArray:
        """Return the chips of `plane` times their signs and `polarities`: (rows, columns, chips)."""
        row_count, column_count = polarities.shape
        height, width = plane.shape
        coefficients = _get_mdct_basis(height) @ plane @ _get_mdct_basis(width).T
        blocks = coefficients.reshape(row_count, MDCT_ORDER_COUNT, column_count, MDCT_ORDER_COUNT).swapaxes(
            1, 2
        )
        return self._apply_signs(blocks[..., BAND_MASK], polarities)

    def synthesize_chips(
        self, chips: FloatArray, polarities: FloatArray, shape: tuple[int, ...]
    ) -> FloatArray:
        """Apply the transpose of `extract_chips`."""
        row_count, column_count = polarities.shape
        height, width = shape
        blocks = np.zeros((row_count, column_count, MDCT_ORDER_COUNT, MDCT_ORDER_COUNT), np.float32)
        blocks[..., BAND_MASK] = self._apply_signs(chips, polarities)
        coefficients = blocks.swapaxes(1, 2).reshape(row_count * MDCT_ORDER_COUNT, -1)
        return _get_mdct_basis(height).T @ coefficients @ _get_mdct_basis(width)

    def get_bit_indexes(self, grid_shape: tuple[int, ...], bit_count: int) -> NDArray[np.int64]:
        """Return which of `bit_count` coded bits each chip carries, in a grid of `grid_shape` blocks."""
        return self._patterns.ranks[: grid_shape[0], : grid_shape[1]] % bit_count

    def despread_chips(self, chips: FloatArray, bit_count: int) -> FloatArray:
        """Return the sum of the `chips` of each of `bit_count` coded bits."""
        bit_indexes = self.get_bit_indexes(chips.shape, bit_count)
        return np.bincount(bit_indexes.ravel(), chips.ravel(), bit_count).astype(np.float32)

    def _apply_signs(self, chips: FloatArray, polarities: FloatArray) -> FloatArray:
        row_count, column_count = polarities.shape
        return chips * self._patterns.signs[:row_count, :column_count] * polarities[..., None]

    @cached_property
    def _patterns(self) -> _ChipPatterns:
        stream = KeyedStream(self._secret, "crop level 1 chips")
        chip_shape = BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, int(BAND_MASK.sum())
        content_shape = BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, CONTENT_ORDER_COUNT, CONTENT_ORDER_COUNT
        ranks = stream.draw_permutation(math.prod(chip_shape)).reshape(chip_shape)
        signs = stream.draw_signs(math.prod(chip_shape)).reshape(chip_shape)
        content_signs = stream.draw_signs(math.prod(content_shape)).reshape(content_shape)
        return _ChipPatterns(ranks, signs, content_signs)


def build_separable_waves(
    frequencies: NDArray[np.float64], shape: tuple[int, ...]
) -> tuple[ComplexArray, ComplexArray]:
    """Return the y and x factors of complex sinusoids, with shapes (height, waves) and (width, waves).

    `frequencies` has shape (waves, 2), in cycles per pixel along y and along x.
    """
    height, width = shape
    return _build_waves(frequencies[:, 0], height), _build_waves(frequencies[:, 1], width)


def measure_amplitudes(plane: FloatArray, frequencies: NDArray[np.float64]) -> ComplexArray:
    """Return the Fourier coefficient of `plane` at each of `frequencies`."""
    y_waves, x_waves = build_separable_waves(frequencies, plane.shape)
    # The plane is real, so a real matrix product with the interleaved parts of the waves suffices.
    row_sums = (plane.astype(np.float32, copy=False) @ x_waves.view(np.float32)).view(np.complex64)
    return (row_sums * y_waves).sum(0).conj()


def _build_waves(frequencies: NDArray[np.float64], length: int) -> ComplexArray:
    cycles = np.outer(np.arange(length), frequencies)
    angles = 2 * np.pi * (cycles - np.floor(cycles)).astype(np.float32)
    waves = np.empty(angles.shape, np.complex64)
    waves.real = np.cos(angles)
    waves.imag = np.sin(angles)
    return waves


def _draw_pilot_cycles(stream: KeyedStream) -> NDArray[np.int64]:
    """Return PILOT_COUNT frequencies from a jittered grid in the half plane of positive x."""
    min_cycles = round(MIN_FREQUENCY * CANVAS_SIDE)
    max_cycles = int(MAX_FREQUENCY * CANVAS_SIDE)
    grid = np.mgrid[-max_cycles : max_cycles + 1 : 4, 1 : max_cycles + 1 : 4].reshape(2, -1).T
    jitter = np.frombuffer(stream.draw_bytes(grid.size), np.uint8).reshape(-1, 2) % 2
    cycles = grid + jitter
    squared_radii = np.square(cycles).sum(1)
    is_in_band = (squared_radii >= min_cycles**2) & (squared_radii < max_cycles**2)
    usable_cycles = cycles[is_in_band & (np.abs(cycles).min(1) > PILOT_AXIS_CLEARANCE)]
    return usable_cycles[stream.draw_permutation(len(usable_cycles))[:PILOT_COUNT]]


@lru_cache(8)
def _get_mdct_basis(length: int) -> FloatArray:
    """Return the lowest MDCT orders of each block, as rows. They are orthonormal and have no block edges."""
    positions = np.arange(2 * BLOCK_SIDE) + 0.5
    angles = np.outer(np.arange(MDCT_ORDER_COUNT) + 0.5, positions + BLOCK_SIDE / 2) * np.pi / BLOCK_SIDE
    window = (2 / BLOCK_SIDE) ** 0.5 * np.sin(positions * np.pi / (2 * BLOCK_SIDE))
    block_basis = window * np.cos(angles)
    block_count = math.ceil(length / BLOCK_SIDE)
    basis = np.zeros((block_count, MDCT_ORDER_COUNT, (block_count + 1) * BLOCK_SIDE), np.float32)
    for block_index in range(block_count):
        basis[block_index, :, block_index * BLOCK_SIDE : (block_index + 2) * BLOCK_SIDE] = block_basis
    overlap = BLOCK_SIDE // 2
    return basis.reshape(block_count * MDCT_ORDER_COUNT, -1)[:, overlap : overlap + length].copy()
