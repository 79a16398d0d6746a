"""The precision `compact`: each tensor is stored as entropy-coded integer multiples of one step."""

import math
import struct

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stegacli.coding import entropy

CODED_SUFFIX = ".coded"
# The step's base-2 exponent, and the tensor's shape, padded with zeros to MAX_AXIS_COUNT axes.
TENSOR_HEADER = struct.Struct("<b4I")
MAX_AXIS_COUNT = 4
MIN_EXPONENT = -24
MAX_EXPONENT = 4


def choose_quantization_step(tensor: Tensor, steps_per_rms: float) -> float:
    """Return a power of two near the RMS of `tensor` divided by `steps_per_rms`.

    A tensor that is already quantized keeps its step, so that quantizing twice changes nothing.
    """
    rms = tensor.square().mean().sqrt().item()
    max_magnitude = tensor.abs().max().item()
    target_step = max(
        rms / steps_per_rms, 1.5 * max_magnitude / entropy.MAX_SYMBOL_MAGNITUDE, 2.0**MIN_EXPONENT
    )
    target_exponent = min(round(math.log2(target_step)), MAX_EXPONENT)
    lowest_exponent = max(MIN_EXPONENT, target_exponent - 2)
    for exponent in range(MAX_EXPONENT, lowest_exponent - 1, -1):
        step = 2.0**exponent
        if _is_quantized(tensor, step) and max_magnitude <= entropy.MAX_SYMBOL_MAGNITUDE * step:
            return step
    return 2.0**target_exponent


def quantize_to_integers(tensor: Tensor, step: float) -> Tensor:
    """Return `tensor / step` as floats, rounded and clamped to the range of the entropy coder."""
    limit = entropy.MAX_SYMBOL_MAGNITUDE
    return (tensor.float() / step).round_().clamp_(-limit, limit)


def encode_tensor(
    tensor: Tensor, step: float, is_grid: bool, classes: NDArray[np.uint8] | None = None
) -> NDArray[np.uint8]:
    """Quantize and entropy-code `tensor`. If `is_grid`, its axes are (time, ..., channels)."""
    symbols = quantize_to_integers(tensor, step).short().cpu().numpy()
    padding = [0] * (MAX_AXIS_COUNT - symbols.ndim)
    header = TENSOR_HEADER.pack(int(math.log2(step)), *symbols.shape, *padding)
    coder_shape = (len(symbols), -1, symbols.shape[-1]) if is_grid else (1, -1, 1)
    return np.frombuffer(header + entropy.encode_symbols(symbols.reshape(coder_shape), classes), np.uint8)


def decode_tensor(data: NDArray[np.uint8], max_value_count: int) -> NDArray[np.float32]:
    """Invert `encode_tensor`. Raise ValueError if `data` is damaged or exceeds `max_value_count` values."""
    header = data[: TENSOR_HEADER.size].tobytes().ljust(TENSOR_HEADER.size)
    exponent, *lengths = TENSOR_HEADER.unpack(header)
    shape = [length for length in lengths if length]
    value_count = math.prod(shape)
    if value_count > max_value_count:
        raise ValueError(f"the tensor has {value_count:,} values; the limit is {max_value_count:,}")
    if exponent > MAX_EXPONENT:
        raise ValueError(f"the step's exponent is {exponent}; the limit is {MAX_EXPONENT}")
    symbols = entropy.decode_symbols(data[TENSOR_HEADER.size :].tobytes(), value_count)
    return symbols.reshape(shape) * np.float32(2.0**exponent)


def _is_quantized(tensor: Tensor, step: float) -> bool:
    # A short prefix rejects most steps without a pass over the whole tensor.
    if torch.remainder(tensor.flatten()[:256], step).any():
        return False
    return not torch.remainder(tensor, step).any()
