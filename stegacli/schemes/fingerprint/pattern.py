"""The spread-spectrum pattern of one copy: a random sign for each DCT coefficient in a frequency band.

The pattern is defined on the reference, and scaled up to the source. In a video it cross-fades from one key
pattern to the next, so that averaging the frames does not reveal it. Stored receipts depend on everything
here except the texture mask.
"""

import math
from functools import lru_cache

import cv2
import numpy as np

from stegacli.coding.dct import compute_dct_basis
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import Size
from stegacli.schemes.fingerprint.planes import Plane, blur_plane, resize_plane

# Frequencies are in cycles per pixel of the reference.
IMAGE_FREQUENCY_RANGE = (0.02, 0.14)
VIDEO_FREQUENCY_RANGE = (0.012, 0.065)
# The band of a small video is extended, up to MAX_FREQUENCY, until it has this many coefficients.
MIN_VIDEO_COEFFICIENTS = 2200
MAX_FREQUENCY = 0.2
# Power is proportional to frequency ** -slope.
IMAGE_SPECTRAL_SLOPE = 1
VIDEO_SPECTRAL_SLOPE = 0.5
# The more slowly a pattern changes, the better a codec preserves it.
KEY_PATTERN_INTERVAL_SECONDS = 6
# A video's text watermark occupies the lowest 32×32 coefficients. The band excludes them if the video is
# large enough.
SIGNATURE_BLOCK_SIDE = 32
# A flat area outside these luma levels is a letterbox bar or a page background.
BLACK_LEVEL = 20
WHITE_LEVEL = 232


class PatternBand:
    """The DCT coefficients that the patterns of one reference use.

    Its planes have `size`, which is half of `reference_size`.
    """

    def __init__(self, reference_size: Size, is_video: bool) -> None:
        width, height = reference_size
        self.size = (math.ceil(width / 2), math.ceil(height / 2))
        self._is_video = is_video
        column_count = math.ceil(2 * MAX_FREQUENCY * width)
        row_count = math.ceil(2 * MAX_FREQUENCY * height)
        self._x_basis = compute_dct_basis(self.size[0], column_count).astype(np.float32)
        self._y_basis = compute_dct_basis(self.size[1], row_count).astype(np.float32)

        low_cutoff, high_cutoff = _get_frequency_range(reference_size, is_video)
        self.max_frequency = 2 * high_cutoff  # in cycles per pixel of a plane
        rows, columns = np.ogrid[:row_count, :column_count]
        squared_frequencies = np.square(rows / (2 * height)) + np.square(columns / (2 * width))
        is_above_low_cutoff = squared_frequencies >= low_cutoff**2 + 1e-12
        is_below_high_cutoff = squared_frequencies < high_cutoff**2 - 1e-12
        self._is_in_band = is_above_low_cutoff & is_below_high_cutoff
        if is_video and min(reference_size) >= 3 * SIGNATURE_BLOCK_SIDE:
            self._is_in_band[:SIGNATURE_BLOCK_SIDE, :SIGNATURE_BLOCK_SIDE] = False

        slope = VIDEO_SPECTRAL_SLOPE if is_video else IMAGE_SPECTRAL_SLOPE
        powers = np.sqrt(squared_frequencies[self._is_in_band]) ** -slope
        self.amplitudes = np.sqrt(powers / powers.sum() * math.prod(self.size)).astype(np.float32)

    def get_blend_weights(self, seconds: float) -> dict[int, float]:
        """Return the weights of the key patterns at `seconds` in the reference, by key pattern index."""
        if not self._is_video:
            return {0: 1}
        pattern_index, fraction = divmod(seconds / KEY_PATTERN_INTERVAL_SECONDS, 1)
        angle = fraction * math.pi / 2
        return {int(pattern_index): math.cos(angle), int(pattern_index) + 1: math.sin(angle)}

    def generate_signs(self, seed: bytes, pattern_index: int) -> FloatArray:
        """Return ±1 for each coefficient of one key pattern."""
        return KeyedStream(seed, f"receipt pattern 1 {pattern_index}").draw_signs(len(self.amplitudes))

    def synthesize_plane(self, signs: FloatArray) -> Plane:
        """Return the inverse DCT of the coefficients that have these `signs`."""
        spectrum = np.zeros(self._is_in_band.shape, np.float32)
        spectrum[self._is_in_band] = signs * self.amplitudes
        return self._y_basis.T @ spectrum @ self._x_basis

    def compute_correlations(self, plane: Plane) -> FloatArray:
        """Return the vector whose inner product with any signs equals that of `plane` with their pattern."""
        spectrum = self._y_basis @ plane @ self._x_basis.T
        return spectrum[self._is_in_band] * self.amplitudes


class FingerprintPattern:
    """The pattern that `seed` generates in `band`. Its planes have the size of the band."""

    def __init__(self, band: PatternBand, seed: bytes) -> None:
        self.band = band
        self.seed = seed

        @lru_cache(2)  # a frame blends two key patterns
        def get_key_pattern(pattern_index: int) -> Plane:
            return band.synthesize_plane(band.generate_signs(seed, pattern_index))

        self.get_key_pattern = get_key_pattern

    def render_plane(self, seconds: float) -> Plane:
        """Return the pattern at `seconds` in the reference, with a mean square of 1."""
        weights = self.band.get_blend_weights(seconds)
        return np.sum([weight * self.get_key_pattern(index) for index, weight in weights.items()], 0)

    def render_masked_plane(self, luma: Plane, seconds: float = 0) -> Plane:
        """Return the pattern weighted by the texture mask of `luma`, which has the size of the band.

        The mean square is 1, or less if much of the frame is a letterbox bar or a page background.
        """
        return self.render_plane(seconds) * compute_texture_mask(luma)


def scale_pattern(pattern: Plane, size: Size, max_rms: float) -> Plane:
    """Resize `pattern` to `size`, and scale it to a root mean square of at most `max_rms`."""
    plane = resize_plane(pattern, size)
    rms = cv2.norm(plane) / plane.size**0.5
    plane *= max_rms / max(1, rms)
    return plane


def compute_texture_mask(luma: Plane) -> Plane:
    """Return a gain for each pixel of `luma`: high in texture, and 0 in flat black or white areas."""
    detail = blur_plane(np.abs(luma - blur_plane(luma, 1)), 0.6)
    # A geometric mean keeps a high gain from spreading into the flat area beside an edge.
    texture = np.exp(blur_plane(np.log(detail + 0.3), 1.5))
    mask = (np.minimum(texture, 5) + 0.5) ** 0.5
    mask /= np.sqrt(np.mean(np.square(mask)))
    is_background = (detail < 0.1) & ((luma < BLACK_LEVEL) | (luma > WHITE_LEVEL))
    return mask * (1 - 2 * blur_plane(is_background.astype(np.float32), 2)).clip(0)


def _get_frequency_range(reference_size: Size, is_video: bool) -> tuple[float, float]:
    if not is_video:
        return IMAGE_FREQUENCY_RANGE
    width, height = reference_size
    low_cutoff, default_high_cutoff = VIDEO_FREQUENCY_RANGE
    required_high_cutoff = math.sqrt(MIN_VIDEO_COEFFICIENTS / (math.pi * width * height))
    return low_cutoff, min(MAX_FREQUENCY, max(default_high_cutoff, required_high_cutoff))
