"""Format version 2: the ciphertext under an LDPC code, at one of four rates.

It shares the bands, the lattice and the first pilots with version 1, so one search serves both. More pilots
follow, and then a header: one of a few hundred random codewords, which identifies the size and the rate.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from stegacli.coding.convolutional import BitArray
from stegacli.coding.lattice import PILOT_COUNT, TWO_PI, DitheredLattice
from stegacli.coding.ldpc import CRC_BYTES, LdpcCode
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream


def _list_frame_sizes() -> list[int]:
    """Return the frame sizes in bytes, which increase in steps of about 2.5%."""
    sizes = [48]
    while sizes[-1] < 12_000:
        sizes.append(sizes[-1] + 1 + sizes[-1] // 40)
    return sizes


# Value indexes: the pilots end at TOTAL_PILOT_COUNT, and the header lies between them and HEADER_END.
TOTAL_PILOT_COUNT = 64
HEADER_END = 160
# For each code rate in twelfths, the RMS error in steps up to which decoding nearly always succeeds.
MAX_RMS_ERROR_BY_RATE = {4: 0.184, 6: 0.162, 8: 0.137, 9: 0.122}
FRAME_SIZES = _list_frame_sizes()
MAX_BLOCK_BYTES = 700
END_MARKER = b"\x80"  # separates the ciphertext from the zero padding

# The log-likelihood ratio (LLR) of a known bit is linear in the cosine of its angle on the lattice.
LLR_SLOPE = 1.2
LLR_OFFSET = 0.33
MIN_PILOT_LLR = 4.0
MIN_HEADER_LLR = 8.0  # of the pilots and the header together
SHORTLIST_LENGTH = 16
MAX_CANDIDATE_COUNT = 2
NEWTON_STEP_COUNT = 4
# No frame decodes at this multiple of its `max_rms_error`. A candidate is not decoded if its known bits
# correlate worse than at that error, by more than this many standard errors.
UNDECODABLE_ERROR_FACTOR = 1.15
REJECTION_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class LdpcFrameFormat:
    """A frame size and a code rate. The frame is split into LDPC blocks of equal size."""

    size_bytes: int
    rate_twelfths: int

    @classmethod
    def from_ciphertext_length(cls, ciphertext_bytes: int, rate_twelfths: int) -> "LdpcFrameFormat":
        """Return the smallest format at `rate_twelfths` that holds `ciphertext_bytes`."""
        size_index = bisect_left(FRAME_SIZES, ciphertext_bytes + len(END_MARKER))
        return cls(FRAME_SIZES[size_index], rate_twelfths)

    @property
    def max_rms_error(self) -> float:
        """The tolerated RMS error in steps. Longer blocks come closer to the channel capacity."""
        return MAX_RMS_ERROR_BY_RATE[self.rate_twelfths] * (1 + 0.022 * math.log(self._block_bytes / 270))

    @cached_property
    def value_count(self) -> int:
        return HEADER_END + self._block_count * self._codeword_length

    @property
    def known_bits(self) -> BitArray:
        """The pilots, which are zeros, followed by this format's header."""
        header_signs = _get_header_signs()[_list_formats().index(self)]
        return np.pad(header_signs < 0, (TOTAL_PILOT_COUNT, 0)).astype(np.uint8)

    @property
    def min_correlation(self) -> float:
        """The correlation of the known bits below which the frame is too noisy to decode."""
        rms_error = UNDECODABLE_ERROR_FACTOR * self.max_rms_error
        correlation = math.exp(-2 * math.pi**2 * rms_error**2)
        standard_error = (1 - correlation**2) / math.sqrt(2 * HEADER_END)
        return correlation - REJECTION_STANDARD_ERRORS * standard_error

    def encode_bits(self, ciphertext: bytes) -> BitArray:
        """Return the `value_count` bits of the frame that holds `ciphertext`."""
        block_bytes = self._block_bytes
        padded = (ciphertext + END_MARKER).ljust(self._block_count * block_bytes, b"\0")
        blocks = [padded[start : start + block_bytes] for start in range(0, len(padded), block_bytes)]
        codewords = LdpcCode(block_bytes).encode_blocks(blocks, self._codeword_length)
        return np.concatenate([self.known_bits, codewords.ravel()])

    def decode_llrs(self, llrs: FloatArray) -> bytes | None:
        """Return the ciphertext from the `llrs` of the frame's values, or None if any block fails."""
        block_llrs = llrs[HEADER_END : self.value_count].reshape(self._block_count, -1)
        code = LdpcCode(self._block_bytes)
        # Most candidates are false, and one block suffices to reject them.
        blocks = code.decode_blocks(block_llrs[:1])
        if blocks[0]:
            blocks += code.decode_blocks(block_llrs[1:])
        if None in blocks:
            return None
        return b"".join(filter(None, blocks)).rstrip(b"\0").removesuffix(END_MARKER)

    @property
    def _block_count(self) -> int:
        return math.ceil(self.size_bytes / MAX_BLOCK_BYTES)

    @property
    def _block_bytes(self) -> int:
        return math.ceil(self.size_bytes / self._block_count)

    @property
    def _codeword_length(self) -> int:
        return math.ceil(12 * 8 * (self._block_bytes + CRC_BYTES) / self.rate_twelfths)


def get_max_ciphertext_bytes(value_count: int) -> int:
    """Return the longest ciphertext that fits in `value_count` values at the highest code rate."""
    max_rate = max(MAX_RMS_ERROR_BY_RATE)
    fitting_size_count = bisect_left(
        FRAME_SIZES, value_count + 1, key=lambda size_bytes: LdpcFrameFormat(size_bytes, max_rate).value_count
    )
    if fitting_size_count == 0:
        return 0
    return FRAME_SIZES[fitting_size_count - 1] - len(END_MARKER)


