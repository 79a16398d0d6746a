"""Blind synchronization: finding the key, grid and lattice step of a mark in a copy of unknown size."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.keys import ATTACHMENTS_KEY_PURPOSE, Key
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.planes import LUMA_BLACK_LEVEL, LUMA_HYPOTHESES, Frame, YuvFrame
from stegacli.media.video.video import Video
from stegacli.schemes.video.data_qim.grid import (
    LATTICE_STEPS,
    UPLOAD_CELL_COUNTS,
    PatchGrid,
    list_candidate_grids,
)
from stegacli.schemes.video.data_qim.layout import BASE_VALUE_COUNT, SEQUENCE_LENGTH, KeyedDither
from stegacli.schemes.video.data_qim.tracking import SequenceCorrelator, SequenceTracker
from stegacli.schemes.video.data_qim.trial_encoding import count_frames_per_message

EXCERPT_COUNT = 3
FRAMES_PER_EXCERPT = 10
# Only a part of a video may be marked, so a cheaper test probes a few messages at this interval.
PROBE_INTERVAL_SECONDS = 1
MESSAGES_PER_PROBE = 6
MIN_PROBE_Z_SCORE = 5.8  # An unmarked probe reaches this about once in a thousand times.
PROBE_CELL_PIXELS = 3  # Frames are downscaled to this for the finest grid of the level `upload`.
# The log-likelihood ratio at which a hypothesis is accepted. A search tests about a thousand hypotheses.
MIN_EVIDENCE = 20
# If no excerpt is conclusive, the best hypotheses get a sequential test over more frames.
MAX_CANDIDATES = 3
MIN_CANDIDATE_EVIDENCE = 5
MAX_CONFIRMATION_MESSAGES = 100
# In a gray frame several luma conversions give the same values, and the first is the most probable.
ALTERNATIVE_CONVERSION_WEIGHT = 0.8
NEUTRAL_CHROMA_LEVEL = 128


@dataclass(frozen=True)
class SynchronizationResult:
    """The parameters with which a mark's lattice positions can be measured in a copy."""

    dither: KeyedDither
    pilot_correlator: SequenceCorrelator
    grid: PatchGrid
    step: float
    conversion_index: int  # The row of LUMA_HYPOTHESES that restores the luma as it was embedded.

    def measure_positions(self, frame: YuvFrame, value_count: int) -> FloatArray:
        """Return the first `value_count` values of `frame`, in lattice steps."""
        conversions = LUMA_HYPOTHESES[self.conversion_index : self.conversion_index + 1]
        planes = _select_planes(frame, conversions)
        return _measure_values(planes, self.grid, conversions, value_count)[0] / np.float32(self.step)


