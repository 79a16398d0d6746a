"""Upright images in their original color space, with the metadata that a marked copy preserves."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, TiffImagePlugin

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.credits import ImageCredits
from stegacli.media.image.gain_maps import GainMap
from stegacli.media.image.image_io import (
    Pixels,
    Size,
    apply_orientation,
    composite_image_on_white,
    convert_to_8_bit,
    convert_to_pil_image,
    convert_to_srgb,
    is_grayscale,
    open_image,
)
from stegacli.media.image.jpeg.jpeg_file import JpegFile, read_jpeg

Region = tuple[slice, slice]  # rows and columns
FULL_REGION = (slice(None), slice(None))


@dataclass(frozen=True)
class ImageFormat:
    """An output format, with its options for Pillow's `save`."""

    name: str
    save_options: dict[str, Any]
    lossless_options: dict[str, Any] | None  # None if the format is always lossy
    supports_alpha: bool = True
    max_side: int = 65_500


JPEG_FORMAT = ImageFormat("JPEG", {"quality": 95, "subsampling": 0}, None, supports_alpha=False)
HEIF_FORMAT = ImageFormat(
    "HEIF", {"quality": 70, "enc_params": {"preset": "ultrafast"}}, None, max_side=16_384
)
TIFF_FORMAT = ImageFormat("TIFF", {}, {}, max_side=2**31)
FORMATS_BY_SUFFIX = {
    ".png": ImageFormat("PNG", {"compress_level": 3}, {"compress_level": 3}, max_side=2**31),
    ".jpg": JPEG_FORMAT,
    ".jpeg": JPEG_FORMAT,
    ".webp": ImageFormat(
        "WEBP",
        {"quality": 95, "method": 2},
        {"lossless": True, "exact": True, "method": 1, "quality": 20},
        max_side=16_383,
    ),
    ".avif": ImageFormat("AVIF", {"quality": 90, "speed": 9, "subsampling": "4:4:4"}, None, max_side=16_384),
    ".heic": HEIF_FORMAT,
    ".heif": HEIF_FORMAT,
    ".tif": TIFF_FORMAT,
    ".tiff": TIFF_FORMAT,
    ".bmp": ImageFormat("BMP", {}, {}, supports_alpha=False),
}


