"""The learned image model, and its file format."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from stegacli.errors import InputError
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.perceptual import autoencoder as autoencoders
from stegacli.perceptual.autoencoder import Autoencoder, AutoencoderHeader, LatentModel
from stegacli.schemes.image.learned.retriever import ResNetShape, Retriever
from stegacli.training.weights import load_network

MIN_SIDE = 32
MAX_SIDE = 1024
SIDE_MULTIPLE = 8
MAX_BIT_COUNT = 4096
MAX_AUTOENCODER_NAME_LENGTH = 255
LatentDimension = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class ImageModelHeader(container.ContainerHeader, frozen=True):
    kind: str = "image model"
    version: int = 2
    side: Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE, multiple_of=SIDE_MULTIPLE)]
    bits: Annotated[int, Field(ge=1, le=MAX_BIT_COUNT)]
    latent: tuple[LatentDimension, LatentDimension, LatentDimension]  # (channels, rows, columns)
    retriever: ResNetShape
    max_pooling: bool = True  # Version 1 always has it.
    # A stegacli autoencoder is stored in the file. For a diffusers model only the name is stored, and the
    # user must supply the model again.
    autoencoder: AutoencoderHeader | Annotated[str, Field(max_length=MAX_AUTOENCODER_NAME_LENGTH)]


class ImageModel(nn.Module):
    """The embedder maps bits to a latent, the merger adds that to the cover's, and the retriever decodes."""

    def __init__(self, header: ImageModelHeader) -> None:
        super().__init__()
        self.header = header
        channel_count, row_count, column_count = header.latent
        self.embedder = nn.Linear(header.bits, channel_count * row_count * column_count, bias=False)
        self.merger = nn.ModuleList(
            nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False) for _ in range(2)
        )
        for kernel in self.merger.parameters():
            nn.init.dirac_(kernel)
        self.retriever = Retriever(header.retriever, header.bits, header.max_pooling)
        if isinstance(header.autoencoder, AutoencoderHeader):
            self.autoencoder = Autoencoder(header.autoencoder).requires_grad_(False)

    def generate_stegos(
        self, covers: Tensor, signs: Tensor, autoencoder: LatentModel, gain: Tensor | float = 1
    ) -> Tensor:
        """Embed `signs`, (batch, bits) of ±1, in `covers`, (batch, 3, side, side) from 0 to 1."""
        input_merger, output_merger = self.merger
        payload_latents = gain * self.embedder(signs).unflatten(1, self.header.latent)
        stego_latents = output_merger(input_merger(autoencoder.encode(covers)) + payload_latents)
        return autoencoder.generate(stego_latents)


def draw_random_signs(batch_size: int, bit_count: int, device: torch.device) -> Tensor:
    """Return (batch_size, bit_count) random values of ±1. They are drawn on the CPU for every `device`."""
    return 2.0 * torch.randint(2, (batch_size, bit_count)).to(device) - 1


def check_model_size(side: int, bit_count: int) -> None:
    """Raise InputError if `side` or `bit_count` is out of range."""
    if side % SIDE_MULTIPLE != 0 or not MIN_SIDE <= side <= MAX_SIDE:
        raise InputError(
            f"--side is {side}; expected a multiple of {SIDE_MULTIPLE} from {MIN_SIDE} to {MAX_SIDE:,}",
            f"Use a multiple of {SIDE_MULTIPLE} from {MIN_SIDE} to {MAX_SIDE:,}.",
        )
    if not 1 <= bit_count <= MAX_BIT_COUNT:
        raise InputError(
            f"--bits is {bit_count}; expected 1 to {MAX_BIT_COUNT:,}", f"Use from 1 to {MAX_BIT_COUNT:,}."
        )


def load_image_model(source: Input, device: torch.device) -> ImageModel:
    """Load the model in `source` for inference on `device`."""
    header, tensors = container.load_file(source, ImageModelHeader)
    model = load_network(source, lambda: ImageModel(header), tensors, {}, device)
    return model.eval().requires_grad_(False)


def resolve_autoencoder(
    model: ImageModel, source: Input, autoencoder_name: str | None, device: torch.device
) -> LatentModel:
    """Return the autoencoder that `model` was trained with: the one in its file, or `autoencoder_name`."""
    header = model.header
    autoencoder: LatentModel
    if isinstance(header.autoencoder, AutoencoderHeader):
        if autoencoder_name is not None:
            raise InputError(f"{source}: already contains its autoencoder", "Leave out --autoencoder.")
        autoencoder = model.autoencoder
    elif autoencoder_name is None:
        raise InputError(f"{source}: was trained with {header.autoencoder}", "Name that with --autoencoder.")
    else:
        autoencoder = autoencoders.load_autoencoder(autoencoder_name, device)

    latent_shape = measure_latent_shape(autoencoder, header.side, device)
    if latent_shape != header.latent:
        raise InputError(
            f"{source}: was trained with another autoencoder: "
            f"the latent shape is {latent_shape}; expected {header.latent}",
            "Check --autoencoder.",
        )
    return autoencoder


def measure_latent_shape(autoencoder: LatentModel, side: int, device: torch.device) -> tuple[int, int, int]:
    """Return the (channels, rows, columns) of the latent of an image of `side`×`side` pixels."""
    latents = autoencoder.encode(torch.zeros(1, 3, side, side, device=device))
    _, channel_count, row_count, column_count = latents.shape
    return channel_count, row_count, column_count
