"""Selection of the EXIF tags that a marked copy preserves."""

from collections.abc import Set
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

Tag = ExifTags.Base
IFD = ExifTags.IFD  # image file directory

MAIN_IFD = 0
# Tags that describe the image. The other tags in the main IFD describe the source file, or are free-form.
MAIN_TAGS = {
    Tag.ImageDescription, Tag.Make, Tag.Model, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit,
    Tag.Software, Tag.DateTime, Tag.Artist, Tag.Copyright, Tag.Rating, Tag.RatingPercent, Tag.XPTitle,
    Tag.XPAuthor, Tag.XPKeywords, Tag.XPSubject, Tag.WhitePoint, Tag.PrimaryChromaticities,
}  # fmt: skip
PRIVATE_MAIN_TAGS = {Tag.DocumentName, Tag.HostComputer, Tag.XPComment, Tag.CameraSerialNumber}
# The standard tags for exposure, time and lens. Any other tag may identify a person, location or device.
CAMERA_TAGS = {
    0x829A, 0x829D, 0x8822, 0x8827, *range(0x8830, 0x8836), *range(0x9000, 0x9013), 0x9101, 0x9102,
    *range(0x9201, 0x920B), 0x9214, *range(0x9290, 0x9293), 0xA000, 0xA001, *range(0xA20B, 0xA218),
    *range(0xA300, 0xA303), *range(0xA401, 0xA40B), 0xA40C, *range(0xA432, 0xA435), 0xA460, 0xA461, 0xA500,
}  # fmt: skip
FILE_SPECIFIC_TAGS = {IFD.Interop, Tag.ExifImageWidth, Tag.ExifImageHeight}
PUBLIC_TAGS_BY_IFD: dict[int, Set[int]] = {MAIN_IFD: MAIN_TAGS, IFD.Exif: CAMERA_TAGS, IFD.GPSInfo: set()}

# Values of the ColorSpace tag.
NONSTANDARD_ADOBE_RGB = 2
UNCALIBRATED = 0xFFFF
ADOBE_RGB_INDEX = "R03"  # a value of the InteropIndex tag

# The wording of omitted tags in notes to the user.
LOCATION_DESCRIPTION = "its location"
PRIVATE_TAGS_DESCRIPTION = "private tags"

ExifEntries = dict[tuple[int, int], Any]  # values by (IFD, tag)


def filter_exif(exif: Image.Exif, keep_private: bool, max_bytes: int) -> tuple[bytes, list[str]]:
    """Return the encoded EXIF for a marked copy, within `max_bytes`, and descriptions of the omitted tags.

    The result has no thumbnail, which would be an unmarked copy, and no orientation,
    because the pixels are upright.
    """
    entries: ExifEntries = {}
    omitted_content = []
    for ifd, public_tags in PUBLIC_TAGS_BY_IFD.items():
        values: Any = {}
        with suppress(Exception):
            values = _get_ifd(exif, ifd)
        if ifd == MAIN_IFD:
            tags = values.keys() & (MAIN_TAGS | PRIVATE_MAIN_TAGS)
        else:
            tags = values.keys() - FILE_SPECIFIC_TAGS
        for tag in tags:
            if not keep_private and tag not in public_tags:
                omitted_content.append(
                    LOCATION_DESCRIPTION if ifd == IFD.GPSInfo else PRIVATE_TAGS_DESCRIPTION
                )
                continue
            try:
                entry = {(ifd, tag): _preserve_encoding(values[tag])}
                _encode_entries(entry)  # This raises an error if the value does not match the tag's type.
                entries |= entry
            except Exception:
                omitted_content.append(f"the faulty tag {_get_tag_name(tag)}")
    if is_adobe_rgb(exif):
        entries[IFD.Exif, IFD.Interop] = {ExifTags.Interop.InteropIndex: ADOBE_RGB_INDEX}

    encoded_exif = _encode_entries(entries)
    while len(encoded_exif) > max_bytes:
        ifd, largest_tag = max(entries, key=lambda key: len(repr(entries[key])))
        del entries[ifd, largest_tag]
        omitted_content.append(f"the tag {_get_tag_name(largest_tag)}, which is too large for a JPEG")
        encoded_exif = _encode_entries(entries)
    return encoded_exif, omitted_content


def add_orientation_tag(encoded_exif: bytes, orientation: int) -> bytes:
    """Add `orientation` to the result of `filter_exif`, for a copy whose pixels are not stored upright."""
    if orientation == 1:
        return encoded_exif
    exif = _parse_exif(encoded_exif)
    entries: ExifEntries = {(MAIN_IFD, Tag.Orientation): orientation}
    for ifd in PUBLIC_TAGS_BY_IFD:
        for tag, value in _get_ifd(exif, ifd).items():
            is_ifd_pointer = ifd == MAIN_IFD and tag in PUBLIC_TAGS_BY_IFD
            if (ifd, tag) == (IFD.Exif, IFD.Interop):
                entries[ifd, tag] = exif.get_ifd(IFD.Interop)
            elif not is_ifd_pointer:
                entries[ifd, tag] = _preserve_encoding(value)
    return _encode_entries(entries)


def has_orientation(segment_content: bytes) -> bool:
    """Return whether the content of a JPEG APP1 segment is EXIF data with an orientation tag."""
    if not segment_content.startswith(b"Exif\0"):
        return False
    with suppress(Exception):
        return Tag.Orientation in _parse_exif(segment_content)
    return False


def is_adobe_rgb(exif: Image.Exif) -> bool:
    """Return whether `exif` declares Adobe RGB. Cameras follow the DCF standard, and embed no profile."""
    with suppress(Exception):
        color_space = exif.get_ifd(IFD.Exif).get(Tag.ColorSpace)
        if color_space == UNCALIBRATED:
            return exif.get_ifd(IFD.Interop).get(ExifTags.Interop.InteropIndex) == ADOBE_RGB_INDEX
        return color_space == NONSTANDARD_ADOBE_RGB
    return False


class _Latin1String(str):
    """A string that always encodes as Latin-1.

    Pillow decodes the bytes of a tag as Latin-1, but would encode non-ASCII characters as question marks.
    """

    def encode(self, *_: Any, **__: Any) -> bytes:
        return super().encode("latin-1")


def _preserve_encoding(value: Any) -> Any:
    return _Latin1String(value) if isinstance(value, str) else value


def _get_ifd(exif: Image.Exif, ifd: int) -> Any:
    return exif if ifd == MAIN_IFD else exif.get_ifd(ifd)


def _get_tag_name(tag: int) -> str:
    return ExifTags.TAGS.get(tag, str(tag))


def _parse_exif(encoded_exif: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(encoded_exif)
    return exif


def _encode_entries(entries: ExifEntries) -> bytes:
    if not entries:
        return b""
    values_by_ifd: dict[int, dict[int, Any]] = {}
    for (ifd, tag), value in entries.items():
        values_by_ifd.setdefault(ifd, {})[tag] = value
    main_values = values_by_ifd.pop(MAIN_IFD, {})
    exif = Image.Exif()
    exif.update(main_values | values_by_ifd)
    return exif.tobytes()
