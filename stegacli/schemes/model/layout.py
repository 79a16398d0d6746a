"""The assignment of image tiles to frames, and the depth of the detail layer that it requires."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Self

from stegacli.media.image.image_io import Size
from stegacli.nerv.shape import MAX_DETAIL_DEPTH, count_detail_blocks

PILOT_COUNT = 64  # values in each frame that give its index
# Code values per image pixel: the default while capacity lasts, and the minimum before images are downscaled.
DEFAULT_VALUES_PER_PIXEL = 1.3
MIN_VALUES_PER_PIXEL = 0.87
# More segments are used before the layer becomes deeper than this.
PREFERRED_MAX_DEPTH = 8
MAX_EMBEDDING_DEPTH = 64
# The limit on the values in the whole detail layer, which bounds memory.
MAX_LAYER_VALUES = 40_000_000
MAX_TILE_COUNT = 4500
MAX_TILE_SIDE = 1024
# The minimum area of a downscaled image, and the minimum capacity of a frame.
MIN_AREA_PIXELS = 64
# Smaller tiles are budgeted at this area, because even one pixel needs a code value for each plane.
MIN_BUDGETED_TILE_AREA = 8
# Within these limits an image stays in one frame, even if tiling would allow a shallower layer.
MAX_UNTILED_DEPTH = 16
MAX_UNTILED_LAYER_VALUES = 3_000_000


@dataclass(frozen=True)
class ImageTile:
    """A rectangle of one image, which one frame carries. Decoder files store the fields in this order."""

    image_index: int
    frame_index: int
    x: int
    y: int
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def region(self) -> tuple[slice, slice]:
        """The tile's rows and columns in its image."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


@dataclass(frozen=True)
class TileLayout:
    depth: int
    # The size of each image after any downscaling.
    image_sizes: list[Size]
    tiles: list[ImageTile]
    # The number of code values that each tile may use.
    code_lengths: list[int]


@dataclass(frozen=True)
class DetailCapacity:
    """The capacity of the detail layer in the first `frame_count` frames of a video."""

    frame_count: int
    blocks_per_frame: int
    max_depth: int

    @classmethod
    def from_video_shape(cls, frame_size: Size, frame_count: int, used_depth: int = 0) -> Self:
        """Return the capacity that remains beside an existing layer of `used_depth` patterns."""
        blocks_per_frame = count_detail_blocks(frame_size)
        max_depth = min(
            MAX_EMBEDDING_DEPTH,
            MAX_DETAIL_DEPTH - used_depth,
            MAX_LAYER_VALUES // max(1, frame_count * blocks_per_frame),
        )
        return cls(frame_count, blocks_per_frame, max_depth)

    @classmethod
    def from_segments(
        cls, frame_size: Size, segment_ends: Sequence[int], used_depth: int = 0, pixel_count: float = math.inf
    ) -> Self:
        """Return the capacity of the fewest leading segments that hold `pixel_count` at the preferred depth.

        If no number of segments does, return the largest capacity. `segment_ends` has the exclusive end of
        each segment, as a frame index.
        """
        capacities = [cls.from_video_shape(frame_size, end, used_depth) for end in segment_ends]
        for capacity in capacities:
            depth = min(PREFERRED_MAX_DEPTH, capacity.max_depth)
            value_count = capacity.count_code_values(depth) * capacity.frame_count
            if value_count >= DEFAULT_VALUES_PER_PIXEL * pixel_count:
                return capacity
        return max(capacities, key=lambda capacity: capacity.max_pixels)

    def count_code_values(self, depth: int) -> int:
        """Return the number of code values in one frame at `depth`, excluding the pilots."""
        return max(0, depth * self.blocks_per_frame - PILOT_COUNT)

    @property
    def max_pixels(self) -> int:
        """The maximum number of image pixels in all frames together."""
        return int(self.count_code_values(self.max_depth) / MIN_VALUES_PER_PIXEL) * self.frame_count


def plan_tile_layout(
    image_sizes: list[Size],
    capacity: DetailCapacity,
    values_per_pixel: float = DEFAULT_VALUES_PER_PIXEL,
    min_values_per_pixel: float = MIN_VALUES_PER_PIXEL,
) -> TileLayout | None:
    """Return a layout of the images within `capacity`, or None if they do not fit at any size.

    Increase the depth first, then shorten the codes to `min_values_per_pixel`, then downscale the largest
    images.
    """
    initial_depth = _choose_initial_depth(image_sizes, capacity, values_per_pixel)
    for depth in range(initial_depth, capacity.max_depth + 1):
        if layout := _pack_tiles(image_sizes, capacity, depth, values_per_pixel):
            return layout
    if layout := _pack_tiles(image_sizes, capacity, capacity.max_depth, min_values_per_pixel):
        return layout

    def pack_downscaled_images(max_area: int) -> TileLayout | None:
        downscaled_sizes = [_downscale_to_area(size, max_area) for size in image_sizes]
        return _pack_tiles(downscaled_sizes, capacity, capacity.max_depth, min_values_per_pixel)

    largest_area = max(width * height for width, height in image_sizes)
    descending_areas = range(largest_area, MIN_AREA_PIXELS - 1, -1)
    area_index = bisect_left(
        descending_areas, True, key=lambda area: pack_downscaled_images(area) is not None
    )
    if area_index == len(descending_areas):
        return None
    return pack_downscaled_images(descending_areas[area_index])


