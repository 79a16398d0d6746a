"""Reading of a cover image, with all the metadata that its marked copy preserves."""

import struct
from dataclasses import replace
from numbers import Real

import numpy as np
from PIL import Image

from stegacli.files.inputs import Input
from stegacli.media.image import image_io
from stegacli.media.image.chunks import MAX_SEGMENT_BYTES
from stegacli.media.image.credits import MAX_JPEG_XMP_BYTES, extract_credits
from stegacli.media.image.exif import LOCATION_DESCRIPTION, PRIVATE_TAGS_DESCRIPTION, filter_exif
from stegacli.media.image.gain_maps import extract_gain_map
from stegacli.media.image.high_bit_depth import Samples16, decode_16_bit_samples
from stegacli.media.image.image_io import apply_orientation, is_grayscale, open_image
from stegacli.media.image.secondary_content import list_secondary_content
from stegacli.media.image.tagged_image import (
    JPEG_FORMAT,
    ImageFormat,
    TaggedImage,
    create_tagged_image,
    normalize_image,
)
from stegacli.progress import NO_PROGRESS, Progress

MAX_TAG_BYTES = 8 << 20
PNG_FIXED_POINT_SCALE = 100_000  # of the values in gAMA and cHRM chunks


def read_cover(
    source: Input, output_format: ImageFormat, keep_private: bool, progress: Progress = NO_PROGRESS
) -> TaggedImage:
    """Read `source` with the metadata that `output_format` can store.

    The omitted content is reported to `progress` in one note.
    """
    is_jpeg_output = output_format.name == JPEG_FORMAT.name
    max_exif_bytes = MAX_SEGMENT_BYTES if is_jpeg_output else MAX_TAG_BYTES
    max_xmp_bytes = MAX_JPEG_XMP_BYTES if is_jpeg_output else MAX_TAG_BYTES
    with open_image(source) as image, source.open() as file:
        # This comes first, because Pillow discards the raw sample format when it loads the pixels.
        is_high_bit_depth = _detect_high_bit_depth(source, image)
        is_converted_to_srgb = image.mode in ("CMYK", "LAB")
        if is_converted_to_srgb:
            progress.note(f"{source} is {image.mode}; the marked copy is sRGB.")
        orientation = image_io.read_orientation(image)
        icc_profile = None if is_converted_to_srgb else image_io.get_display_profile(source, image)
        exif, omitted_content = filter_exif(image_io.read_exif(image), keep_private, max_exif_bytes)

        samples = None
        if is_high_bit_depth and not is_converted_to_srgb:
            samples = _read_16_bit_samples(file.read(), image, orientation)
        if is_high_bit_depth and (samples is None or output_format.name != "PNG"):
            progress.note(f"{source} has more than 8 bits a sample; the marked copy has 8.")
        if samples is None:
            cover = create_tagged_image(normalize_image(image))
        else:
            cover = _split_16_bit_samples(samples, image)

        credits, omitted_tags = extract_credits(image, max_xmp_bytes)
        gain_map = extract_gain_map(file.read(), orientation) if image.format in ("JPEG", "MPO") else None
        omitted_content += omitted_tags
        omitted_content += list_secondary_content(source, image)
        if gain_map and not is_jpeg_output:
            omitted_content.append("its HDR gain map, which only a .jpg keeps")
        if image.format != "PNG":
            page_count = image_io.read_image_metadata(source).page_count
            if page_count > 1:
                omitted_content.append(f"all but the first of its {page_count} pages")
        if omitted_content:
            progress.note(_format_omission_note(source, omitted_content))

        return replace(
            cover,
            icc_profile=icc_profile,
            exif=exif,
            credits=credits,
            gain_map=gain_map,
            dpi=_read_dpi(image),
            gamma_chunks=_encode_gamma_chunks(image),
        ).attach_source(source)


def has_high_bit_depth(source: Input) -> bool:
    """Return whether `source` has more than 8 bits per sample."""
    with open_image(source) as image:
        return _detect_high_bit_depth(source, image)


