"""Detecting signatures in a stream of frames."""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from stegacli.coding import lattice
from stegacli.coding.lattice import PhasorArray
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import MIN_SIGNATURE_SIDE_PIXELS, SIGNATURE_GRID_SHAPE
from stegacli.coding.splines import BoundingBox, get_full_box, project_onto_cells
from stegacli.crypto.keys import Key
from stegacli.media.image.image_io import composite_on_white
from stegacli.media.video.planes import (
    LUMA_HYPOTHESES,
    Frame,
    YuvFrame,
    convert_to_full_range_ycbcr,
    get_frame_size,
)
from stegacli.schemes.video.text_watermark.code import SignatureCode
from stegacli.schemes.video.text_watermark.letterbox import find_active_area, list_shifted_boxes, round_box

WINDOW_SECONDS = 2.0
MAX_WINDOW_FRAMES = 240
DECODE_INTERVAL_SECONDS = 0.5
MAX_GAP_SECONDS = 0.5  # Signed frames that are no further apart belong to one span.
# A decoding attempt tries this many hypotheses, among those that score above MIN_CANDIDATE_SCORE.
MAX_CANDIDATES = 3
MIN_CANDIDATE_SCORE = 2.0
# These leading values may be identical for two texts, so they are excluded when a frame is matched to a text.
COMMON_PREFIX_VALUES = lattice.PILOT_COUNT + 2 * lattice.LENGTH_BITS + 32
MIN_FRAME_Z_SCORE = 6  # A frame counts as signed from this many standard deviations above chance.
EPSILON = 1e-9


