"""JPEG gain maps: a small secondary JPEG, appended to the primary, that an HDR display uses to brighten it.

The primary image locates the secondary through a Multi-Picture Format (MPF) index, which has TIFF syntax.
"""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from stegacli.media.image.chunks import (
    ADOBE_GAIN_MAP_SIGNATURE,
    APP0,
    APP1,
    APP2,
    ISO_GAIN_MAP_SIGNATURE,
    SEGMENT_HEADER_BYTES,
    encode_jpeg_segment,
    is_gain_map,
    iterate_jpeg_segments,
)
from stegacli.media.image.image_io import MP_ENTRY_TAG, apply_orientation

XMP_SIGNATURE = b"http://ns.adobe.com/xap/1.0/\0"
CONTAINER_DIRECTORY_TEMPLATE = (
    '<rdf:Description rdf:about="" xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" '
    'xmlns:Container="http://ns.google.com/photos/1.0/container/" '
    'xmlns:Item="http://ns.google.com/photos/1.0/container/item/" hdrgm:Version="1.0">'
    '<Container:Directory><rdf:Seq><rdf:li rdf:parseType="Resource">'
    '<Container:Item Item:Semantic="Primary" Item:Mime="image/jpeg"/></rdf:li>'
    '<rdf:li rdf:parseType="Resource">'
    '<Container:Item Item:Semantic="GainMap" Item:Mime="image/jpeg" Item:Length="{}"/>'
    "</rdf:li></rdf:Seq></Container:Directory></rdf:Description>"
)
PRESERVED_SEGMENT_SIGNATURES = (ISO_GAIN_MAP_SIGNATURE, XMP_SIGNATURE, b"ICC")

MPF_SIGNATURE = b"MPF\0"
MPF_SEGMENT_BYTES = 90  # of a segment that lists two images
# MPF offsets are relative to the TIFF header, which starts at this offset in the segment.
MPF_HEADER_OFFSET = SEGMENT_HEADER_BYTES + len(MPF_SIGNATURE)
MP_VERSION_TAG = 0xB000
MP_IMAGE_COUNT_TAG = 0xB001
MP_PRIMARY_IMAGE_TYPE = 0x030000
TIFF_TYPE_LONG = 4
TIFF_TYPE_UNDEFINED = 7


@dataclass(frozen=True)
class GainMap:
    jpeg_data: bytes

    @property
    def xmp_description(self) -> str:
        """The rdf:Description for the XMP of the primary image. Only Adobe's format needs one."""
        if ADOBE_GAIN_MAP_SIGNATURE not in self.jpeg_data:
            return ""
        return CONTAINER_DIRECTORY_TEMPLATE.format(len(self.jpeg_data))

    def append_to_jpeg(self, primary_jpeg: bytes) -> bytes:
        """Return `primary_jpeg` with an MPF index inserted and the gain map appended."""
        segments = iterate_jpeg_segments(io.BytesIO(primary_jpeg))
        tables_offset = next(offset for offset, marker, _ in segments if marker < APP0)
        header = primary_jpeg[:tables_offset]
        if ISO_GAIN_MAP_SIGNATURE in self.jpeg_data:
            header += encode_jpeg_segment(APP2, ISO_GAIN_MAP_SIGNATURE + bytes(4))
        primary_size = len(header) + MPF_SEGMENT_BYTES + len(primary_jpeg) - tables_offset
        gain_map_offset = primary_size - len(header) - MPF_HEADER_OFFSET
        mpf_segment = _encode_mpf_segment(primary_size, len(self.jpeg_data), gain_map_offset)
        return header + mpf_segment + primary_jpeg[tables_offset:] + self.jpeg_data


