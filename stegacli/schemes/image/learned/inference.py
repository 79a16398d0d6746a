"""Embedding in and extracting from images of any size with a learned model."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stegacli.coding.convolutional import BitArray
from stegacli.files.inputs import Input
from stegacli.media.image.tagged_image import ImageFormat, TaggedImage, create_tagged_image
from stegacli.perceptual.autoencoder import LatentModel
from stegacli.perceptual.cost import convert_to_batch
from stegacli.perceptual.perturbation import apply_perturbation
from stegacli.schemes.carriers import ImageCarrier
from stegacli.schemes.image.learned import framing
from stegacli.schemes.image.learned.model import ImageModel, load_image_model, resolve_autoencoder
from stegacli.training.devices import select_device, use_full_precision

MAX_ATTEMPT_COUNT = 16
RESAMPLING_CORRECTION_COUNT = 3
MAX_UPDATE_RMS = 0.7 / 255  # Of one gradient update, for samples from 0 to 1.
# Gradient updates push every bit's log-likelihood ratio toward this value.
TARGET_LLR = 4.5
# Raw bits are not authenticated, but an unmarked image nearly always has some bit with a smaller LLR.
MIN_RAW_LLR = 1.0
# The LLR that every bit must reach falls from attempt to attempt, because a small model is never confident.
INITIAL_REQUIRED_LLR = 3.0
FINAL_REQUIRED_LLR = 1.2 * MIN_RAW_LLR
EPSILON = 1e-12


class LoadedImageModel:
    """The learned model in `source`. Only embedding loads its autoencoder."""

    def __init__(self, source: Input, device_name: str | None, autoencoder_name: str | None = None) -> None:
        self.source = source
        self._device = select_device(device_name)
        self._autoencoder_name = autoencoder_name
        self._model = load_image_model(source, self._device)
        self.bit_count = self._model.header.bits
        self.side = self._model.header.side
        self.is_authenticated = framing.get_capacity_bytes(self.bit_count) > 0  # otherwise its bits are raw

    @cached_property
    def autoencoder(self) -> LatentModel:
        return resolve_autoencoder(self._model, self.source, self._autoencoder_name, self._device)

    def embed_bits(
        self, cover: ImageCarrier, bits: BitArray, image_format: ImageFormat
    ) -> Iterator[ImageCarrier]:
        """Yield encoded copies of `cover` in which every one of `bits` is confident.

        The bits have no error correction, so weak ones are strengthened along the retriever's gradient.
        """
        model = self._model
        cover_input = _prepare_input(model, cover.image)
        signs = 2.0 * torch.tensor(bits[None], device=cover_input.device) - 1
        with use_full_precision():
            stego = model.generate_stegos(cover_input, signs, self.autoencoder).clamp(0, 1)
        for required_llr in np.linspace(INITIAL_REQUIRED_LLR, FINAL_REQUIRED_LLR, MAX_ATTEMPT_COUNT):
            stego_image = _transfer_to_cover(model, stego, cover.image)
            copy = cover.open_copy(stego_image.encode(image_format, lossless=True))
            copy_input = _prepare_input(model, copy.image).requires_grad_()
            margins = model.retriever(copy_input) * signs
            if margins.min() >= required_llr:
                yield copy
            stego = (stego - _compute_update(margins, copy_input)).clamp(0, 1)

    def extract_bits(self, image: TaggedImage) -> BitArray | None:
        """Return the bits in `image`. Raw bits have no other check, so return None if any is in doubt."""
        with use_full_precision():
            llrs = self._model.retriever(_prepare_input(self._model, image))[0].cpu()
        is_confident = llrs.abs().min() >= MIN_RAW_LLR  # This is also false for NaN.
        if not self.is_authenticated and not is_confident:
            return None
        return (llrs > 0).byte().numpy()


def _transfer_to_cover(model: ImageModel, stego: Tensor, cover: TaggedImage) -> TaggedImage:
    """Return `cover`, perturbed so that it approximates `stego` at the model's resolution."""
    is_grayscale = cover.color.shape[2] == 1
    perturbation = torch.zeros_like(stego)
    stego_image = cover
    # Upscaling a perturbation and downscaling it again blurs it, so the residual is added repeatedly.
    for _ in range(RESAMPLING_CORRECTION_COUNT):
        perturbation += 255 * (stego - _prepare_input(model, stego_image))
        stego_image = apply_perturbation(
            cover, perturbation.mean(1, keepdim=True) if is_grayscale else perturbation
        )
    return stego_image


def _compute_update(margins: Tensor, model_input: Tensor) -> Tensor:
    """Return what to subtract from `model_input` to raise its signed LLRs, `margins`, toward TARGET_LLR."""
    loss = (TARGET_LLR - margins).clamp_min(0).square().sum()
    (gradient,) = torch.autograd.grad(loss, model_input)
    newton_step = 2 * loss.detach() * gradient / (gradient.square().sum() + EPSILON)
    # A longer step would disturb the other bits.
    return newton_step * min(1, MAX_UPDATE_RMS / (newton_step.std().item() + EPSILON))


def _prepare_input(model: ImageModel, image: TaggedImage) -> Tensor:
    """Return `image`, composited on white and resized, as (1, 3, side, side) from 0 to 1."""
    side = model.header.side
    resized_image = create_tagged_image(image.composite_on_white()).resize((side, side))
    return convert_to_batch(resized_image.color, model.embedder.weight.device) / 255