@dataclass(frozen=True)
class TaggedImage:
    color: Pixels  # (height, width, 3), or 1 channel for grayscale
    alpha: Pixels | None = None  # (height, width, 1)
    icc_profile: bytes | None = None
    exif: bytes = b""
    credits: ImageCredits = field(default_factory=ImageCredits)
    gain_map: GainMap | None = None
    dpi: tuple[float, float] | None = None
    gamma_chunks: tuple[tuple[bytes, bytes], ...] = ()  # PNG chunks that are equivalent to `icc_profile`
    low_bytes: Pixels | None = None  # of 16-bit samples, including alpha
    origin: "ImageOrigin | None" = None

    @property
    def jpeg(self) -> JpegFile | None:
        """The JPEG that `color` was decoded from. None for other formats, or once `color` is replaced."""
        if self.origin and self.origin.color is self.color:
            return self.origin.jpeg
        return None

    @property
    def size(self) -> Size:
        return self.color.shape[1], self.color.shape[0]

    def attach_source(self, source: Input) -> "TaggedImage":
        """Return a copy that records `source` as the file that `color` was decoded from."""
        return replace(self, origin=ImageOrigin(self.color, source))

    def to_pil_image(self) -> Image.Image:
        return convert_to_pil_image(self.color if self.alpha is None else np.dstack([self.color, self.alpha]))

    def composite_on_white(self) -> Image.Image:
        """Return an opaque Pillow image, alpha-composited on a white background if necessary."""
        image = self.to_pil_image()
        return image if self.alpha is None else composite_image_on_white(image)

    def get_luma(self) -> NDArray[np.float32]:
        """Return the cached luma of the image on white, as (height, width) values from 0 to 255."""
        return self._luma

    @cached_property
    def _luma(self) -> NDArray[np.float32]:
        return np.asarray(self.composite_on_white().convert("F"))

    def compute_log_weighted_luma(self) -> NDArray[np.float32]:
        """Return the luma after mapping each sample x to x log x, minus a term proportional to x."""
        levels = np.arange(256)
        curve = levels * np.log(np.maximum(levels, 1) / 100)
        # The curve spans −37 to 239. This offset and scale fit it into an 8-bit lookup table.
        offset = 37
        scale = 1.09
        lookup_table = ((curve + offset) / scale).round().tolist()
        image = self.composite_on_white()
        channel_count = len(image.mode)
        return np.asarray(image.point(lookup_table * channel_count).convert("F")) * scale

    def resize(self, size: Size, method: str = "lanczos") -> "TaggedImage":
        """Return the pixels resampled to `size`, without metadata, or `self` if the size is unchanged."""
        if size == self.size:
            return self
        return create_tagged_image(self.to_pil_image().resize(size, Image.Resampling[method.upper()]))

    def crop_region(self, region: Region) -> "TaggedImage":
        """Return a view of the pixels in `region`, without metadata."""
        return TaggedImage(self.color[region], None if self.alpha is None else self.alpha[region])

    def replace_regions(self, patches: Iterable[tuple[Region, "TaggedImage"]]) -> "TaggedImage":
        """Return a copy in which each region has the color samples of its patch."""
        color = self.color.copy()
        for region, patch in patches:
            color[region] = patch.color
        return replace(self, color=color)

    def encode(self, output_format: ImageFormat, lossless: bool, image: Image.Image | None = None) -> bytes:
        """Encode the image and its metadata. `lossless` applies only if `output_format` supports it.

        `image` overrides the pixels, so that a caller can supply them in another color model.
        """
        if output_format.name == "PNG" and self.low_bytes is not None:
            return self._encode_16_bit_png(self.low_bytes, output_format, lossless)
        gain_map = self.gain_map if output_format.name == "JPEG" else None
        metadata_options = self._build_metadata_options(output_format.name, gain_map)
        codec_options = output_format.save_options
        if lossless and output_format.lossless_options:
            codec_options = output_format.lossless_options
        if image is None:
            encodable_image = self if output_format.supports_alpha else replace(self, alpha=None)
            image = encodable_image.to_pil_image()
        buffer = io.BytesIO()
        image.save(buffer, output_format.name, **codec_options, **metadata_options)
        return gain_map.append_to_jpeg(buffer.getvalue()) if gain_map else buffer.getvalue()

    def _encode_16_bit_png(self, low_bytes: Pixels, png_format: ImageFormat, lossless: bool) -> bytes:
        # The import is deferred, so that extracting a payload does not load FFmpeg.
        from stegacli.media.image.high_bit_depth import encode_16_bit_png

        single_pixel_image = replace(self, color=self.color[:1, :1], alpha=None, low_bytes=None)
        metadata_png = single_pixel_image.encode(png_format, lossless)
        samples = np.atleast_3d(np.array(self.to_pil_image(), np.uint16))
        samples <<= 8
        samples |= low_bytes
        return encode_16_bit_png(samples, metadata_png)

    def _build_metadata_options(self, format_name: str, gain_map: GainMap | None) -> dict[str, Any]:
        """Return the keyword arguments with which Pillow's `save` writes the metadata."""
        xmp = self.credits.encode_xmp(gain_map.xmp_description if gain_map else "")
        options: dict[str, Any] = {"icc_profile": self.icc_profile, "exif": self.exif, "dpi": self.dpi}
        if format_name == "PNG":
            options["pnginfo"] = self._build_png_chunks(xmp)
            if self.gamma_chunks:
                del options["icc_profile"]
        elif format_name == "TIFF" and xmp:
            tags = Image.Exif()
            tags.load(self.exif)
            tags[TiffImagePlugin.XMP] = xmp
            options["exif"] = tags
        else:
            options["xmp"] = xmp
        if format_name == "JPEG":
            options["extra"] = self.credits.encode_iptc_segment()
        if format_name == "WEBP" and self.color.shape[2] == 1:
            del options["icc_profile"]  # WebP stores grayscale as RGB, for which a gray profile is invalid.
        return {name: value for name, value in options.items() if value}

    def _build_png_chunks(self, xmp: bytes) -> PngImagePlugin.PngInfo:
        chunks = PngImagePlugin.PngInfo()
        for chunk_type, data in self.gamma_chunks:
            chunks.add(chunk_type, data)
        for keyword, text in self.credits.png_texts:
            chunks.add_text(keyword, text)
        if xmp:
            chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
        return chunks


