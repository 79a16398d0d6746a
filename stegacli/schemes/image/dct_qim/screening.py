"""Rejects a batch of hypotheses by upper bounds on their pilots' log-likelihood ratios (LLRs).

The bounds are maxima over the grid of `DitheredLattice.search_gain_candidates`. A hypothesis that is rejected
here would therefore yield no candidate under either channel code.
"""

import math

import numpy as np
from numpy.typing import NDArray

from stegacli.coding import lattice
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.schemes.image.dct_qim import ldpc_framing

# These allow for rounding that differs from the full search's, in an LLR and in a blur factor.
LLR_TOLERANCE = 0.05
BLUR_TOLERANCE = 1e-5
# The phasors of the scales are products of a coarse and a fine factor, which is faster than their sines.
FINE_SCALE_COUNT = 16


def screen_hypotheses(
    dithered_lattice: lattice.DitheredLattice,
    prefixes: FloatArray,
    step_range: tuple[float, float],
    min_llr: float,
) -> NDArray[np.bool_]:
    """Return whether each hypothesis may yield a candidate. `prefixes` has shape (hypotheses, 2, values).

    `step_range` and `min_llr` are those of the full search.
    """
    min_step, max_step = step_range
    min_blur, max_blur = lattice.BLUR_RANGE
    plain, sharpened = prefixes.swapaxes(0, 1)
    projections = (plain * sharpened).sum(1) / (np.square(plain).sum(1) + 1e-9)
    orthogonal = sharpened - projections[:, None] * plain
    max_scales = (1 + max_blur * projections) / min_step
    scales, scale_counts = _build_axes(1 / max_step, max_scales, plain, lattice.MAX_GAIN_COUNT)
    blurs, blur_counts = _build_axes(
        min_blur / min_step, max_blur / min_step, orthogonal, lattice.MAX_BLUR_COUNT
    )

    plain_pilots = plain[:, None, : ldpc_framing.TOTAL_PILOT_COUNT]
    orthogonal_pilots = orthogonal[:, None, : ldpc_framing.TOTAL_PILOT_COUNT]
    coarse_phasors = dithered_lattice.compute_phasors(scales[:, ::FINE_SCALE_COUNT, None] * plain_pilots)
    fine_scales = scales[:, :FINE_SCALE_COUNT] - scales[:, :1]
    fine_phasors = _compute_phasors(fine_scales[..., None] * plain_pilots)
    conjugate_blur_phasors = _compute_phasors(-blurs[:, : blur_counts.max(), None] * orthogonal_pilots)

    # A blur is valid between min_blur and max_blur times the gain, which is scale − projection × blur.
    scale_bounds = np.maximum((blurs - BLUR_TOLERANCE) / max_blur, (blurs + BLUR_TOLERANCE) / min_blur)
    min_valid_scales = scale_bounds + projections[:, None] * blurs

    llr_bounds = np.empty((len(prefixes), 2), np.float32)
    # One grid at a time fits in the CPU cache.
    for index, (scale_count, blur_count) in enumerate(zip(scale_counts, blur_counts, strict=True)):
        coarse_count = math.ceil(scale_count / FINE_SCALE_COUNT)
        scale_phasors = coarse_phasors[index, :coarse_count, None] * fine_phasors[index]
        llr_bounds[index] = _compute_max_llrs(
            conjugate_blur_phasors[index, :blur_count],
            scale_phasors.reshape(-1, ldpc_framing.TOTAL_PILOT_COUNT)[:scale_count],
            scales[index, :scale_count] < min_valid_scales[index, :blur_count, None],
        )
    thresholds = lattice.MIN_PILOT_LLR_FRACTION * min_llr, ldpc_framing.MIN_PILOT_LLR
    return np.logical_or.reduce(llr_bounds + LLR_TOLERANCE >= thresholds, 1)


def _build_axes(
    low: float, high: float | FloatArray, values: FloatArray, max_count: int
) -> tuple[FloatArray, NDArray[np.int64]]:
    """Return a row of factors for each row of `values`, and how many of them cover the full search's axis."""
    spacings = np.maximum(lattice.SEARCH_SPACING / (values.std(1) + 1), (high - low) / max_count)
    # One more factor at each end allows for rounding.
    first_multiples = np.floor(low / spacings) - 1
    counts = (np.ceil(high / spacings) - first_multiples).astype(np.int64) + 2
    multiples = first_multiples[:, None] + np.arange(max(counts.max(), FINE_SCALE_COUNT), dtype=np.float32)
    return multiples * spacings[:, None], counts


def _compute_phasors(cycles: FloatArray) -> lattice.PhasorArray:
    angles = lattice.TWO_PI * cycles
    phasors = np.empty(angles.shape, np.complex64)
    phasors.real = np.cos(angles)
    phasors.imag = np.sin(angles)
    return phasors


def _compute_max_llrs(
    conjugate_blur_phasors: lattice.PhasorArray,
    scale_phasors: lattice.PhasorArray,
    is_invalid: NDArray[np.bool_],
) -> tuple[float, float]:
    """Return the highest LLR on the (blurs, scales) grid: of the pilots of version 1, and of all pilots."""
    # The real part of a product is the dot product of one factor's conjugate with the other factor.
    blur_vectors = conjugate_blur_phasors.view(np.float32)
    scale_vectors = scale_phasors.view(np.float32).T
    split = 2 * lattice.PILOT_COUNT
    scores = (1.5 * blur_vectors[:, :split]) @ scale_vectors[:split]
    np.putmask(scores, is_invalid, -np.inf)
    version1_offset = lattice.PILOT_COUNT / 2
    version1_llr = scores.max() - version1_offset
    scores += (ldpc_framing.LLR_SLOPE * blur_vectors[:, split:]) @ scale_vectors[split:]
    ldpc_offset = ldpc_framing.LLR_OFFSET * (ldpc_framing.TOTAL_PILOT_COUNT - lattice.PILOT_COUNT)
    return version1_llr, scores.max() - version1_offset - ldpc_offset