@dataclass(frozen=True)
class SignatureSpan:
    """An interval of a video, in seconds, whose frames are signed with `text`."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class _FrameObservation:
    start_seconds: float
    end_seconds: float
    phasors: PhasorArray  # (hypotheses, values)


class SignatureDetector:
    """Detects the signatures of one key.

    Phasors are summed over a sliding window of frames and decoded. Once a text is decrypted, each frame that
    leaves the window is correlated with that text, which gives the spans. A hypothesis is a combination of
    active area and luma conversion.
    """

    def __init__(self, key: Key) -> None:
        self.key = key
        self._code = SignatureCode(key)
        self._window: deque[_FrameObservation] = deque()
        self._last_attempt_seconds = 0.0
        self._signs_by_text: dict[str, FloatArray] = {}  # The coded bits of each decrypted text, as ±1.
        self._spans: list[SignatureSpan] = []

    @property
    def texts(self) -> list[str]:
        """The texts that have been decrypted so far, in order."""
        return list(self._signs_by_text)

    def process_frame(self, frame: Frame, start_seconds: float, end_seconds: float) -> None:
        """Add the next frame, which is displayed from `start_seconds` to `end_seconds`."""
        if min(get_frame_size(frame)) < MIN_SIGNATURE_SIDE_PIXELS / 2:
            return
        opaque_frame = frame if isinstance(frame, YuvFrame) else composite_on_white(frame)
        phasors = self._measure_phasors(opaque_frame)
        self._window.append(_FrameObservation(start_seconds, end_seconds, phasors))

        is_attempt_due = end_seconds >= self._last_attempt_seconds + DECODE_INTERVAL_SECONDS
        if is_attempt_due or len(self._window) == 1:
            self._last_attempt_seconds = end_seconds
            self._decode_window()
        while self._is_window_overfull(end_seconds):
            self._update_spans(self._window.popleft())

    def finalize_spans(self) -> list[SignatureSpan]:
        """Flush the window and return all spans. Call this after the last frame."""
        self._decode_window()
        while self._window:
            self._update_spans(self._window.popleft())
        return self._spans

    def _is_window_overfull(self, end_seconds: float) -> bool:
        if not self._window:
            return False
        duration_seconds = end_seconds - self._window[0].start_seconds
        return duration_seconds > WINDOW_SECONDS or len(self._window) > MAX_WINDOW_FRAMES

    def _measure_phasors(self, frame: Frame) -> PhasorArray:
        """Return the lattice phasors of `frame`: (hypotheses, values)."""
        planes = convert_to_full_range_ycbcr(frame)
        luma = planes[0]
        active_area = find_active_area(luma)

        @cache
        def measure_positions(plane_index: int, box: BoundingBox) -> FloatArray:
            plane = planes[plane_index]
            scale_x = plane.shape[1] / luma.shape[1]
            scale_y = plane.shape[0] / luma.shape[0]
            left, top, right, bottom = box
            plane_box = left * scale_x, top * scale_y, right * scale_x, bottom * scale_y
            return self._code.project_cells(project_onto_cells(plane, plane_box, SIGNATURE_GRID_SHAPE))

        positions = []
        for box in (get_full_box(luma), round_box(active_area), active_area):
            plane_positions = np.stack([measure_positions(plane_index, box) for plane_index in range(3)])
            positions.append(LUMA_HYPOTHESES @ plane_positions)
        for box in list_shifted_boxes(active_area, luma):
            positions.append(measure_positions(0, box)[None])
        return self._code.lattice.compute_phasors(np.concatenate(positions))

    def _decode_window(self) -> None:
        """Decode the whole window, then its last quarter, where unsigned frames mask a short excerpt less."""
        if not self._window:
            return
        for start_index in sorted({0, 3 * len(self._window) // 4}):
            observations = islice(self._window, start_index, None)
            self._decode_frames(np.stack([observation.phasors for observation in observations]))

    def _decode_frames(self, phasors: PhasorArray) -> None:
        """Try the best hypotheses in `phasors`, (frames, hypotheses, values), unless a known text matches."""
        phasor_sums = phasors.sum(0)
        for signs in self._signs_by_text.values():
            if _compute_z_score(phasor_sums.real, signs) > 2 * MIN_FRAME_Z_SCORE:
                return
        for hypothesis_index in _select_hypotheses(phasor_sums):
            if self._try_decode_text(phasor_sums[hypothesis_index]):
                return
            if self._try_decode_text(_compute_weighted_sum(phasors[:, hypothesis_index])):
                return

    def _try_decode_text(self, phasor_sum: PhasorArray) -> bool:
        """Decode and decrypt `phasor_sum`. Record the text, if there is one, and return whether there is."""
        # The phasor of a lattice point is real, so the imaginary parts measure the noise in each tile.
        noise_power = self._code.average_by_tile(np.square(phasor_sum.imag))
        soft_bits = phasor_sum.real / np.sqrt(noise_power + 0.1 * noise_power.mean() + EPSILON)
        ciphertext = lattice.decode_message(soft_bits)
        if not ciphertext:
            return False
        text = self._code.decrypt_text(ciphertext)
        if text is None:
            return False
        self._signs_by_text[text] = 1 - 2 * lattice.encode_message(ciphertext).astype(np.float32)
        return True

    def _update_spans(self, observation: _FrameObservation) -> None:
        """Extend or start a span for each known text that `observation` matches."""
        for text, signs in self._signs_by_text.items():
            if _compute_z_score(observation.phasors.real, signs) < MIN_FRAME_Z_SCORE:
                continue
            last_span = self._spans[-1] if self._spans else None
            if (
                last_span
                and last_span.text == text
                and observation.start_seconds <= last_span.end + MAX_GAP_SECONDS
            ):
                self._spans[-1] = SignatureSpan(text, last_span.start, observation.end_seconds)
            else:
                self._spans.append(SignatureSpan(text, observation.start_seconds, observation.end_seconds))


def _select_hypotheses(phasor_sums: PhasorArray) -> NDArray[np.intp]:
    """Return the indices of the rows of `phasor_sums` that are worth decoding, best first."""
    # The two z-scores measure how near the pilots are to bit 0, and how near all values are to either bit.
    pilot_scores = _compute_row_z_scores(phasor_sums[:, : lattice.PILOT_COUNT].real)
    lattice_scores = _compute_row_z_scores(np.square(phasor_sums).real)
    # Equal boxes give equal scores, and need only one attempt.
    ascending_scores, hypothesis_indices = np.unique(pilot_scores + lattice_scores, return_index=True)
    return hypothesis_indices[ascending_scores > MIN_CANDIDATE_SCORE][::-1][:MAX_CANDIDATES]


def _compute_row_z_scores(samples: FloatArray) -> FloatArray:
    """Return the sum of each row of `samples`, in standard deviations of a sum with random signs."""
    z_scores: FloatArray = samples.sum(1) / (np.linalg.norm(samples, axis=1) + EPSILON)
    return z_scores


def _compute_weighted_sum(phasors: PhasorArray) -> PhasorArray:
    """Sum `phasors`, (frames, values), weighting each frame by its correlation with the other frames.

    A codec preserves the mark far better in some frames than in others.
    """
    soft_bits = phasors.real
    correlations = (soft_bits * (soft_bits.sum(0) - soft_bits)).mean(1).clip(0)
    return np.square(correlations) @ phasors


def _compute_z_score(soft_bits: FloatArray, signs: FloatArray) -> float:
    """Return the z-score of the correlation with `signs` for the best row (hypothesis) of `soft_bits`."""
    distinctive_bits = soft_bits[:, COMMON_PREFIX_VALUES : len(signs)]
    correlations = distinctive_bits @ signs[COMMON_PREFIX_VALUES:]
    return float((correlations / (np.linalg.norm(distinctive_bits, axis=1) + EPSILON)).max())
