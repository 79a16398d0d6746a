"""The gradient mask, which concentrates the fine-tuning of a NeRV in its smallest weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from stegacli.settings import PaperOptions

# The magnitude that replaces zero. In float16, anything smaller rounds to zero.
MIN_WEIGHT_MAGNITUDE = 2.0**-25


def compute_masks(stages: Sequence[Sequence[Tensor]], options: PaperOptions) -> dict[Tensor, Tensor]:
    """Return the mask of each weight tensor in `stages`: |w|^−α, normalized to sum to 1 in each stage."""
    masks = {}
    for stage_number, weights in enumerate(stages, 1):
        alpha = options.alpha
        if options.rising_alpha:
            alpha *= stage_number / len(stages)
        magnitudes = torch.cat([weight.detach().flatten() for weight in weights]).abs()
        magnitudes = magnitudes.clamp_min(MIN_WEIGHT_MAGNITUDE)
        # The softmax of the logarithm avoids the power itself, which would overflow.
        stage_mask = torch.softmax(-alpha * magnitudes.log(), 0)
        flat_masks = stage_mask.split([weight.numel() for weight in weights])
        for weight, flat_mask in zip(weights, flat_masks, strict=True):
            masks[weight] = torch.empty_like(weight).copy_(flat_mask.view(weight.shape))
    return masks


def register_mask_hooks(
    optimizer: Optimizer, stages: Sequence[Sequence[Tensor]], options: PaperOptions
) -> None:
    """Make `optimizer` mask its gradients or its updates, as `options.mask` selects.

    Adam's normalization cancels a mask on the gradient, except where the masked gradient falls below its
    epsilon. A mask on the update is not cancelled.
    """
    masks = compute_masks(stages, options)
    previous_weights: dict[Tensor, Tensor] = {}

    def mask_gradients(*_: object) -> None:
        for weight, mask in masks.items():
            assert weight.grad is not None
            weight.grad *= mask

    def save_weights(*_: object) -> None:
        for weight in masks:
            previous_weights[weight] = weight.detach().clone()

    def mask_updates(*_: object) -> None:
        for weight, mask in masks.items():
            weight.data.copy_(previous_weights[weight].lerp_(weight.data, mask))

    if options.mask == "gradient":
        optimizer.register_step_pre_hook(mask_gradients)
    elif options.mask == "update":
        optimizer.register_step_pre_hook(save_weights)
        optimizer.register_step_post_hook(mask_updates)
