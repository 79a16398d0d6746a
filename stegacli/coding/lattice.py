"""Quantization index modulation on a keyed, dithered lattice. Extraction needs neither length nor step.

Positions are in units of the quantization step. A value encodes 0 at its dither plus an integer, and 1 half
a step from there. The first values are pilots, which encode 0. The length and the data follow, as one
codeword of the convolutional code.
"""

import numpy as np
from numpy.typing import NDArray

from stegacli.coding import convolutional
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream

PhasorArray = NDArray[np.complex64]

PILOT_COUNT = 32
LENGTH_BITS = 13
LENGTH_VALUE_COUNT = 2 * (LENGTH_BITS + 64)  # a prefix of the codeword that suffices to decode the length
TWO_PI = np.float32(2 * np.pi)

# The search for the gain and the blur of a copy.
SEARCH_VALUE_COUNT = 1400
SEARCH_SPACING = 0.06  # the fraction of a step by which adjacent candidates differ
MAX_GAIN_COUNT = 300
MAX_BLUR_COUNT = 40
BLUR_RANGE = (-0.3, 1.0)  # the additional gain that the highest frequency may need
PILOT_CANDIDATE_COUNT = 300  # the candidates that are kept after ranking by the pilots
SCORED_CANDIDATE_COUNT = 32  # those of them that are also scored on the data values
MAX_SELECTED_CANDIDATES = 4
MIN_LATTICE_LLR = 6.5
MIN_PILOT_LLR_FRACTION = 0.65  # the pilots alone must reach this fraction of the minimum LLR


def count_lattice_values(data_bytes: int) -> int:
    """Return the number of values that a message of `data_bytes` occupies."""
    return PILOT_COUNT + convolutional.count_coded_bits(LENGTH_BITS + 8 * data_bytes)


