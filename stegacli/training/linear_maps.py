"""Autograd support for the keyed linear maps, which are implemented in numpy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stegacli.coding.orthogonal_transform import FloatArray

LinearMap = Callable[[FloatArray], FloatArray]


class _LinearMapFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward_map: LinearMap, transpose_map: LinearMap) -> Tensor:
        context.transpose_map = transpose_map
        return torch.from_numpy(forward_map(values.detach().cpu().numpy())).to(values.device)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        input_gradient = context.transpose_map(output_gradient.cpu().numpy())
        return torch.from_numpy(input_gradient).to(output_gradient.device), None, None


def apply_linear_map(values: Tensor, forward_map: LinearMap, transpose_map: LinearMap) -> Tensor:
    """Apply the linear or affine `forward_map` to `values`. `transpose_map` computes the gradient."""
    return _LinearMapFunction.apply(values, forward_map, transpose_map)
