"""The dimensions from which a network is rebuilt, and their limits. This module does not import torch.

The fields of these records are stored in the headers of model files.
"""

import math
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from stegacli.errors import InputError
from stegacli.files.container import HeaderRecord
from stegacli.media.image.image_io import Size
from stegacli.media.video.playback import MAX_FRAME_SIDE, MAX_FRAMES

MAX_PARAMETERS = 100_000_000
# The limits on the activations of one layer, for one frame.
MAX_GRID_FEATURES = 2**27
MAX_NERV_FEATURES = 2**31
# The original NeRV: its total upscaling, and the frequencies of its positional encoding.
MAX_STRIDE = 360
FREQUENCY_COUNT = 40
# The detail layer: the side of a block in pixels, and the number of patterns in one model.
DETAIL_BLOCK_SIDE = 16
MAX_DETAIL_DEPTH = 128
# The block codes: the number of stored bases, and the rotations and reflections of each.
BASIS_COUNT = 128
SYMMETRY_COUNT = 8

FrameSide = Annotated[int, Field(ge=1, le=MAX_FRAME_SIDE)]
GridChannelCount = Annotated[int, Field(ge=1, le=256)]
UpscaleFactor = Annotated[int, Field(ge=1, le=5)]
FrameCount = Annotated[int, Field(ge=1, le=MAX_FRAMES)]


