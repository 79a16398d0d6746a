"""Decoding of images as a viewer displays them: upright 8-bit sRGB, with alpha if it is not opaque."""

import io
import operator
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image import tiff
from stegacli.media.image.chunks import is_gain_map, strip_unreadable_tags
from stegacli.media.image.icc_profiles import HDR_TRANSFER_CODES, read_color_codes, resolve_icc_profile
from stegacli.media.image.unsupported import reject_unsupported_format

Pixels = NDArray[np.uint8]  # (height, width, 3), or 4 channels with alpha
Size = tuple[int, int]  # width, height

MAX_PIXELS = 128_000_000
MAX_PAGES = 10_000
MAX_16_BIT_SAMPLE = 65_535
HEADER_SEARCH_BYTES = 4096  # the file prefix that is searched for boxes and chunks that Pillow ignores
# Pillow supports more formats, but some of those start external programs.
INPUT_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")

pillow_heif.register_heif_opener()
IMAGE_SUFFIXES = frozenset(
    suffix for suffix, name in Image.registered_extensions().items() if name in (*INPUT_FORMATS, "MPO")
)

MP_ENTRY_TAG = 0xB002  # the list of images in a Multi-Picture Format index
PREVIEW_OR_MASK_FLAGS = 0b101  # in the NewSubfileType tag of a TIFF
CLEAN_APERTURE_BOX_HEADER = b"\0\0\0\x28clap"
CLEAN_APERTURE_BOX_CONTENT = struct.Struct(">IIIIiIiI")  # four (numerator, denominator) pairs

# The operation that makes an image upright, by EXIF orientation.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)

MODES_BY_ICC_COLOR_SPACE = {"GRAY": "L", "CMYK": "CMYK", "Lab": "LAB"}  # the default is RGB
BASE_MODES = {"RGBA": "RGB", "P": "RGB", "LA": "L", "1": "L"}


@dataclass(frozen=True)
class ImageMetadata:
    format: str
    size: Size  # after the orientation is applied
    is_animated: bool
    channel_count: int  # 1 for grayscale, otherwise 3
    has_alpha: bool
    extra_page_indexes: tuple[int, ...]  # all pages except the one that a viewer displays

    @property
    def page_count(self) -> int:
        return 1 + len(self.extra_page_indexes)


def read_image_metadata(source: Input) -> ImageMetadata:
    with open_image(source) as image:
        return ImageMetadata(
            format=image.format or "",
            size=_orient_size(image, image.size),
            is_animated=image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False),
            channel_count=1 if is_grayscale(image) else 3,
            has_alpha=image.has_transparency_data,
            extra_page_indexes=_list_extra_pages(image) if source.page_index is None else (),
        )


def _list_extra_pages(image: Any) -> tuple[int, ...]:
    """Return the indexes of the other pages of a TIFF, a stereo JPEG or a HEIC collection.

    Previews and gain maps do not count as pages.
    """
    if image.format == "MPO":
        return tuple(_iterate_extra_mpo_pages(image))
    if image.format == "HEIF":
        return tuple(index for index in range(image.n_frames) if index != image.tell())
    if image.format == "TIFF":
        return tuple(_iterate_extra_tiff_pages(image))
    return ()


def _iterate_extra_mpo_pages(image: Any) -> Iterator[int]:
    image_types = [entry["Attribute"]["MPType"] for entry in image.mpinfo[MP_ENTRY_TAG]]
    for page_index, image_type in enumerate(image_types):
        if page_index == 0 or "Thumbnail" in image_type:
            continue
        try:
            image.seek(page_index)
        except (OSError, SyntaxError, ValueError):  # Editors often keep the index but drop the images.
            return
        if not is_gain_map(content for _, content in image.applist):
            yield page_index


def _iterate_extra_tiff_pages(image: Any) -> Iterator[int]:
    for page_index in range(1, MAX_PAGES):
        try:
            image.seek(page_index)
        except EOFError:
            return
        except Exception:  # A corrupt page is still listed, so that only a caller that reads it fails.
            yield page_index
            return
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & PREVIEW_OR_MASK_FLAGS:
            yield page_index


def is_grayscale(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "La") or image.mode.startswith(("I", "F"))


def is_still_image(source: Input) -> bool:
    """Return whether `source` is a readable image file that is not animated."""
    try:
        return not source.is_directory and not read_image_metadata(source).is_animated
    except InputError:
        return False


