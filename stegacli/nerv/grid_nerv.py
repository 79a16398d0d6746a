"""A NeRV that keeps most of its parameters in feature grids, so that it fits in minutes.

The names of the submodules and buffers are `state_dict` keys, which model files store.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.media.image.image_io import Pixels
from stegacli.nerv.block_codes import BlockCodes
from stegacli.nerv.motion import CLOCK_COLUMN, Motion, create_static_motion, roll_frame
from stegacli.nerv.shape import GridLevel, GridShape


class FeatureGrid(nn.Module):
    """Feature maps at a few keyframes, interpolated linearly in time."""

    values: Tensor  # (keyframes, rows, columns, channels)

    def __init__(self, level: GridLevel, dimensions: GridShape, motion: Motion) -> None:
        super().__init__()
        shape = (level.instants, *dimensions.get_cell_shape(level.stride), level.channels)
        self.register_buffer("values", torch.empty(shape))
        # With a keyframe for nearly every frame, even spacing is best.
        is_sparse = 2 * level.instants <= dimensions.frames
        self._motion = motion if is_sparse else create_static_motion(dimensions.frames)
        self.trainable_keyframes: list[Tensor] = []

    def create_trainable_keyframes(self) -> list[Tensor]:
        """Return one trainable view of `values` per keyframe, so that a step updates only those it used."""
        self.trainable_keyframes = [keyframe.detach().requires_grad_() for keyframe in self.values]
        return self.trainable_keyframes

    def get_keyframe_weights(self, frame_index: int) -> list[tuple[int, float]]:
        """Return the index and the weight of the one or two keyframes that a frame interpolates."""
        frame_time = int(self._motion[frame_index, CLOCK_COLUMN])
        end_time = max(1, int(self._motion[-1, CLOCK_COLUMN]))
        keyframe_index, remainder = divmod(frame_time * (len(self.values) - 1), end_time)
        if not remainder:
            return [(keyframe_index, 1)]
        fraction = remainder / end_time
        return [(keyframe_index, 1 - fraction), (keyframe_index + 1, fraction)]

    def forward(self, frame_index: int) -> Tensor:
        is_training = bool(self.trainable_keyframes) and torch.is_grad_enabled()
        keyframes = self.trainable_keyframes if is_training else self.values
        weights = self.get_keyframe_weights(frame_index)
        first_index, _ = weights[0]
        if len(weights) == 1:
            return keyframes[first_index]
        second_index, fraction = weights[1]
        return keyframes[first_index].lerp(keyframes[second_index], fraction)


class GridStage(nn.Module):
    """Combines one grid's features with those of the coarser stage.

    `forward` does not apply `out`, which maps each cell to the `output_channels` of the next stage.
    """

    def __init__(
        self, level: GridLevel, grid: FeatureGrid, input_channels: int, output_channels: int, is_last: bool
    ) -> None:
        super().__init__()
        self.grid = grid
        # Multiplicative gating: to first order, a small shift is the texture's gradient times the motion.
        self.gate = nn.Conv2d(level.channels, input_channels, 3, padding=1) if level.gated else None
        # In the last stage, the gate already covers the neighbouring cells, at a much lower cost.
        radius = 0 if level.gated and is_last else 1
        self.join = nn.Conv2d(input_channels + level.channels, level.width, 1 + 2 * radius, padding=radius)
        inner_channels = level.inner or level.width
        self.spread = nn.Conv2d(level.width, inner_channels, 3, padding=1)
        self.blend = nn.Linear(inner_channels, level.width)
        self.out = nn.Linear(level.width, output_channels)

    def forward(self, features: Tensor, coarse_features: Tensor | None) -> Tensor:
        """Return the stage's hidden features. All features are (frames, rows, columns, channels)."""
        if coarse_features is not None:
            coarse_features = _crop_features(coarse_features, *features.shape[1:3])
            features = features.to(coarse_features.dtype)
            if self.gate:
                coarse_features = torch.addcmul(
                    coarse_features, coarse_features, _apply_convolution(self.gate, features)
                )
            else:
                coarse_features = functional.gelu(coarse_features)
            features = torch.cat([coarse_features, features], 3)
        features = _apply_convolution(self.join, features)
        inner_features = functional.gelu(_apply_convolution(self.spread, functional.gelu(features)))
        return features + self.blend(inner_features)