class VideoShape(HeaderRecord, frozen=True):
    width: FrameSide
    height: FrameSide
    frames: FrameCount

    @property
    def size(self) -> Size:
        return self.width, self.height

    def get_cell_shape(self, stride: int) -> tuple[int, int]:
        """Return the number of rows and columns of cells that cover the frame, including partial cells."""
        return -(-self.height // stride), -(-self.width // stride)


class GridLevel(HeaderRecord, frozen=True):
    """One feature grid and its stage.

    Attributes:
        stride: The side of a grid cell, in pixels.
        instants: The number of keyframes.
        channels: The channels of the grid.
        width: The channels of the stage's convolutions.
        gated: The channels from the coarser stage, which the grid multiplies. If 0, the stage takes
            `width // 2` channels without a gate.
        inner: The channels inside the residual block. If 0, it has `width` channels.
    """

    stride: Annotated[int, Field(ge=4, le=128)]
    instants: FrameCount
    channels: GridChannelCount
    width: Annotated[GridChannelCount, Field(ge=2)]
    gated: Annotated[int, Field(ge=0, le=256)] = 0
    inner: Annotated[int, Field(ge=0, le=256)] = 0


class GridShape(VideoShape, frozen=True):
    """A grid NeRV. `levels` run from coarsest to finest. `codes` is the number of block codes."""

    architecture: Literal["grid"] = "grid"
    levels: Annotated[tuple[GridLevel, ...], Field(min_length=1, max_length=6)]
    codes: Annotated[int, Field(ge=0, le=MAX_PARAMETERS)] = 0

    @property
    def stages(self) -> list[tuple[GridLevel, int, int]]:
        """Each level, with its input channels from the coarser level and its output channels per cell."""
        input_channels = [0] + [level.gated or level.width // 2 for level in self.levels[1:]]
        next_channels = [*input_channels[1:], 3]
        output_channels = [count * scale**2 for count, scale in zip(next_channels, self.scales, strict=True)]
        return list(zip(self.levels, input_channels, output_channels, strict=True))

    @property
    def scales(self) -> list[int]:
        """The upscale factor after each level."""
        factors = [coarse.stride // fine.stride for coarse, fine in pairwise(self.levels)]
        return [*factors, self.levels[-1].stride]

    @property
    def parameter_count(self) -> int:
        total = self.noise_sensitive_parameter_count + self.codes
        for level, input_channels, output_channels in self.stages:
            total += level.instants * math.prod(self.get_cell_shape(level.stride)) * level.channels
            if level.gated:
                total += (9 * level.channels + 1) * input_channels
            # The `spread` and `blend` layers, and the biases of `join` and `out`.
            total += (10 * level.width + 1) * (level.inner or level.width) + 2 * level.width + output_channels
            # The `join` and `out` kernels. Those of the last stage are counted as noise-sensitive.
            if level is not self.levels[-1]:
                total += (9 * (input_channels + level.channels) + output_channels) * level.width
        return total

    @property
    def noise_sensitive_parameter_count(self) -> int:
        """The size of the last stage's `join` and `out` kernels, and of the codes' positions and bases."""
        level, input_channels, output_channels = self.stages[-1]
        join_taps = 1 if level.gated else 9
        total = (join_taps * (input_channels + level.channels) + output_channels) * level.width
        if self.codes:
            total += self.codes + BASIS_COUNT * output_channels
        return total

    @model_validator(mode="after")
    def _validate_levels(self) -> Self:
        for coarse, fine in pairwise(self.levels):
            if coarse.stride not in (2 * fine.stride, 4 * fine.stride):
                raise ValueError(f"stride {fine.stride} is not a half or a quarter of stride {coarse.stride}")
        if self.levels[0].gated:
            raise ValueError("the first level is gated, but has no coarser level")
        for level in self.levels:
            cell_count = math.prod(self.get_cell_shape(level.stride))
            if cell_count * max(level.width, level.gated, level.inner) > MAX_GRID_FEATURES:
                raise ValueError("a frame would take too much memory")
        return self


class NervShape(VideoShape, frozen=True):
    """An original NeRV.

    Attributes:
        channels: The channels of the first feature map.
        scales: The upscale factor of each block.
        hidden: The width of the first linear layer.
        least_width: The minimum number of channels after each block but the first.
    """

    architecture: Literal["nerv"] = "nerv"
    channels: Annotated[int, Field(ge=1, le=1024)]
    scales: tuple[UpscaleFactor, UpscaleFactor, UpscaleFactor, UpscaleFactor, UpscaleFactor]
    hidden: Annotated[int, Field(ge=1, le=512)] = 512
    least_width: Annotated[int, Field(ge=1, le=96)] = 96

    @property
    def widths(self) -> list[int]:
        """The channels of the first feature map, and of the output of each block."""
        widths = [self.channels, self.channels]
        for _ in self.scales[1:]:
            widths.append(max(widths[-1] // 2, self.least_width))
        return widths

    @property
    def parameter_count(self) -> int:
        first_map_size = self.channels * math.prod(self.get_cell_shape(math.prod(self.scales)))
        total = (2 * FREQUENCY_COUNT + 1) * self.hidden + (self.hidden + 1) * first_map_size
        for (input_channels, output_channels), scale in zip(pairwise(self.widths), self.scales, strict=True):
            total += (9 * input_channels + 1) * output_channels * scale**2
        head_bias_count = 3
        return total + self.noise_sensitive_parameter_count + head_bias_count

    @property
    def noise_sensitive_parameter_count(self) -> int:
        """The size of the head's kernel."""
        return 3 * self.widths[-1]

    @model_validator(mode="after")
    def _validate_memory_use(self) -> Self:
        stride = math.prod(self.scales)
        feature_count = math.prod(self.get_cell_shape(stride)) * stride**2 * self.widths[-1]
        if stride > MAX_STRIDE or feature_count > MAX_NERV_FEATURES:
            raise ValueError("a frame would take too much memory")
        return self


NetworkShape = GridShape | NervShape


def count_detail_blocks(size: Size) -> int:
    """Return the number of whole blocks in a frame. Partial blocks carry no detail."""
    width, height = size
    return (width // DETAIL_BLOCK_SIDE) * (height // DETAIL_BLOCK_SIDE)


def check_parameter_count(parameter_count: int) -> None:
    if parameter_count > MAX_PARAMETERS:
        raise InputError(
            f"--size {parameter_count:,} is over the limit of {MAX_PARAMETERS:,} parameters per segment",
            "Lower --size.",
        )


def create_too_small_error(parameter_count: int, min_count: int) -> InputError:
    return InputError(
        f"--size {parameter_count:,} is too small for this video", f"The minimum --size is {min_count:,}."
    )
