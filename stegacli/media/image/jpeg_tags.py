"""Metadata for a JPEG that is rewritten from its coefficients: same segment order, no private tags."""

from dataclasses import replace

from stegacli.files.inputs import Input
from stegacli.media.image.chunks import APP0, APP1, APP2, APP13, SEGMENT_HEADER_BYTES
from stegacli.media.image.exif import add_orientation_tag, has_orientation
from stegacli.media.image.gain_maps import XMP_SIGNATURE, extract_gain_map
from stegacli.media.image.jpeg.jpeg_file import ADOBE_MARKER, JpegFile, read_jpeg
from stegacli.media.image.jpeg_reencoding import list_jpeg_formats
from stegacli.media.image.tagged_image import TaggedImage

XMP_ORIENTATION_TEMPLATE = (
    '<rdf:Description rdf:about="" xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="{}"/>'
)
JFIF_THUMBNAIL_SIZE_OFFSET = 12

SegmentReplacements = dict[tuple[int, bytes], bytes]  # new content, by marker and signature


def prepare_jpeg_cover(source: Input, cover: TaggedImage) -> tuple[JpegFile, int]:
    """Return the coefficients of `cover`, and the size in bytes of the JPEG that they were read from.

    If `source` has no usable coefficients, `cover` is first encoded as a JPEG.
    """
    jpeg = cover.jpeg
    if jpeg is None:
        source = Input(source.path, cover.encode(list_jpeg_formats(source)[0], lossless=False))
        jpeg = read_jpeg(source)
        assert jpeg
    return apply_cover_tags(cover, jpeg, source), source.get_size()


def apply_cover_tags(cover: TaggedImage, jpeg: JpegFile, source: Input) -> JpegFile:
    """Return `jpeg` with its metadata replaced by that of `cover`.

    `cover` must be the same image from `read_cover`, which selects the tags and reports the omitted ones.
    """
    gain_map = None
    if cover.gain_map:
        gain_map = extract_gain_map(source.read_prefix(source.get_size()), orientation=1)
    xmp_descriptions = gain_map.xmp_description if gain_map else ""
    # Browsers apply only the EXIF orientation, while editors also apply the XMP one.
    # The orientation is therefore written in the same standard as in the source.
    has_exif_orientation = any(
        marker == APP1 and has_orientation(content) for marker, content in jpeg.segments
    )
    if jpeg.orientation != 1 and not has_exif_orientation:
        xmp_descriptions += XMP_ORIENTATION_TEMPLATE.format(jpeg.orientation)
    xmp = cover.credits.encode_xmp(xmp_descriptions)
    replacements = {
        (APP1, b"Exif\0"): add_orientation_tag(cover.exif, jpeg.orientation if has_exif_orientation else 1),
        (APP1, XMP_SIGNATURE): XMP_SIGNATURE + xmp if xmp else b"",
        (APP13, b"Photoshop"): cover.credits.encode_iptc_segment()[SEGMENT_HEADER_BYTES:],
    }
    segments = []
    for marker, content in jpeg.segments:
        if marker == APP0 and content.startswith(b"JFIF\0"):
            # The thumbnail is removed, because it would be an unmarked copy.
            content = content[:JFIF_THUMBNAIL_SIZE_OFFSET] + bytes(2)
        elif not _is_needed_for_decoding(marker, content):
            content = _pop_replacement(replacements, marker, content)
        if content:
            segments.append((marker, content))
    return replace(jpeg, segments=tuple(segments), gain_map=gain_map)


def _is_needed_for_decoding(marker: int, content: bytes) -> bool:
    is_icc_profile = marker == APP2 and content.startswith(b"ICC_PROFILE")
    return marker < APP0 or marker == ADOBE_MARKER or is_icc_profile


def _pop_replacement(replacements: SegmentReplacements, marker: int, content: bytes) -> bytes:
    """Remove and return the new content for a metadata segment, or return b"" if it has none."""
    for expected_marker, signature in replacements:
        if marker == expected_marker and content.startswith(signature):
            return replacements.pop((marker, signature))
    return b""