class GridNeRV(nn.Module):
    """A pyramid of grid stages, from coarsest to finest.

    No convolution runs above the finest grid's resolution: the head outputs whole blocks of pixels.
    """

    def __init__(self, dimensions: GridShape) -> None:
        super().__init__()
        self.dimensions = dimensions
        # The grids share this array, so it must be modified in place.
        self.motion = create_static_motion(dimensions.frames)
        self._upscale_factors = dimensions.scales
        finest_level = dimensions.levels[-1]
        self.stages = nn.ModuleList()
        for level, input_channels, output_channels in dimensions.stages:
            grid = FeatureGrid(level, dimensions, self.motion)
            self.stages.append(GridStage(level, grid, input_channels, output_channels, level is finest_level))
        self.codes = _create_block_codes(dimensions)
        for weight in self.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    @classmethod
    def create_untrained(cls, dimensions: GridShape) -> Self:
        network = cls(dimensions)
        for grid in network.grids:
            grid.values.normal_(std=0.01)
        # The head starts small, since random block patterns take many steps to unlearn.
        for weight in network.head.parameters():
            weight.data *= 0.1
        return network

    @property
    def noise_sensitive_parameters(self) -> tuple[str, ...]:
        """The `state_dict` keys of a few kernels in which noise costs as much as in all other weights."""
        last_index = len(self.stages) - 1
        return f"stages.{last_index}.join.weight", f"stages.{last_index}.out.weight", "codes.bases"

    @property
    def grids(self) -> list[FeatureGrid]:
        return [stage.grid for stage in self.stages if isinstance(stage, GridStage)]

    @property
    def head(self) -> nn.Module:
        return self.stages[-1].get_submodule("out")

    def compute_hidden_features(self, grid_features: Sequence[Tensor]) -> Tensor:
        """Return the input of the head, given a batch of features from each grid."""
        hidden = self.stages[0](grid_features[0], None)
        for index, (previous_stage, stage) in enumerate(pairwise(self.stages)):
            hidden = cells_to_pixels(
                previous_stage.get_submodule("out")(hidden), self._upscale_factors[index]
            )
            hidden = stage(grid_features[index + 1], hidden)
        return hidden

    def render_cells(self, frame_index: int) -> Tensor:
        """Return a frame's blocks without their codes, as (1, rows, columns, samples)."""
        return self.head(self.compute_hidden_features([grid(frame_index)[None] for grid in self.grids]))

    def forward(self, frame_index: int) -> Tensor:
        """Return a frame of shape (height, width, 3), scaled as (level - 128) / 256."""
        cells = self.render_cells(frame_index)
        if self.codes:
            cells = self.codes(cells, frame_index)
        pixels = cells_to_pixels(cells, self._upscale_factors[-1])
        frame = _crop_features(pixels, self.dimensions.height, self.dimensions.width).squeeze(0)
        return roll_frame(frame, self.motion[frame_index])

    def stabilize_frame(self, frame: Pixels, frame_index: int) -> Tensor:
        """Undo the global motion of a source `frame`, which gives the head's training target."""
        device = self.grids[0].values.device
        return roll_frame(torch.from_numpy(frame).to(device), -self.motion[frame_index])


def cells_to_pixels(cells: Tensor, scale: int) -> Tensor:
    """Apply a pixel shuffle by `scale`. The channel is the innermost axis, so the copy has long runs."""
    return cells.unflatten(-1, (scale, scale, -1)).transpose(-4, -3).flatten(-3, -2).flatten(-4, -3)


def pixels_to_cells(frame: Tensor, stride: int) -> Tensor:
    """Convert `frame` from (height, width, 3) to (rows, columns, samples), with edge padding."""
    for axis in (0, 1):
        padding = -frame.shape[axis] % stride
        if padding:
            edge = frame.narrow(axis, -1, 1)
            frame = torch.cat([frame] + [edge] * padding, axis)
    # 32-bit words are copied several times faster than bytes.
    words = frame.contiguous().view(len(frame) // stride, stride, -1, 3 * stride).view(torch.int32)
    return words.transpose(1, 2).flatten(2).view(frame.dtype)


def _create_block_codes(dimensions: GridShape) -> BlockCodes | None:
    if not dimensions.codes:
        return None
    stride = dimensions.levels[-1].stride
    blocks_per_frame = math.prod(dimensions.get_cell_shape(stride))
    return BlockCodes(dimensions.codes, dimensions.frames, blocks_per_frame, 3 * stride**2)


def _apply_convolution(layer: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply `layer` to `features` whose last axis is the channel."""
    return layer(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _crop_features(features: Tensor, row_count: int, column_count: int) -> Tensor:
    # Even a slice that drops nothing costs two passes over the tensor in the backward step.
    if features.shape[1:3] == (row_count, column_count):
        return features
    return features[:, :row_count, :column_count]