def _choose_initial_depth(image_sizes: list[Size], capacity: DetailCapacity, values_per_pixel: float) -> int:
    """Return the depth at which every image within the `MAX_UNTILED_` limits fits in a single frame."""
    blocks_per_frame = max(1, capacity.blocks_per_frame)
    depth_limit = min(
        MAX_UNTILED_DEPTH,
        capacity.max_depth,
        MAX_UNTILED_LAYER_VALUES // (capacity.frame_count * blocks_per_frame),
    )
    initial_depth = 1
    for width, height in image_sizes:
        value_count = max(MIN_AREA_PIXELS, width * height) * values_per_pixel + 1 + PILOT_COUNT
        untiled_depth = math.ceil(value_count / blocks_per_frame)
        if untiled_depth <= depth_limit:
            initial_depth = max(initial_depth, untiled_depth)
    return initial_depth


def _downscale_to_area(size: Size, max_area: int) -> Size:
    width, height = size
    scale = min(1, math.sqrt(max_area / (width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _pack_tiles(
    image_sizes: list[Size], capacity: DetailCapacity, depth: int, values_per_pixel: float
) -> TileLayout | None:
    """Assign each tile, largest first, to the least occupied frame. Return None if the tiles do not fit."""
    values_per_frame = capacity.count_code_values(depth)
    pixels_per_frame = int(values_per_frame / values_per_pixel)
    pixel_count = sum(width * height for width, height in image_sizes)
    if pixels_per_frame < MIN_AREA_PIXELS or pixel_count > pixels_per_frame * capacity.frame_count:
        return None
    grids = [_choose_tile_grid(size, pixels_per_frame) for size in image_sizes]
    if sum(column_count * row_count for column_count, row_count in grids) > MAX_TILE_COUNT:
        return None

    # A min-heap of (occupied area, frame index).
    frame_heap = [(0, frame_index) for frame_index in range(capacity.frame_count)]
    tiles = []
    for tile in sorted(_split_into_tiles(image_sizes, grids), key=lambda tile: -tile.area):
        occupied_area, frame_index = frame_heap[0]
        occupied_area += _get_budgeted_area(tile)
        if occupied_area > pixels_per_frame:
            return None
        tiles.append(replace(tile, frame_index=frame_index))
        heapq.heapreplace(frame_heap, (occupied_area, frame_index))

    # The tiles of a frame divide all of its values in proportion to their areas.
    occupied_areas = {frame_index: area for area, frame_index in frame_heap}
    code_lengths = [
        values_per_frame * _get_budgeted_area(tile) // occupied_areas[tile.frame_index] for tile in tiles
    ]
    return TileLayout(depth, image_sizes, tiles, code_lengths)


def _split_into_tiles(image_sizes: list[Size], grids: list[tuple[int, int]]) -> list[ImageTile]:
    """Return the tiles of each image on its (columns, rows) grid, with 0 as a placeholder `frame_index`."""
    tiles = []
    for image_index, (width, height) in enumerate(image_sizes):
        column_count, row_count = grids[image_index]
        rows = _split_evenly(height, row_count)
        columns = _split_evenly(width, column_count)
        for (top, bottom), (left, right) in product(rows, columns):
            tiles.append(ImageTile(image_index, 0, left, top, right - left, bottom - top))
    return tiles


def _get_budgeted_area(tile: ImageTile) -> int:
    return max(tile.area, MIN_BUDGETED_TILE_AREA)


def _choose_tile_grid(size: Size, max_tile_area: int) -> tuple[int, int]:
    """Return the (columns, rows) grid with the fewest roughly square tiles of at most `max_tile_area`."""
    width, height = size
    if width * height <= max_tile_area and max(size) <= MAX_TILE_SIDE:
        return 1, 1
    square_column_count = math.ceil(width / min(math.isqrt(max_tile_area), MAX_TILE_SIDE))
    min_column_count = max(math.ceil(width / min(max_tile_area, MAX_TILE_SIDE)), square_column_count // 2)
    max_column_count = min(width, 2 * square_column_count)
    grids = []
    for column_count in range(min_column_count, max_column_count + 1):
        tile_width = math.ceil(width / column_count)
        max_tile_height = min(MAX_TILE_SIDE, max_tile_area // tile_width)
        grids.append((column_count, math.ceil(height / max_tile_height)))

    def rank_grid(grid: tuple[int, int]) -> tuple[int, int]:
        column_count, row_count = grid
        return column_count * row_count, abs(column_count - square_column_count)

    return min(grids, key=rank_grid)


def _split_evenly(length: int, interval_count: int) -> list[tuple[int, int]]:
    """Return `interval_count` (start, end) intervals of nearly equal size that cover `range(length)`."""
    return list(pairwise(length * index // interval_count for index in range(interval_count + 1)))
