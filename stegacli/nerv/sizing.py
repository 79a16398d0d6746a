"""Allocation of a parameter budget to the grids, kernels and block codes of a grid NeRV."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from stegacli.errors import InputError
from stegacli.media.image.image_io import Size
from stegacli.media.video.segmentation import SegmentStatistics
from stegacli.nerv.shape import (
    BASIS_COUNT,
    MAX_PARAMETERS,
    GridLevel,
    GridShape,
    check_parameter_count,
    create_too_small_error,
)


class GridAllocation(NamedTuple):
    """A grid's keyframe spacing, and its fraction of the parameters that earlier grids have not used."""

    frames_per_keyframe: int
    low_motion_fraction: float
    high_motion_fraction: float


class ParameterFractions(NamedTuple):
    """The fractions of the budget for block codes, and the limit for kernels as a fraction of the rest."""

    low_motion_codes: float
    high_motion_codes: float
    max_kernels: float


# By stride, in the order of allocation.
GRID_ALLOCATIONS = {
    32: GridAllocation(1, 0.25, 0.35),
    8: GridAllocation(66, 0.7, 0.1),
    16: GridAllocation(5, 1.0, 1.0),
}
# The mean differences between consecutive frames at which the motion score is 0 and 1.
LOW_MOTION_LEVELS = 2.0
HIGH_MOTION_LEVELS = 4.0
MIN_GRID_CHANNELS = 4
MAX_GRID_CHANNELS = 40
# A grid with a keyframe for every frame may exceed its fraction by this much.
MAX_EXTRA_FRACTION = 0.1
NETWORK_WIDTHS = (96, 80, 64, 48, 32, 16)
# These limits on a decoded segment bound the use of memory and temporary disk space.
MAX_SEGMENT_FRAMES = 300
MAX_SEGMENT_BYTES = 2 * 10**9
PARAMETER_FRACTIONS = ParameterFractions(0.27, 0.55, 0.6)
# In a compact model, codes and kernels take more bits per parameter than grids do.
COMPACT_PARAMETER_FRACTIONS = ParameterFractions(0.1, 0.1, 0.2)
# With many parameters per pixel, codes gain more than grids do, as they do with high motion.
LOW_PARAMETERS_PER_PIXEL = 0.05
HIGH_PARAMETERS_PER_PIXEL = 0.2
CODE_BLOCK_SIDE = 8
MAX_CODES_PER_BLOCK = 6  # On average.
PARAMETERS_PER_CODE = 2  # A position and a value.
BASIS_PARAMETER_COUNT = BASIS_COUNT * 3 * CODE_BLOCK_SIDE**2


def get_default_parameter_count(size: Size, frame_count: int) -> int:
    """Return 3.1M for five seconds of 720p. It grows sublinearly, as larger clips are more redundant."""
    pixel_count = size[0] * size[1]
    scaled_count = 3.1e6 * (pixel_count / (1280 * 720)) ** 0.5 * (frame_count / 132) ** 0.7
    min_count = 750_000 + 0.4 * pixel_count
    return round(min(max(scaled_count, min_count), MAX_PARAMETERS / 2))