def compute_capacity_bytes(value_count: int) -> int:
    """Return the length of the longest message that fits in `value_count` values, at 16 values per byte."""
    return min((value_count - count_lattice_values(0)) // 16, (1 << LENGTH_BITS) - 1)


def encode_message(data: bytes) -> convolutional.BitArray:
    """Return the bit that each value encodes, including the pilots."""
    prefixed_bits = np.unpackbits(np.frombuffer(len(data).to_bytes(2) + data, np.uint8))
    message_bits = prefixed_bits[16 - LENGTH_BITS :]
    return np.pad(convolutional.encode_bits(message_bits), (PILOT_COUNT, 0))


def decode_message(soft_bits: FloatArray) -> bytes | None:
    """Return the most likely data, or None if its length does not fit. The caller must authenticate it."""
    codeword_prefix = soft_bits[PILOT_COUNT : PILOT_COUNT + LENGTH_VALUE_COUNT]
    length_bits = convolutional.decode_bits(codeword_prefix, is_terminated=False)[:LENGTH_BITS]
    data_bytes = int(length_bits @ (1 << np.arange(LENGTH_BITS)[::-1]))
    value_count = count_lattice_values(data_bytes)
    if value_count > len(soft_bits):
        return None
    message_bits = convolutional.decode_bits(soft_bits[PILOT_COUNT:value_count])
    return np.packbits(message_bits[LENGTH_BITS:]).tobytes()


class DitheredLattice:
    """A scalar lattice for each of `value_count` values, offset by a dither from `stream`."""

    def __init__(self, stream: KeyedStream, value_count: int) -> None:
        self._dither = np.frombuffer(stream.draw_bytes(2 * value_count), "<u2") / np.float32(1 << 16)

    def quantize_to_message(self, positions: FloatArray, data: bytes) -> FloatArray:
        """Return the lattice points nearest to `positions` that encode `data`."""
        return self.quantize_to_bits(positions, encode_message(data))

    def quantize_to_bits(self, positions: FloatArray, bits: convolutional.BitArray) -> FloatArray:
        """Return the nearest lattice point for each of `bits`. Any later `positions` are ignored."""
        offsets = self._dither[: len(bits)] + bits / np.float32(2)
        return np.rint(positions[: len(bits)] - offsets) + offsets

    def compute_angles(self, positions: FloatArray, start_index: int = 0) -> FloatArray:
        """Return offsets from the dither in radians. The last axis begins at value `start_index`."""
        return TWO_PI * (positions - self._dither[start_index:][: positions.shape[-1]])

    def compute_phasors(self, positions: FloatArray) -> PhasorArray:
        """Return unit phasors: +1 at a point that encodes 0, and −1 at one that encodes 1."""
        return _convert_to_phasors(self.compute_angles(positions))

    def extract_message(self, positions: FloatArray) -> bytes | None:
        return decode_message(self.compute_phasors(positions).real)

    def search_gain_candidates(
        self, plain: FloatArray, sharpened: FloatArray, step_range: tuple[float, float]
    ) -> tuple[FloatArray, FloatArray]:
        """Search for the (gain, blur) pairs that put `gain * plain + blur * sharpened` on the lattice.

        Return the pairs, best first, and the LLR of each from the pilots. The gain includes the reciprocal
        of the quantization step.
        """
        min_step, max_step = step_range
        min_blur, max_blur = BLUR_RANGE
        plain = plain[:SEARCH_VALUE_COUNT]
        sharpened = sharpened[:SEARCH_VALUE_COUNT]
        # A grid along two orthogonal directions needs far fewer candidates.
        projection = plain @ sharpened / (plain @ plain + 1e-9)
        orthogonal = sharpened - projection * plain
        max_scale = (1 + max_blur * projection) / min_step
        scales = _build_search_axis(1 / max_step, max_scale, plain, MAX_GAIN_COUNT)
        blurs = _build_search_axis(min_blur / min_step, max_blur / min_step, orthogonal, MAX_BLUR_COUNT)
        blurs = blurs[:, None]

        # The cosine of a sum is the real part of a product, so one matrix product scores every pair.
        blur_phasors = _convert_to_phasors(TWO_PI * blurs * orthogonal[:PILOT_COUNT])
        scale_phasors = self.compute_phasors(scales[:, None] * plain[:PILOT_COUNT])
        cosine_sums = (blur_phasors @ scale_phasors.T).real.ravel()

        gains = scales - projection * blurs
        valid_indices = np.flatnonzero((blurs >= min_blur * gains) & (blurs <= max_blur * gains))
        llrs: FloatArray = cosine_sums[valid_indices] * np.float32(1.5) - np.float32(PILOT_COUNT / 2)
        ranking = np.argpartition(-llrs, min(PILOT_CANDIDATE_COUNT, len(llrs) - 1))[:PILOT_CANDIDATE_COUNT]
        ranking = ranking[np.argsort(-llrs[ranking])]
        best_indices = valid_indices[ranking]
        pairs = np.stack([gains.ravel()[best_indices], blurs[best_indices // len(scales), 0]], 1)
        return pairs, llrs[ranking]

    def select_gain_candidates(
        self,
        filtered_values: FloatArray,
        candidates: tuple[FloatArray, FloatArray],
        min_llr: float = MIN_LATTICE_LLR,
    ) -> FloatArray:
        """Return the (gain, blur) pairs that also fit the values of a convolutional codeword, best first.

        The first two rows of `filtered_values` are the plain and the sharpened values. `candidates` is the
        result of `search_gain_candidates`.
        """
        pairs, pilot_llrs = candidates
        pairs = pairs[:SCORED_CANDIDATE_COUNT]
        pilot_llrs = pilot_llrs[:SCORED_CANDIDATE_COUNT]
        if pilot_llrs[0] < MIN_PILOT_LLR_FRACTION * min_llr:
            return pairs[:0]
        angles = self.compute_angles(pairs @ filtered_values[:2, PILOT_COUNT:SEARCH_VALUE_COUNT], PILOT_COUNT)
        # The LLR that the values lie on the lattice rises until the message ends, and falls after that.
        cumulative_llrs = (0.4 * np.cos(2 * angles) - 0.04).cumsum(1)
        total_llrs = pilot_llrs + cumulative_llrs[:, LENGTH_VALUE_COUNT:].max(1)
        best_indices = np.argsort(-total_llrs)[:MAX_SELECTED_CANDIDATES]
        return pairs[best_indices[total_llrs[best_indices] > min_llr]]


def fit_linear_combination(filtered_values: FloatArray, known_points: FloatArray) -> FloatArray:
    """Return the least-squares combination of the rows of `filtered_values` that starts at `known_points`."""
    weights = np.linalg.lstsq(filtered_values[:, : len(known_points)].T, known_points)[0]
    return weights @ filtered_values


def _convert_to_phasors(angles: FloatArray) -> PhasorArray:
    phasors = np.empty(angles.shape, np.complex64)
    phasors.real = np.cos(angles)
    phasors.imag = np.sin(angles)
    return phasors


def _build_search_axis(low: float, high: float, values: FloatArray, max_count: int) -> FloatArray:
    """Return factors for `values` that cover the range from `low` to `high`.

    They are multiples of one spacing, so that 0 (an unblurred copy) is included if it is in the range.
    """
    spacing = max(SEARCH_SPACING / (float(values.std()) + 1), (high - low) / max_count)
    multiples = np.arange(np.floor(low / spacing), np.ceil(high / spacing) + 1)
    return (multiples * spacing).astype(np.float32)