class MarkSynchronizer:
    """Searches a stream of all frames of `video` for a mark with one of `keys` at `level`."""

    def __init__(self, video: Video, keys: Iterable[Key], level: str) -> None:
        self.result: SynchronizationResult | None = None
        self._video = video
        all_grids = list_candidate_grids(video.metadata.size, float(video.probe_playback().pixel_aspect))
        self._grids = [grid for grid in all_grids if grid.level == level]
        dithers = [KeyedDither(key) for key in keys if self._grids and key.opens(ATTACHMENTS_KEY_PURPOSE)]
        self._correlators = {dither: SequenceCorrelator.from_pilots(dither) for dither in dithers}
        self._frames_per_message = count_frames_per_message(video, level)
        excerpt_interval = max(FRAMES_PER_EXCERPT, video.metadata.frame_count // EXCERPT_COUNT)
        self._excerpt_starts = range(0, EXCERPT_COUNT * excerpt_interval, excerpt_interval)
        probe_length = MESSAGES_PER_PROBE * self._frames_per_message
        self._probe_offsets = range(0, probe_length, self._frames_per_message)
        self._probe_interval = max(probe_length, round(PROBE_INTERVAL_SECONDS * video.frame_rate))
        self._probe_z_scores: list[FloatArray] = []
        self._converter = ColorConverter()
        self._excerpt: _Excerpt | None = None
        self._total_evidence: dict[SynchronizationResult, float] = defaultdict(float)
        self._first_frame_indexes: dict[SynchronizationResult, int] = {}  # Of the first strong evidence.

    @property
    def has_hypotheses(self) -> bool:
        return bool(self._correlators)

    def needs_frame(self, frame_index: int) -> bool:
        is_in_excerpt = any(0 <= frame_index - start < FRAMES_PER_EXCERPT for start in self._excerpt_starts)
        return is_in_excerpt or frame_index % self._probe_interval in self._probe_offsets

    def process_frame(self, frame: Frame, frame_index: int) -> None:
        """Test a frame that `needs_frame` has selected. A conclusive test sets `result`."""
        if frame_index % self._probe_interval == 0:
            self._probe_z_scores = []
        if frame_index in self._excerpt_starts:
            self._start_excerpt(frame_index)
        if self._excerpt:
            self._extend_excerpt(self._excerpt, frame, frame_index)
        else:
            self._extend_probe(frame, frame_index)

    def finish_search(self) -> SynchronizationResult | None:
        """Return the parameters of the mark, or None.

        A weak mark needs more frames, so this may read some.
        """
        if self.result:
            return self.result
        self._end_excerpt()
        # The total serves only to rank the hypotheses, because the excerpts of a static scene are not
        # independent.
        evidence = self._total_evidence
        top_hypotheses = heapq.nlargest(MAX_CANDIDATES, evidence, key=evidence.__getitem__)
        candidates = [
            hypothesis for hypothesis in top_hypotheses if evidence[hypothesis] > MIN_CANDIDATE_EVIDENCE
        ]
        return self._confirm_candidates(candidates) if candidates else None

    def _extend_probe(self, frame: Frame, frame_index: int) -> None:
        """Sum the correlations along consecutive sequence indexes. A high sum nominates a candidate."""
        offset = frame_index % self._probe_interval
        positions = _measure_positions([self._downscale_luma(frame)], self._grids, LUMA_HYPOTHESES[:1])
        positions = positions.reshape(-1, BASE_VALUE_COUNT)
        z_scores = np.stack(
            [correlator.compute_z_scores(positions) for correlator in self._correlators.values()]
        )
        # By key, then by grid and step, then by the sequence index of the probe's first message.
        self._probe_z_scores.append(np.roll(z_scores, -(offset // self._frames_per_message), -1))
        if offset != self._probe_offsets[-1]:
            return
        probe_scores = np.sum(self._probe_z_scores, 0).max(-1) / len(self._probe_z_scores) ** 0.5
        steps = LATTICE_STEPS[self._grids[0].level]
        for key_index, variant_index in np.argwhere(probe_scores > MIN_PROBE_Z_SCORE).tolist():
            dither = list(self._correlators)[key_index]
            grid_index, step_index = divmod(variant_index, len(steps))
            hypothesis = SynchronizationResult(
                dither, self._correlators[dither], self._grids[grid_index], steps[step_index], 0
            )
            llr = float(probe_scores[key_index, variant_index]) ** 2 / 2 - math.log(SEQUENCE_LENGTH)
            self._add_evidence(hypothesis, llr, frame_index - offset)

    def _downscale_luma(self, frame: Frame) -> FloatArray:
        luma = self._converter.ensure_yuv(frame).luma
        scale = PROBE_CELL_PIXELS * max(UPLOAD_CELL_COUNTS) / min(luma.shape)
        if self._grids[0].level != "upload" or scale >= 1:
            return luma.astype(np.float32)
        size = round(scale * luma.shape[1]), round(scale * luma.shape[0])
        return np.asarray(cv2.resize(luma, size, interpolation=cv2.INTER_AREA), np.float32)

    def _add_evidence(self, hypothesis: SynchronizationResult, llr: float, frame_index: int) -> None:
        self._total_evidence[hypothesis] += llr
        if llr > MIN_CANDIDATE_EVIDENCE and hypothesis not in self._first_frame_indexes:
            self._first_frame_indexes[hypothesis] = frame_index

    def _start_excerpt(self, frame_index: int) -> None:
        self._end_excerpt()
        # A wrong luma conversion is rare and testing all of them dominates the cost, so it is done once.
        conversions = LUMA_HYPOTHESES if frame_index == 0 else LUMA_HYPOTHESES[:1]
        self._excerpt = _Excerpt(frame_index, self._grids, self._correlators, conversions)

    def _extend_excerpt(self, excerpt: "_Excerpt", frame: Frame, frame_index: int) -> None:
        offset = frame_index - excerpt.first_frame_index
        # One frame of each message is tested, because a repeated frame would lower the evidence.
        if offset % self._frames_per_message == 0:
            excerpt.add_frame(self._converter.ensure_yuv(frame))
        if conclusive := excerpt.list_hypotheses(MIN_EVIDENCE):
            self.result = max(conclusive, key=conclusive.__getitem__)
        elif offset + 1 >= FRAMES_PER_EXCERPT:
            self._end_excerpt()

    def _end_excerpt(self) -> None:
        if self._excerpt is None:
            return
        for hypothesis, llr in self._excerpt.list_hypotheses(0).items():
            self._add_evidence(hypothesis, llr, self._excerpt.first_frame_index)
        self._excerpt = None

    def _confirm_candidates(self, candidates: list[SynchronizationResult]) -> SynchronizationResult | None:
        """Run a sequential test from the first evidence for `candidates`.

        It ends early if there is no mark.
        """
        trackers = {candidate: SequenceTracker(SEQUENCE_LENGTH) for candidate in candidates}
        start = self._first_frame_indexes.get(candidates[0], 0)
        stride = self._frames_per_message
        frame_indexes = range(start, start + MAX_CONFIRMATION_MESSAGES * stride, stride)
        timed_frames = self._video.read_timed_frames("planes", frame_indexes.__contains__)
        for timed_frame in islice(timed_frames, len(frame_indexes)):
            frame = self._converter.ensure_yuv(timed_frame.frame)
            for candidate, tracker in trackers.items():
                positions = candidate.measure_positions(frame, BASE_VALUE_COUNT)
                tracker.update_state(
                    candidate.pilot_correlator.compute_likelihoods(positions), is_marked=False
                )
            best_candidate = max(trackers, key=lambda candidate: float(trackers[candidate].evidence))
            best_evidence = trackers[best_candidate].evidence
            if best_evidence > MIN_EVIDENCE:
                return best_candidate
            if best_evidence < -MIN_EVIDENCE:
                return None
        return None


class _Excerpt:
    """The log-likelihood ratio of every hypothesis over a run of frames."""

    def __init__(
        self,
        first_frame_index: int,
        grids: list[PatchGrid],
        correlators: dict[KeyedDither, SequenceCorrelator],
        conversions: FloatArray,
    ) -> None:
        self.first_frame_index = first_frame_index
        self._grids = grids
        self._correlators = correlators
        self._conversions = conversions
        self._steps = LATTICE_STEPS[grids[0].level]
        # One tracker for each key and grid has arrays that fit in the processor's cache.
        self._trackers = [[SequenceTracker(SEQUENCE_LENGTH, np.float32) for _ in grids] for _ in correlators]
        # By key, grid, conversion and step.
        self.evidence = np.zeros((len(correlators), len(grids), len(conversions), len(self._steps)))

    def add_frame(self, frame: YuvFrame) -> None:
        positions = _measure_positions(
            _select_planes(frame, self._conversions), self._grids, self._conversions
        )
        for key_index, correlator in enumerate(self._correlators.values()):
            for grid_index, tracker in enumerate(self._trackers[key_index]):
                grid_positions = positions[grid_index].reshape(-1, BASE_VALUE_COUNT)
                tracker.update_state(correlator.compute_likelihoods(grid_positions), is_marked=False)
                self.evidence[key_index, grid_index] = tracker.evidence.reshape(self.evidence.shape[2:])
        self.evidence[:, :, 1:] *= ALTERNATIVE_CONVERSION_WEIGHT

    def list_hypotheses(self, min_evidence: float) -> dict[SynchronizationResult, float]:
        """Return those with more than `min_evidence`, each with its evidence."""
        dithers = list(self._correlators)
        hypotheses = {}
        for index in np.argwhere(self.evidence > min_evidence).tolist():
            key_index, grid_index, conversion_index, step_index = index
            dither = dithers[key_index]
            hypothesis = SynchronizationResult(
                dither,
                self._correlators[dither],
                self._grids[grid_index],
                self._steps[step_index],
                conversion_index,
            )
            hypotheses[hypothesis] = float(self.evidence[tuple(index)])
        return hypotheses


def _measure_positions(
    planes: list[FloatArray], grids: list[PatchGrid], conversions: FloatArray
) -> FloatArray:
    """Return the base values in lattice steps: (grids, conversions, steps, values).

    `grids` have one level.
    """
    values = np.stack([_measure_values(planes, grid, conversions, BASE_VALUE_COUNT) for grid in grids])
    return values[:, :, None] / np.array(LATTICE_STEPS[grids[0].level], np.float32)[:, None]


def _select_planes(frame: YuvFrame, conversions: FloatArray) -> list[FloatArray]:
    """Return the planes of `frame` that `conversions` use, as float32."""
    uses_chroma = conversions[:, 1:].any()
    planes = [frame.luma, frame.cb, frame.cr] if uses_chroma else [frame.luma]
    return [plane.astype(np.float32) for plane in planes]


def _measure_values(
    planes: list[FloatArray], grid: PatchGrid, conversions: FloatArray, value_count: int
) -> FloatArray:
    """Return the values under each of `conversions`, in the embedder's luma levels: (conversions, values)."""
    plane_values = np.stack([grid.select_values(grid.measure_cells(plane), value_count) for plane in planes])
    zero_levels = np.array([LUMA_BLACK_LEVEL, NEUTRAL_CHROMA_LEVEL, NEUTRAL_CHROMA_LEVEL], np.float32)
    centered_values = plane_values - zero_levels[: len(planes), None]
    # Compressing or expanding the luma range also moves the black level.
    luma_gains = conversions[:, :1]
    black_levels = np.select(
        [luma_gains < 1, luma_gains > 1],
        [LUMA_BLACK_LEVEL + LUMA_BLACK_LEVEL * luma_gains, 0],
        LUMA_BLACK_LEVEL,
    )
    return conversions[:, : len(planes)] @ centered_values + black_levels.astype(np.float32)
