"""The loss that trains the autoencoder jointly with a QIM mark, through JPEG and the metameric loss."""

import torch
from torch import Tensor

from stegacli.coding.dct import compute_dct_basis
from stegacli.media.distortions import get_jpeg_quantization_table
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.perceptual.autoencoder import Autoencoder
from stegacli.perceptual.cost import compute_batch_luma
from stegacli.perceptual.perturbation import PerceptualContext, PerturbationSolver
from stegacli.perceptual.viewing import ViewingConditions
from stegacli.schemes.image.dct_qim.band import BAND_RADII, BandProjection, FrequencyBand, list_log_aspects
from stegacli.schemes.image.dct_qim.band_allocation import DEFAULT_BAND_CUTOFF
from stegacli.training.loop import StepResult

# Each training step samples these ranges uniformly.
FILL_FRACTION_RANGE = 0.25, 0.7  # the fraction of the band's values that carry bits
DISPLACEMENT_RANGE = 16, 26  # the width of the interval from which a value's displacement is drawn
JPEG_QUALITY_RANGE = 42, 70


def compute_joint_loss(model: Autoencoder, image: Tensor, device: torch.device) -> StepResult:
    """Return the log of the perceptual cost of a random mark, scaled to be just decodable after JPEG.

    `image` is uint8 with shape (3, height, width).
    """
    height, width = (side // 8 * 8 for side in image.shape[1:])
    cover = TaggedImage(image[:, :height, :width].permute(1, 2, 0).numpy().copy())
    band = _sample_band(cover.size)
    secret = torch.randint(256, (32,)).byte().numpy().tobytes()
    context = PerceptualContext(model, ViewingConditions(), device)
    solver = PerturbationSolver(cover, BandProjection(secret, band), context)

    amplitude = _sample_uniform(*DISPLACEMENT_RANGE)
    value_count = int(band.coefficient_count * _sample_uniform(*FILL_FRACTION_RANGE))
    displacements = amplitude * (torch.rand(value_count) - 0.5)
    perturbation = solver.regenerate_perturbation(solver.solve_perturbation(displacements.numpy()))
    displacements = displacements.to(device)

    luma = compute_batch_luma(solver.cover) - 128
    quality = round(_sample_uniform(*JPEG_QUALITY_RANGE))
    luma_change = _simulate_jpeg(luma + compute_batch_luma(perturbation), quality) - luma
    received_displacements = solver.project_perturbation(luma_change.expand(1, 3, -1, -1), value_count)
    gain = (received_displacements @ displacements / (displacements @ displacements)).clamp_min(0.02)
    cost = solver.perceptual_cost.compute_cost(perturbation)
    noise_variance = (received_displacements / gain - displacements).var()
    return StepResult((cost + 1e-6).log() + (noise_variance + 1e-6).log())


def _sample_band(size: Size) -> FrequencyBand:
    """Return one of the two highest bands within the default cutoff at `size`, or else the lowest band."""
    bands = [FrequencyBand(radius, list_log_aspects(size)[0]) for radius in BAND_RADII]
    robust_bands = [band for band in bands if band.get_cutoff(size) <= DEFAULT_BAND_CUTOFF]
    candidates = robust_bands[-2:] or bands[:1]
    return candidates[int(_sample_uniform(0, len(candidates)))]


def _simulate_jpeg(luma: Tensor, quality: int) -> Tensor:
    """Return `luma` after JPEG quantization at `quality`.

    The gradient is that of a smooth staircase function, so it models the quantizer's dead zone.
    """
    basis = luma.new_tensor(compute_dct_basis(8))
    steps = luma.new_tensor(get_jpeg_quantization_table(quality)).view(8, 8)
    blocks = luma.view(len(luma) // 8, 8, -1, 8).transpose(1, 2)
    coefficients = basis @ blocks @ basis.T / steps
    soft_rounded = coefficients - torch.sin(2 * torch.pi * coefficients) / (2 * torch.pi)
    rounded = soft_rounded + (coefficients.round() - soft_rounded).detach()
    return (basis.T @ (rounded * steps) @ basis).transpose(1, 2).reshape(luma.shape)


def _sample_uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()
