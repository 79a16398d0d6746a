"""Interpretation of TIFF samples (TIFF 6.0), where Pillow ignores a tag or fails without a reason."""

import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, TiffImagePlugin

from stegacli.errors import InputError
from stegacli.files.inputs import Input

Tag = ExifTags.Base
Tags = Mapping[int, Any]

TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SAMPLE_RANGE_KEY = "stegacli sample range"  # the key in `Image.info` of the (black, white) sample values

# Values of the PhotometricInterpretation tag.
WHITE_IS_ZERO = 0
SEPARATED = 5
YCBCR = 6
SENSOR_PHOTOMETRICS = (32803, 34892)  # color filter array and linear raw
PHOTOMETRIC_NAMES = {
    0: "grey", 1: "grey", 2: "RGB", 3: "palette", 4: "mask", 5: "CMYK", 6: "YCbCr", 8: "Lab", 9: "ICC Lab",
    10: "ITU Lab", 32844: "LogL", 32845: "LogLuv",
}  # fmt: skip

# Values of the SampleFormat tag.
UNSIGNED = 1
SIGNED = 2
FLOAT = 3
SAMPLE_FORMAT_NAMES = {
    1: "unsigned",
    2: "signed",
    3: "floating-point",
    4: "undefined",
    5: "complex",
    6: "complex",
}

# Values of the ExtraSamples tag.
UNSPECIFIED_SAMPLE = 0
ASSOCIATED_ALPHA = 1

SEPARATE_PLANES = 2  # a value of PlanarConfiguration
CMYK_INK_SET = 1  # a value of InkSet
UNCOMPRESSED = 1  # a value of Compression
FULL_RANGE_YCBCR = (0, 255, 128, 255, 128, 255)
JFIF_LUMA_COEFFICIENTS = (0.299, 0.587, 0.114)
MAX_FLOAT_OVERSHOOT = 0.1  # as a fraction of the sample range; resampling causes some overshoot
MAX_SUBDIRECTORIES = 16
EXPORT_HINT = "Export it as grey or RGB, with 8 or 16 unsigned bits a sample."


def has_sensor_data(source: Input) -> bool:
    """Return whether `source` is a TIFF-based camera raw file.

    Most such formats store a preview in the first directory and the sensor data in a subdirectory.
    """
    if source.read_prefix(4) not in TIFF_MAGICS:
        return False
    with source.open() as file:
        tags = _read_directory(file)
        offsets = _get_values(tags, Tag.SubIFDs)[:MAX_SUBDIRECTORIES]
        directories = [tags, *(_read_directory(file, offset) for offset in offsets)]
    photometrics = (directory.get(Tag.PhotometricInterpretation) for directory in directories)
    return Tag.DNGVersion in tags or any(photometric in SENSOR_PHOTOMETRICS for photometric in photometrics)


def explain_unreadable_tiff(source: Input) -> InputError | None:
    """Return the error for a `source` that Pillow cannot identify, or None if it is not a TIFF."""
    if source.read_prefix(4) not in TIFF_MAGICS:
        return None
    with source.open() as file:
        tags = _read_directory(file)
    if Tag.ImageWidth not in tags:
        return InputError(f"{source}: is a damaged image: its tags are missing", "Copy or export it again.")
    return _create_error(source, f"its samples are {_describe_samples(tags)}")


def interpret_samples(source: Input, image: TiffImagePlugin.TiffImageFile) -> None:
    """Correct the palette of `image` and record its sample range under `SAMPLE_RANGE_KEY`.

    Raise `InputError` if `image` uses a feature that Pillow would decode incorrectly.
    """
    tags = image.tag_v2
    if cause := _find_unsupported_feature(tags):
        raise _create_error(source, cause)
    if image.mode.startswith(("I", "F")):
        black, white = _get_sample_range(tags)
        if image.mode == "F":
            _check_float_range(source, np.asarray(image), black, white)
        is_inverted = tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO
        image.info[SAMPLE_RANGE_KEY] = (white, black) if is_inverted else (black, white)
    color_map = _get_values(tags, Tag.ColorMap)
    if image.mode in ("P", "PA") and max(color_map) < 256:  # libtiff also treats these as 8-bit entries.
        image.putpalette(bytes(color_map), "RGB;L")


