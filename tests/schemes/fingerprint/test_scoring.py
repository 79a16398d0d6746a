"""The tail bound on the score of an absent pattern must hold for any reference and any suspect."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stegacli.schemes.fingerprint.pattern import PatternBand
from stegacli.schemes.fingerprint.scoring import (
    CorrelationAccumulator,
    PatternScorer,
    compute_whitened_residual,
)

SEEDS = [index.to_bytes(32) for index in range(200)]
BAND = PatternBand((96, 64), is_video=False)
FLOAT32_MAGNITUDES = st.integers(-149, 127).map(lambda exponent: 2.0**exponent) | st.just(0.0)
IMAGE_TYPES = st.sampled_from(["flat", "noise", "one pixel", "checkerboard", "ramp"])


def create_scorer(band, weights):
    accumulator = SimpleNamespace(compute_weights=lambda: {0: weights.astype(np.float32)})
    return PatternScorer(band, [accumulator])


def assert_subgaussian(scorer):
    scores = np.array([scorer.compute_score(seed) for seed in SEEDS])
    assert np.mean(scores**2) < 1.5
    assert np.abs(scores).max() < 5


def create_image(image_type, amplitude):
    width, height = BAND.size
    y, x = np.mgrid[:height, :width]
    images_by_type = {
        "flat": np.ones((height, width)),
        "noise": np.random.default_rng(0).random((height, width)),
        "one pixel": (x == 9) & (y == 9),
        "checkerboard": (x // 3 + y // 3) % 2,
        "ramp": x / width,
    }
    return (amplitude * images_by_type[image_type]).astype(np.float32)


def test_tail_bound_holds_when_squared_weights_underflow():
    band = PatternBand((1024, 1024), is_video=False)
    weights = np.full(len(band.amplitudes), 2e-23)
    weights[0] = 5e-23
    assert_subgaussian(create_scorer(band, weights))


@given(FLOAT32_MAGNITUDES, FLOAT32_MAGNITUDES, st.integers(1, 50))
def test_tail_bound_holds_for_any_weight_magnitudes(common_weight, rare_weight, rare_count):
    weights = np.full(len(BAND.amplitudes), common_weight)
    weights[:rare_count] = rare_weight
    assert_subgaussian(create_scorer(BAND, weights))


@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_non_finite_weights_score_zero(weight):
    scorer = create_scorer(BAND, np.full(len(BAND.amplitudes), weight))
    assert scorer.compute_score(SEEDS[0]) == 0


@settings(max_examples=100)
@given(
    reference_type=IMAGE_TYPES,
    suspect_type=IMAGE_TYPES,
    reference_amplitude=st.sampled_from([0, 1e-20, 1e-9, 1, 255]),
    suspect_amplitude=st.sampled_from([0, 1e-20, 1, 255]),
)
def test_tail_bound_holds_for_extreme_references_and_suspects(
    reference_type, suspect_type, reference_amplitude, suspect_amplitude
):
    reference = create_image(reference_type, reference_amplitude)
    suspect = create_image(suspect_type, suspect_amplitude)
    accumulator = CorrelationAccumulator(BAND)
    accumulator.add_residual(compute_whitened_residual(suspect, np.ones_like(suspect), reference), 0)
    assert_subgaussian(PatternScorer(BAND, [accumulator]))
