"""Projection of a plane onto a coarse grid of cells, independent of resolution. Stored formats depend on it.

The basis functions are orthonormalized linear splines. A mark built from them has no edges, and each cell
has little support beyond its neighbors.
"""

import math
from functools import lru_cache

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray

BoundingBox = tuple[float, float, float, float]  # left, top, right and bottom, in pixels
# One block of the banded basis matrix of an axis: a cell range, a pixel range, and (cells, pixels) weights.
BasisBlock = tuple[slice, slice, FloatArray]

BASIS_BLOCK_CELLS = 15


def get_full_box(plane: FloatArray) -> BoundingBox:
    return 0, 0, plane.shape[1], plane.shape[0]


def project_onto_cells(plane: FloatArray, box: BoundingBox, grid_shape: tuple[int, int]) -> FloatArray:
    """Return the (rows, columns) coefficients of `box` in a (height, width) `plane`, in the same units."""
    left, top, right, bottom = box
    row_count, column_count = grid_shape
    row_sums = _project_first_axis(plane, top, bottom, row_count)
    cell_sums = _project_first_axis(row_sums.T, left, right, column_count).T
    cells_per_pixel = np.float32(row_count * column_count / ((right - left) * (bottom - top)))
    return _orthonormalize_cells(cell_sums) * cells_per_pixel


def synthesize_plane(cells: FloatArray, plane_shape: tuple[int, ...], box: BoundingBox) -> FloatArray:
    """Return the smooth plane whose coefficients are `cells`. It is zero outside `box`."""
    left, top, right, bottom = box
    height, width = plane_shape[:2]
    cell_rows = _expand_first_axis(_orthonormalize_cells(cells).T, left, right, width).T
    return _expand_first_axis(cell_rows, top, bottom, height)


def _project_first_axis(values: FloatArray, start: float, end: float, cell_count: int) -> FloatArray:
    """Reduce the first axis of `values` from pixels to cells."""
    sums = np.zeros((cell_count, values.shape[1]), np.float32)
    for cell_range, pixel_range, weights in _build_basis_blocks(len(values), start, end, cell_count):
        sums[cell_range] += weights @ values[pixel_range]
    return sums


def _expand_first_axis(values: FloatArray, start: float, end: float, pixel_count: int) -> FloatArray:
    """Interpolate the first axis of `values` from cells to pixels."""
    samples = np.empty((pixel_count, values.shape[1]), np.float32)
    for cell_range, pixel_range, weights in _build_basis_blocks(pixel_count, start, end, len(values)):
        np.matmul(weights.T, values[cell_range], out=samples[pixel_range])
    return samples


@lru_cache(128)
def _build_basis_blocks(pixel_count: int, start: float, end: float, cell_count: int) -> list[BasisBlock]:
    """Return the nonzero blocks of the basis for `cell_count` cells between the pixels `start` and `end`.

    A spline is zero beyond its neighbors, so each range of pixels overlaps only a few splines.
    """
    pixel_indices = np.arange(pixel_count)
    cell_size = (end - start) / cell_count
    coverage = np.minimum(pixel_indices + 1 - start, end - pixel_indices).clip(0, 1)
    cell_positions = ((pixel_indices + 0.5 - start) / cell_size - 0.5).clip(0, cell_count - 1)
    weights = (1 - np.abs(cell_positions - np.arange(cell_count)[:, None])).clip(0) * (coverage > 0)
    # Coverage enters only the normalization: a pixel partly under a black bar is already that much darker.
    weights *= cell_size / np.maximum(weights @ coverage, 1e-6)[:, None]

    block_pixels = math.ceil(BASIS_BLOCK_CELLS * pixel_count / cell_count)
    blocks = []
    for first_pixel in range(0, pixel_count, block_pixels):
        pixel_range = slice(first_pixel, first_pixel + block_pixels)
        block_positions = cell_positions[pixel_range]
        cell_range = slice(int(block_positions[0]), int(block_positions[-1]) + 2)
        blocks.append((cell_range, pixel_range, weights[cell_range, pixel_range].astype(np.float32)))
    return blocks


def _orthonormalize_cells(cells: FloatArray) -> FloatArray:
    row_count, column_count = cells.shape
    return _compute_orthonormalizer(row_count) @ cells @ _compute_orthonormalizer(column_count)


@lru_cache(64)
def _compute_orthonormalizer(cell_count: int) -> FloatArray:
    """Return the inverse square root of the Gram matrix of `cell_count` linear splines."""
    gram_matrix = (4 * np.eye(cell_count) + np.eye(cell_count, k=1) + np.eye(cell_count, k=-1)) / 6
    gram_matrix[0, 0] = gram_matrix[-1, -1] = 5 / 6
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    matrix = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
    # Tiny entries are flushed to zero, because they lead to slow subnormal arithmetic.
    return np.where(np.abs(matrix) < 1e-8, 0, matrix).astype(np.float32)
