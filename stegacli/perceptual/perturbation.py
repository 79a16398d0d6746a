"""Solves for the perturbation that displaces an image's keyed values at the least perceptual cost."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import TaggedImage, create_tagged_image
from stegacli.perceptual.autoencoder import LatentModel
from stegacli.perceptual.cost import (
    DEFAULT_MASKING_EXPONENT,
    PerceptualCost,
    compute_batch_luma,
    convert_to_batch,
)
from stegacli.perceptual.viewing import ViewingConditions
from stegacli.training.descent import minimize_function
from stegacli.training.linear_maps import apply_linear_map

# The regularization weight. It lets a displacement fall short where reaching its target would cost most.
DEFAULT_SLACK = 0.15
DEFAULT_ITERATION_COUNT = 8
# Compensation for transparency treats a lower alpha as this value, which bounds its gain.
MIN_COMPENSATED_ALPHA = 32


@dataclass(frozen=True)
class PerceptualContext:
    """The model, the viewing conditions and the device that every perturbation is computed with."""

    autoencoder: LatentModel
    viewing: ViewingConditions
    device: torch.device


class LumaProjection(Protocol):
    """A linear map from a luma plane to keyed values."""

    @property
    def scale(self) -> float:
        """The norm of one value's basis pattern, times the square root of the pixel count."""

    def project_luma(self, luma: FloatArray) -> FloatArray:
        """Return the values of `luma`."""

    def backproject_values(self, values: FloatArray, size: Size) -> FloatArray:
        """Apply the transpose of `project_luma` at `size` to the leading `values`."""


class PerturbationSolver:
    """Computes perturbations of `cover`, in levels, with shape (1, 3, height, width)."""

    def __init__(
        self,
        cover: TaggedImage,
        projection: LumaProjection,
        context: PerceptualContext,
        masking_exponent: float = DEFAULT_MASKING_EXPONENT,
    ) -> None:
        self._size = cover.size
        self._autoencoder = context.autoencoder
        self._projection = projection
        self.cover = convert_to_batch(create_tagged_image(cover.composite_on_white()).color, context.device)
        opacity = 1 if cover.alpha is None else convert_to_batch(cover.alpha, context.device) / 255
        color = convert_to_batch(cover.color, context.device)
        self._min_change = -color * opacity
        self._max_change = (255 - color) * opacity
        self.perceptual_cost = PerceptualCost(self.cover, context.viewing, masking_exponent)
        self._chroma_weight = self.perceptual_cost.chroma_weight
        self._inverse_weights = (
            self._attenuate_chroma(self.perceptual_cost.compute_inverse_weights()) * opacity
        )

    def restrict_to_grey(self, max_change: float) -> None:
        """Make later perturbations achromatic, and limit them to ±`max_change` levels."""
        self._min_change = self._min_change.clamp(min=-max_change)
        self._max_change = self._max_change.clamp(max=max_change)
        self._chroma_weight = torch.zeros_like(self._chroma_weight)
        self._inverse_weights = self._attenuate_chroma(self._inverse_weights)

    def apply_weights(self, weights: FloatArray) -> None:
        """Multiply each pixel's part in later perturbations by `weights`, of shape (height, width)."""
        self._inverse_weights = self._inverse_weights * torch.from_numpy(weights).to(self.cover.device)

    def solve_perturbation(
        self,
        displacements: FloatArray,
        slack: float = DEFAULT_SLACK,
        iteration_count: int = DEFAULT_ITERATION_COUNT,
    ) -> Tensor:
        """Return the perturbation that achieves `displacements` at the least quadratic cost.

        The optimization runs on the dual problem, which has one Lagrange multiplier per value.
        """
        targets = torch.from_numpy(displacements).to(self.cover.device)
        mean_inverse_weight = compute_batch_luma(self._inverse_weights).mean().item()
        # The mean displacement per unit of multiplier.
        mean_gain = mean_inverse_weight * self._projection.scale**2 / math.prod(self._size) + 1e-6

        def build_perturbation(multipliers: Tensor) -> Tensor:
            pattern = self._projection.backproject_values(multipliers.cpu().numpy(), self._size)
            return self._clamp_change(
                self._inverse_weights * torch.from_numpy(pattern).to(multipliers.device)
            )

        def compute_residuals(multipliers: Tensor) -> tuple[float, Tensor]:
            achieved = self.project_perturbation(build_perturbation(multipliers), len(displacements))
            residuals = achieved + slack * mean_gain * multipliers - targets
            return residuals.norm().item(), residuals

        multipliers = minimize_function(
            compute_residuals, targets / mean_gain, 1 / mean_gain, iteration_count
        )
        return build_perturbation(multipliers)

    @torch.no_grad()
    def solve_with_autoencoder(self, displacements: FloatArray) -> Tensor:
        """Return the regenerated solution, plus a correction for the displacements that regeneration lost."""
        perturbation = self.solve_perturbation(displacements)
        regenerated = self.regenerate_perturbation(perturbation)
        residuals = self.project_perturbation(perturbation - regenerated, len(displacements)).cpu().numpy()
        correction = self.solve_perturbation(residuals, DEFAULT_SLACK / 3, DEFAULT_ITERATION_COUNT // 2)
        return self._clamp_change(regenerated + correction)

    def regenerate_perturbation(self, perturbation: Tensor) -> Tensor:
        """Return G(E(cover + `perturbation`)) − G(E(cover)), in which the reconstruction error cancels."""
        regenerated = self._reconstruct_image(self.cover + perturbation) - self._reconstructed_cover
        return self._clamp_change(self._attenuate_chroma(regenerated))

    def project_perturbation(self, perturbation: Tensor, value_count: int) -> Tensor:
        """Return the displacements of the first `value_count` values. The result is differentiable."""
        return apply_linear_map(
            compute_batch_luma(perturbation),
            lambda luma: self._projection.project_luma(luma)[:value_count],
            lambda gradient: self._projection.backproject_values(gradient, self._size),
        )

    @cached_property
    def _reconstructed_cover(self) -> Tensor:
        return self._reconstruct_image(self.cover)

    def _reconstruct_image(self, image: Tensor) -> Tensor:
        width, height = self._size
        padded = functional.pad(image / 255, (0, -width % 8, 0, -height % 8), "replicate")
        return 255 * self._autoencoder.generate(self._autoencoder.encode(padded))[..., :height, :width]

    def _clamp_change(self, perturbation: Tensor) -> Tensor:
        return perturbation.clamp(self._min_change, self._max_change)

    def _attenuate_chroma(self, perturbation: Tensor) -> Tensor:
        return torch.lerp(perturbation.mean(1, keepdim=True), perturbation, self._chroma_weight)


def apply_perturbation(image: TaggedImage, perturbation: Tensor) -> TaggedImage:
    """Return `image` plus `perturbation`, which is resized to it and compensated for its transparency."""
    width, height = image.size
    planes = []
    # One channel at a time limits the memory that a large image needs.
    for channel in range(image.color.shape[2]):
        change = functional.interpolate(perturbation[:, channel, None].cpu(), (height, width), mode="bicubic")
        change = change[0, 0]
        if image.alpha is not None:
            alpha = torch.tensor(image.alpha[..., 0])
            change *= (alpha > 0) * 255 / alpha.clamp(min=MIN_COMPENSATED_ALPHA)
        planes.append(change.add_(torch.tensor(image.color[..., channel])).round_().clamp_(0, 255).byte())
    return replace(image, color=torch.stack(planes, 2).numpy())
