"""The grid of cells that holds a frame's values, for each level. All of it is part of the stored format."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.splines import get_full_box, project_onto_cells, synthesize_plane
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import Size

PATCH_SIDE_CELLS = 4
VALUES_PER_PATCH = PATCH_SIDE_CELLS**2
MIN_PATCH_COUNT = 24
MIN_CELL_PIXELS = 4  # When embedding.
MIN_EXTRACTION_CELL_PIXELS = 1.5  # In a downscaled copy.
# In luma levels. A codec discards small changes entirely, so a few strong patches carry more information
# than many weak ones.
LATTICE_STEPS = {"upload": (8.4, 11.9, 16.8), "none": (4.2, 5.9)}
# A copy at level `upload` may have any size, so the extractor tries each of these counts on the short side.
UPLOAD_CELL_COUNTS = (16, 24, 32, 44, 60, 76, 88, 96)
UPLOAD_CELL_PIXELS = 8  # The preferred side of a cell.
# At level `none`, cells have this side, unless the short side of the frame would have too many of them.
EXACT_CELL_PIXELS = 5
MAX_EXACT_CELL_COUNT = 216
ASPECT_TOLERANCE = 0.006  # The relative error in the aspect ratio from scaling to even dimensions.


@dataclass(frozen=True)
class PatchGrid:
    """Cells that cover the whole frame, in square patches. A mark uses the first patches of a fixed order."""

    level: str
    row_count: int
    column_count: int

    @property
    def patch_count(self) -> int:
        return self.row_count * self.column_count // VALUES_PER_PATCH

    @cached_property
    def cell_order(self) -> NDArray[np.intp]:
        """The flat cell index of each value, patch by patch."""
        cell_indices = np.arange(self.row_count * self.column_count).reshape(
            self.row_count // PATCH_SIDE_CELLS, PATCH_SIDE_CELLS, -1, PATCH_SIDE_CELLS
        )
        patches = cell_indices.swapaxes(1, 2).reshape(-1, VALUES_PER_PATCH)
        patch_order = KeyedStream(bytes(32), "upload patches 1").draw_permutation(self.patch_count)
        return patches[patch_order].ravel()

    def measure_cells(self, plane: FloatArray) -> FloatArray:
        """Project `plane` onto the cells: (row_count, column_count)."""
        return project_onto_cells(plane, get_full_box(plane), (self.row_count, self.column_count))

    def select_values(self, cells: FloatArray, value_count: int) -> FloatArray:
        """Return the first `value_count` of `cells`, in `cell_order`."""
        return cells.take(self.cell_order[:value_count])

    def synthesize_perturbation(self, displacements: FloatArray, plane: FloatArray) -> FloatArray:
        """Return the smallest perturbation of `plane` that moves its first values by `displacements`."""
        cells = np.zeros((self.row_count, self.column_count), np.float32)
        cells.put(self.cell_order[: len(displacements)], displacements)
        return synthesize_plane(cells, plane.shape, get_full_box(plane))


def choose_grid(level: str, size: Size, pixel_aspect: float) -> PatchGrid | None:
    """Return the grid in which to embed at `level`, or None if frames of `size` are too small."""
    grids = [_create_exact_grid(size)] if level == "none" else _rank_upload_grids(size, pixel_aspect)
    for grid in grids:
        if _is_grid_usable(grid, size, MIN_CELL_PIXELS):
            return grid
    return None


def list_candidate_grids(size: Size, pixel_aspect: float) -> list[PatchGrid]:
    """Return the grids, of both levels, that the extractor must try for a copy of `size`."""
    grids = []
    if exact_grid := choose_grid("none", size, pixel_aspect):
        grids.append(exact_grid)
    aspect_ratio = _compute_aspect_ratio(size, pixel_aspect)
    for cell_count in UPLOAD_CELL_COUNTS:
        for aspect_error in (0, -ASPECT_TOLERANCE, ASPECT_TOLERANCE):
            grids.append(_create_upload_grid(cell_count, aspect_ratio * (1 + aspect_error)))
    unique_grids = dict.fromkeys(grids)
    return [grid for grid in unique_grids if _is_grid_usable(grid, size, MIN_EXTRACTION_CELL_PIXELS)]


def _create_exact_grid(size: Size) -> PatchGrid:
    cell_pixels = max(EXACT_CELL_PIXELS, min(size) / MAX_EXACT_CELL_COUNT)
    width, height = size
    row_count = PATCH_SIDE_CELLS * int(height / cell_pixels / PATCH_SIDE_CELLS)
    column_count = PATCH_SIDE_CELLS * int(width / cell_pixels / PATCH_SIDE_CELLS)
    return PatchGrid("none", row_count, column_count)


def _rank_upload_grids(size: Size, pixel_aspect: float) -> list[PatchGrid]:
    """Return the grids of level `upload`, ordered by how near their cells are to the preferred size."""
    cell_counts = sorted(
        UPLOAD_CELL_COUNTS, key=lambda cell_count: abs(math.log(cell_count * UPLOAD_CELL_PIXELS / min(size)))
    )
    aspect_ratio = _compute_aspect_ratio(size, pixel_aspect)
    grids = [_create_upload_grid(cell_count, aspect_ratio) for cell_count in cell_counts]
    # Only a fraction of the patches can be marked, so grids with few patches come last.
    return sorted(grids, key=lambda grid: grid.patch_count < 3 * MIN_PATCH_COUNT)


def _create_upload_grid(short_side_cells: int, aspect_ratio: float) -> PatchGrid:
    elongation = max(aspect_ratio, 1 / aspect_ratio)
    long_side_cells = PATCH_SIDE_CELLS * round(short_side_cells * elongation / PATCH_SIDE_CELLS)
    if aspect_ratio >= 1:
        return PatchGrid("upload", short_side_cells, long_side_cells)
    return PatchGrid("upload", long_side_cells, short_side_cells)


def _compute_aspect_ratio(size: Size, pixel_aspect: float) -> float:
    width, height = size
    return pixel_aspect * width / height


def _is_grid_usable(grid: PatchGrid, size: Size, min_cell_pixels: float) -> bool:
    if grid.patch_count < MIN_PATCH_COUNT:
        return False
    width, height = size
    return min(width / grid.column_count, height / grid.row_count) >= min_cell_pixels