def has_unspecified_samples(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Return whether `image` has a non-alpha extra channel, such as a saved selection or a spot color."""
    return UNSPECIFIED_SAMPLE in _get_values(image.tag_v2, Tag.ExtraSamples)


def _find_unsupported_feature(tags: Tags) -> str:
    """Return a description of the first unsupported feature in `tags`, or an empty string."""
    photometric = tags.get(Tag.PhotometricInterpretation)
    sample_format, bit_depth = _get_sample_type(tags)
    if photometric is None and bit_depth > 1:
        return "it has no PhotometricInterpretation, so black cannot be told from white"
    needs_declared_range = sample_format == SIGNED or (sample_format == UNSIGNED and bit_depth > 16)
    if needs_declared_range and (bit_depth == 8 or _get_declared_range(tags) is None):
        return f"its samples are {_describe_samples(tags)}, whose black and white are undefined"
    if photometric == SEPARATED and tags.get(Tag.InkSet, CMYK_INK_SET) != CMYK_INK_SET:
        return "its inks are not CMYK"
    dot_range = set(_get_values(tags, Tag.DotRange))
    if photometric == SEPARATED and dot_range - {0, 2**bit_depth - 1}:
        return "its inks have a DotRange"
    is_uncompressed = tags.get(Tag.Compression, UNCOMPRESSED) == UNCOMPRESSED
    is_ycbcr = photometric == YCBCR and tags.get(Tag.SamplesPerPixel) == 3
    if is_ycbcr and is_uncompressed and not _is_jfif_ycbcr(tags):  # libtiff converts compressed YCbCr.
        return "its YCbCr is uncompressed, and is subsampled or has a range or coefficients of its own"
    extra_samples = _get_values(tags, Tag.ExtraSamples)
    if tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES:
        has_unpacker = ASSOCIATED_ALPHA not in extra_samples and (photometric != SEPARATED or bit_depth == 8)
        if (is_uncompressed and not has_unpacker) or (any(extra_samples) and len(extra_samples) > 1):
            return f"its samples are {_describe_samples(tags)}, in separate planes"
    return ""


def _is_jfif_ycbcr(tags: Tags) -> bool:
    coefficients = tuple(map(float, _get_values(tags, Tag.YCbCrCoefficients))) or JFIF_LUMA_COEFFICIENTS
    return (
        tags.get(Tag.YCbCrSubSampling) == (1, 1)
        and tags.get(Tag.ReferenceBlackWhite, FULL_RANGE_YCBCR) == FULL_RANGE_YCBCR
        and np.allclose(coefficients[:3], JFIF_LUMA_COEFFICIENTS, atol=0.002)
    )


def _get_sample_range(tags: Tags) -> tuple[float, float]:
    """Return the sample values of black and white.

    MinSampleValue and MaxSampleValue are ignored: the specification defines them as statistics
    that do not affect the appearance.
    """
    sample_format, bit_depth = _get_sample_type(tags)
    if sample_format == UNSIGNED and bit_depth <= 16:
        return 0, 2**bit_depth - 1
    declared_range = _get_declared_range(tags)
    if declared_range is None:
        return 0, 1
    minimum, maximum = declared_range
    if sample_format == FLOAT and 0 <= minimum < maximum <= 1:
        return 0, 1
    return declared_range


def _get_declared_range(tags: Tags) -> tuple[float, float] | None:
    minima = _get_values(tags, Tag.SMinSampleValue)
    maxima = _get_values(tags, Tag.SMaxSampleValue)
    return (minima[0], maxima[0]) if minima and maxima and minima[0] < maxima[0] else None


def _check_float_range(source: Input, samples: np.ndarray, black: float, white: float) -> None:
    margin = MAX_FLOAT_OVERSHOOT * (white - black)
    if not black - margin <= samples.min() <= samples.max() <= white + margin:  # NaN also fails this check.
        actual_range = f"{samples.min():g} to {samples.max():g}"
        raise _create_error(
            source, f"its floating-point samples span {actual_range}, not {black:g} to {white:g}"
        )


def _describe_samples(tags: Tags) -> str:
    sample_format, bit_depth = _get_sample_type(tags)
    photometric = tags.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO)
    format_name = SAMPLE_FORMAT_NAMES.get(sample_format, "unknown")
    description = (
        f"{bit_depth}-bit {format_name} {PHOTOMETRIC_NAMES.get(photometric, 'values of an unknown kind')}"
    )
    if extra_count := len(_get_values(tags, Tag.ExtraSamples)):
        description += f" with {extra_count} extra"
    return description


def _get_sample_type(tags: Tags) -> tuple[int, int]:
    """Return the SampleFormat and the bit depth of the first sample."""
    sample_formats = _get_values(tags, Tag.SampleFormat) or (UNSIGNED,)
    bit_depths = _get_values(tags, Tag.BitsPerSample) or (1,)
    return sample_formats[0], bit_depths[0]


def _get_values(tags: Tags, tag: int) -> tuple[Any, ...]:
    value = tags.get(tag, ())
    return tuple(value) if isinstance(value, tuple | bytes) else (value,)


def _read_directory(file: BinaryIO, offset: int | None = None) -> Tags:
    """Return the tags of the directory at `offset`, by default the first, or {} if it cannot be parsed."""
    file.seek(0)
    header = file.read(16)
    is_big_tiff = b"+" in header[:4]
    with (
        suppress(OSError, SyntaxError, ValueError, TypeError, OverflowError, struct.error),
        warnings.catch_warnings(action="ignore"),
    ):
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if is_big_tiff else header[:8])
        file.seek(directory.next if offset is None else offset)
        directory.load(file)
        return dict(directory)
    return {}


def _create_error(source: Input, cause: str) -> InputError:
    return InputError(f"{source}: is a TIFF that cannot be read: {cause}", EXPORT_HINT)
