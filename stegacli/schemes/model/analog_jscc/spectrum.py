"""The linear stage of an image's code: its lowest DCT coefficients, with one gain for each frequency band.

A band of variance v has a gain proportional to v^(-1/4). That minimizes the error for a given power when
every code value receives the same noise.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stegacli.coding.dct import compute_dct_basis
from stegacli.media.image.image_io import Pixels

# Luma, two chroma planes, and alpha.
PLANE_COUNT = 4
# The first coefficient of each band, with coefficients in order of frequency.
BAND_STARTS = (0, *(4**octave for octave in range(1, 10)))
BAND_COUNT = len(BAND_STARTS)
# A gain is stored as one byte, and equals 2 ** ((byte - UNIT_GAIN_BYTE) / GAIN_STEPS_PER_OCTAVE).
GAIN_STEPS_PER_OCTAVE = 8
UNIT_GAIN_BYTE = 160
VARIANCE_FLOOR = 0.05

# The search that divides a code among the planes.
CANDIDATE_LENGTH_COUNT = 400
MIN_LOG_MULTIPLIER = -12.0
MAX_LOG_MULTIPLIER = 30.0
BISECTION_ITERATIONS = 24

# The orthonormal transform from RGBA to the opponent color planes and alpha.
_COLOR_TRANSFORM = torch.tensor([[1.0, 1, 1, 0], [1, 0, -1, 0], [1, -2, 1, 0], [0, 0, 0, 1]])
_COLOR_TRANSFORM /= _COLOR_TRANSFORM.norm(dim=1, keepdim=True)


@dataclass(frozen=True)
class TileCodec:
    """The linear map between the pixels of one tile and its code."""

    height: int
    width: int
    # The number of retained coefficients in each plane.
    coefficient_counts: tuple[int, ...]
    # The stored gain bytes, with shape (PLANE_COUNT, BAND_COUNT).
    gains: NDArray[np.uint8]

    @property
    def code_length(self) -> int:
        return sum(self.coefficient_counts)

    @property
    def has_alpha(self) -> bool:
        return self.coefficient_counts[-1] > 0

    def encode_tile(self, pixels: Pixels) -> Tensor:
        """Return the `code_length` values that encode the (height, width, planes) `pixels`."""
        retained_coefficients = [
            plane[:count]
            for plane, count in zip(compute_spectrum(pixels), self.coefficient_counts, strict=False)
        ]
        return torch.cat(retained_coefficients) * self._expand_gains()

    def decode_tile(self, code: Tensor) -> Tensor:
        """Return the tile for `code` as (planes, height, width), in levels relative to 128."""
        device = code.device
        plane_count = PLANE_COUNT if self.has_alpha else PLANE_COUNT - 1
        pixel_count = self.height * self.width
        frequency_order = _get_frequency_order(self.height, self.width)
        coefficient_indices = torch.cat(
            [
                plane_index * pixel_count + frequency_order[:count]
                for plane_index, count in enumerate(self.coefficient_counts)
            ]
        )
        spectrum = code.new_zeros(plane_count * pixel_count)
        spectrum[coefficient_indices.to(device)] = code / self._expand_gains().to(device)
        y_basis = _get_dct_basis(self.height, device)
        x_basis = _get_dct_basis(self.width, device)
        opponent_planes = y_basis.T @ spectrum.view(plane_count, self.height, self.width) @ x_basis
        return torch.tensordot(_COLOR_TRANSFORM[:plane_count, :plane_count].T.to(device), opponent_planes, 1)

    def _expand_gains(self) -> Tensor:
        """Return the gain of each code value."""
        band_gains = np.exp2((self.gains.astype(np.float32) - UNIT_GAIN_BYTE) / GAIN_STEPS_PER_OCTAVE)
        band_sizes = _compute_band_sizes(self.coefficient_counts)
        return torch.from_numpy(np.repeat(band_gains.ravel(), band_sizes.ravel()))


class TileSpectrum:
    """The coefficients of a tile that fit in `max_code_length` values, and the power that they require."""

    def __init__(self, pixels: Pixels, max_code_length: int) -> None:
        self._height, self._width, plane_count = pixels.shape
        self._sample_count = pixels.size
        # Element [plane, n] is the energy of the plane's n lowest coefficients. A missing alpha has none.
        cumulative_energy = np.zeros((PLANE_COUNT, self._height * self._width + 1))
        cumulative_energy[:plane_count, 1:] = compute_spectrum(pixels).double().square().cumsum(1).numpy()
        counts = _allocate_coefficients(cumulative_energy[:plane_count], max_code_length)
        self.coefficient_counts = (*counts, 0)[:PLANE_COUNT]

        truncated_energy = sum(
            plane_energy[-1] - plane_energy[count]
            for plane_energy, count in zip(cumulative_energy, self.coefficient_counts, strict=True)
        )
        self.truncation_error = truncated_energy / self._sample_count

        band_sizes = _compute_band_sizes(self.coefficient_counts)
        band_energies = np.diff(np.take_along_axis(cumulative_energy, band_sizes.cumsum(1), 1), prepend=0)
        self._band_stds = np.sqrt(band_energies / np.maximum(band_sizes, 1) + VARIANCE_FLOOR)
        self._total_std = float((band_sizes * self._band_stds).sum())

    def compute_code_energy(self, target_error: float, noise_std: float) -> float:
        """Return the code's sum of squares at which `noise_std` adds an MSE of `target_error` to the tile."""
        return (noise_std * self._total_std) ** 2 / (target_error * self._sample_count)

    def create_codec(self, target_error: float, noise_std: float) -> TileCodec:
        """Return the codec for `target_error`. Gains are rounded down, so they never exceed that energy."""
        gains = np.sqrt(self.compute_code_energy(target_error, noise_std) / self._total_std / self._band_stds)
        gain_steps = np.floor(np.log2(gains) * GAIN_STEPS_PER_OCTAVE)
        gain_bytes = np.clip(gain_steps + UNIT_GAIN_BYTE, 0, 255).astype(np.uint8)
        return TileCodec(self._height, self._width, self.coefficient_counts, gain_bytes)


