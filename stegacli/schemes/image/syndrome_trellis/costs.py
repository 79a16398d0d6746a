"""The detectability cost of a ±1 change: HILL (Li et al., 2014) and J-UNIWARD (Holub et al., 2014)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import BLOCK_DCT_BASIS
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.image_io import Pixels

SECOND_DIFFERENCE = np.array([-1, 2, -1], np.float32)
# The Daubechies low-pass filter with eight vanishing moments, and its quadrature mirror filter.
SCALING_FILTER = np.array([
    -0.0001174768, 0.0006754494, -0.0003917404, -0.0048703530, 0.0087460940, 0.0139810279, -0.0440882539,
    -0.0173693010, 0.1287474266, 0.0004724846, -0.2840155430, -0.0158291053, 0.5853546837, 0.6756307363,
    0.3128715909, 0.0544158422,
], np.float32)  # fmt: skip
WAVELET_FILTER = SCALING_FILTER[::-1] * np.resize(np.array([-1, 1], np.float32), 16)
# These are added to residuals before taking their reciprocals.
HILL_STABILIZER = 1e-3
UNIWARD_STABILIZER = 2.0**-6


def compute_pixel_costs(pixels: Pixels) -> FloatArray:
    """Return the cost of each sample of `pixels`.

    Unlike in HILL, a sample has a low cost only if it is also unpredictable along its row and its column.
    """
    identity = np.ones(1, np.float32)
    filter_pairs = (
        (SECOND_DIFFERENCE, identity),
        (identity, SECOND_DIFFERENCE),
        (SECOND_DIFFERENCE / 2, SECOND_DIFFERENCE),
    )
    costs = np.zeros(pixels.shape, np.float32)
    for x_filter, y_filter in filter_pairs:
        residuals = np.asarray(cv2.sepFilter2D(pixels, cv2.CV_32F, x_filter, y_filter), np.float32)
        cv2.blur(np.abs(residuals, out=residuals), (3, 3), residuals)
        residuals += HILL_STABILIZER
        costs += np.reciprocal(residuals, out=residuals).reshape(pixels.shape)
    return np.asarray(cv2.blur(costs, (9, 9)), np.float32)


def compute_coefficient_costs(luma: FloatArray, quantization_table: FloatArray) -> FloatArray:
    """Return the cost of each DCT coefficient of the decoded `luma`, with shape (rows, columns, 64).

    The cost is the relative change to three wavelet subbands. The wavelet filters and the DCT basis are
    both separable, so it is computed one axis at a time.
    """
    row_count, column_count = (side // 8 for side in luma.shape)
    padded = np.pad(luma, 8, "symmetric")
    filter_pairs = (
        (SCALING_FILTER, WAVELET_FILTER),
        (WAVELET_FILTER, SCALING_FILTER),
        (WAVELET_FILTER, WAVELET_FILTER),
    )
    costs = np.zeros((row_count, column_count, 8, 8), np.float32)
    for y_filter, x_filter in filter_pairs:
        subband = np.abs(cv2.sepFilter2D(padded, cv2.CV_32F, x_filter, y_filter, anchor=(7, 7)))
        subband += UNIWARD_STABILIZER
        y_sums = _sum_basis_impacts(np.reciprocal(subband, out=subband), y_filter)
        xy_sums = _sum_basis_impacts(np.ascontiguousarray(y_sums.reshape(-1, y_sums.shape[2]).T), x_filter)
        costs += xy_sums.reshape(column_count, 8, row_count, 8).transpose(2, 0, 3, 1)
    return costs.reshape(row_count, column_count, 64) * quantization_table


def _sum_basis_impacts(weights: NDArray[np.floating], taps: FloatArray) -> FloatArray:
    """Return the sum of `weights` under each filtered DCT basis vector, along the first axis.

    The shape is (blocks, 8 basis vectors, columns). A filtered vector extends into both neighboring blocks.
    """
    impacts = np.abs(
        [np.append(np.correlate(vector, taps, "full"), 0) for vector in BLOCK_DCT_BASIS], dtype=np.float32
    )
    padded_blocks = weights.reshape(-1, 8, weights.shape[1])
    block_count = len(padded_blocks) - 2
    return np.add.reduce(
        [
            impacts[:, 8 * offset : 8 * offset + 8] @ padded_blocks[offset : offset + block_count]
            for offset in range(3)
        ]
    )
