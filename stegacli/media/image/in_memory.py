"""Images that a caller passes in memory: Pillow images and numpy arrays."""

import io
import os
from collections.abc import Iterable

import numpy as np
from PIL import Image, PngImagePlugin

from stegacli.errors import InputError
from stegacli.files.inputs import Input, InputSource
from stegacli.media.image.image_io import (
    Pixels,
    add_alpha_channel,
    convert_to_16_bit,
    convert_to_pil_image,
    get_image_size,
    read_srgb_pixels,
)

ImageLike = InputSource | Image.Image | np.ndarray

DEFAULT_IMAGE_NAME = "picture"
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
TIFF_ONLY_MODES = ("CMYK", "LAB", "F")
XMP_ITXT_HEADER = b"XML:com.adobe.xmp\0\0\0\0\0"


def normalize_image_list(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    """Return `images` as a list, wrapping a single image."""
    if isinstance(images, str | os.PathLike | bytes | Image.Image | np.ndarray) or hasattr(images, "read"):
        return [images]  # type: ignore[list-item]
    return list(images) if isinstance(images, Iterable) else [images]


def create_image_input(image: ImageLike, *, is_secret: bool = True) -> Input:
    """Return `image` as an `Input`. With `is_secret`, its data is never copied to disk.

    A Pillow image or an array is encoded losslessly in memory, so that all images share one decoding path.
    """
    if isinstance(image, np.ndarray):
        image = _convert_array_to_image(image)
    if isinstance(image, Image.Image):
        image = _encode_losslessly(image)
        is_secret = True
    return Input.from_source(image, is_secret=is_secret, default_name=DEFAULT_IMAGE_NAME)


def load_pixels(image: ImageLike) -> Pixels:
    """Return `image` as 8-bit RGB or RGBA. A uint8 array with 1, 3 or 4 channels is not copied."""
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        if image.shape[2:] == (1,):
            return np.broadcast_to(image, (*image.shape[:2], 3))
        if image.shape[2:] in ((3,), (4,)):
            return image
    return read_srgb_pixels(create_image_input(image))


def load_pixel_pair(first: ImageLike, second: ImageLike) -> tuple[Pixels, Pixels]:
    """Return two images of equal size as arrays of the same shape, for a comparison."""
    first_pixels = load_pixels(first)
    second_pixels = load_pixels(second)
    first_size = get_image_size(first_pixels)
    second_size = get_image_size(second_pixels)
    if first_size != second_size:
        raise InputError(
            "the images are {}×{} and {}×{}".format(*first_size, *second_size),
            "Scale them to the same size.",
        )
    if first_pixels.shape != second_pixels.shape:
        return add_alpha_channel(first_pixels), add_alpha_channel(second_pixels)
    return first_pixels, second_pixels


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    if array.dtype.kind == "f" and ((array >= 0) & (array <= 1)).all():
        array = np.rint(255 * array).astype(np.uint8)
    has_image_shape = array.size > 0 and array.ndim >= 2 and array.shape[2:] in ((), (1,), (2,), (3,), (4,))
    if array.dtype != np.uint8 or not has_image_shape:
        raise InputError(
            f"an array of {array.dtype} in the shape {array.shape} is not an image",
            "Give height × width × up to 4 channels, in uint8 or in floats from 0 to 1.",
        )
    return convert_to_pil_image(array)


def _encode_losslessly(image: Image.Image) -> bytes:
    """Encode `image` as PNG or TIFF, with its ICC profile, EXIF, XMP and resolution."""
    try:
        image.load()
    except (OSError, ValueError) as error:
        raise InputError(
            f"the image cannot be loaded: {error}", "Keep its file open, or load it first."
        ) from error
    tags = {name: image.info[name] for name in ("icc_profile", "exif", "dpi") if image.info.get(name)}
    if image.mode == "I":  # Pillow uses this mode for 16-bit grayscale from many formats.
        image = Image.fromarray(convert_to_16_bit(image))
    chunks = PngImagePlugin.PngInfo()
    if xmp := image.info.get("xmp"):
        xmp_bytes = xmp.encode() if isinstance(xmp, str) else xmp
        chunks.add(b"iTXt", XMP_ITXT_HEADER + xmp_bytes)
    buffer = io.BytesIO()
    if image.mode in TIFF_ONLY_MODES:
        image.save(buffer, "TIFF", **tags)
    else:
        if image.mode not in PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(buffer, "PNG", compress_level=0, pnginfo=chunks, **tags)
    return buffer.getvalue()
