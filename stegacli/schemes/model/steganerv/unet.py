"""The U-Net that decodes a hidden image from a frame."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.media.image.image_io import Size
from stegacli.schemes.model.decoder import UnetShape
from stegacli.schemes.model.steganerv.attention import TextureAttention
from stegacli.training.resizing import resize_planes

# The side of one feature cell in pixels: of the input frame, and of the output image.
FRAME_PATCH_SIDE = 4
IMAGE_BLOCK_SIDE = 4
HEAD_INITIAL_SCALE = 0.1
NORMALIZATION_EPSILON = 1e-3


class _ConvolutionBlock(nn.Module):
    """A 3×3 convolution, RMS normalization over the channels, and GELU."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
        self.norm = nn.RMSNorm(out_channels, 1e-6, elementwise_affine=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm(self.convolution(features).movedim(1, -1))
        return functional.gelu(features.movedim(-1, 1))


class SteganervUnet(nn.Module):
    """A U-Net at the resolution of the image's cells, behind a stem that reads the frame in patches.

    The attribute names are tensor names in decoder files.
    """

    # The mean and the standard deviation of each input channel.
    centre: Tensor
    spread: Tensor

    def __init__(self, shape: UnetShape) -> None:
        super().__init__()
        widths = shape.widths
        self.attention = TextureAttention().requires_grad_(False) if shape.attention else nn.Identity()
        self.register_buffer("centre", torch.zeros(1, 3, 1, 1))
        self.register_buffer("spread", torch.ones(1, 3, 1, 1))
        self.stem = nn.Conv2d(3, widths[0], 2 * FRAME_PATCH_SIDE, FRAME_PATCH_SIDE, padding=FRAME_PATCH_SIDE)
        self.first = _ConvolutionBlock(widths[0], widths[0])
        self.downs = nn.ModuleList(
            _ConvolutionBlock(fine_width, coarse_width, stride=2)
            for fine_width, coarse_width in pairwise(widths)
        )
        self.context = nn.Linear(widths[-1], widths[-1])
        self.lifts = nn.ModuleList(
            nn.Conv2d(coarse_width, 4 * fine_width, 1) for fine_width, coarse_width in pairwise(widths)
        )
        self.ups = nn.ModuleList(_ConvolutionBlock(width, width) for width in widths[:-1])
        self.last = _ConvolutionBlock(widths[0], widths[0])
        self.head = nn.Conv2d(widths[0], shape.planes * IMAGE_BLOCK_SIDE**2, 3, padding=1)
        self.head.weight.data *= HEAD_INITIAL_SCALE
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def calibrate_normalization(self, frames: Tensor) -> None:
        """Set the input normalization from the statistics of `frames`."""
        std, mean = torch.std_mean(self.attention(frames), (0, 2, 3), keepdim=True)
        self.centre[:] = mean
        self.spread[:] = std
        self.spread += NORMALIZATION_EPSILON

    def preprocess_frames(self, frames: Tensor) -> Tensor:
        """Return the normalized frames or attention maps that `forward` takes. This step is not trained."""
        inputs = (self.attention(frames) - self.centre) / self.spread
        return inputs.contiguous(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, image_size: Size) -> Tensor:
        """Return images as (batch, planes, height, width), from 0 to 1. A uniform 0.5 is the blank image."""
        width, height = image_size
        # In bfloat16 on a CPU, a strided convolution over a single column has an incorrect gradient.
        min_cell_count = 2 ** len(self.downs)
        cell_shape = [max(math.ceil(length / IMAGE_BLOCK_SIDE), min_cell_count) for length in (height, width)]
        features = functional.gelu(self.stem(inputs))
        features = resize_planes(features, cell_shape, "bilinear")

        skip_connections = [self.first(features.contiguous(memory_format=torch.channels_last))]
        for down_block in self.downs:
            skip_connections.append(down_block(skip_connections[-1]))
        features = skip_connections.pop()
        features = features + self.context(features.mean((2, 3)))[..., None, None]
        for upsampler, up_block in zip(self.lifts[::-1], self.ups[::-1], strict=True):
            skip_features = skip_connections.pop()
            skip_height, skip_width = skip_features.shape[2:]
            features = functional.pixel_shuffle(upsampler(features), 2)[..., :skip_height, :skip_width]
            features = up_block(skip_features + features)

        blocks = self.head(features + self.last(features)).float()
        return 0.5 + functional.pixel_shuffle(blocks, IMAGE_BLOCK_SIDE)[..., :height, :width] / 4