def read_srgb_pixels(source: Input, size: Size | None = None, *, apply_profile: bool = True) -> Pixels:
    """Decode `source` to upright 8-bit sRGB, resized to `size` if that is given."""
    with open_image(source) as image:
        if size:
            image.draft(None, _orient_size(image, (2 * size[0], 2 * size[1])))
        icc_profile = get_display_profile(source, image) if apply_profile else None
        srgb_image = convert_to_srgb(convert_to_8_bit(apply_orientation(image)), icc_profile)
        return np.array(srgb_image.resize(size or srgb_image.size, Image.Resampling.LANCZOS))


def get_display_profile(source: Input, image: Image.Image) -> bytes | None:
    """Return the ICC profile that a viewer applies to `image`, or None for sRGB."""
    return resolve_icc_profile(
        image, read_exif(image), _read_sdr_primaries(source, image), is_grayscale(image)
    )


def reject_hdr_image(source: Input) -> None:
    """Raise `InputError` if `source` has an HDR transfer function and no ICC profile."""
    with open_image(source) as image:
        _read_sdr_primaries(source, image)


def _read_sdr_primaries(source: Input, image: Image.Image) -> int:
    """Return the ITU-T H.273 code of the color primaries, or 0. Raise `InputError` for an HDR image."""
    primaries, transfer = read_color_codes(image, source.read_prefix(HEADER_SEARCH_BYTES))
    if transfer in HDR_TRANSFER_CODES and not image.info.get("icc_profile"):
        raise InputError(f"{source}: is an HDR image", "Export it in standard range first.")
    return primaries


def resize_pixels(pixels: Pixels, size: Size) -> Pixels:
    if get_image_size(pixels) == size:
        return pixels
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))


def add_alpha_channel(pixels: Pixels) -> Pixels:
    return np.array(Image.fromarray(pixels).convert("RGBA"))


def convert_to_pil_image(pixels: Pixels) -> Image.Image:
    """Convert `pixels` to a Pillow image. A single channel is interpreted as grayscale."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def composite_image_on_white(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, alpha-composited on a white background."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def composite_on_white(pixels: Pixels) -> Pixels:
    """Return `pixels` as RGB, alpha-composited on a white background."""
    if pixels.shape[2] == 3:
        return pixels
    return np.array(composite_image_on_white(convert_to_pil_image(pixels)))


def limit_size(size: Size, max_side: int) -> Size:
    """Scale `size` down, preserving its aspect ratio, until no side exceeds `max_side`."""
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def get_image_size(pixels: Pixels) -> Size:
    return pixels.shape[1], pixels.shape[0]


def encode_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@contextmanager
def open_image(source: Input) -> Iterator[Image.Image]:
    """Open `source` with Pillow. Decoding errors inside the block are raised as `InputError` too."""
    reject_unsupported_format(source)
    try:
        with (
            # Pillow warns about unusual tags, and about a size limit that is lower than MAX_PIXELS.
            warnings.catch_warnings(action="ignore"),
            source.open() as file,
            Image.open(strip_unreadable_tags(file), formats=INPUT_FORMATS) as image,
        ):
            if source.page_index is not None:
                image.seek(source.page_index)
            if image.width * image.height > MAX_PIXELS:
                raise _create_size_error(source)
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                tiff.interpret_samples(source, image)
            yield _apply_clean_aperture(source, image)
    except Image.DecompressionBombError as error:
        raise _create_size_error(source) from error
    except UnidentifiedImageError as error:
        if tiff_error := tiff.explain_unreadable_tiff(source):
            raise tiff_error from error
        raise InputError(f"{source}: is not an image", f"Use one of {', '.join(INPUT_FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise InputError(f"{source}: is a damaged image: {error}", "Copy or export it again.") from error


def _create_size_error(source: Input) -> InputError:
    return InputError(f"{source}: has more than {MAX_PIXELS // 10**6} megapixels", "Scale it down first.")


def _apply_clean_aperture(source: Input, image: Image.Image) -> Image.Image:
    """Apply the crop box of an AVIF.

    Pillow ignores the box, and would expose the cropped-out pixels. For HEIC, libheif applies it.
    """
    if image.format != "AVIF" or getattr(image, "is_animated", False):
        return image
    _, _, box_content = source.read_prefix(HEADER_SEARCH_BYTES).partition(CLEAN_APERTURE_BOX_HEADER)
    if len(box_content) < CLEAN_APERTURE_BOX_CONTENT.size:
        return image
    fields = CLEAN_APERTURE_BOX_CONTENT.unpack_from(box_content)
    numerators = fields[::2]
    denominators = fields[1::2]
    if 0 in denominators:
        return image
    width, height, x_offset, y_offset = map(operator.truediv, numerators, denominators)
    left = max(0, round((image.width - width) / 2 + x_offset))
    top = max(0, round((image.height - height) / 2 + y_offset))
    right = min(image.width, left + round(width))
    bottom = min(image.height, top + round(height))
    cropped_image = image.crop((left, top, right, bottom))
    cropped_image.format = image.format
    return cropped_image


def read_exif(image: Image.Image) -> Image.Exif:
    """Return the EXIF data of `image`, or an empty object if it cannot be parsed."""
    if image.format == "PNG" and "exif" not in image.info:
        # The EXIF chunk may follow the pixel data. Loading outside the `try` block
        # prevents corrupt pixel data from being ignored as corrupt EXIF.
        image.load()
    try:
        return image.getexif()
    except Exception:
        return Image.Exif()


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8. A missing or invalid tag gives 1."""
    exif = read_exif(image)
    with suppress(Exception):
        orientation = exif.get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def apply_orientation(image: Image.Image, orientation: int | None = None) -> Image.Image:
    """Return `image` upright. `orientation` defaults to the EXIF orientation of `image`.

    Pillow's `exif_transpose` is unsuitable: it rewrites the EXIF data and fails on a tag of the wrong type.
    """
    image.load()  # The TIFF decoder applies the orientation here, and removes the tag.
    operation = TRANSPOSE_BY_ORIENTATION.get(orientation or read_orientation(image))
    return image if operation is None else image.transpose(operation)


