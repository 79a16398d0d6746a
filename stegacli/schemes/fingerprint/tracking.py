"""Spatial and temporal alignment of a suspect's frames with one reference. An image has a single frame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import cv2
import numpy as np

from stegacli.media.video.planes import Frame
from stegacli.schemes.fingerprint.planes import blur_plane, downsample_plane
from stegacli.schemes.fingerprint.reference import Reference
from stegacli.schemes.fingerprint.registration import (
    IDENTITY_HOMOGRAPHY,
    MIRROR_HOMOGRAPHY,
    Homography,
    ReferenceFrame,
    SuspectFrame,
    compute_edges,
    get_coarse_size,
)
from stegacli.schemes.fingerprint.scoring import CorrelationAccumulator, compute_whitened_residual

# A frame that follows the previous sample by less than this is skipped.
SAMPLE_PERIOD_SECONDS = 0.06
MIN_SIMILARITY = 0.5
# The radius of the search around a keyframe that the index has proposed.
SEARCH_RADIUS_SECONDS = 0.5
# The number of coarse matches from that search that are refined at the fine resolution.
MAX_REFINED_MATCHES = 3
# While tracking, the search radius is the time tolerance, plus the speed tolerance times the time step.
TIME_TOLERANCE_SECONDS = 0.13
SPEED_TOLERANCE = 0.3
# In a static scene, features carry little information about the time. So a wide search runs periodically.
WIDE_SEARCH_RADIUS_SECONDS = 4.0
WIDE_SEARCH_PERIOD_SAMPLES = 8
MIN_WIDE_SEARCH_GAIN = 0.01
# A similarity below this fraction of its moving average suggests that the frame has shifted.
REALIGNMENT_SIMILARITY_FRACTION = 0.8
MIN_REALIGNMENT_GAIN = 0.1
SIMILARITY_SMOOTHING_FACTOR = 0.2
# Every sample is scored at the start of an interval, and afterwards one in each sparse period.
DENSE_SAMPLING_SECONDS = 20
SPARSE_SAMPLE_PERIOD_SECONDS = 1.0
MAX_FEATURELESS_EDGE_POWER = 0.1
MIN_FEATURELESS_CORRELATION = 0.98
# The similarity that may be lost by choosing the frame at the suspect's own time.
SAME_TIME_TOLERANCE = 0.001
# Added to the similarity of an uncropped match. Most copies are uncropped, and ECC always finds a small gain.
FULL_FRAME_BONUS = 0.01


class SuspectSample(NamedTuple):
    suspect: SuspectFrame
    frame: Frame  # as decoded, for the contact sheet
    start: float  # in seconds
    end: float


@dataclass(frozen=True)
class FrameMatch:
    similarity: float
    frame_index: int  # in the reference
    homography: Homography


class ReferenceAligner:
    """Aligns suspect frames with `reference`, whose frames it caches at a fine and a coarse resolution."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

        @lru_cache(16)
        def get_fine_frame(frame_index: int) -> ReferenceFrame:
            return ReferenceFrame(downsample_plane(reference.get_luma(frame_index), reference.band.size))

        @lru_cache(600)
        def get_coarse_frame(frame_index: int) -> ReferenceFrame:
            coarse_size = get_coarse_size(reference.band.size)
            return ReferenceFrame(downsample_plane(reference.get_luma(frame_index), coarse_size))

        self.get_fine_frame = get_fine_frame
        self.get_coarse_frame = get_coarse_frame

    def find_frames_near(self, seconds: float, radius_seconds: float) -> range:
        """Return the indices of the frames within `radius_seconds` of `seconds`. The range is never empty."""
        time_range = [seconds - radius_seconds, seconds + radius_seconds]
        start_index, stop_index = np.searchsorted(self.reference.frame_times, time_range, "right")
        return range(max(0, start_index - 1), max(1, stop_index))

    def locate_frame(self, suspect: SuspectFrame, keyframe_index: int, homography: Homography) -> FrameMatch:
        """Return the best match for `suspect`, given an approximate `homography` to a nearby keyframe."""
        keyframe_seconds = self.reference.frame_times[keyframe_index]
        nearby_indices = self.find_frames_near(keyframe_seconds, SEARCH_RADIUS_SECONDS)
        keyframe_match = self.refine_affine_match(suspect, keyframe_index, homography)
        later_indices = range(keyframe_index + 1, nearby_indices.stop)
        earlier_indices = range(keyframe_index - 1, nearby_indices.start - 1, -1)
        coarse_matches = [
            keyframe_match,
            *self._propagate_match(suspect, keyframe_match, later_indices),
            *self._propagate_match(suspect, keyframe_match, earlier_indices),
        ]
        orientation = (
            IDENTITY_HOMOGRAPHY if np.linalg.det(keyframe_match.homography) > 0 else MIRROR_HOMOGRAPHY
        )
        full_frame_match = self.find_best_frame(suspect, orientation, nearby_indices)
        best_match = self._select_fine_match(suspect, full_frame_match, coarse_matches)

        wide_indices = self.find_frames_near(keyframe_seconds, WIDE_SEARCH_RADIUS_SECONDS)
        wide_match = self.find_best_frame(
            suspect, best_match.homography, [best_match.frame_index, *wide_indices]
        )
        if wide_match.frame_index == best_match.frame_index:
            return best_match
        return max(best_match, self.refine_match(suspect, wide_match), key=attrgetter("similarity"))

    def prefer_same_time(self, sample: SuspectSample, match: FrameMatch) -> FrameMatch:
        """Move `match` to the reference frame at the time of `sample`, if that frame matches as well.

        In a static scene all frames match equally, but their patterns differ. Most copies are untrimmed.
        """
        same_time_index = int(np.abs(self.reference.frame_times - sample.start).argmin())
        if same_time_index == match.frame_index:
            return match
        same_time_frame = self.get_fine_frame(same_time_index)
        matched_frame = self.get_fine_frame(match.frame_index)
        same_time_similarity = same_time_frame.compute_similarity(sample.suspect, match.homography)
        matched_similarity = matched_frame.compute_similarity(sample.suspect, match.homography)
        if same_time_similarity < matched_similarity - SAME_TIME_TOLERANCE:
            return match
        return replace(match, frame_index=same_time_index)

    def is_featureless_copy(self, suspect: SuspectFrame, homography: Homography) -> bool:
        """Return whether the reference is a featureless image, such as a sky, whose shading `suspect` has."""
        edge_power = np.square(self.get_fine_frame(0).edges).mean()
        if self.reference.is_video or edge_power > MAX_FEATURELESS_EDGE_POWER:
            return False
        warped_luma, _ = suspect.warp_to_reference(homography, get_coarse_size(self.reference.band.size))
        suspect_shading = blur_plane(warped_luma, 2).ravel()
        reference_shading = blur_plane(self.get_coarse_frame(0).luma, 2).ravel()
        return bool(np.corrcoef([suspect_shading, reference_shading])[0, 1] > MIN_FEATURELESS_CORRELATION)

    def refine_affine_match(
        self, suspect: SuspectFrame, frame_index: int, homography: Homography
    ) -> FrameMatch:
        """Refine `homography` with an affine correction, at the coarse resolution."""
        frame = self.get_coarse_frame(frame_index)
        similarity, homography = frame.refine_homography(suspect, homography, cv2.MOTION_AFFINE)
        return FrameMatch(similarity, frame_index, homography)

    def refine_match(self, suspect: SuspectFrame, match: FrameMatch) -> FrameMatch:
        """Refine `match` with a perspective correction, at the coarse and then at the fine resolution."""
        coarse_frame = self.get_coarse_frame(match.frame_index)
        fine_frame = self.get_fine_frame(match.frame_index)
        _, coarse_homography = coarse_frame.refine_homography(
            suspect, match.homography, cv2.MOTION_HOMOGRAPHY
        )
        homography = max(
            match.homography,
            coarse_homography,
            key=lambda candidate: fine_frame.compute_similarity(suspect, candidate),
        )
        similarity, homography = fine_frame.refine_homography(suspect, homography, cv2.MOTION_HOMOGRAPHY)
        return FrameMatch(similarity, match.frame_index, homography)

    def find_best_frame(
        self, suspect: SuspectFrame, homography: Homography, frame_indices: Iterable[int]
    ) -> FrameMatch:
        """Return the best coarse match among `frame_indices` under `homography`. The first wins a tie."""
        coarse_size = get_coarse_size(self.reference.band.size)
        warped_luma, visibility = suspect.warp_to_reference(homography, coarse_size)
        suspect_edges = compute_edges(warped_luma)
        matches = []
        for frame_index in frame_indices:
            similarity = self.get_coarse_frame(frame_index).correlate_edges(suspect_edges, visibility)
            matches.append(FrameMatch(similarity, frame_index, homography))
        return max(matches, key=lambda match: round(match.similarity, 3))

    def _propagate_match(
        self, suspect: SuspectFrame, initial_match: FrameMatch, frame_indices: range
    ) -> Iterator[FrameMatch]:
        """Yield a match for each of `frame_indices`, until the similarity falls to half its initial value.

        The camera may be moving, so each homography is extrapolated from the previous two.
        """
        homography = initial_match.homography
        previous_homography = homography
        for frame_index in frame_indices:
            predicted_homography = homography @ np.linalg.inv(previous_homography) @ homography
            match = self.refine_affine_match(suspect, frame_index, predicted_homography)
            yield match
            if match.similarity < 0.5 * initial_match.similarity:
                return
            previous_homography = homography
            homography = match.homography

    def _select_fine_match(
        self, suspect: SuspectFrame, full_frame_match: FrameMatch, coarse_matches: list[FrameMatch]
    ) -> FrameMatch:
        """Return the best match at the fine resolution: `full_frame_match`, or a refined coarse match."""
        fine_frame = self.get_fine_frame(full_frame_match.frame_index)
        full_frame_similarity = fine_frame.compute_similarity(suspect, full_frame_match.homography)
        fine_matches = [replace(full_frame_match, similarity=full_frame_similarity + FULL_FRAME_BONUS)]
        min_coarse_similarity = max(0.7 * MIN_SIMILARITY, full_frame_match.similarity + FULL_FRAME_BONUS / 4)
        for match in sorted(coarse_matches, key=lambda match: -match.similarity)[:MAX_REFINED_MATCHES]:
            if match.similarity > min_coarse_similarity:
                fine_matches.append(self.refine_match(suspect, match))
        return max(fine_matches, key=attrgetter("similarity"))


