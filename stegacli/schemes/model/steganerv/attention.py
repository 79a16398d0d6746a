"""The attention module, which locates the textured regions of a frame, with its loss and its file format."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.files import container
from stegacli.files.inputs import Input, PathLike
from stegacli.training.weights import load_network

DEFAULT_ATTENTION_PATH = Path(__file__).with_name("attention.safetensors")
LAYER_WIDTHS = (3, 16, 32, 64, 3)
VARIANCE_WINDOW_SIDE = 7


class AttentionHeader(container.ContainerHeader, frozen=True):
    kind: str = "attention"
    version: int = 1


class TextureAttention(nn.Module):
    """Maps frames to attention maps. Both are (batch, 3, height, width), with values from 0 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 3, padding=1)
            for in_channels, out_channels in pairwise(LAYER_WIDTHS)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        features = self.layers[0]((4 * frames - 2).contiguous(memory_format=torch.channels_last))
        for layer in self.layers[1:]:
            features = layer(functional.elu(features))
        return features.float().sigmoid()


def compute_attention_loss(frames: Tensor, attention_maps: Tensor) -> Tensor:
    """Return the local variance of a blend of `frames` and their gradients, plus a penalty on the map's area.

    `attention_maps` selects the gradient at each pixel, so a map that covers texture gives a smooth blend.
    """
    from kornia.filters import spatial_gradient  # It is slow to import, and only training needs it.

    gradients = spatial_gradient(frames).mean(2)
    blend = attention_maps * gradients + (1 - attention_maps) * frames
    squared_blend = blend.square()
    local_means = functional.avg_pool2d(blend, VARIANCE_WINDOW_SIDE, 1)
    local_mean_squares = functional.avg_pool2d(squared_blend, VARIANCE_WINDOW_SIDE, 1)
    area_fraction = attention_maps.mean()
    variance_loss = (local_mean_squares - local_means.square()).mean()
    area_penalty = area_fraction ** (3 - 2 * area_fraction)
    return variance_loss + area_penalty


def load_attention(path: PathLike) -> TextureAttention:
    """Load an attention module on the CPU, with its weights frozen."""
    source = Input.from_source(path)
    _, tensors = container.load_file(source, AttentionHeader)
    return load_network(source, TextureAttention, tensors, {}, torch.device("cpu")).requires_grad_(False)
