"""Re-encoding of a modified image with the tables of its source JPEG, with minimal generation loss.

Decoding to RGB interpolates chroma and clips colors. Encoding those pixels would blur the chroma again, and
change the coefficients of every clipped block. The modification is therefore added to the YCbCr samples of
the source JPEG, which quantize to their original coefficients.
"""

from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np
from PIL import Image, JpegImagePlugin

from stegacli.coding.dct import decode_blocks
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import (
    AXIS_SWAPPING_ORIENTATIONS,
    Pixels,
    apply_orientation,
    open_image,
    read_orientation,
)
from stegacli.media.image.tagged_image import JPEG_FORMAT, ImageFormat, TaggedImage, read_image

DEFAULT_LUMA_TABLE_SUM = 370  # the sum of the luma quantization steps of JPEG_FORMAT
# Pillow's codes for chroma subsampling.
SUBSAMPLING_444 = 0
SUBSAMPLING_422 = 1
SUBSAMPLING_420 = 2
YCBCR_FROM_RGB = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)


def list_jpeg_formats(source: Input) -> list[ImageFormat]:
    """Return the candidate formats for a JPEG copy of `source`, from coarse to fine quantization.

    If `source` is a JPEG, the first has its quantization tables and subsampling. The last is `JPEG_FORMAT`.
    """
    with open_image(source) as image:
        if not isinstance(image, JpegImagePlugin.JpegImageFile) or image.mode == "CMYK":
            return [JPEG_FORMAT]
        tables = [np.reshape(table, (8, 8)) for table in image.quantization.values()]
        subsampling = max(SUBSAMPLING_444, JpegImagePlugin.get_sampling(image))
        if read_orientation(image) in AXIS_SWAPPING_ORIENTATIONS:  # The copy is stored upright.
            tables = [table.T for table in tables]
            if subsampling == SUBSAMPLING_422:
                subsampling = SUBSAMPLING_444
        options = {"subsampling": subsampling, "progressive": "progressive" in image.info, "optimize": True}
        is_rgb = image.info.get("adobe_transform") == 0 and "jfif" not in image.info
        if is_rgb:
            options |= {"keep_rgb": True, "subsampling": SUBSAMPLING_444}
    formats = []
    for divisor in (1, 2, 4):
        if divisor == 1 or tables[0].sum() / divisor > DEFAULT_LUMA_TABLE_SUM:
            scaled_tables = [(table // divisor).clip(1, 255).ravel().tolist() for table in tables]
            formats.append(replace(JPEG_FORMAT, save_options=options | {"qtables": scaled_tables}))
    return [*formats, JPEG_FORMAT]


class CoverReencoder:
    """Encodes modified versions of one cover image, in any format."""

    def __init__(self, source: Input) -> None:
        self._source = source

    def encode_image(self, image: TaggedImage, output_format: ImageFormat) -> bytes:
        """Encode the upright `image`. An `output_format` with qtables must come from `list_jpeg_formats`."""
        has_cover_tables = "qtables" in output_format.save_options
        if not has_cover_tables or image.color.shape[2] != 3 or self._cover_ycbcr is None:
            return image.encode(output_format, lossless=False)
        rgb_difference = cv2.subtract(image.color, self._cover.color, dtype=cv2.CV_32F)
        samples = cv2.add(self._cover_ycbcr, cv2.transform(rgb_difference, YCBCR_FROM_RGB), dtype=cv2.CV_8U)
        ycbcr_image = Image.frombuffer("YCbCr", image.size, samples.tobytes())
        return image.encode(output_format, lossless=False, image=ycbcr_image)

    @cached_property
    def _cover(self) -> TaggedImage:
        return read_image(self._source)

    @cached_property
    def _cover_ycbcr(self) -> Pixels | None:
        """The upright YCbCr samples of the cover, or None if it is not a YCbCr JPEG.

        Subsampled chroma is upsampled by repetition, so that the encoder's averaging restores it exactly.
        """
        jpeg = self._cover.jpeg
        if jpeg is None or jpeg.is_rgb:
            return None
        with open_image(self._source) as image:
            image.draft("YCbCr", None)
            samples = np.array(image)
        subsampling = list_jpeg_formats(self._source)[0].save_options["subsampling"]
        if subsampling != SUBSAMPLING_444:
            width, height = jpeg.size
            row_factor = 2 if subsampling == SUBSAMPLING_420 else 1
            for plane_index in (1, 2):
                chroma = decode_blocks(jpeg.planes[plane_index], jpeg.quantization_tables[plane_index])
                chroma = np.rint(chroma + 128).clip(0, 255)
                upsampled_chroma = chroma.astype(np.uint8).repeat(row_factor, 0).repeat(2, 1)
                samples[..., plane_index] = upsampled_chroma[:height, :width]
        return np.asarray(apply_orientation(Image.fromarray(samples), jpeg.orientation))