def _orient_size(image: Image.Image, size: Size) -> Size:
    """Swap the sides of `size` if the orientation of `image` swaps its axes."""
    # The TIFF decoder already reports the upright size.
    if image.format != "TIFF" and read_orientation(image) in AXIS_SWAPPING_ORIENTATIONS:
        return size[1], size[0]
    return size


def convert_to_16_bit(image: Image.Image) -> NDArray[np.uint16]:
    """Return the samples of a high-bit-depth grayscale `image`, with black at 0 and white at 65,535."""
    default_range = (0, 1) if image.mode == "F" else (0, MAX_16_BIT_SAMPLE)
    black, white = image.info.get(tiff.SAMPLE_RANGE_KEY, default_range)
    samples = np.asarray(image)
    if (black, white) != (0, MAX_16_BIT_SAMPLE):
        samples = np.rint((samples.astype(np.float32) - black) * (MAX_16_BIT_SAMPLE / (white - black)))
    return samples.clip(0, MAX_16_BIT_SAMPLE).astype(np.uint16)


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale high-bit-depth grayscale to 8 bits. Pillow's `convert` would clip the samples instead."""
    if image.mode == "La":
        return image.convert("LA")
    if not image.mode.startswith(("I", "F")):
        return image
    # Truncation to the high byte matches the decoding of 16-bit color images.
    gray_image = Image.fromarray((convert_to_16_bit(image) >> 8).astype(np.uint8))
    if "transparency" in image.info:
        gray_image.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]))
    return gray_image


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert `image` from `icc_profile` to sRGB. The result has alpha unless it is fully opaque."""
    image.load()
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if is_grayscale(image) else "RGBA")
        alpha = image.getchannel("A")
    with suppress(OSError, ImageCms.PyCMSError):  # Viewers also ignore a profile that they cannot parse.
        input_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile or b""))
        profile_mode = MODES_BY_ICC_COLOR_SPACE.get(input_profile.profile.xcolor_space.strip(), "RGB")
        # Converters often leave a stale profile after they change the color space. Viewers ignore it.
        if profile_mode == BASE_MODES.get(image.mode, image.mode):
            srgb_profile = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(input_profile, srgb_profile, profile_mode, "RGB")
            image = transform.apply(image.convert(profile_mode))
    image = image.convert("RGB")
    if alpha is not None and alpha.getextrema() != (255, 255):
        image.putalpha(alpha)
    return image