def compute_spectrum(pixels: Pixels) -> Tensor:
    """Return the DCT of each opponent color plane as (planes, height × width), lowest frequency first."""
    height, width, plane_count = pixels.shape
    opponent_planes = torch.tensordot(
        _COLOR_TRANSFORM[:plane_count, :plane_count], torch.tensor(pixels).permute(2, 0, 1) - 128.0, 1
    )
    y_basis = _get_dct_basis(height, opponent_planes.device)
    x_basis = _get_dct_basis(width, opponent_planes.device)
    spectrum = y_basis @ opponent_planes @ x_basis.T
    return spectrum.flatten(1)[:, _get_frequency_order(height, width)]


def _allocate_coefficients(cumulative_energy: NDArray[np.float64], max_code_length: int) -> list[int]:
    """Return the number of coefficients to retain in each plane, with at most `max_code_length` in total.

    Each plane maximizes its retained energy minus a Lagrange multiplier times its count. Bisection finds the
    smallest common multiplier at which the counts fit.
    """
    plane_count = cumulative_energy.shape[0]
    max_count = cumulative_energy.shape[1] - 1
    candidate_counts = np.unique(np.geomspace(1, max_count, CANDIDATE_LENGTH_COUNT).round().astype(int))
    counts = np.ones(plane_count, int)
    lower_bound = MIN_LOG_MULTIPLIER
    upper_bound = MAX_LOG_MULTIPLIER
    for _ in range(BISECTION_ITERATIONS):
        log_multiplier = (lower_bound + upper_bound) / 2
        scores = cumulative_energy[:, candidate_counts] - math.exp(log_multiplier) * candidate_counts
        trial_counts = candidate_counts[scores.argmax(1)]
        if trial_counts.sum() > max_code_length:
            lower_bound = log_multiplier
        else:
            upper_bound = log_multiplier
            counts = trial_counts
    # Unused code values go to the planes in order, starting with luma.
    for plane_index in range(plane_count):
        counts[plane_index] = min(max_count, counts[plane_index] + max_code_length - counts.sum())
    return [int(count) for count in counts]


def _compute_band_sizes(coefficient_counts: tuple[int, ...]) -> NDArray[np.int64]:
    """Return the number of retained coefficients in each band: (planes, BAND_COUNT)."""
    plane_ends = np.array(coefficient_counts)[:, None]
    return np.diff(np.minimum(BAND_STARTS, plane_ends), append=plane_ends)


@lru_cache(16)
def _get_frequency_order(height: int, width: int) -> Tensor:
    """Return the flat indices of a (height, width) spectrum, in order of radial frequency."""
    # Stored codes depend on this order, so it uses integer arithmetic and a stable sort.
    squared_radius = (torch.arange(height)[:, None] * width) ** 2 + (torch.arange(width) * height) ** 2
    return squared_radius.flatten().argsort(stable=True)


@lru_cache(32)
def _get_dct_basis(length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(compute_dct_basis(length)).float().to(device)
