"""Geometric corrections for flips, quarter rotations and uniform borders."""

from dataclasses import dataclass, field

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.tagged_image import FULL_REGION, Region

# The largest mean absolute difference from the border's color, in levels, that a line of a border may have.
BORDER_TOLERANCE = 1.0
# JPEG ringing may disturb this many lines of a border.
RINGING_LINE_COUNT = 9
MIN_INTERIOR_SIDE = 48

# (y, x): −1 reverses that axis, and 1 keeps it.
FlipSigns = tuple[int, int]
ALL_FLIP_SIGNS = (1, 1), (1, -1), (-1, 1), (-1, -1)


@dataclass(frozen=True)
class GeometricCorrection:
    """The crop, transposition and flips, in that order, that restore a copy to the marked image."""

    region: Region = field(default_factory=lambda: FULL_REGION)
    is_transposed: bool = False
    flip_signs: FlipSigns = (1, 1)


def flip_spectrum(spectrum: FloatArray, flip_signs: FlipSigns) -> FloatArray:
    """Return the DCT spectrum of the flipped image. A flip negates the odd frequencies along its axis."""
    y_factors, x_factors = (
        np.resize(np.array([1, sign], np.float32), length)
        for sign, length in zip(flip_signs, spectrum.shape, strict=True)
    )
    return spectrum * y_factors[:, None] * x_factors


def find_interior_regions(luma: FloatArray) -> list[Region]:
    """Return the regions of `luma` that may lie inside a uniform border, the likeliest first.

    An edge of the image that has the border's color makes the border seem wider, so symmetric borders are
    candidates too.
    """
    top, bottom, left, right = (
        _measure_border_width(lines) for lines in (luma, luma[::-1], luma.T, luma.T[::-1])
    )
    y_width = min(top, bottom)
    x_width = min(left, right)
    candidates = [
        (top, bottom, left, right),
        (y_width, y_width, x_width, x_width),
        (min(y_width, x_width),) * 4,
    ]
    height, width = luma.shape
    regions = []
    for border_widths in dict.fromkeys(candidates):
        top, bottom, left, right = border_widths
        region = np.s_[top : height - bottom, left : width - right]
        if any(border_widths) and min(luma[region].shape) >= MIN_INTERIOR_SIDE:
            regions.append(region)
    return regions


def _measure_border_width(lines: FloatArray) -> int:
    """Return how many of the leading `lines` belong to a uniform border."""
    samples = lines[:, :: 1 + lines.shape[1] // 500]
    differences = np.abs(samples - np.median(samples[0])).mean(1)
    first_outlier_index = int((differences > BORDER_TOLERANCE).argmax())
    if first_outlier_index == 0 and differences[0] > 4 * BORDER_TOLERANCE:
        return 0
    # The image starts at the first steep increase; smaller increases before it are ringing.
    start = max(0, first_outlier_index - 1)
    transition = differences[start : first_outlier_index + RINGING_LINE_COUNT]
    increases = np.diff(transition, prepend=transition[0])
    return start + int((increases >= 0.4 * increases.max()).argmax())
