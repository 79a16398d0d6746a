"""Extracting files from a stream of frames. Decoding stops as soon as the payload is complete."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stegacli.coding.erasure import ErasureCode
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.errors import InputError, NothingFoundError
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.planes import YuvFrame
from stegacli.media.video.video import Video
from stegacli.progress import Progress
from stegacli.schemes.attachments import bundle
from stegacli.schemes.video.data_qim.layout import (
    BASE_VALUE_COUNT,
    CIPHER,
    CODED_HEADER_BITS,
    HEADER_CELL_COUNTS,
    MAX_STRIPE_FRAMES,
    SEQUENCE_LENGTH,
    SYMBOL_INDEX_BYTES,
    KeyedDither,
    StripeHeader,
    StripeLayout,
    get_header_bit_indices,
    get_header_value_indices,
    get_pilot_indices,
)
from stegacli.schemes.video.data_qim.llr import (
    LlrEstimator,
    compute_lattice_cosines,
    estimate_total_information,
)
from stegacli.schemes.video.data_qim.synchronization import SynchronizationResult
from stegacli.schemes.video.data_qim.tracking import SequenceCorrelator, SequenceTracker

# Thresholds on the received information, as a multiple of the message bits of a stripe.
FIRST_ATTEMPT_THRESHOLD = 1.1
FINAL_ATTEMPT_THRESHOLD = 0.7  # At the end of a stripe or of the video.
# After a failed decoding attempt, the next one waits until the input has grown by this factor.
RETRY_FACTOR = 1.2
# An attempt starts with this many codewords. If all of them fail, the others would fail too.
PROBE_CODEWORD_COUNT = 2


def extract_files(
    video: Video, synchronization: SynchronizationResult, progress: Progress
) -> bundle.ExtractedAttachments:
    """Return the files of the mark that `synchronization` describes, or raise NothingFoundError."""
    header = extract_header(video, synchronization)
    if header is None:
        raise _create_incomplete_error(video, synchronization, 0.0)
    decoder = _StripeDecoder(StripeLayout(header), synchronization)
    frames = progress.track("Reading files", _decode_planes(video), video.metadata.frame_count)
    ciphertext = decoder.decode_frames(frames)
    progress.update("Reading files", 1)
    dither = synchronization.dither
    packed_files = CIPHER.decrypt(dither.secret, ciphertext) if ciphertext else None
    if not packed_files:
        raise _create_incomplete_error(video, synchronization, decoder.received_fraction)
    return bundle.ExtractedAttachments(bundle.unpack_files(packed_files), dither.key)


def extract_header(video: Video, synchronization: SynchronizationResult) -> StripeHeader | None:
    """Return the header of the mark that `synchronization` describes, or None if it cannot be decoded.

    The header's cell count is not known in advance, so LLRs are accumulated for each possible count.
    """
    header_llrs = {cell_count: np.zeros(CODED_HEADER_BITS, np.float32) for cell_count in HEADER_CELL_COUNTS}
    tracker = SequenceTracker(SEQUENCE_LENGTH)
    estimator = LlrEstimator(BASE_VALUE_COUNT)
    pilot_indices = get_pilot_indices(BASE_VALUE_COUNT)
    tracked_frame_count = 0
    next_attempt_frame_count = 0.0
    for frame in _decode_planes(video):
        positions = synchronization.measure_positions(frame, BASE_VALUE_COUNT)
        tracker.update_state(synchronization.pilot_correlator.compute_likelihoods(positions))
        sequence_index = tracker.get_likeliest_state()
        if sequence_index is None:
            continue
        cosines = compute_lattice_cosines(positions, synchronization.dither.base_offsets[sequence_index])
        frame_llrs = estimator.estimate_llrs(positions, cosines, float(cosines[pilot_indices].mean()))
        for cell_count, llrs in header_llrs.items():
            bit_indices = get_header_bit_indices(sequence_index, cell_count)
            llrs[bit_indices] += frame_llrs[get_header_value_indices(cell_count)]

        tracked_frame_count += 1
        if tracked_frame_count >= next_attempt_frame_count:
            next_attempt_frame_count = RETRY_FACTOR * tracked_frame_count + 1
            if header := _decode_header(video, synchronization, header_llrs):
                return header
    return _decode_header(video, synchronization, header_llrs)


def _decode_header(
    video: Video, synchronization: SynchronizationResult, header_llrs: dict[int, FloatArray]
) -> StripeHeader | None:
    """Try each entry of `header_llrs`, which maps a cell count to the LLRs of the coded header."""
    for cell_count, llrs in header_llrs.items():
        header = StripeHeader.from_llrs(llrs)
        if header is None or header.header_cell_count != cell_count:
            continue
        if not header.is_valid or header.patch_count > synchronization.grid.patch_count:
            raise InputError(
                f"{video.source}: carries files with an invalid or unsupported header "
                f"(format version {header.version})",
                "A newer stegacli may read it.",
            )
        return header
    return None


def _decode_planes(video: Video) -> Iterator[YuvFrame]:
    converter = ColorConverter()
    return (converter.ensure_yuv(timed_frame.frame) for timed_frame in video.read_timed_frames("planes"))


def _create_incomplete_error(
    video: Video, synchronization: SynchronizationResult, received_fraction: float
) -> NothingFoundError:
    if synchronization.grid.level == "none":
        hint = "They were written with --survive none, so only an exact copy of the output has them."
    else:
        hint = "This copy is too short, or too much compressed or edited. Ask for a better one."
    return NothingFoundError(
        f"{video.source}: carries files, but only about {min(received_fraction, 0.99):.0%} "
        "of the required data was recovered",
        hint,
    )


@dataclass(frozen=True)
class _FrameContribution:
    """What one frame has added to the LLRs of the current stripe."""

    sequence_index: int
    llrs: FloatArray
    information_bits: float


class _StripeDecoder:
    """Accumulates LLRs for one stripe at a time, and passes its decoded codewords to the erasure code."""

    def __init__(self, layout: StripeLayout, synchronization: SynchronizationResult) -> None:
        header = layout.header
        self._layout = layout
        self._synchronization = synchronization
        self._erasure_code = ErasureCode(header.ciphertext_bytes, header.symbol_bytes)
        self._estimator = LlrEstimator(header.value_count)
        self._correlator = _create_known_bit_correlator(layout, synchronization.dither)
        self._tracker = SequenceTracker(len(layout.sequence_indices))
        self._start_stripe(0)

    def _start_stripe(self, stripe_parity: int) -> None:
        codeword_count = self._layout.header.codeword_count
        self._stripe_parity = stripe_parity
        self._llrs = np.zeros((codeword_count, self._layout.codeword_bits), np.float32)
        self._is_pending = np.ones(codeword_count, bool)
        self._information_ratio = 0.0  # The received information, divided by the stripe's message bits.
        self._next_attempt_threshold = FIRST_ATTEMPT_THRESHOLD
        self._last_contribution: _FrameContribution | None = None

    @property
    def received_fraction(self) -> float:
        """The estimated fraction of the required data that has been received."""
        if self._layout.header.is_single_stripe:
            return self._information_ratio / FIRST_ATTEMPT_THRESHOLD
        return self._erasure_code.received_fraction

    def decode_frames(self, frames: Iterable[YuvFrame]) -> bytes | None:
        """Consume `frames` until the ciphertext is complete, and return it. Return None if they run out."""
        for frame in frames:
            positions = self._synchronization.measure_positions(frame, self._layout.header.value_count)
            self._tracker.update_state(self._correlator.compute_likelihoods(positions))
            state = self._tracker.get_likeliest_state()
            if state is None:
                continue
            self._process_frame(int(self._layout.sequence_indices[state]), positions)
            ciphertext = self._erasure_code.get_decoded_data()
            if ciphertext is not None:
                return ciphertext
        self._finish_stripe()
        return self._erasure_code.get_decoded_data()

    def _process_frame(self, sequence_index: int, positions: FloatArray) -> None:
        stripe_parity = sequence_index // MAX_STRIPE_FRAMES
        if stripe_parity != self._stripe_parity and not self._layout.header.is_single_stripe:
            self._finish_stripe()
            self._start_stripe(stripe_parity)
        if not self._is_pending.any():
            return
        self._accumulate_llrs(sequence_index, self._estimate_data_llrs(sequence_index, positions))
        if self._information_ratio >= self._next_attempt_threshold:
            self._decode_codewords(stop_early=True)
            self._next_attempt_threshold = RETRY_FACTOR * self._information_ratio

    def _finish_stripe(self) -> None:
        if self._information_ratio >= FINAL_ATTEMPT_THRESHOLD:
            self._decode_codewords(stop_early=False)

    def _estimate_data_llrs(self, sequence_index: int, positions: FloatArray) -> FloatArray:
        layout = self._layout
        dither_offsets = self._synchronization.dither.get_offsets(sequence_index, layout.header.value_count)
        cosines = compute_lattice_cosines(positions, dither_offsets)
        known_signs = 1 - 2.0 * layout.get_known_bits(sequence_index)
        pilot_correlation = float((cosines[layout.known_indices] * known_signs).mean())
        return self._estimator.estimate_llrs(positions, cosines, pilot_correlation)[layout.data_indices]

    def _accumulate_llrs(self, sequence_index: int, llrs: FloatArray) -> None:
        """Add a frame's `llrs` to the stripe. Of repeated frames, only the most informative one counts."""
        layout = self._layout
        replaced = self._last_contribution
        if replaced is None or replaced.sequence_index != sequence_index:
            replaced = _FrameContribution(sequence_index, np.zeros_like(llrs), 0)
        information_bits = estimate_total_information(llrs)
        if information_bits > replaced.information_bits:
            np.add.at(self._llrs.ravel(), layout.get_bit_indices(sequence_index), llrs - replaced.llrs)
            message_bits = layout.header.codeword_count * layout.block_code.message_bits
            self._information_ratio += (information_bits - replaced.information_bits) / message_bits
            self._last_contribution = _FrameContribution(sequence_index, llrs, information_bits)

    def _decode_codewords(self, stop_early: bool) -> None:
        """Try the pending codewords. With `stop_early`, give up if none of the first few decodes."""
        pending_indices = np.flatnonzero(self._is_pending)
        for batch_indices in np.split(pending_indices, [PROBE_CODEWORD_COUNT]):
            blocks = self._layout.block_code.decode_blocks(self._llrs[batch_indices])
            for codeword_index, block in zip(batch_indices, blocks, strict=True):
                if block is not None:
                    symbol_index = int.from_bytes(block[:SYMBOL_INDEX_BYTES])
                    self._erasure_code.receive_symbol(symbol_index, block[SYMBOL_INDEX_BYTES:])
                    self._is_pending[codeword_index] = False
            if stop_early and self._is_pending[batch_indices].all():
                break


def _create_known_bit_correlator(layout: StripeLayout, dither: KeyedDither) -> SequenceCorrelator:
    """Return a correlator for the base patches that uses the header bits as well as the pilots."""
    value_indices = layout.known_indices[layout.known_indices < BASE_VALUE_COUNT]
    expected_offsets = []
    for sequence_index in layout.sequence_indices.tolist():
        known_bits = layout.get_known_bits(sequence_index)[: len(value_indices)]
        expected_offsets.append(dither.base_offsets[sequence_index, value_indices] + known_bits / 2)
    return SequenceCorrelator(value_indices, np.array(expected_offsets, np.float32))
