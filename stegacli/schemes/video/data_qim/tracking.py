"""Tracking the sequence index of each frame of a copy, in which frames may be dropped or repeated."""

import math

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.schemes.video.data_qim.layout import BASE_VALUE_COUNT, KeyedDither, get_pilot_indices

# The z-scores that a marked frame is assumed to have, with equal priors. Each must be twice the previous one,
# because `compute_likelihoods` gets each term by squaring.
EFFECT_SIZES = (1, 2, 4, 8)
MAX_FLOAT32_VALUE_COUNT = 56
MIN_Z_SCORE = -6  # Lower scores count as this, so that no term is a subnormal number, which is slow.
# The probabilities that the next frame has the same index, is 1, 2 or 3 further, or has any other index.
REPEAT_PROBABILITY = 0.08
ADVANCE_PROBABILITIES = (0.75, 0.15, 0.02)
JUMP_PROBABILITY = 1e-7
MIN_STATE_PROBABILITY = 0.6


class SequenceCorrelator:
    """Measures how well the values with known bits match each of a set of sequence indices (states)."""

    def __init__(self, value_indices: NDArray[np.intp], expected_offsets: FloatArray) -> None:
        """`expected_offsets` are the lattice offsets of the values at `value_indices`: (states, values)."""
        self._value_indices = value_indices
        z_score_scale = (2 / len(value_indices)) ** 0.5
        self._expected_phasors = np.ascontiguousarray(
            _compute_phasor_components(expected_offsets).T * z_score_scale
        )

    @classmethod
    def from_pilots(cls, dither: KeyedDither) -> "SequenceCorrelator":
        """Return a correlator for all sequence indices that uses only the pilots of the base patches."""
        pilot_indices = get_pilot_indices(BASE_VALUE_COUNT)
        return cls(pilot_indices, dither.base_offsets[:, pilot_indices])

    def compute_z_scores(self, positions: FloatArray) -> FloatArray:
        """Return the correlations, (..., states), of `positions`, (..., values), in standard deviations."""
        return _compute_phasor_components(positions[..., self._value_indices]) @ self._expected_phasors

    def compute_likelihoods(self, positions: FloatArray) -> NDArray[np.floating]:
        """Return the likelihood ratios, (..., states), of `positions`, (..., values).

        Without a mark each ratio has a mean of 1, so it reaches x with a probability of at most 1/x.
        """
        z_scores = self.compute_z_scores(positions)
        # A z-score is at most the root of twice the value count, so few values cannot overflow float32.
        dtype = np.float32 if len(self._value_indices) <= MAX_FLOAT32_VALUE_COUNT else np.float64
        exponentials = np.exp(np.maximum(z_scores, MIN_Z_SCORE, out=z_scores), dtype=dtype)
        likelihoods = exponentials * _compute_prior_weight(EFFECT_SIZES[0])
        for effect_size in EFFECT_SIZES[1:]:
            exponentials *= exponentials
            likelihoods += exponentials * _compute_prior_weight(effect_size)
        return likelihoods


class SequenceTracker:
    """The forward algorithm of a hidden Markov model whose state is the sequence index.

    Leading dimensions of the likelihoods are independent hypotheses, which are tracked in parallel.
    """

    def __init__(self, state_count: int, dtype: type[np.floating] = np.float64) -> None:
        self.probabilities: NDArray[np.floating] = np.full(state_count, 1 / state_count, dtype)
        # The log-likelihood ratio of all frames so far, against an unmarked video.
        self.evidence = np.zeros(())

    def update_state(self, likelihoods: NDArray[np.floating], is_marked: bool = True) -> None:
        """Advance by one frame, whose `likelihoods` are (..., states).

        Unless the video `is_marked` for certain, a repeated index is no evidence, because a static scene
        repeats a chance correlation.
        """
        priors = np.full_like(self.probabilities, JUMP_PROBABILITY / likelihoods.shape[-1])
        for distance, probability in enumerate(ADVANCE_PROBABILITIES, 1):
            priors += probability * np.roll(self.probabilities, distance, -1)
        joint_probabilities = likelihoods * priors
        repeat_priors = REPEAT_PROBABILITY * self.probabilities
        joint_probabilities += repeat_priors * likelihoods if is_marked else repeat_priors
        frame_likelihood = joint_probabilities.sum(-1)
        joint_probabilities *= 1 / frame_likelihood[..., None]
        self.probabilities = joint_probabilities
        self.evidence = self.evidence + np.log(frame_likelihood)

    def get_likeliest_state(self) -> int | None:
        """Return the most probable state, or None unless its probability exceeds MIN_STATE_PROBABILITY."""
        if self.probabilities.max() > MIN_STATE_PROBABILITY:
            return int(self.probabilities.argmax())
        return None


def _compute_prior_weight(effect_size: float) -> float:
    return math.exp(-(effect_size**2) / 2) / len(EFFECT_SIZES)


def _compute_phasor_components(positions: FloatArray) -> FloatArray:
    """Return the interleaved cosines and sines of `positions`, in lattice steps: (..., 2 * values)."""
    angles = np.float32(2 * np.pi) * positions
    return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*positions.shape[:-1], -1)
