"""Two small steganalysers: rich-model features for pixels, DCTR for JPEG, and ridge regression on either."""

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import BLOCK_DCT_BASIS, decode_blocks
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.image_io import Pixels
from stegacli.media.image.jpeg.jpeg_file import JpegFile

# Residual filters of the spatial rich model (Fridrich and Kodovský, 2012), each with its quantization step.
RESIDUAL_FILTERS = (
    ([[-1, 1]], 1),
    ([[1, -2, 1]], 2),
    ([[1, -3, 3, -1]], 3),
    ([[-1, 2, -1], [2, -4, 2]], 4),
    ([[-1, 2, -1], [2, -4, 2], [-1, 2, -1]], 4),
    ([[-1, 2, -2, 2, -1], [2, -6, 8, -6, 2], [-2, 8, -12, 8, -2], [2, -6, 8, -6, 2], [-1, 2, -2, 2, -1]], 12),
)
RESIDUAL_TRUNCATION = 2
RESIDUAL_LEVEL_COUNT = 2 * RESIDUAL_TRUNCATION + 1

DCTR_QUANTIZATION_STEP = 4  # For JPEG quality 75.
DCTR_BIN_COUNT = 5
DCTR_PHASES_PER_AXIS = 5  # The 8 offsets from the block grid, merged by symmetry.

FOLD_COUNT = 6
RIDGE_PENALTIES = (1, 10, 100, 1000, 10_000)


def compute_pixel_features(pixels: Pixels) -> FloatArray:
    """Return co-occurrence counts of four adjacent residuals and, for RGB, of a pixel's three residuals."""
    features = []
    for coefficients, step in RESIDUAL_FILTERS:
        kernel = np.array(coefficients, np.float32) / step
        x_residuals = _compute_residuals(pixels, kernel)
        y_residuals = _compute_residuals(pixels, kernel.T)
        # Runs are counted along axis 0: first in each filter's direction, then perpendicular to it.
        features.append(_count_runs(x_residuals.swapaxes(0, 1), y_residuals))
        features.append(_count_runs(x_residuals, y_residuals.swapaxes(0, 1)))
        if pixels.shape[2] == 3:
            x_counts = _count_cooccurrences(list(np.moveaxis(x_residuals, 2, 0)))
            y_counts = _count_cooccurrences(list(np.moveaxis(y_residuals, 2, 0)))
            features.append(_drop_symmetric_half(x_counts + y_counts))
    return np.concatenate(features).astype(np.float32)


def _compute_residuals(pixels: Pixels, kernel: NDArray[np.floating]) -> NDArray[np.int16]:
    """Return truncated residuals of shape (height, width, channels), offset to start at 0."""
    residuals = np.rint(cv2.filter2D(pixels, cv2.CV_32F, kernel))
    residuals = residuals.clip(-RESIDUAL_TRUNCATION, RESIDUAL_TRUNCATION) + RESIDUAL_TRUNCATION
    return np.atleast_3d(residuals).astype(np.int16)


def _count_runs(*residual_arrays: NDArray[np.int16]) -> NDArray[np.int64]:
    """Count the runs of four residuals along axis 0, merging each run with its reverse."""
    counts = np.zeros((RESIDUAL_LEVEL_COUNT,) * 4, np.int64)
    for residuals in residual_arrays:
        counts += _count_cooccurrences([residuals[:-3], residuals[1:-2], residuals[2:-1], residuals[3:]])
    return _drop_symmetric_half(counts + counts.T)


def _count_cooccurrences(residual_arrays: list[NDArray[np.int16]]) -> NDArray[np.int64]:
    """Return the joint histogram of `residual_arrays`, merging each combination with its negation."""
    order = len(residual_arrays)
    bin_indices = sum(
        residuals * np.int16(RESIDUAL_LEVEL_COUNT**position)
        for position, residuals in enumerate(residual_arrays)
    )
    counts = np.bincount(np.ravel(bin_indices), minlength=RESIDUAL_LEVEL_COUNT**order)
    return (counts + counts[::-1]).reshape((RESIDUAL_LEVEL_COUNT,) * order)


def _drop_symmetric_half(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Flatten a sign-symmetric histogram, whose second half repeats its first, and return the first half."""
    return counts.ravel()[: counts.size // 2 + 1]


def compute_jpeg_features(jpeg: JpegFile) -> FloatArray:
    """Return histograms of the undecimated DCT, by phase of the block grid (Holub and Fridrich, 2015)."""
    luma = decode_blocks(jpeg.planes[0], jpeg.quantization_tables[0]) / DCTR_QUANTIZATION_STEP
    y_phases, x_phases = (_compute_grid_phases(length) for length in luma.shape)
    bin_offsets = DCTR_BIN_COUNT * (DCTR_PHASES_PER_AXIS * y_phases[:, None] + x_phases)
    total_bin_count = DCTR_PHASES_PER_AXIS**2 * DCTR_BIN_COUNT
    histograms = []
    for y_basis in BLOCK_DCT_BASIS:
        for x_basis in BLOCK_DCT_BASIS:
            residuals = cv2.sepFilter2D(luma, -1, x_basis, y_basis, anchor=(0, 0))[:-7, :-7]
            bin_indices = np.minimum(cv2.convertScaleAbs(residuals), DCTR_BIN_COUNT - 1)
            histograms.append(np.bincount((bin_offsets + bin_indices).ravel(), minlength=total_bin_count))
    return np.concatenate(histograms).astype(np.float32)


def _compute_grid_phases(length: int) -> NDArray[np.intp]:
    """Return the distance to the block grid of each position of an 8-pixel window in `length` pixels."""
    positions = np.arange(length - 7)
    return np.minimum(positions % 8, -positions % 8)


def compute_detection_auc(
    cover_features: FloatArray, stego_features: FloatArray, group_indices: NDArray[np.intp]
) -> float:
    """Return the cross-validated area under the ROC curve of ridge regression, with its best penalty.

    The three arrays have one row for each cover. Covers with the same group index are in the same fold.
    """
    features = np.sqrt(np.concatenate([cover_features, stego_features]))
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)
    gram_matrix = (features @ features.T).astype(np.float64)
    labels = np.repeat([-1.0, 1.0], len(cover_features))
    fold_indices = np.tile(group_indices % FOLD_COUNT, 2)

    scores = np.zeros((len(RIDGE_PENALTIES), len(features)))
    for fold_index in np.unique(fold_indices):
        is_test = fold_indices == fold_index
        is_training = ~is_test
        for penalty_index, penalty in enumerate(RIDGE_PENALTIES):
            regularized_gram = gram_matrix[is_training][:, is_training] + penalty * np.eye(is_training.sum())
            dual_weights = np.linalg.solve(regularized_gram, labels[is_training])
            scores[penalty_index, is_test] = gram_matrix[is_test][:, is_training] @ dual_weights

    # The AUC is the probability that a stego image scores above a cover, with a tie counted as a half.
    cover_scores, stego_scores = np.split(scores, 2, axis=1)
    mean_signs = np.sign(stego_scores[:, :, None] - cover_scores[:, None]).mean((1, 2))
    return float((mean_signs.max() + 1) / 2)
