"""Fingerprint detection: finds the references that a suspect shows, and scores their receipts."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stegacli.media.image.image_io import composite_on_white
from stegacli.media.video.planes import Frame, YuvFrame
from stegacli.schemes.fingerprint.catalogue import ReceiptCatalogue
from stegacli.schemes.fingerprint.features import LocalFeatures, extract_features
from stegacli.schemes.fingerprint.planes import Plane, extract_luma, resize_plane
from stegacli.schemes.fingerprint.reference import DamagedReferenceError, Reference
from stegacli.schemes.fingerprint.registration import (
    IDENTITY_HOMOGRAPHY,
    MIRROR_HOMOGRAPHY,
    Homography,
    SuspectFrame,
    estimate_homography,
)
from stegacli.schemes.fingerprint.scoring import PatternScorer, compute_score_threshold
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.fingerprint.tracking import (
    MIN_SIMILARITY,
    SAMPLE_PERIOD_SECONDS,
    FrameMatch,
    MatchedInterval,
    ReferenceAligner,
    SuspectSample,
)

# A matched interval ends when no frame has matched for this long.
MAX_GAP_SECONDS = 1.0
# A new interval is extended backwards over at most this many samples.
RECENT_SAMPLE_COUNT = 25
# The time between index searches: while no reference is being tracked, and while one is.
SEARCH_PERIOD_SECONDS = 0.3
TRACKING_SEARCH_PERIOD_SECONDS = 3.0
SAME_SCENE_SEARCH_PERIOD_SECONDS = 1.5
SCENE_THUMBNAIL_SIZE = (4, 3)
MAX_SAME_SCENE_DIFFERENCE = 12  # the mean over the thumbnail, in levels
# The `max_side` and `max_feature_count` arguments of `extract_features`.
FULL_QUERY_LIMITS = (900, 3000)
QUICK_QUERY_LIMITS = (512, 800)
# A candidate needs this fraction of the best candidate's inliers, or else SUFFICIENT_INLIERS.
MIN_CANDIDATE_INLIER_FRACTION = 0.6
SUFFICIENT_INLIERS = 20
# The number of candidates for each reference: from feature matching, and in total with thumbnail matches.
MAX_FEATURE_CANDIDATES = 2
MAX_CANDIDATES = 3
MIN_SUSPECT_SIDE = 24
# Once the whole suspect has matched a receipt, an interval is listed if its score alone exceeds this.
MIN_INTERVAL_SCORE = 3


@dataclass(frozen=True)
class ReferenceMatch:
    """A reference that the suspect shows, with all receipts of that reference."""

    reference: Reference
    intervals: list[MatchedInterval]
    receipts: list[Receipt]

    @property
    def best_interval(self) -> MatchedInterval:
        return max(self.intervals, key=lambda interval: interval.initial_match.similarity)

    @property
    def similarity(self) -> float:
        return self.best_interval.initial_match.similarity

    @cached_property
    def scorer(self) -> PatternScorer:
        return PatternScorer(self.reference.band, (interval.correlations for interval in self.intervals))

    def find_marked_intervals(self, receipt: Receipt) -> list[MatchedInterval]:
        """Return the intervals that carry the pattern of `receipt`, or all if none does so by itself."""
        marked_intervals = []
        for interval in self.intervals:
            scorer = PatternScorer(self.reference.band, [interval.correlations])
            if scorer.compute_score(receipt.seed) > MIN_INTERVAL_SCORE:
                marked_intervals.append(interval)
        return marked_intervals or self.intervals


@dataclass(frozen=True)
class ReceiptMatch:
    """A receipt whose pattern scores at least the detection threshold."""

    reference_match: ReferenceMatch
    receipt: Receipt
    score: float


@dataclass(frozen=True)
class _AlignmentCandidate:
    """An approximate alignment of the suspect with a keyframe of the reference that has this `digest`."""

    digest: str
    frame_index: int
    homography: Homography
    inlier_count: int = 0


class FingerprintDetector:
    """Detects the patterns of `catalogue` in a suspect, whose frames must be added in order.

    With `is_quick`, it extracts fewer features from each frame, which suits a video. The reference with
    `ignored_digest` is not searched for. A suspect that `is_unedited` is recognised at the first attempt,
    so the search is repeated less often while its scene stays the same.
    """

    def __init__(
        self,
        catalogue: ReceiptCatalogue,
        is_quick: bool,
        ignored_digest: str | None = None,
        is_unedited: bool = False,
    ) -> None:
        self._ignored_digest = ignored_digest
        self._is_unedited = is_unedited
        self._searched_thumbnail: Plane | None = None
        self._catalogue = catalogue
        self._feature_index = catalogue.feature_index
        self._query_limits = QUICK_QUERY_LIMITS if is_quick else FULL_QUERY_LIMITS
        self._aligners_by_digest: dict[str, ReferenceAligner] = {}
        self._intervals_by_digest: dict[str, list[MatchedInterval]] = {}
        self._recent_samples = deque[SuspectSample](maxlen=RECENT_SAMPLE_COUNT)
        self._last_sample_seconds = -math.inf
        self._last_search_seconds = -math.inf

    def add_frame(self, frame: Frame, start: float, end: float) -> None:
        """Process a `frame` that is displayed from `start` to `end`, in seconds."""
        if start < self._last_sample_seconds + SAMPLE_PERIOD_SECONDS or not self._feature_index.keyframes:
            return
        if not isinstance(frame, YuvFrame) and frame.shape[2] >= 4:
            frame = composite_on_white(frame)
        luma = extract_luma(frame)
        if min(luma.shape) < MIN_SUSPECT_SIDE:
            return
        sample = SuspectSample(SuspectFrame(luma), frame, start, end)
        self._last_sample_seconds = start
        tracked_digests = self._extend_intervals(sample)
        search_period = TRACKING_SEARCH_PERIOD_SECONDS if tracked_digests else SEARCH_PERIOD_SECONDS
        if start >= self._last_search_seconds + search_period and not self._is_scene_searched(luma, start):
            self._last_search_seconds = start
            self._search_references(sample, tracked_digests)
        self._recent_samples.append(sample)

    def get_reference_matches(self) -> list[ReferenceMatch]:
        """Return the references that the added frames show, in order of decreasing similarity."""
        matches = []
        for digest, intervals in self._intervals_by_digest.items():
            if receipts := self._catalogue.get_receipts(digest):
                reference = self._aligners_by_digest[digest].reference
                matches.append(ReferenceMatch(reference, intervals, receipts))
        return sorted(matches, key=lambda match: -match.similarity)

    def find_receipt_matches(self) -> list[ReceiptMatch]:
        """Return the receipts whose patterns are detected, in order of decreasing score."""
        reference_matches = self.get_reference_matches()
        # Each receipt is scored once, so their number is the number of hypothesis tests.
        receipt_count = sum(len(match.receipts) for match in reference_matches)
        threshold = max(self._catalogue.min_score, compute_score_threshold(receipt_count))
        receipt_matches = []
        for reference_match in reference_matches:
            for receipt in reference_match.receipts:
                score = reference_match.scorer.compute_score(receipt.seed)
                if score >= threshold:
                    receipt_matches.append(ReceiptMatch(reference_match, receipt, score))
        return sorted(receipt_matches, key=lambda match: -match.score)

    def _is_scene_searched(self, luma: Plane, seconds: float) -> bool:
        """Return whether a recent search saw about the same frame. If not, `luma` is recorded as searched."""
        if not self._is_unedited:
            return False
        thumbnail = resize_plane(luma, SCENE_THUMBNAIL_SIZE).astype(np.float32)
        previous = self._searched_thumbnail
        is_recent = seconds < self._last_search_seconds + SAME_SCENE_SEARCH_PERIOD_SECONDS
        if (
            is_recent
            and previous is not None
            and np.abs(thumbnail - previous).mean() < MAX_SAME_SCENE_DIFFERENCE
        ):
            return True
        self._searched_thumbnail = thumbnail
        return False

    def _extend_intervals(self, sample: SuspectSample) -> set[str]:
        """Track `sample` in the last interval of each reference. Return the digests of those that match."""
        tracked_digests = set()
        for digest, intervals in self._intervals_by_digest.items():
            interval = intervals[-1]
            is_within_gap = sample.start < interval.suspect_time_range[1] + MAX_GAP_SECONDS
            with suppress(DamagedReferenceError):
                if is_within_gap and interval.track_sample(sample):
                    tracked_digests.add(digest)
        return tracked_digests

    def _search_references(self, sample: SuspectSample, tracked_digests: set[str]) -> None:
        for digest, candidates in self._find_candidates(sample.suspect).items():
            if digest not in tracked_digests and digest != self._ignored_digest:
                with suppress(DamagedReferenceError):
                    self._start_interval(sample, digest, candidates)

    def _start_interval(
        self, sample: SuspectSample, digest: str, candidates: list[_AlignmentCandidate]
    ) -> None:
        """Start an interval at `sample` if one of `candidates` matches, and extend it backwards."""
        aligner = self._get_aligner(digest)
        match = _find_first_match(aligner, sample.suspect, candidates)
        if match is None:
            return
        interval = MatchedInterval(aligner, sample, aligner.prefer_same_time(sample, match))
        intervals = self._intervals_by_digest.setdefault(digest, [])
        previous_end = intervals[-1].suspect_time_range[1] if intervals else -math.inf
        intervals.append(interval)
        for earlier_sample in reversed(self._recent_samples):
            is_within_gap = earlier_sample.end > interval.suspect_time_range[0] - MAX_GAP_SECONDS
            if is_within_gap and earlier_sample.start >= previous_end:
                interval.track_sample(earlier_sample)

    def _find_candidates(self, suspect: SuspectFrame) -> dict[str, list[_AlignmentCandidate]]:
        """Return the approximate alignments of `suspect`, by reference digest.

        Every near-duplicate of the best reference is kept, because any of them may be the true source.
        """
        features, mirrored_features = extract_features(suspect.luma, *self._query_limits)
        queries = [(features, IDENTITY_HOMOGRAPHY), (mirrored_features, MIRROR_HOMOGRAPHY)]
        feature_candidates: list[_AlignmentCandidate] = []
        for query, orientation in queries:
            feature_candidates += self._match_features(suspect, query, orientation)
        feature_candidates.sort(key=lambda candidate: -candidate.inlier_count)

        candidates_by_digest: dict[str, list[_AlignmentCandidate]] = {}
        best_inlier_count = feature_candidates[0].inlier_count if feature_candidates else 0
        min_inlier_count = min(SUFFICIENT_INLIERS, MIN_CANDIDATE_INLIER_FRACTION * best_inlier_count)
        for candidate in feature_candidates:
            if candidate.inlier_count < min_inlier_count:
                break
            candidates = candidates_by_digest.setdefault(candidate.digest, [])
            if len(candidates) < MAX_FEATURE_CANDIDATES:
                candidates.append(candidate)

        for query, orientation in queries:
            for digest, keyframe in self._feature_index.search_by_thumbnail(query):
                candidates = candidates_by_digest.setdefault(digest, [])
                if len(candidates) < MAX_CANDIDATES:
                    candidates.append(_AlignmentCandidate(digest, keyframe.frame_index, orientation))
        return candidates_by_digest

    def _match_features(
        self, suspect: SuspectFrame, query: LocalFeatures, orientation: Homography
    ) -> Iterator[_AlignmentCandidate]:
        """Yield the geometrically verified search results for `query`, a view of `suspect`.

        `orientation` maps that view, which may be mirrored, back to `suspect`.
        """
        for digest, keyframe in self._feature_index.search_by_features(query):
            if digest == self._ignored_digest:
                continue
            try:
                reference_size = self._get_aligner(digest).reference.size
            except DamagedReferenceError:
                continue
            if estimate := estimate_homography(query, suspect.size, keyframe, reference_size):
                inlier_count, homography = estimate
                yield _AlignmentCandidate(
                    digest, keyframe.frame_index, orientation @ homography, inlier_count
                )

    def _get_aligner(self, digest: str) -> ReferenceAligner:
        if digest not in self._aligners_by_digest:
            self._aligners_by_digest[digest] = ReferenceAligner(self._catalogue.get_reference(digest))
        return self._aligners_by_digest[digest]


def trace_reference(
    catalogue: ReceiptCatalogue, reference: Reference, is_unedited: bool = False
) -> list[ReceiptMatch]:
    """Return the receipts whose patterns are in `reference`.

    A pattern follows from the digest of its reference, so `reference` cannot hold those of its own receipts.
    """
    if all(digest == reference.digest for digest, _ in catalogue.feature_index.keyframes):
        return []
    detector = FingerprintDetector(
        catalogue, is_quick=True, ignored_digest=reference.digest, is_unedited=is_unedited
    )
    for frame_index, seconds in enumerate(reference.frame_times):
        detector.add_frame(reference.get_luma(frame_index)[..., None], seconds, seconds + 0.01)
    return detector.find_receipt_matches()


def _find_first_match(
    aligner: ReferenceAligner, suspect: SuspectFrame, candidates: list[_AlignmentCandidate]
) -> FrameMatch | None:
    """Return the first of `candidates` that matches by its edges or, failing that, as a featureless image."""
    for candidate in candidates:
        match = aligner.locate_frame(suspect, candidate.frame_index, candidate.homography)
        if match.similarity >= MIN_SIMILARITY:
            return match
    for candidate in candidates:
        homography = candidate.homography
        is_full_frame = homography is IDENTITY_HOMOGRAPHY or homography is MIRROR_HOMOGRAPHY
        if is_full_frame and aligner.is_featureless_copy(suspect, homography):
            return FrameMatch(similarity=0, frame_index=0, homography=homography)
    return None