def get_default_segment_length(size: Size) -> int:
    frame_bytes = 3 * size[0] * size[1]
    return max(1, min(MAX_SEGMENT_FRAMES, MAX_SEGMENT_BYTES // frame_bytes))


def plan_grid_shapes(
    size: Size,
    segments: Sequence[SegmentStatistics],
    model_size: int | str | None,
    precision: str = "float16",
) -> list[GridShape]:
    """Return a shape for each of `segments`. They divide `model_size` in the ratio of their defaults."""
    if isinstance(model_size, str):
        raise InputError(
            f"--size {model_size} applies only to the original NeRV", "Add --preset paper, or give a number."
        )
    budgets = [get_default_parameter_count(size, segment.frame_count) for segment in segments]
    if model_size:
        default_total = sum(budgets)
        smallest_shape = _allocate_grids(size, frame_count=1, width=NETWORK_WIDTHS[-1], grid_budget=0)
        min_total = math.ceil(smallest_shape.parameter_count * default_total / min(budgets))
        if model_size < min_total:
            raise create_too_small_error(model_size, min_total)
        budgets = [model_size * budget // default_total for budget in budgets]

    is_compact = precision == "compact"
    shapes = []
    for segment, budget in zip(segments, budgets, strict=True):
        motion_score = round(
            _normalize_value(segment.mean_frame_difference, LOW_MOTION_LEVELS, HIGH_MOTION_LEVELS), 1
        )
        shapes.append(choose_grid_shape(size, segment.frame_count, budget, motion_score, is_compact))
    return shapes


@lru_cache(512)
def choose_grid_shape(
    size: Size, frame_count: int, max_parameters: int, motion_score: float = 0, is_compact: bool = False
) -> GridShape:
    """Return the widest network that leaves enough of `max_parameters` to the grids.

    `motion_score` runs from 0 for a clip with little motion to 1 for one with much.
    """
    check_parameter_count(max_parameters)
    fractions = COMPACT_PARAMETER_FRACTIONS if is_compact else PARAMETER_FRACTIONS
    code_count = _choose_code_count(frame_count * size[0] * size[1], max_parameters, motion_score, fractions)
    network_budget = max_parameters
    if code_count:
        network_budget -= PARAMETERS_PER_CODE * code_count + BASIS_PARAMETER_COUNT

    for width in NETWORK_WIDTHS:
        kernel_parameters = _allocate_grids(size, frame_count, width, grid_budget=0).parameter_count
        if kernel_parameters <= fractions.max_kernels * network_budget:
            break

    def count_parameters(grid_budget: int) -> int:
        return _allocate_grids(size, frame_count, width, grid_budget, motion_score).parameter_count

    # Each channel of a grid also widens a kernel, so the grids' budget is found by bisection.
    grid_budget = bisect_right(range(network_budget), network_budget, key=count_parameters) - 1
    shape = _allocate_grids(size, frame_count, width, grid_budget, motion_score)
    return shape.model_copy(update={"codes": code_count})


def _normalize_value(value: float, low: float, high: float) -> float:
    """Map `value` linearly from [`low`, `high`] to [0, 1], with clamping."""
    return min(1, max(0, value - low) / (high - low))


def _choose_code_count(
    pixel_count: int, max_parameters: int, motion_score: float, fractions: ParameterFractions
) -> int:
    """Return the number of block codes for a segment with `pixel_count` pixels in all its frames."""
    density_score = _normalize_value(
        max_parameters / pixel_count, LOW_PARAMETERS_PER_PIXEL, HIGH_PARAMETERS_PER_PIXEL
    )
    fraction_range = fractions.high_motion_codes - fractions.low_motion_codes
    code_fraction = fractions.low_motion_codes + max(motion_score, density_score) * fraction_range
    code_budget = code_fraction * max_parameters
    # A small number of codes would not be worth the parameters of their bases.
    if code_budget <= 2 * BASIS_PARAMETER_COUNT:
        return 0
    code_count = int(code_budget - BASIS_PARAMETER_COUNT) // PARAMETERS_PER_CODE
    return min(code_count, MAX_CODES_PER_BLOCK * pixel_count // CODE_BLOCK_SIDE**2)


def _allocate_grids(
    size: Size, frame_count: int, width: int, grid_budget: int, motion_score: float = 0
) -> GridShape:
    """Return a shape with no codes, whose finest stage has `width` and whose grids divide `grid_budget`."""
    # By stride: the stage's width, gated channels and inner channels. The finest stage has the most cells,
    # so its residual block is thin, but its width limits the content of a block of pixels.
    coarse_width = 2 * width // 3
    stage_channels = {
        32: (coarse_width, 0, coarse_width),
        16: (coarse_width, coarse_width // 2, coarse_width),
        8: (width, 8 * (width // 12), width // 3),
    }
    levels = []
    for stride, allocation in GRID_ALLOCATIONS.items():
        fraction_range = allocation.high_motion_fraction - allocation.low_motion_fraction
        fraction = allocation.low_motion_fraction + motion_score * fraction_range
        cell_count = math.ceil(size[0] / stride) * math.ceil(size[1] / stride)
        target_keyframes = math.ceil((frame_count - 1) / allocation.frames_per_keyframe) + 1

        # A plane is one channel of one keyframe.
        plane_count = max(1, int(grid_budget * fraction / cell_count))
        if allocation.frames_per_keyframe == 1:
            # Too few keyframes cost far more PSNR than too few channels, so this grid may take extra.
            max_plane_count = int((fraction + MAX_EXTRA_FRACTION) * grid_budget / cell_count)
            plane_count = max(plane_count, min(MIN_GRID_CHANNELS * target_keyframes, max_plane_count))
        target_channels = max(MIN_GRID_CHANNELS, min(plane_count // target_keyframes, MAX_GRID_CHANNELS))
        channel_count = min(plane_count, target_channels)
        keyframe_count = min(frame_count, plane_count // channel_count)

        stage_width, gated_channels, inner_channels = stage_channels[stride]
        levels.append(
            GridLevel(
                stride=stride,
                instants=keyframe_count,
                channels=channel_count,
                width=stage_width,
                gated=gated_channels,
                inner=inner_channels,
            )
        )
        grid_budget -= keyframe_count * channel_count * cell_count
    levels.sort(key=lambda level: level.stride, reverse=True)
    return GridShape(width=size[0], height=size[1], frames=frame_count, levels=tuple(levels))
