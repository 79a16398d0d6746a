"""Autoencoders that regenerate a perturbation: the bundled architecture, or one from diffusers."""

import warnings
from pathlib import Path
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from stegacli.errors import InputError
from stegacli.extras import import_optional
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.training.weights import load_network, serialize_weights

# Trained to reconstruct images.
RECONSTRUCTION_MODEL_PATH = Path(__file__).with_name("autoencoder.safetensors")
# The same model, fine-tuned jointly with a mark to regenerate one.
EMBEDDING_MODEL_PATH = Path(__file__).with_name("marking.safetensors")
STRIDE = 4
DIFFUSERS_CLASS_NAMES = ("AutoencoderKL", "VQModel", "AutoencoderTiny")


class LatentModel(Protocol):
    """An encoder and a generator.

    Images have shape (batch, 3, height, width) and values from 0 to 1. Both sides must be multiples of 8.
    """

    def encode(self, images: Tensor) -> Tensor: ...

    def generate(self, latents: Tensor) -> Tensor: ...


class AutoencoderHeader(container.ContainerHeader, frozen=True):
    kind: str = "autoencoder"
    version: int = 1
    width: Annotated[int, Field(ge=1, le=512)] = 48  # the number of hidden channels
    channels: Annotated[int, Field(ge=1, le=64)] = 16  # the number of latent channels


class _ResidualStage(nn.Module):
    """A linear convolution, plus a small non-linear branch for its residual."""

    def __init__(self, input_channels: int, hidden_channels: int, output_channels: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(input_channels, output_channels, 3, padding=1, padding_mode="replicate")
        self.branch = nn.Sequential(
            nn.Conv2d(input_channels, hidden_channels, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(hidden_channels, output_channels, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        features = features.contiguous(memory_format=torch.channels_last)
        return self.linear(features) + self.branch(features)


class Autoencoder(nn.Module):
    """The bundled `LatentModel`, which downsamples by STRIDE."""

    def __init__(self, header: AutoencoderHeader) -> None:
        super().__init__()
        self.header = header
        patch_channels = 3 * STRIDE**2
        self.encoder = nn.Sequential(
            nn.PixelUnshuffle(STRIDE), _ResidualStage(patch_channels, header.width, header.channels)
        )
        self.generator = nn.Sequential(
            _ResidualStage(header.channels, header.width, patch_channels), nn.PixelShuffle(STRIDE)
        )

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images - 0.5)

    def generate(self, latents: Tensor) -> Tensor:
        return self.generator(latents) + 0.5


class DiffusersAutoencoder:
    """Adapts a diffusers autoencoder, whose images range from −1 to 1, to `LatentModel`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def encode(self, images: Tensor) -> Tensor:
        encoded = self._model.encode(2 * images - 1)
        return encoded.latent_dist.mode() if hasattr(encoded, "latent_dist") else encoded.latents

    def generate(self, latents: Tensor) -> Tensor:
        # Vector quantization would remove every small perturbation.
        options = {"force_not_quantize": True} if hasattr(self._model, "quantize") else {}
        return (self._model.decode(latents, **options).sample + 1) / 2


def dump_autoencoder(model: Autoencoder) -> bytes:
    """Return `model` as the contents of a safetensors file."""
    return container.serialize_tensors(model.header, serialize_weights(model))


def load_autoencoder(name: str | None, device: torch.device) -> LatentModel:
    """Load a frozen autoencoder on `device`.

    `name` is a file from `train autoencoder`, a diffusers directory or model name, or None for the bundled
    reconstruction model.
    """
    if name is not None and not Path(name).is_file() and not name.endswith(".safetensors"):
        return _load_diffusers_autoencoder(name, device)
    source = Input.from_source(name or RECONSTRUCTION_MODEL_PATH)
    header, tensors = container.load_file(source, AutoencoderHeader)
    return load_network(source, lambda: Autoencoder(header), tensors, {}, device).requires_grad_(False)


def _load_diffusers_autoencoder(name: str, device: torch.device) -> LatentModel:
    diffusers = import_optional("diffusers", "models")
    model_classes: dict[str, Any] = {
        class_name: getattr(diffusers, class_name) for class_name in DIFFUSERS_CLASS_NAMES
    }
    try:
        # diffusers triggers warnings in the Hugging Face Hub client.
        with warnings.catch_warnings(action="ignore"):
            config = model_classes["AutoencoderKL"].load_config(name)
            model_class = model_classes[config["_class_name"]]
            model = model_class.from_pretrained(name, use_safetensors=True, low_cpu_mem_usage=False)
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"{name}: cannot be loaded as an autoencoder: {str(error).splitlines()[0]}",
            f"It must be one of {', '.join(DIFFUSERS_CLASS_NAMES)}, with safetensors weights.",
        ) from error
    return DiffusersAutoencoder(model.requires_grad_(False).to(device))
