"""The detection statistic for a pattern in a registered suspect.

The score is a weighted sum of the pattern's random signs. The weights are independent of the signs, and their
squares sum to 1. So the score of an absent pattern is standard normal, whatever the suspect is.
"""

import math
from collections.abc import Iterable
from statistics import NormalDist

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.schemes.fingerprint.pattern import PatternBand, compute_texture_mask
from stegacli.schemes.fingerprint.planes import Plane, blur_plane

FALSE_POSITIVE_RATE = 1e-9  # for one suspect, over all receipts
# The tail probability of such a sum is at most this multiple of a normal variable's (Bentkus and
# Dzindzalieva, 2015).
TAIL_FACTOR = 3.18
# A third party's threshold. The signer could have tried many seeds, but this score takes about 2⁶³ attempts.
MIN_THIRD_PARTY_SCORE = 9.0
# Each subband is the difference between the Gaussian blurs with two adjacent sigmas.
BAND_SIGMAS = (0.5, 1, 2, 4)
GAIN_WINDOW = (19, 19)
GAIN_REGULARIZATION = 0.1
NOISE_SIGMA = 1.5
# Where a codec has smoothed away all noise it has removed the pattern too, so the weight must be bounded.
NOISE_VARIANCE_FLOOR = 0.2


def compute_score_threshold(test_count: int) -> float:
    """Return the threshold that keeps FALSE_POSITIVE_RATE when `test_count` patterns are scored."""
    return -NormalDist().inv_cdf(FALSE_POSITIVE_RATE / TAIL_FACTOR / max(1, test_count))


def compute_whitened_residual(suspect: Plane, visibility: Plane, reference: Plane) -> Plane:
    """Return the part of `suspect` that `reference` does not predict, weighted for a matched filter.

    All planes have the size of the band. `visibility` is 1 wherever the suspect covers the reference.
    """
    visible_fractions = [blur_plane(visibility, sigma) + 1e-4 for sigma in BAND_SIGMAS]
    suspect_subbands = _decompose_plane(suspect, visibility, visible_fractions)
    reference_subbands = _decompose_plane(reference, visibility, visible_fractions)
    whitened_residual = np.zeros_like(visibility)
    for suspect_subband, reference_subband in zip(suspect_subbands, reference_subbands, strict=True):
        # Within one subband and a small window, any filter or tone curve acts as a gain.
        cross_power = suspect_subband * reference_subband
        reference_power = reference_subband * reference_subband
        global_gain = max(0, float(cross_power.mean() / (reference_power.mean() + 1e-6)))
        local_cross_power = cv2.blur(cross_power, GAIN_WINDOW) + GAIN_REGULARIZATION * global_gain
        local_gain = local_cross_power / (cv2.blur(reference_power, GAIN_WINDOW) + GAIN_REGULARIZATION)
        residual = suspect_subband - local_gain * reference_subband
        noise_variance = blur_plane(residual * residual, NOISE_SIGMA) / visible_fractions[2]
        pattern_gain = local_gain.clip(0, 2) + global_gain
        whitened_residual += residual * pattern_gain / (noise_variance + NOISE_VARIANCE_FLOOR)
    return whitened_residual * compute_texture_mask(reference)


class CorrelationAccumulator:
    """Sums the correlations of a suspect's frames, separately for each key pattern."""

    def __init__(self, band: PatternBand) -> None:
        self._band = band
        # Residuals are summed as planes while their key pattern is active, which saves a DCT for each frame.
        self._pending_residuals: dict[int, Plane] = {}
        self._correlations: dict[int, FloatArray] = {}

    def add_residual(self, residual: Plane, seconds: float) -> None:
        """Add the whitened `residual` of a frame that shows the reference at `seconds`."""
        blend_weights = self._band.get_blend_weights(seconds)
        self._flush_residuals([index for index in self._pending_residuals if index not in blend_weights])
        for index, weight in blend_weights.items():
            previous_sum = self._pending_residuals.get(index, 0)
            self._pending_residuals[index] = previous_sum + np.float32(weight) * residual

    def compute_weights(self) -> dict[int, FloatArray]:
        """Return the weight of each sign in the score, by key pattern index."""
        self._flush_residuals(list(self._pending_residuals))
        return self._correlations

    def _flush_residuals(self, pattern_indices: list[int]) -> None:
        for index in pattern_indices:
            correlations = self._band.compute_correlations(self._pending_residuals.pop(index))
            self._correlations[index] = self._correlations.get(index, 0) + correlations


class PatternScorer:
    """Scores any seed against the sum of `accumulators`.

    The author of a receipt influences the weights, so the tail bound must hold for any float32 values.
    The arithmetic is in float64, in which the square of a float32 neither underflows nor overflows.
    """

    def __init__(self, band: PatternBand, accumulators: Iterable[CorrelationAccumulator]) -> None:
        self._band = band
        self._weights: dict[int, NDArray[np.float64]] = {}
        for accumulator in accumulators:
            for index, weights in accumulator.compute_weights().items():
                self._weights[index] = self._weights.get(index, 0) + weights.astype(np.float64)
        self._norm = math.sqrt(sum(weights @ weights for weights in self._weights.values()))

    def compute_score(self, seed: bytes) -> float:
        """Return the score of the pattern of `seed`, in standard deviations."""
        if self._norm == 0 or not math.isfinite(self._norm):
            return 0.0
        correlation = sum(
            weights @ self._band.generate_signs(seed, index) for index, weights in self._weights.items()
        )
        return float(correlation) / self._norm


def _decompose_plane(plane: Plane, visibility: Plane, visible_fractions: list[Plane]) -> NDArray[np.floating]:
    """Return the stacked subbands of `plane`, by normalised convolution over its visible pixels."""
    blurred_planes = [
        blur_plane(plane * visibility, sigma) / visible_fraction
        for sigma, visible_fraction in zip(BAND_SIGMAS, visible_fractions, strict=True)
    ]
    return -np.diff(blurred_planes, axis=0) * visibility
