"""Resizing by two matrix products. MPS lacks torch's area mode, and the gradient of its antialiasing."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


def resize_planes(planes: Tensor, shape: Sequence[int], mode: str) -> Tensor:
    """Resize the last two axes of `planes` to `shape`, which is (height, width), in float32.

    `mode` is "area", or "bilinear", which includes antialiasing.
    """
    height, width = shape
    row_weights = _create_resampling_matrix(planes.shape[-2], height, mode, planes.device)
    column_weights = _create_resampling_matrix(planes.shape[-1], width, mode, planes.device)
    with torch.autocast(planes.device.type, enabled=False):
        return row_weights.T @ (planes.float() @ column_weights)


@lru_cache(32)
def _create_resampling_matrix(
    input_length: int, output_length: int, mode: str, device: torch.device
) -> Tensor:
    """Return the weight of each input sample in each output sample, as (input_length, output_length)."""
    input_indices = torch.arange(input_length)[:, None]
    if mode == "area":
        scaled_edges = torch.arange(output_length + 1) * input_length
        starts = scaled_edges[:-1] // output_length
        stops = -(-scaled_edges[1:] // output_length)
        weights = ((input_indices >= starts) & (input_indices < stops)).float()
    else:
        scale = input_length / output_length
        output_centers = (torch.arange(output_length) + 0.5) * scale
        distances = (input_indices + 0.5 - output_centers).abs()
        weights = (1 - distances / max(1, scale)).clamp_min(0)
    return (weights / weights.sum(0)).to(device)
