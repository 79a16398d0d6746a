"""Downsampling and affine warping of a single-channel float image."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stegacli.media.image.image_io import Size

FloatPlane = NDArray[np.float32]


def downsample_plane(plane: FloatPlane, factor: int) -> FloatPlane:
    """Return the mean of each `factor` × `factor` block of `plane`."""
    return np.asarray(Image.fromarray(plane).reduce(factor))


def warp_plane(
    plane: FloatPlane, matrix: np.ndarray, offset: np.ndarray, size: Size, fill_value: int
) -> FloatPlane:
    """Return a plane of `size` whose pixel at (row, column) is sampled at `matrix @ pixel + offset`."""
    # Pillow measures coordinates from the corner of a pixel, and orders them (x, y).
    corner_offset = 0.5 + offset - matrix @ (0.5, 0.5)
    coefficients = (*matrix[1, ::-1], corner_offset[1], *matrix[0, ::-1], corner_offset[0])
    warped_image = Image.fromarray(plane).transform(
        size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC, fillcolor=fill_value
    )
    return np.asarray(warped_image)
