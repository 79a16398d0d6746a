"""Rate-distortion training for compact models: each step quantizes the grids, and penalizes their entropy."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from stegacli.coding import entropy
from stegacli.nerv.grid_nerv import FeatureGrid, GridNeRV
from stegacli.training import compact

QUANTIZATION_STEP = 0.25
# The penalty of a value is log(|value| + RATE_PENALTY_OFFSET).
RATE_PENALTY_OFFSET = 0.25
COMPRESSION_RATIO = 6  # The target, relative to float16.
# The estimated coded size of one kernel weight, one noise-sensitive weight, one block code, and all tables.
KERNEL_BITS = 4.9
NOISE_SENSITIVE_BITS = 7.2
CODE_BITS = 16.5
TABLE_BITS = 8 * 11_000
# The grids get at least this rate, even if the other tensors use up the target size.
MIN_BITS_PER_GRID_VALUE = 0.5
MAX_SAMPLED_VALUES = 150_000
# A sample underestimates the entropy of the whole grid.
SAMPLE_BIAS_CORRECTION = 1.05
UPDATE_INTERVAL_STEPS = 16
INITIAL_WEIGHT_SCALE = 5.0  # Relative to the RMS of the first distortion gradient.
CONTROLLER_GAIN = 0.5
MAX_LOG_EXCESS = 0.5


class RateLoss:
    """An entropy penalty on the grids. A controller adjusts its weight, so that the model meets its size.

    Attributes:
        state: The weight, and the logarithm of the last ratio of estimated to target bits. It is a tensor
            so that checkpoints can store it.
    """

    def __init__(self, network: GridNeRV) -> None:
        self._grids = network.grids
        shape = network.dimensions
        grid_value_count = sum(grid.values.numel() for grid in self._grids)
        kernel_weight_count = sum(weight.numel() for weight in network.parameters())
        sensitive_weight_count = shape.noise_sensitive_parameter_count - shape.codes
        non_grid_bits = (
            KERNEL_BITS * kernel_weight_count
            + (NOISE_SENSITIVE_BITS - KERNEL_BITS) * sensitive_weight_count
            + CODE_BITS * shape.codes
        )
        model_bits = 16 * shape.parameter_count / COMPRESSION_RATIO
        self._target_bits = max(
            model_bits - non_grid_bits - TABLE_BITS, MIN_BITS_PER_GRID_VALUE * grid_value_count
        )
        self.state = torch.zeros(2)

    @staticmethod
    def compute_quantized_features(grid: FeatureGrid, frame_index: int) -> Tensor:
        """Interpolate the quantized keyframes of `grid`, with a straight-through gradient."""
        exact = grid(frame_index)
        quantized = sum(
            compact.quantize_to_integers(grid.values[index], QUANTIZATION_STEP).mul_(
                QUANTIZATION_STEP * weight
            )
            for index, weight in grid.get_keyframe_weights(frame_index)
        )
        return exact + (quantized - exact.detach())

    def add_gradients(self, frame_indices: Sequence[int], frame_count: int) -> None:
        """Add the penalty's gradient. Each value is penalized once per epoch, over the frames that use it."""
        for grid, frame_index in product(self._grids, frame_indices):
            for keyframe_index, weight in grid.get_keyframe_weights(frame_index):
                keyframe = grid.trainable_keyframes[keyframe_index]
                assert keyframe.grad is not None
                if not self.state[0]:
                    self.state[0] = INITIAL_WEIGHT_SCALE * keyframe.grad.square().mean().sqrt().item()
                scale = self.state[0].item() * weight * len(grid.values) / frame_count / len(frame_indices)
                values = keyframe.detach()
                keyframe.grad.addcdiv_(values.sign(), values.abs().add_(RATE_PENALTY_OFFSET), value=scale)

    def update_weight(self, step: int) -> None:
        if step % UPDATE_INTERVAL_STEPS:
            return
        estimated_bits = self._estimate_grid_bits(step // UPDATE_INTERVAL_STEPS)
        log_excess = math.log(SAMPLE_BIAS_CORRECTION * (estimated_bits + 1) / self._target_bits)
        log_excess = max(-MAX_LOG_EXCESS, min(MAX_LOG_EXCESS, log_excess))
        # This is a PI controller on the logarithm of the weight, in incremental form.
        excess_change = log_excess - self.state[1].item()
        self.state[0] *= math.exp(CONTROLLER_GAIN * (log_excess + 4 * excess_change))
        self.state[1] = log_excess

    @torch.no_grad()
    def quantize_grids(self) -> None:
        for grid in self._grids:
            grid.values.copy_(
                compact.quantize_to_integers(grid.values, QUANTIZATION_STEP) * QUANTIZATION_STEP
            )

    def _estimate_grid_bits(self, update_index: int) -> float:
        """Estimate the coded size of the grids from a sample of cells, which `update_index` offsets."""
        total_bits = 0.0
        for grid in self._grids:
            cells = grid.values.flatten(1, 2)
            stride = 1 + cells.numel() // MAX_SAMPLED_VALUES
            offset = update_index % min(stride, cells.shape[1])
            sample = cells[:, offset::stride]
            symbols = compact.quantize_to_integers(sample, QUANTIZATION_STEP).short().cpu().numpy()
            total_bits += entropy.estimate_coded_bits(symbols) * cells.numel() / sample.numel()
        return total_bits
