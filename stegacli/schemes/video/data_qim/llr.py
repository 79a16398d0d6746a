"""Converting the values of a copy to log-likelihood ratios (LLRs). A positive LLR favors bit 0.

A codec preserves some values and discards others, so each value is weighted by its estimated reliability.
None of this is part of the format. The coefficients were fitted by logistic regression on re-encoded clips.
"""

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.schemes.video.data_qim.grid import VALUES_PER_PATCH

MAX_LLR = 9.0
HISTORY_DECAY = 0.93  # Of a patch's reliability history, per frame.

# The logarithm of a value's weight is a linear function of the features that these coefficients name.
INTERCEPT = 1.33
QUALITY_COEFFICIENT = -0.56
QUARTIC_QUALITY_COEFFICIENT = 1.71
PATCH_HISTORY_COEFFICIENT = 1.05
PATCH_PROXIMITY_COEFFICIENT = 0.45
PATCH_TEXTURE_COEFFICIENT = -0.24
PATCH_MOTION_COEFFICIENT = 0.83
MOTION_COEFFICIENT = 0.35
SQUARED_COSINE_COEFFICIENT = 0.14


class LlrEstimator:
    """Estimates LLRs for the frames of one mark, which must be given in order."""

    def __init__(self, value_count: int) -> None:
        patch_count = value_count // VALUES_PER_PATCH
        self._previous_positions = np.full((patch_count, VALUES_PER_PATCH), np.inf, np.float32)
        # The quotient of these decaying sums measures the past reliability of a patch, relative to its frame.
        self._history_sums = np.zeros(patch_count, np.float32)
        self._history_weight = 0.0

    def estimate_llrs(
        self, positions: FloatArray, cosines: FloatArray, pilot_correlation: float
    ) -> FloatArray:
        """Return an LLR for each value of the next frame.

        `positions` are the values in lattice steps, and `cosines` come from `compute_lattice_cosines`.
        `pilot_correlation` is the mean of the known values' cosines, each signed by its bit.
        """
        positions = positions.reshape(-1, VALUES_PER_PATCH)
        cosines = cosines.reshape(-1, VALUES_PER_PATCH)

        # Whichever bit it carries, a value that the codec preserved is near a lattice point, and has moved
        # since the previous frame.
        squared_cosines = np.square(cosines)
        patch_proximity = 2 * squared_cosines.mean(1) - 1
        motion = np.minimum(4 * np.abs(positions - self._previous_positions), 1)
        frame_proximity = max(0.0, float(patch_proximity.mean()))
        relative_proximity = patch_proximity - frame_proximity
        quality = (max(0.0, pilot_correlation) + frame_proximity**0.5) / 2
        patch_history = (self._history_sums / (self._history_weight + 0.3)).clip(-1, 1)

        self._previous_positions = positions
        self._history_sums = HISTORY_DECAY * self._history_sums + frame_proximity * relative_proximity
        self._history_weight = HISTORY_DECAY * self._history_weight + frame_proximity**2

        patch_log_weights = (
            PATCH_HISTORY_COEFFICIENT * patch_history
            + PATCH_PROXIMITY_COEFFICIENT * relative_proximity
            + PATCH_TEXTURE_COEFFICIENT * np.log(positions.std(1) + 0.1)
            + PATCH_MOTION_COEFFICIENT * motion.mean(1)
            + (INTERCEPT + QUALITY_COEFFICIENT * quality + QUARTIC_QUALITY_COEFFICIENT * quality**4)
        )
        weights = np.exp(
            patch_log_weights[:, None]
            + MOTION_COEFFICIENT * motion
            + SQUARED_COSINE_COEFFICIENT * squared_cosines
        )
        return (quality * weights * cosines).clip(-MAX_LLR, MAX_LLR).ravel()


def compute_lattice_cosines(positions: FloatArray, dither_offsets: FloatArray) -> FloatArray:
    """Return a cosine for each of `positions`: 1 on a lattice point of bit 0, and −1 on one of bit 1."""
    return np.cos(np.float32(2 * np.pi) * (positions - dither_offsets))


def measure_information(signed_llrs: FloatArray) -> FloatArray:
    """Return the information of each value in bits, from LLRs that are positive where they are correct."""
    return 1 - np.log2(1 + np.exp(-signed_llrs))


def estimate_total_information(llrs: FloatArray) -> float:
    """Return the approximate total information of `llrs` in bits, without knowledge of the embedded bits."""
    return 0.85 * float(np.square(np.tanh(llrs / 2)).sum())