class MatchedInterval:
    """A run of suspect frames that show one reference, with their accumulated correlations."""

    def __init__(self, aligner: ReferenceAligner, sample: SuspectSample, match: FrameMatch) -> None:
        self.aligner = aligner
        self.initial_sample = sample
        self.initial_match = match
        self.correlations = CorrelationAccumulator(aligner.reference.band)
        self._first_sample = sample
        self._first_match = match
        self._last_sample = sample
        self._last_match = match
        self._average_similarity = match.similarity
        self._attempt_count = 0
        self._last_scored_seconds = sample.start
        self._accumulate_sample(sample, match)

    @property
    def suspect_time_range(self) -> tuple[float, float]:
        return self._first_sample.start, self._last_sample.end

    @property
    def reference_time_range(self) -> tuple[float, float]:
        frame_times = self.aligner.reference.frame_times
        start = float(frame_times[self._first_match.frame_index])
        last_frame_start = float(frame_times[self._last_match.frame_index])
        return start, last_frame_start + self._last_sample.end - self._last_sample.start

    def track_sample(self, sample: SuspectSample) -> bool:
        """Extend the interval by `sample`, which is just before or after it. Return whether it matches."""
        is_after_end = sample.start > self._last_sample.start
        if is_after_end:
            match = self._search_frames(sample, self._last_sample, self._last_match)
        else:
            match = self._search_frames(sample, self._first_sample, self._first_match)
        match = self._realign_if_shifted(sample, match)
        if match.similarity < MIN_SIMILARITY:
            return False

        self._average_similarity += SIMILARITY_SMOOTHING_FACTOR * (
            match.similarity - self._average_similarity
        )
        if is_after_end:
            self._last_sample = sample
            self._last_match = match
        else:
            self._first_sample = sample
            self._first_match = match
        is_in_dense_period = sample.start < self._first_sample.start + DENSE_SAMPLING_SECONDS
        if is_in_dense_period or sample.start > self._last_scored_seconds + SPARSE_SAMPLE_PERIOD_SECONDS:
            self._last_scored_seconds = sample.start
            self._accumulate_sample(sample, match)
        return True

    def _search_frames(
        self, sample: SuspectSample, adjacent_sample: SuspectSample, adjacent_match: FrameMatch
    ) -> FrameMatch:
        """Find the reference frame for `sample`, near the time that `adjacent_match` predicts."""
        frame_times = self.aligner.reference.frame_times
        step_seconds = sample.start - adjacent_sample.start
        expected_seconds = frame_times[adjacent_match.frame_index] + step_seconds
        radius_seconds = TIME_TOLERANCE_SECONDS + SPEED_TOLERANCE * abs(step_seconds)
        nearest_indices = sorted(
            self.aligner.find_frames_near(expected_seconds, radius_seconds),
            key=lambda frame_index: abs(frame_times[frame_index] - expected_seconds),
        )
        match = self.aligner.find_best_frame(sample.suspect, adjacent_match.homography, nearest_indices)

        self._attempt_count += 1
        is_in_dense_period = self._attempt_count * SAMPLE_PERIOD_SECONDS < DENSE_SAMPLING_SECONDS
        if is_in_dense_period and self._attempt_count % WIDE_SEARCH_PERIOD_SAMPLES == 0:
            wide_indices = self.aligner.find_frames_near(expected_seconds, WIDE_SEARCH_RADIUS_SECONDS)
            wide_match = self.aligner.find_best_frame(sample.suspect, adjacent_match.homography, wide_indices)
            if wide_match.similarity > match.similarity + MIN_WIDE_SEARCH_GAIN:
                return wide_match
        return match

    def _realign_if_shifted(self, sample: SuspectSample, match: FrameMatch) -> FrameMatch:
        """Estimate the homography again if the similarity of `match` has dropped, but not collapsed."""
        realignment_threshold = REALIGNMENT_SIMILARITY_FRACTION * self._average_similarity
        if MIN_SIMILARITY / 2 < match.similarity < realignment_threshold:
            shifted_match = self.aligner.refine_affine_match(
                sample.suspect, match.frame_index, match.homography
            )
            if shifted_match.similarity > match.similarity + MIN_REALIGNMENT_GAIN:
                return self.aligner.refine_match(sample.suspect, shifted_match)
        return match

    def _accumulate_sample(self, sample: SuspectSample, match: FrameMatch) -> None:
        reference = self.aligner.reference
        warped_luma, visibility = sample.suspect.warp_to_reference(match.homography, reference.band.size)
        reference_luma = self.aligner.get_fine_frame(match.frame_index).luma
        residual = compute_whitened_residual(warped_luma, visibility, reference_luma)
        self.correlations.add_residual(residual, reference.frame_times[match.frame_index])
