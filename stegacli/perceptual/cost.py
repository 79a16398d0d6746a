"""The perceptual cost of changing each pixel of an image."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.image_io import Pixels, Size
from stegacli.perceptual.metameric import (
    FOVEA_WEIGHT,
    LUMA_WEIGHTS,
    MIN_IMAGE_SIDE,
    MetamericLoss,
    compute_fovea_loss,
    compute_fovea_mask,
)
from stegacli.perceptual.viewing import ViewingConditions
from stegacli.training.resizing import resize_planes

# The fovea covers the same fraction of an image at any resolution, so it is modeled at about this size.
VIEW_PIXEL_COUNT = 256 * 256
MAX_VIEW_SIDE = 1024
# The weight of the metameric loss relative to the masked squared error, at --foveation 1.
METAMERIC_WEIGHT = 0.17
# Local contrast, in levels, at which texture starts to mask a change, and above which it masks no better.
MASKING_ONSET = 0.25
MASKING_SATURATION = 5.0
DEFAULT_MASKING_EXPONENT = 1.15
# A tinted change carries luma most efficiently, but is visible as mottling in smooth areas. Its extra cost
# is TINT_COST there, and half of that at a local contrast of TINT_TEXTURE.
TINT_COST = 8.0
TINT_TEXTURE = 1.2
# A tint is also visible where the image is achromatic, as on a page of text: below this chroma, in levels.
NEUTRAL_CHROMA = 1.0


def convert_to_batch(pixels: Pixels, device: torch.device) -> Tensor:
    """Return grey or RGB `pixels` as floats in levels, with shape (1, 3, height, width)."""
    return torch.tensor(pixels, device=device).permute(2, 0, 1)[None].expand(-1, 3, -1, -1).float()


def compute_batch_luma(batch: Tensor) -> Tensor:
    """Return the luma of the first image in `batch`, with shape (height, width)."""
    return torch.tensordot(batch.new_tensor(LUMA_WEIGHTS), batch[0], 1)


class PerceptualCost:
    """The metameric loss around the gaze, plus a texture-masked squared error that protects smooth areas."""

    def __init__(
        self, cover: Tensor, viewing: ViewingConditions, masking_exponent: float = DEFAULT_MASKING_EXPONENT
    ) -> None:
        height, width = cover.shape[2:]
        self._cover = cover
        self._metameric_weight = METAMERIC_WEIGHT * viewing.foveation
        self._view_shape = _get_view_shape(height, width)
        self._gazes = viewing.gazes
        self._fovea_mask = _compute_full_size_fovea(height, width, viewing).to(cover.device)
        texture = _measure_texture(compute_batch_luma(cover)[None, None])
        self._masking_weights = _compute_masking_weights(texture, masking_exponent)
        chroma = _apply_box_blur(cover.amax(1, keepdim=True) - cover.amin(1, keepdim=True), 2)
        self._tint_weights = TINT_COST / (1 + (texture / TINT_TEXTURE) ** 2)
        # The fraction of a perturbation's tint that each pixel keeps.
        self.chroma_weight = 1 - 1 / (1 + (chroma / NEUTRAL_CHROMA) ** 4)

    def compute_cost(self, change: Tensor) -> Tensor:
        """Return the cost of adding `change` to the cover, as a weighted sum of squared levels."""
        tint = change - change.mean(1, keepdim=True)
        masked_cost = (self._masking_weights * (change.square() + self._tint_weights * tint.square())).sum()
        if not self._metameric_weight:
            return masked_cost
        periphery_loss = 255**2 * self._metameric_loss.periphery(self._resize_to_view(self._cover + change))
        metameric_loss = (compute_fovea_loss(change, self._fovea_mask) + periphery_loss).sum()
        return masked_cost + self._metameric_weight * change.numel() * metameric_loss

    def compute_inverse_weights(self) -> Tensor:
        """Return each sample's optimal change per unit of luma gradient, under the cost's quadratic part."""
        luma_weights = self._cover.new_tensor(LUMA_WEIGHTS).view(1, 3, 1, 1)
        direction = luma_weights.mean() + (luma_weights - luma_weights.mean()) / (1 + self._tint_weights)
        fovea_weights = (
            self._metameric_weight
            * FOVEA_WEIGHT
            * self._fovea_mask**2
            * (direction * luma_weights).sum(1, keepdim=True)
        )
        return direction / (self._masking_weights + fovea_weights)

    @cached_property
    def _metameric_loss(self) -> MetamericLoss:
        return MetamericLoss(self._resize_to_view(self._cover), self._gazes)

    def _resize_to_view(self, images: Tensor) -> Tensor:
        return resize_planes(images, self._view_shape, "bilinear") / 255


def compute_gaze_weights(size: Size, viewing: ViewingConditions) -> FloatArray:
    """Return the factor by which the gaze raises the cost of each pixel, with shape (height, width)."""
    width, height = size
    fovea_mask = _compute_full_size_fovea(height, width, viewing)[0, 0]
    return (1 + METAMERIC_WEIGHT * viewing.foveation * FOVEA_WEIGHT / 3 * fovea_mask**2).sqrt().numpy()


def _compute_full_size_fovea(height: int, width: int, viewing: ViewingConditions) -> Tensor:
    fovea_mask = compute_fovea_mask(_get_view_shape(height, width), viewing.gazes)
    return functional.interpolate(fovea_mask, (height, width), mode="bilinear")


def _get_view_shape(height: int, width: int) -> tuple[int, int]:
    """Return the height and the width at which the metameric loss is computed."""
    scale = min(1, (VIEW_PIXEL_COUNT / (height * width)) ** 0.5)
    view_height, view_width = (
        min(max(MIN_IMAGE_SIDE, round(side * scale)), MAX_VIEW_SIDE) for side in (height, width)
    )
    return view_height, view_width


def _compute_masking_weights(texture: Tensor, masking_exponent: float) -> Tensor:
    """Return the weights of the squared error, normalized so that their reciprocals have a mean of 1."""
    inverse_weights = texture.clamp(0, MASKING_SATURATION).add_(MASKING_ONSET).pow_(masking_exponent)
    return inverse_weights.mean() / inverse_weights


def _measure_texture(luma: Tensor) -> Tensor:
    """Return the local contrast in levels.

    It is a geometric mean, so that an edge does not make the smooth area next to it count as textured.
    """
    contrast = _apply_box_blur((luma - _apply_box_blur(luma, 2)).abs(), 1)
    return _apply_box_blur(contrast.add_(0.3).log_(), 3).exp_().sub_(0.3)


def _apply_box_blur(plane: Tensor, radius: int) -> Tensor:
    for dim, padding in ((2, (0, 0, radius, radius)), (3, (radius, radius, 0, 0))):
        length = plane.shape[dim]
        padded = functional.pad(plane, padding, "replicate")
        plane = padded.narrow(dim, 0, length).clone()
        for shift in range(1, 2 * radius + 1):
            plane += padded.narrow(dim, shift, length)
    return plane.div_((2 * radius + 1) ** 2)
