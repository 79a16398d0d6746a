"""Filtering and resampling of luma planes."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.media.image.image_io import Size
from stegacli.media.video.planes import Frame, YuvFrame

Plane = NDArray[Any]  # (height, width), uint8 or float32


def extract_luma(frame: Frame) -> Plane:
    if isinstance(frame, YuvFrame):
        return frame.luma
    if frame.shape[2] == 1:
        return frame[..., 0]
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)


def get_plane_size(plane: Plane) -> Size:
    """Return (width, height)."""
    return plane.shape[1], plane.shape[0]


def blur_plane(plane: Plane, sigma: float) -> Plane:
    """Apply a Gaussian blur whose standard deviation is `sigma` pixels."""
    kernel_side = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (kernel_side, kernel_side), sigma)


def resize_plane(plane: Plane, size: Size) -> Plane:
    """Resize `plane` to `size`, by area averaging if it shrinks and by cubic interpolation otherwise."""
    width, height = size
    # Halving is much faster than downscaling by any other factor, so it is done first.
    while plane.shape[1] >= 2 * width and plane.shape[0] >= 2 * height:
        plane = cv2.resize(plane, (plane.shape[1] // 2, plane.shape[0] // 2), interpolation=cv2.INTER_AREA)
    is_downscaling = plane.shape[1] >= width and plane.shape[0] >= height
    return cv2.resize(plane, size, interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC)


def downsample_plane(plane: Plane, size: Size) -> Plane:
    """Resize `plane` to `size` in float32, after a low-pass filter that prevents aliasing."""
    width, height = size
    if plane.shape[1] > 4 * width:
        plane = resize_plane(plane, (2 * width, 2 * height))
    sigma = 0.4 * plane.shape[1] / width
    return resize_plane(blur_plane(plane.astype(np.float32), sigma), size)
