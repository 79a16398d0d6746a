"""The embedding domain: a band of the luma's low DCT frequencies, under a keyed orthogonal transform.

The DCT spans the whole image, so a resized copy has the same coefficients.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import compute_dct_basis
from stegacli.coding.lattice import SEARCH_VALUE_COUNT, DitheredLattice
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import Size
from stegacli.schemes.image.dct_qim.prefix_transform import PrefixTransform

BAND_RADII = (33, 42, 53, 67, 84, 106, 133, 168, 212, 267, 336, 400)
# A band excludes frequencies below its radius divided by this, where the image itself is too strong.
INNER_RADIUS_DIVISOR = 12
MAX_LOG_ASPECT = 3
# Resizing rounds the sides, which may change log2 of the aspect ratio by this much.
LOG_ASPECT_TOLERANCE = 0.04
# Whatever the image's size, values are scaled as for an image with a side of this many pixels per unit of
# radius.
PIXELS_PER_RADIUS = 3


@dataclass(frozen=True)
class FrequencyBand:
    """A quarter ellipse of DCT frequencies, whose width is 2 ** `log_aspect` times its height."""

    radius: int
    log_aspect: int

    @property
    def extent(self) -> Size:
        """The number of frequencies that the band spans along x and along y."""
        factor = math.sqrt(2**self.log_aspect)
        return math.ceil(self.radius * factor), math.ceil(self.radius / factor)

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Whether each frequency (y, x) within `extent` belongs to the band."""
        return (self._squared_radii < 1) & (self._squared_radii >= 1 / INNER_RADIUS_DIVISOR**2)

    @cached_property
    def coefficient_count(self) -> int:
        return int(self.mask.sum())

    @cached_property
    def sharpening_filters(self) -> FloatArray:
        """The radial frequency to the powers 0, 2 and 4, with shape (3, `coefficient_count`).

        A linear combination of these filters inverts any gain and any mild blur.
        """
        return (self._squared_radii[self.mask] ** np.arange(3)[:, None]).astype(np.float32)

    def get_cutoff(self, size: Size) -> float:
        """Return the band's highest frequency as a fraction of the Nyquist frequency at `size`."""
        x_extent, y_extent = self.extent
        return max(x_extent / size[0], y_extent / size[1])

    @cached_property
    def _squared_radii(self) -> NDArray[np.float64]:
        """The squared radial frequencies, normalized to 1 on the ellipse.

        Only the final division rounds, so every machine computes the same `mask`.
        """
        x_squares, y_squares = (np.arange(count) ** 2 for count in self.extent)
        aspect_ratio = 2.0**self.log_aspect
        return (x_squares / aspect_ratio + y_squares[:, None] * aspect_ratio) / self.radius**2


def list_log_aspects(size: Size) -> list[int]:
    """Return the `log_aspect` for a cover of `size`, then any that it could have had before a resize."""
    exact_log_aspect = math.log2(size[0] / size[1])
    log_aspects = (
        max(-MAX_LOG_ASPECT, min(MAX_LOG_ASPECT, round(exact_log_aspect + offset)))
        for offset in (0, -LOG_ASPECT_TOLERANCE, LOG_ASPECT_TOLERANCE)
    )
    return list(dict.fromkeys(log_aspects))


def compute_spectrum(luma: FloatArray, extent: Size) -> FloatArray:
    """Return the lowest `extent` DCT coefficients of `luma`, indexed (y, x).

    They are RMS amplitudes in levels, so they do not depend on the size of `luma`.
    """
    height, width = luma.shape
    x_extent, y_extent = extent
    return _get_dct_basis(height, y_extent) @ (luma - luma.mean()) @ _get_dct_basis(width, x_extent).T


class BandProjection:
    """The linear map from luma to the embedded values, for one band and one key.

    It has no learned weights, so extraction depends on no model.
    """

    def __init__(self, secret: bytes, band: FrequencyBand) -> None:
        self.band = band
        stream = KeyedStream(secret, f"jpeg level 1, band {band.radius} {band.log_aspect}")
        self._transform = PrefixTransform(stream, band.coefficient_count)
        self.lattice = DitheredLattice(stream, band.coefficient_count)
        self.scale = PIXELS_PER_RADIUS * band.radius

    def project_filtered(self, spectra: list[FloatArray], filter_slice: slice = slice(3)) -> FloatArray:
        """Return the values of `spectra` under the sharpening filters in `filter_slice`.

        The shape is (spectra, filters, values).
        """
        coefficients = np.stack([self._select_coefficients(spectrum) for spectrum in spectra])
        return self._transform.apply_forward(
            coefficients[:, None] * self.band.sharpening_filters[filter_slice]
        )

    def project_prefixes(self, spectra: list[FloatArray]) -> FloatArray:
        """Return `project_filtered` for the first two filters and the first SEARCH_VALUE_COUNT values."""
        coefficients = np.stack([self._select_coefficients(spectrum) for spectrum in spectra])
        return self._transform.apply_forward_to_pair(
            coefficients, coefficients * self.band.sharpening_filters[1], SEARCH_VALUE_COUNT
        )

    def project_luma(self, luma: FloatArray) -> FloatArray:
        """Return the values of `luma`."""
        spectrum = compute_spectrum(luma, self.band.extent)
        return self._transform.apply_forward(self._select_coefficients(spectrum))

    def backproject_values(self, values: FloatArray, size: Size) -> FloatArray:
        """Apply the transpose of `project_luma` at `size` to `values`, padded with zeros."""
        padded_values = np.pad(values, (0, self.band.coefficient_count - len(values)))
        spectrum = np.zeros(self.band.mask.shape, np.float32)
        spectrum[self.band.mask] = self.scale * self._transform.apply_inverse(padded_values)
        width, height = size
        x_extent, y_extent = self.band.extent
        return _get_dct_basis(height, y_extent).T @ spectrum @ _get_dct_basis(width, x_extent)

    def _select_coefficients(self, spectrum: FloatArray) -> FloatArray:
        x_extent, y_extent = self.band.extent
        return self.scale * spectrum[:y_extent, :x_extent][self.band.mask]


@lru_cache(8)
def _get_dct_basis(length: int, frequency_count: int) -> FloatArray:
    return (compute_dct_basis(length, frequency_count) / length**0.5).astype(np.float32)