@dataclass(frozen=True)
class ImageOrigin:
    """The file that `color` was decoded from. Its JPEG coefficients are read on first use."""

    color: Pixels
    source: Input

    @cached_property
    def jpeg(self) -> JpegFile | None:
        return read_jpeg(self.source)


def create_tagged_image(image: Image.Image) -> TaggedImage:
    """Return the pixels of an 8-bit grayscale or RGB `image`, with any alpha but without metadata."""
    samples = np.atleast_3d(np.asarray(image))
    if image.mode in ("LA", "RGBA"):
        return TaggedImage(samples[..., :-1], samples[..., -1:])
    return TaggedImage(samples)


def read_image(source: Input) -> TaggedImage:
    """Read the pixels of `source`, without metadata."""
    with open_image(source) as image:
        return create_tagged_image(normalize_image(image)).attach_source(source)


def check_output_format(size: Size, output_format: ImageFormat, lossless: bool, output_name: str) -> None:
    """Raise `InputError` if `output_format` does not support `size`, or is lossy despite `lossless`.

    JPEG is accepted as lossless, because a payload can be embedded directly in its coefficients.
    """
    if lossless and output_format.lossless_options is None and output_format.name != JPEG_FORMAT.name:
        raise InputError(
            f"{output_name}: {output_format.name} is lossy, and would erase the payload",
            "Use .jpg, .png or .webp.",
        )
    if max(size) > output_format.max_side:
        raise InputError(
            f"{output_name}: {output_format.name} allows sides up to {output_format.max_side:,} pixels, "
            f"and the image is {size[0]}×{size[1]}",
            "Use .png.",
        )


def normalize_image(image: Image.Image) -> Image.Image:
    """Return `image` upright, as 8-bit grayscale or RGB, with alpha if it has transparency data."""
    image = apply_orientation(image)
    if image.mode in ("CMYK", "LAB"):
        return convert_to_srgb(image, image.info.get("icc_profile"))
    image = convert_to_8_bit(image)
    mode = "L" if is_grayscale(image) else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def get_source_format(source: Input) -> ImageFormat | None:
    """Return the format of `source`, with lossless options if `source` is lossless.

    Return None for a format that is not supported for output, such as GIF.
    """
    with open_image(source) as image:
        format_name = "JPEG" if image.format == "MPO" else image.format
        is_compressed = image.info.get("compression", "raw") != "raw"
    formats_by_name = {image_format.name: image_format for image_format in FORMATS_BY_SUFFIX.values()}
    if format_name not in formats_by_name:
        return None
    image_format = formats_by_name[format_name]
    if format_name == "WEBP" and _is_lossless_webp(source):
        return replace(image_format, save_options=image_format.lossless_options or {})
    if format_name == "TIFF" and is_compressed:
        deflate_options = {"compression": "tiff_adobe_deflate"}
        return replace(image_format, save_options=deflate_options, lossless_options=deflate_options)
    return image_format


def _is_lossless_webp(source: Input) -> bool:
    data_before_lossy_chunk, _, _ = source.read_prefix(1 << 20).partition(b"VP8 ")
    return b"VP8L" in data_before_lossy_chunk


def choose_suffix(output_format: ImageFormat, source: Input) -> str:
    """Return the suffix of `source`, in its original case, if it matches `output_format`, or the default."""
    valid_suffixes = [
        suffix
        for suffix, image_format in FORMATS_BY_SUFFIX.items()
        if image_format.name == output_format.name
    ]
    return source.path.suffix if source.path.suffix.lower() in valid_suffixes else valid_suffixes[0]
