"""The original NeRV (Chen et al., 2021): a positional encoding, two linear layers and five blocks."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.errors import InputError
from stegacli.media.image.image_io import Size
from stegacli.media.video.segmentation import SegmentStatistics
from stegacli.nerv.shape import FREQUENCY_COUNT, NervShape, check_parameter_count, create_too_small_error

FREQUENCY_BASE = 1.25
CHANNELS_BY_SIZE = {"S": 26, "M": 58, "L": 112}
MAX_CHANNELS = 1024
# The length of the first feature map along the frame's short side.
FIRST_MAP_SIDE = 9
# The paper gives the factors for 720p and 1080p. The others keep the first map at about the same size.
UPSCALE_FACTORS = (
    (1, 1, 1, 1, 2), (1, 1, 1, 2, 2), (1, 1, 2, 2, 2), (1, 2, 2, 2, 2), (2, 2, 2, 2, 2), (3, 2, 2, 2, 2),
    (4, 2, 2, 2, 2), (5, 2, 2, 2, 2), (5, 3, 2, 2, 2), (5, 4, 2, 2, 2), (5, 4, 3, 2, 2), (5, 4, 3, 3, 2),
)  # fmt: skip
# The paper's layer widths are divided by one of these if they would exceed the requested parameter count.
WIDTH_DIVISORS = (1, 2, 4, 8)
MAX_PIXELS = 4096 * 2304


class Nerv(nn.Module):
    noise_sensitive_parameters = ("head.weight",)

    def __init__(self, dimensions: NervShape) -> None:
        super().__init__()
        self.dimensions = dimensions
        total_stride = math.prod(dimensions.scales)
        self._first_map_shape = (dimensions.channels, *dimensions.get_cell_shape(total_stride))
        self.stem = nn.ModuleList(
            [
                nn.Linear(2 * FREQUENCY_COUNT, dimensions.hidden),
                nn.Linear(dimensions.hidden, math.prod(self._first_map_shape)),
            ]
        )
        widths = dimensions.widths
        self.blocks = nn.ModuleList(
            nn.Conv2d(input_channels, output_channels * scale**2, 3, padding=1)
            for (input_channels, output_channels), scale in zip(
                pairwise(widths), dimensions.scales, strict=True
            )
        )
        self.head = nn.Linear(widths[-1], 3)
        self.blocks.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def stage_parameters(self) -> list[list[Tensor]]:
        """The weights of each of the seven stages. The last stage includes the head."""
        stages: list[list[Tensor]] = [list(layer.parameters()) for layer in (*self.stem, *self.blocks)]
        stages[-1] += self.head.parameters()
        return stages

    def forward(self, frame_index: int) -> Tensor:
        """Return a frame of shape (height, width, 3), scaled as (level - 128) / 256."""
        dimensions = self.dimensions
        frequencies = FREQUENCY_BASE ** torch.arange(FREQUENCY_COUNT, dtype=torch.float64)
        angles = frequencies * math.pi * frame_index / dimensions.frames
        features = torch.stack([angles.sin(), angles.cos()], 1).flatten().float().to(self.head.weight.device)
        for layer in self.stem:
            features = functional.silu(layer(features))
        features = features.view(1, *self._first_map_shape).contiguous(memory_format=torch.channels_last)
        for block, scale in zip(self.blocks, dimensions.scales, strict=True):
            features = functional.silu(functional.pixel_shuffle(block(features), scale))
        outputs = self.head(features.permute(0, 2, 3, 1))[0, : dimensions.height, : dimensions.width]
        return (127.5 * outputs.float().tanh() - 0.5) / 256


def plan_nerv_shapes(
    size: Size, segments: Sequence[SegmentStatistics], model_size: int | str | None, precision: str
) -> list[NervShape]:
    """Return a shape for each of `segments`. This is a `FitMethod.plan_shapes`; it ignores `precision`."""
    return [choose_nerv_shape(size, segment.frame_count, model_size) for segment in segments]


def choose_nerv_shape(size: Size, frame_count: int, model_size: int | str | None) -> NervShape:
    """Return NeRV-S, M or L if `model_size` is a letter, or the widest shape within that many parameters."""
    width, height = size
    if width * height > MAX_PIXELS:
        raise InputError(
            f"the frames are {width}×{height}; the original NeRV supports up to 4K", "Use --preset fast."
        )
    scales = min(
        UPSCALE_FACTORS, key=lambda factors: abs(math.log(math.prod(factors) * FIRST_MAP_SIDE / min(size)))
    )
    small_channels = CHANNELS_BY_SIZE["S"]
    default_shape = NervShape(
        width=width, height=height, frames=frame_count, channels=small_channels, scales=scales
    )

    def create_shape(channel_count: int, width_divisor: int) -> NervShape:
        fields = {
            "channels": channel_count,
            "hidden": default_shape.hidden // width_divisor,
            "least_width": default_shape.least_width // width_divisor,
        }
        return default_shape.model_copy(update=fields)

    if not isinstance(model_size, int):
        return create_shape(CHANNELS_BY_SIZE[model_size or "S"], width_divisor=1)

    check_parameter_count(model_size)
    for divisor in WIDTH_DIVISORS:
        if create_shape(small_channels // divisor, divisor).parameter_count <= model_size:
            break
    channel_count = bisect_right(
        range(1, MAX_CHANNELS + 1), model_size, key=lambda count: create_shape(count, divisor).parameter_count
    )
    if not channel_count:
        raise create_too_small_error(model_size, create_shape(1, divisor).parameter_count)
    return create_shape(channel_count, divisor)
