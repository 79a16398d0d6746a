"""Storing and loading a network's weights, as tensors named network.*. The default precision is float16."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from stegacli.files.container import Tensors, TensorShapes, check_shapes
from stegacli.files.inputs import Input
from stegacli.training.precision import QuantizationSpec, round_to_precision, serialize_tensor

NetworkT = TypeVar("NetworkT", bound=nn.Module)

NETWORK_PREFIX = "network."
# In a compact model: a tensor's RMS divided by its quantization step.
NOISE_SENSITIVE_STEPS_PER_RMS = 32
KERNEL_STEPS_PER_RMS = 7
GRID_STEPS_PER_RMS = 8
CODE_STEPS_PER_RMS = 4


def round_weights(network: nn.Module, precision: str = "float16", name_suffix: str = "") -> None:
    """Set the weights whose names end with `name_suffix` to their values in a file of `precision`."""
    for name, tensor in network.state_dict().items():
        if not name.endswith(name_suffix):
            continue
        if precision == "float32":
            tensor.copy_(_dither_low_bits(tensor))
        else:
            tensor_precision, spec = _choose_quantization(network, name, precision)
            tensor.copy_(round_to_precision(tensor, tensor_precision, spec))


def serialize_weights(network: nn.Module, precision: str = "float16") -> Tensors:
    tensors: Tensors = {}
    for name, tensor in network.state_dict().items():
        tensor_precision, spec = _choose_quantization(network, name, precision)
        tensors |= serialize_tensor(NETWORK_PREFIX + name, tensor, tensor_precision, spec)
    return tensors


def load_network(
    source: Input,
    create_network: Callable[[], NetworkT],
    tensors: Tensors,
    extra_shapes: TensorShapes,
    device: torch.device,
) -> NetworkT:
    """Return a network with the weights in `tensors`, which were read from `source`.

    `tensors` must hold exactly those weights and `extra_shapes`. No memory is allocated before that check.
    """
    with torch.device("meta"):
        network = create_network()
    weight_shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    stored_shapes = {NETWORK_PREFIX + name: shape for name, shape in weight_shapes.items()}
    check_shapes(source, tensors, {**extra_shapes, **stored_shapes})
    network.to_empty(device=device)
    network.load_state_dict({name: torch.tensor(tensors[NETWORK_PREFIX + name]) for name in weight_shapes})
    return network


def _choose_quantization(network: nn.Module, name: str, precision: str) -> tuple[str, QuantizationSpec]:
    """Return the precision and the quantization of the weight `name`, in a model of `precision`."""
    if name in getattr(network, "noise_sensitive_parameters", ()):
        tensor_precision = "float16" if precision == "int8" else precision
        return tensor_precision, QuantizationSpec(steps_per_rms=NOISE_SENSITIVE_STEPS_PER_RMS)
    if name.endswith("grid.values"):
        # A grid's channels differ in magnitude, so each channel of each keyframe gets its own int8 step.
        return precision, QuantizationSpec(axes=(1, 2), steps_per_rms=GRID_STEPS_PER_RMS, is_grid=True)
    if name == "codes.values":
        return precision, QuantizationSpec(steps_per_rms=CODE_STEPS_PER_RMS)
    return precision, QuantizationSpec(steps_per_rms=KERNEL_STEPS_PER_RMS)


def _dither_low_bits(tensor: Tensor) -> Tensor:
    """Add uniform noise of one float16 step to `tensor`, which makes its low float32 bits uniform.

    Training leaves those bits biased, and float16 leaves them zero. Either would expose an attachment.
    """
    # Anyone could subtract noise with a fixed seed and recover the zeros, so float16 values get a random one.
    is_float16 = torch.equal(tensor, round_to_precision(tensor, "float16"))
    generator = np.random.default_rng(None if is_float16 else 0)
    values = tensor.cpu().numpy()
    float16_steps = np.spacing(np.abs(values).astype(np.float16))
    return torch.from_numpy(
        (values + float16_steps * generator.uniform(-0.5, 0.5, values.shape)).astype(np.float32)
    )