def _encode_mpf_segment(primary_size: int, secondary_size: int, secondary_offset: int) -> bytes:
    fields = [
        MPF_SIGNATURE,
        struct.pack(">2sHI", b"MM", 42, 8),  # the big-endian TIFF header
        struct.pack(">H", 3),  # the tag count
        struct.pack(">HHI4s", MP_VERSION_TAG, TIFF_TYPE_UNDEFINED, 4, b"0100"),
        struct.pack(">HHII", MP_IMAGE_COUNT_TAG, TIFF_TYPE_LONG, 1, 2),
        struct.pack(">HHII", MP_ENTRY_TAG, TIFF_TYPE_UNDEFINED, 32, 50),  # the entries' size and offset
        struct.pack(">I", 0),  # There is no next directory.
        # Each entry contains the image's type, size, offset and dependent images.
        struct.pack(">4I", MP_PRIMARY_IMAGE_TYPE, primary_size, 0, 0),
        struct.pack(">4I", 0, secondary_size, secondary_offset, 0),
    ]
    return encode_jpeg_segment(APP2, b"".join(fields))


def extract_gain_map(file_data: bytes, orientation: int) -> GainMap | None:
    """Return the gain map of the JPEG `file_data`, with `orientation` applied, or None.

    Only the metadata segments that describe how to apply the gain map are preserved.
    """
    with suppress(struct.error, OSError, SyntaxError):
        for offset, size in _locate_secondary_images(file_data):
            jpeg_data = file_data[offset : offset + size]
            segments = [
                (marker, content)
                for _, marker, content in iterate_jpeg_segments(io.BytesIO(jpeg_data))
                if marker in (APP1, APP2) and content.startswith(PRESERVED_SEGMENT_SIGNATURES)
            ]
            if is_gain_map(content for _, content in segments):
                metadata = b"".join(encode_jpeg_segment(marker, content) for marker, content in segments)
                return GainMap(_rewrite_gain_map(jpeg_data, metadata, orientation))
    return None


def _locate_secondary_images(file_data: bytes) -> list[tuple[int, int]]:
    """Return the file offset and the size of each image in the MPF index, except the primary."""
    for segment_offset, _, content in iterate_jpeg_segments(io.BytesIO(file_data)):
        if not content.startswith(MPF_SIGNATURE):
            continue
        mpf_index = content.removeprefix(MPF_SIGNATURE)
        byte_order = "<" if mpf_index.startswith(b"II") else ">"
        entry_tag = struct.pack(f"{byte_order}HH", MP_ENTRY_TAG, TIFF_TYPE_UNDEFINED)
        _, _, tag_fields = mpf_index.partition(entry_tag)
        entries_size, entries_offset = struct.unpack_from(f"{byte_order}II", tag_fields)
        entries_data = mpf_index[entries_offset : entries_offset + entries_size]
        entries = list(struct.iter_unpack(f"{byte_order}III4x", entries_data))
        return [(segment_offset + MPF_HEADER_OFFSET + offset, size) for _, size, offset in entries[1:]]
    return []


def _rewrite_gain_map(jpeg_data: bytes, metadata: bytes, orientation: int) -> bytes:
    """Return `jpeg_data` upright, with `metadata` in place of its metadata segments."""
    # The image is opened even if it needs no re-encoding, because that validates its header.
    with Image.open(io.BytesIO(jpeg_data), formats=["JPEG"]) as image:
        if orientation == 1:
            return jpeg_data[:2] + metadata + _extract_tables_and_scans(jpeg_data)
        buffer = io.BytesIO()
        apply_orientation(image, orientation).save(buffer, "JPEG", quality=95, extra=metadata, comment=b"")
    return buffer.getvalue()


def _extract_tables_and_scans(jpeg_data: bytes) -> bytes:
    """Return `jpeg_data` without its start marker, its metadata segments and any trailing data."""
    segments = list(iterate_jpeg_segments(io.BytesIO(jpeg_data)))
    tables = b"".join(
        encode_jpeg_segment(marker, content) for _, marker, content in segments if marker < APP0
    )
    last_offset, _, last_content = segments[-1]
    scans_offset = last_offset + SEGMENT_HEADER_BYTES + len(last_content)
    scans, end_marker, _ = jpeg_data[scans_offset:].partition(b"\xff\xd9")
    return tables + scans + end_marker
