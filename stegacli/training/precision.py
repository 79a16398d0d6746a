"""The number formats in which a model's tensors are stored."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stegacli.errors import InputError
from stegacli.files.container import Tensors
from stegacli.training import compact

PRECISIONS = ("float16", "float32", "int8", "compact")
MAX_FLOAT16 = 65_504
MAX_INT8 = 127
# The range of an int8 step's base-2 exponent, and the name suffix of the tensor that stores the exponents.
MIN_EXPONENT = -24
MAX_EXPONENT = 9
EXPONENTS_SUFFIX = ".exponents"
# The step of a compact model's detail and shading layers, in levels.
LAYER_QUANTIZATION_STEP = 0.25


class QuantizationSpec(NamedTuple):
    """How one tensor is quantized.

    Attributes:
        axes: For int8, the axes along which values share a step. The default is all but the first.
        steps_per_rms: For compact, the tensor's RMS divided by its step. By default, the step is
            LAYER_QUANTIZATION_STEP.
        is_grid: For compact, whether the tensor is a feature grid, whose first axis is time.
    """

    axes: tuple[int, ...] | None = None
    steps_per_rms: float | None = None
    is_grid: bool = False


LAYER_QUANTIZATION = QuantizationSpec()


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"--precision {precision} is unknown", f"Use one of: {', '.join(PRECISIONS)}.")


def round_to_precision(tensor: Tensor, precision: str, spec: QuantizationSpec = LAYER_QUANTIZATION) -> Tensor:
    """Return the values that `tensor` will have in a file of `precision`."""
    if precision == "float32":
        return tensor.float()
    if not _needs_quantization(tensor, precision):
        return tensor.clamp(-MAX_FLOAT16, MAX_FLOAT16).half().float()
    if precision == "compact":
        step = _choose_compact_step(tensor, spec)
        return compact.quantize_to_integers(tensor, step) * step
    steps = _choose_int8_exponents(tensor, spec.axes).exp2()
    return (tensor / steps).round().clamp(-MAX_INT8, MAX_INT8) * steps


def serialize_tensor(
    name: str, tensor: Tensor, precision: str, spec: QuantizationSpec = LAYER_QUANTIZATION
) -> Tensors:
    """Return the one or two named arrays that store `tensor` in `precision`."""
    if precision == "float32":
        return {name: tensor.float().cpu().numpy()}
    if not _needs_quantization(tensor, precision):
        return {name: tensor.half().cpu().numpy()}
    if precision == "compact":
        step = _choose_compact_step(tensor, spec)
        return {name + compact.CODED_SUFFIX: compact.encode_tensor(tensor, step, spec.is_grid)}
    exponents = _choose_int8_exponents(tensor, spec.axes)
    integers = round_to_precision(tensor, precision, spec) / exponents.exp2()
    return {
        name: integers.to(torch.int8).cpu().numpy(),
        name + EXPONENTS_SUFFIX: exponents.to(torch.int8).cpu().numpy(),
    }


def deserialize_tensors(stored_tensors: Tensors, max_value_count: int) -> Tensors:
    """Invert `serialize_tensor` for all `stored_tensors`, and decode at most `max_value_count` values.

    A malformed tensor is returned unchanged, so that the caller's shape check rejects it.
    """
    tensors = dict(stored_tensors)
    for name, tensor in stored_tensors.items():
        if name.endswith(compact.CODED_SUFFIX) and tensor.dtype == np.uint8 and tensor.ndim == 1:
            with suppress(ValueError):
                values = compact.decode_tensor(tensor, max_value_count)
                max_value_count -= values.size
                tensors[name.removesuffix(compact.CODED_SUFFIX)] = values
                del tensors[name]
        exponents = tensors.get(name + EXPONENTS_SUFFIX)
        if exponents is not None and _are_valid_exponents(exponents, tensor):
            tensors[name] = tensor * np.exp2(exponents.clip(max=MAX_EXPONENT), dtype=np.float32)
            del tensors[name + EXPONENTS_SUFFIX]
    return tensors


def _are_valid_exponents(exponents: NDArray[Any], tensor: NDArray[Any]) -> bool:
    """Return whether both arrays are int8, and `exponents` broadcasts to the shape of `tensor`."""
    if tensor.dtype != np.int8 or exponents.dtype != np.int8 or tensor.ndim != exponents.ndim:
        return False
    lengths = zip(exponents.shape, tensor.shape, strict=True)
    return all(exponent_length in (1, tensor_length) for exponent_length, tensor_length in lengths)


def _needs_quantization(tensor: Tensor, precision: str) -> bool:
    """Return whether `tensor` is stored as integers. Vectors have few values, and stay in float16."""
    return precision in ("int8", "compact") and tensor.ndim > 1 and tensor.numel() > 0


def _choose_compact_step(tensor: Tensor, spec: QuantizationSpec) -> float:
    if spec.steps_per_rms:
        return compact.choose_quantization_step(tensor, spec.steps_per_rms)
    return LAYER_QUANTIZATION_STEP


def _choose_int8_exponents(tensor: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    """Return the base-2 exponents of the steps. With powers of two, rounding twice changes nothing."""
    max_magnitudes = tensor.float().abs().amax(axes or tuple(range(1, tensor.ndim)), keepdim=True)
    return (max_magnitudes / MAX_INT8).log2().ceil().clamp(MIN_EXPONENT, MAX_EXPONENT)
