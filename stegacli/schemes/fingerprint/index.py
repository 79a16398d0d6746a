"""Reference retrieval: an inverted file with Hamming embedding (Jégou et al., 2008)."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stegacli.schemes.fingerprint.features import (
    ANGLE_SCALE,
    FEATURE_DTYPE,
    THUMBNAIL_PIXEL_COUNT,
    KeyframeFeatures,
    LocalFeatures,
    pack_sign_bits,
)

WORD_BITS = 16
# Each query word is also probed with every combination of its least reliable bits flipped.
MULTIPROBE_BITS = 4
MAX_QUERY_FEATURES = 700
# Both are distances between two descriptors, in bits.
MAX_HAMMING_DISTANCE = 34
HAMMING_WEIGHT_SCALE = 20
# The most frequent words are skipped to stay within this number of descriptor comparisons.
MAX_CANDIDATE_PAIRS = 4_000_000
MIN_SHORTLIST_LENGTH = 12
MIN_THUMBNAIL_SIMILARITY = 0.9
# Votes are accumulated in a histogram of rotation and scale. Each scale bin is one octave.
ROTATION_BIN_COUNT = 8
SCALE_BIN_COUNT = 16
BINS_PER_KEYFRAME = ROTATION_BIN_COUNT * SCALE_BIN_COUNT
# The histogram is built at each of these offsets, so that no bin boundary splits a cluster in all of them.
BIN_OFFSETS = ((0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5))


class FeatureIndex:
    """Searches the keyframes of `references`. Each result is a reference digest and a keyframe."""

    def __init__(self, references: Iterable[tuple[str, list[KeyframeFeatures]]]) -> None:
        self.keyframes = [(digest, keyframe) for digest, keyframes in references for keyframe in keyframes]
        feature_arrays = [keyframe.features for _, keyframe in self.keyframes]
        self._features = np.frombuffer(b"".join(features.data for features in feature_arrays), FEATURE_DTYPE)
        self._keyframe_ends = np.cumsum([len(features) for features in feature_arrays])
        words = self._features["bits"][:, 0].astype(np.uint16)
        # The posting list of each word is a slice of `_postings`.
        self._postings = words.argsort(kind="stable")
        self._posting_counts = np.bincount(words, minlength=1 << WORD_BITS)
        self._posting_starts = np.cumsum(self._posting_counts) - self._posting_counts
        self._thumbnails = _normalize_thumbnails([keyframe.thumbnail for _, keyframe in self.keyframes])

    def search_by_features(self, query: LocalFeatures) -> list[tuple[str, KeyframeFeatures]]:
        """Return the keyframes with the most matches that agree on one rotation and scale, the best first.

        The shortlist is extended to every keyframe that has more than half of the best one's votes.
        """
        votes = self._count_votes(query)
        min_strong_votes = max(2, votes.max(initial=0) / 2)
        shortlist_length = max(MIN_SHORTLIST_LENGTH, (votes > min_strong_votes).sum())
        shortlist = np.argsort(-votes)[:shortlist_length]
        return [self.keyframes[index] for index in shortlist if votes[index]]

    def search_by_thumbnail(self, query: LocalFeatures) -> list[tuple[str, KeyframeFeatures]]:
        """Return the keyframes with the nearest thumbnails. This finds a featureless image, if uncropped."""
        distances = 1 - self._thumbnails @ _normalize_thumbnails([query.thumbnail])[0]
        max_distance = min(1 - MIN_THUMBNAIL_SIMILARITY, 2 * distances.min(initial=1) + 1e-3)
        result_count = (distances <= max_distance).sum()
        return [self.keyframes[index] for index in np.argsort(distances)[:result_count]]

    def _count_votes(self, query: LocalFeatures) -> NDArray[np.float64]:
        """Return, for each keyframe, the weight of its largest bin of matches by rotation and scale."""
        query_indices, feature_indices, distances = self._find_matches(query)
        keyframe_indices = np.searchsorted(self._keyframe_ends, feature_indices, "right")
        # A query feature with many matches in one keyframe, as on a page of text, still has one vote.
        _, group_indices, group_sizes = np.unique(
            keyframe_indices * MAX_QUERY_FEATURES + query_indices, return_inverse=True, return_counts=True
        )
        weights = np.exp(-np.square(distances / HAMMING_WEIGHT_SCALE)) / group_sizes[group_indices]

        query_keypoints = query.keypoints[query_indices]
        matched_features = self._features[feature_indices]
        rotations = (query_keypoints[:, 3] - matched_features["angle"]) / (ANGLE_SCALE // ROTATION_BIN_COUNT)
        log_scales = np.log2(query_keypoints[:, 2] / np.maximum(matched_features["size"], 1))
        votes = np.zeros(len(self.keyframes))
        for rotation_offset, scale_offset in BIN_OFFSETS:
            rotation_bins = np.floor(rotations + rotation_offset) % ROTATION_BIN_COUNT
            scale_bins = np.floor(log_scales + scale_offset) % SCALE_BIN_COUNT
            bins = (rotation_bins * SCALE_BIN_COUNT + scale_bins).astype(np.int64)
            bin_ids, bin_indices = np.unique(BINS_PER_KEYFRAME * keyframe_indices + bins, return_inverse=True)
            np.maximum.at(votes, bin_ids // BINS_PER_KEYFRAME, np.bincount(bin_indices, weights))
        return votes

    def _find_matches(
        self, query: LocalFeatures
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.uint8]]:
        """Return the query feature index, the stored feature index and the Hamming distance of each match."""
        projections = query.projections[:MAX_QUERY_FEATURES]
        query_bits = pack_sign_bits(projections)
        # Of shape (feature count, MULTIPROBE_BITS) and (MULTIPROBE_BITS, probes per feature).
        unreliable_bit_masks = 1 << np.abs(projections[:, :WORD_BITS]).argsort(1)[:, :MULTIPROBE_BITS]
        flip_combinations = (np.arange(1 << MULTIPROBE_BITS) >> np.arange(MULTIPROBE_BITS)[:, None]) & 1
        query_words = query_bits[:, :1].astype(np.uint16)
        probe_words = (query_words ^ (unreliable_bit_masks @ flip_combinations)).ravel()

        probe_indices = self._posting_counts[probe_words].argsort()
        cumulative_pair_counts = np.cumsum(self._posting_counts[probe_words[probe_indices]])
        probe_indices = probe_indices[cumulative_pair_counts <= MAX_CANDIDATE_PAIRS]

        # Concatenate the posting lists of all probes without a Python loop.
        counts = self._posting_counts[probe_words[probe_indices]]
        starts = self._posting_starts[probe_words[probe_indices]]
        query_indices = np.repeat(probe_indices >> MULTIPROBE_BITS, counts)
        offsets = starts - np.cumsum(counts) + counts
        feature_indices = self._postings[np.arange(len(query_indices)) + np.repeat(offsets, counts)]

        bit_counts = np.bitwise_count(self._features["bits"][feature_indices] ^ query_bits[query_indices])
        distances = bit_counts[:, 0] + bit_counts[:, 1]
        is_match = distances <= MAX_HAMMING_DISTANCE
        return query_indices[is_match], feature_indices[is_match], distances[is_match]


def _normalize_thumbnails(thumbnails: list[NDArray[np.uint8]]) -> NDArray[np.float32]:
    """Return one row for each thumbnail, with zero mean and a norm just under 1."""
    rows = np.array(thumbnails, np.float32).reshape(-1, THUMBNAIL_PIXEL_COUNT)
    rows -= rows.mean(1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1)
