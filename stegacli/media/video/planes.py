"""Planar frames as codecs store them: limited-range BT.709 YCbCr, with optionally subsampled chroma."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stegacli.media.image.image_io import Pixels, Size, get_image_size

Uint8Plane = NDArray[np.uint8]
LevelPlane = NDArray[np.float32]  # full-range samples, on the scale of 8-bit RGB

LUMA_WEIGHTS = np.array([0.2126, 0.7152, 0.0722], np.float32)
BT709_YCBCR_FROM_RGB = np.array([LUMA_WEIGHTS, (-0.1146, -0.3854, 0.5), (0.5, -0.4542, -0.0458)], np.float32)
LUMA_BLACK_LEVEL = 16
LUMA_WHITE_LEVEL = 235
CHROMA_ZERO_LEVEL = 128
# The size of one limited-range step, in full-range levels.
LUMA_RANGE_SCALE = np.float32(255 / 219)
CHROMA_RANGE_SCALE = np.float32(255 / 224)

# Re-encoded copies often have the wrong color matrix or range. Each row of LUMA_HYPOTHESES has the weights
# of Y, Cb and Cr that restore the original luma for one combination of those errors.
MATRIX_CORRECTIONS = ((1, 0, 0), (1, -0.118, -0.213), (1, 0.102, 0.196))
RANGE_CORRECTIONS = (1, 219 / 255, 255 / 219)
LUMA_HYPOTHESES = np.concatenate([gain * np.array(MATRIX_CORRECTIONS) for gain in RANGE_CORRECTIONS]).astype(
    np.float32
)


@dataclass(frozen=True)
class YuvFrame:
    luma: Uint8Plane
    cb: Uint8Plane
    cr: Uint8Plane


Frame = Pixels | YuvFrame


def get_frame_size(frame: Frame) -> Size:
    return get_image_size(frame.luma if isinstance(frame, YuvFrame) else frame)


def convert_to_full_range_ycbcr(frame: Frame) -> list[LevelPlane]:
    """Return the Y plane, from 0 to 255, and the Cb and Cr planes, centered on 0."""
    if isinstance(frame, YuvFrame):
        return [
            _expand_range(frame.luma, LUMA_BLACK_LEVEL, LUMA_RANGE_SCALE),
            _expand_range(frame.cb, CHROMA_ZERO_LEVEL, CHROMA_RANGE_SCALE),
            _expand_range(frame.cr, CHROMA_ZERO_LEVEL, CHROMA_RANGE_SCALE),
        ]
    ycbcr = BT709_YCBCR_FROM_RGB @ frame.reshape(-1, 3).astype(np.float32).T
    return list(ycbcr.reshape(3, *frame.shape[:2]))


def _expand_range(plane: Uint8Plane, zero_level: int, scale: np.float32) -> LevelPlane:
    levels = plane.astype(np.float32, order="C")
    levels -= zero_level
    levels *= scale
    return levels