def find_candidates(
    lattice: DitheredLattice,
    filtered_values: FloatArray,
    gain_candidates: tuple[FloatArray, FloatArray],
    max_value_count: int,
) -> list[tuple[FloatArray, LdpcFrameFormat]]:
    """Return the gain pairs under which the remaining pilots and a header match, the likeliest first.

    `gain_candidates` is the result of `DitheredLattice.search_gain_candidates`. Each pair is returned with
    the format that its header identifies, which has at most `max_value_count` values.
    """
    gain_pairs, pilot_llrs = gain_candidates
    pilot_positions = gain_pairs @ filtered_values[:2, PILOT_COUNT:TOTAL_PILOT_COUNT]
    pilot_cosines = np.cos(lattice.compute_angles(pilot_positions, PILOT_COUNT))
    pilot_llrs = pilot_llrs + (LLR_SLOPE * pilot_cosines - LLR_OFFSET).sum(1)
    if pilot_llrs.max() < MIN_PILOT_LLR:
        return []

    shortlist = np.argsort(-pilot_llrs)[:SHORTLIST_LENGTH]
    header_positions = gain_pairs[shortlist] @ filtered_values[:2, TOTAL_PILOT_COUNT:HEADER_END]
    header_cosines = np.cos(lattice.compute_angles(header_positions, TOTAL_PILOT_COUNT))
    header_llrs = LLR_SLOPE * header_cosines @ _get_header_signs().T - LLR_OFFSET * header_cosines.shape[1]
    total_llrs = pilot_llrs[shortlist] + header_llrs.max(1)

    candidates = []
    for index in np.argsort(-total_llrs)[:MAX_CANDIDATE_COUNT]:
        frame_format = _list_formats()[header_llrs[index].argmax()]
        if total_llrs[index] > MIN_HEADER_LLR and frame_format.value_count <= max_value_count:
            candidates.append((gain_pairs[shortlist[index]], frame_format))
    return candidates


def decode_frame(
    lattice: DitheredLattice,
    filtered_values: FloatArray,
    initial_positions: FloatArray,
    frame_format: LdpcFrameFormat,
) -> tuple[bytes, FloatArray] | None:
    """Return the ciphertext and the refined lattice positions, or None if decoding fails."""
    positions, pilot_correlation = _refine_positions(
        lattice, filtered_values, initial_positions, frame_format
    )
    if pilot_correlation < frame_format.min_correlation:
        return None
    # The correlation of a wrapped normal error is exp(−2π² variance).
    variance = -np.log(min(pilot_correlation, 0.8)) / (2 * np.pi**2)
    angles = lattice.compute_angles(positions[: frame_format.value_count])
    distances_to_zero = np.abs((angles / TWO_PI + 0.5) % 1 - 0.5)
    zero_log_likelihoods, one_log_likelihoods = (
        np.logaddexp(-np.square(distances) / (2 * variance), -np.square(1 - distances) / (2 * variance))
        for distances in (distances_to_zero, 0.5 - distances_to_zero)
    )
    ciphertext = frame_format.decode_llrs(zero_log_likelihoods - one_log_likelihoods)
    if ciphertext is None:
        return None
    return ciphertext, positions


def _refine_positions(
    lattice: DitheredLattice,
    filtered_values: FloatArray,
    positions: FloatArray,
    frame_format: LdpcFrameFormat,
) -> tuple[FloatArray, float]:
    """Fit `positions` to the lattice by Newton's method. Also return their correlation with the known bits.

    The correct positions are an unknown linear combination of the rows of `filtered_values`. The first step
    uses only the known bits. Later steps use every value, since each lies near some lattice point.
    """
    basis = filtered_values[:, : frame_format.value_count]
    known_signs = 1 - 2.0 * frame_format.known_bits
    for step_index in range(NEWTON_STEP_COUNT):
        angles = lattice.compute_angles(positions[: frame_format.value_count])
        known_angles, data_angles = np.split(angles, [HEADER_END])
        correlation = float(np.clip(np.cos(known_angles) @ known_signs / HEADER_END, 0.3, 0.9))
        # Doubling an angle removes its unknown bit, and raises the correlation to the fourth power.
        doubled_correlation = correlation**4 if step_index else 0.0
        gradients = np.concatenate(
            [
                correlation * known_signs * np.sin(known_angles),
                2 * doubled_correlation * np.sin(2 * data_angles),
            ]
        )
        curvatures = np.repeat([correlation**2, 4 * doubled_correlation**2], [HEADER_END, len(data_angles)])
        newton_step = np.linalg.lstsq((basis * curvatures) @ basis.T, basis @ gradients)[0]
        positions = positions - (newton_step / TWO_PI).astype(np.float32) @ filtered_values
    return positions, correlation


@cache
def _list_formats() -> list[LdpcFrameFormat]:
    return [LdpcFrameFormat(size, rate) for size in FRAME_SIZES for rate in MAX_RMS_ERROR_BY_RATE]


@cache
def _get_header_signs() -> FloatArray:
    """Return the header of each of `_list_formats()` as a row of ±1."""
    header_length = HEADER_END - TOTAL_PILOT_COUNT
    stream = KeyedStream(bytes(32), "jpeg level 2 headers")
    return stream.draw_signs(len(_list_formats()) * header_length).reshape(-1, header_length)