def _format_omission_note(source: Input, omitted_content: list[str]) -> str:
    descriptions = list(dict.fromkeys(omitted_content))
    note = f"Left out of the copy of {source}: {'; '.join(descriptions)}."
    private_items = [
        item for item in descriptions if item in (LOCATION_DESCRIPTION, PRIVATE_TAGS_DESCRIPTION)
    ]
    if private_items:
        note += f" --keep-private keeps {' and '.join(private_items)}."
    return note


def _read_dpi(image: Image.Image) -> tuple[float, float] | None:
    x_dpi, y_dpi = image.info.get("dpi", (0, 0))
    # Pillow reports 1 for a TIFF that has no resolution.
    is_valid = all(isinstance(dpi, Real) and 1 < float(dpi) < 1 << 16 for dpi in (x_dpi, y_dpi))
    return (float(x_dpi), float(y_dpi)) if is_valid else None


def _detect_high_bit_depth(source: Input, image: Image.Image) -> bool:
    if image.format == "AVIF":
        # The pixi box contains the channel count, followed by the bit depth of each channel.
        _, _, box_content = source.read_prefix(image_io.HEADER_SEARCH_BYTES).partition(b"pixi\0\0\0\0")
        return box_content[1:2] > b"\x08"
    tiles = getattr(image, "tile", [])
    if image.format == "PPM":
        has_16_bit_range = any(tile.args and tile.args[-1] == image_io.MAX_16_BIT_SAMPLE for tile in tiles)
        return image.mode == "I" or has_16_bit_range
    has_16_bit_raw_mode = any(";16" in str(tile.args) for tile in tiles)
    return has_16_bit_raw_mode or image.mode.startswith(("I", "F")) or image.info.get("bit_depth", 8) > 8


def _read_16_bit_samples(file_data: bytes, image: Image.Image, orientation: int) -> Samples16 | None:
    """Return the upright 16-bit samples, or None if they cannot be decoded."""
    if image.format == "TIFF" and is_grayscale(image):
        return image_io.convert_to_16_bit(apply_orientation(image))[..., None]
    samples = decode_16_bit_samples(file_data, image.format or "")
    if samples is None:
        return None
    planes = [
        np.asarray(apply_orientation(Image.fromarray(plane), orientation))
        for plane in samples.transpose(2, 0, 1)
    ]
    if image.format != "TIFF":
        return np.dstack(planes)
    # FFmpeg interprets any extra sample as straight alpha, so its result is used only if it matches Pillow's.
    expected_high_bytes = np.asarray(apply_orientation(image))
    samples = np.dstack(planes[: expected_high_bytes.shape[2]])
    return samples if np.array_equal(samples >> 8, expected_high_bytes) else None


def _split_16_bit_samples(samples: Samples16, image: Image.Image) -> TaggedImage:
    """Return an image whose pixels are the high bytes of `samples`, with the low bytes stored separately.

    The mark is embedded in the high bytes, because an 8-bit decoder returns only those.
    """
    if samples.shape[2] == 2 and not is_grayscale(image):
        samples = samples[..., [0, 0, 0, 1]]  # Pillow decodes 16-bit grayscale with alpha as RGBA.
    high_byte_image = create_tagged_image(image_io.convert_to_pil_image((samples >> 8).astype(np.uint8)))
    return replace(high_byte_image, low_bytes=samples.astype(np.uint8))


def _encode_gamma_chunks(image: Image.Image) -> tuple[tuple[bytes, bytes], ...]:
    """Return the (type, data) of the gAMA and cHRM chunks, if they define the color space of a PNG."""
    info = image.info
    if image.format != "PNG" or "icc_profile" in info or "srgb" in info:
        return ()
    values_by_chunk_type = {
        b"gAMA": [info["gamma"]] if "gamma" in info else [],
        b"cHRM": info.get("chromaticity", []),
    }
    chunks = []
    for chunk_type, values in values_by_chunk_type.items():
        if values:
            fixed_point_values = [round(PNG_FIXED_POINT_SCALE * value) for value in values]
            chunks.append((chunk_type, struct.pack(f">{len(values)}I", *fixed_point_values)))
    return tuple(chunks)
