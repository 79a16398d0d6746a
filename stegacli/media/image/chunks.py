"""Low-level access to PNG chunks and JPEG segments, for cases that Pillow does not handle."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import BinaryIO

from PIL import Image, JpegImagePlugin, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHUNK_HEADER_BYTES = 8  # length and type
CHUNK_CRC_BYTES = 4
# These chunk types are ancillary, but they contain image data rather than metadata.
PIXEL_CHUNKS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")

SEGMENT_HEADER_BYTES = 4  # marker and length
MAX_SEGMENT_BYTES = 65_533
APP0 = 0xE0
APP1 = 0xE1
APP2 = 0xE2
APP13 = 0xED
SOS_MARKER = 0xDA  # start of scan

ISO_GAIN_MAP_SIGNATURE = b"urn:iso:std:iso:ts:21496:-1\0"
ADOBE_GAIN_MAP_SIGNATURE = b"adobe.com/hdr-gain-map"
APPLE_GAIN_MAP_SIGNATURE = b"hdrgainmap"
GAIN_MAP_SIGNATURES = (ISO_GAIN_MAP_SIGNATURE, ADOBE_GAIN_MAP_SIGNATURE, APPLE_GAIN_MAP_SIGNATURE)

# Editors write text chunks and profiles that are much larger than Pillow's limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)


def strip_unreadable_tags(file: BinaryIO) -> BinaryIO:
    """Return `file`, or a copy without the metadata that Pillow cannot parse.

    Viewers ignore such metadata, but Pillow would reject the whole image.
    """
    signature = file.read(len(PNG_SIGNATURE))
    corrupt_ranges: list[slice] = []
    if signature == PNG_SIGNATURE:
        corrupt_ranges = list(_find_corrupt_png_chunks(file))
    elif signature.startswith(b"\xff\xd8"):
        corrupt_ranges = list(_find_corrupt_jpeg_segments(file))
    file.seek(0)
    if not corrupt_ranges:
        return file
    data = bytearray(file.read())
    for byte_range in reversed(corrupt_ranges):
        del data[byte_range]
    return io.BytesIO(data)


def _find_corrupt_png_chunks(file: BinaryIO) -> Iterator[slice]:
    """Yield the byte range of each metadata chunk that cannot be parsed or has a wrong CRC."""
    parser = PngImagePlugin.PngStream(file)
    file_size = file.seek(0, io.SEEK_END)
    file.seek(len(PNG_SIGNATURE))
    while True:
        header = file.read(CHUNK_HEADER_BYTES)
        chunk_type = header[4:]
        if len(header) < CHUNK_HEADER_BYTES or not chunk_type.isalpha() or chunk_type == b"IEND":
            return
        data_offset = file.tell()
        data_length = int.from_bytes(header[:4])
        chunk_end = data_offset + data_length + CHUNK_CRC_BYTES
        is_metadata = chunk_type[:1].islower() and chunk_type not in PIXEL_CHUNKS
        is_truncated = data_offset + data_length >= file_size
        if (
            is_metadata
            and not is_truncated
            and not _validate_png_chunk(file, parser, chunk_type, data_length)
        ):
            yield slice(data_offset - CHUNK_HEADER_BYTES, chunk_end)
        file.seek(chunk_end)


def _validate_png_chunk(
    file: BinaryIO, parser: PngImagePlugin.PngStream, chunk_type: bytes, data_length: int
) -> bool:
    """Read the chunk data at the position of `file`, and return whether it parses and matches its CRC."""
    try:
        if hasattr(parser, f"chunk_{chunk_type.decode()}"):
            data = parser.call(chunk_type, file.tell(), data_length)
        else:
            data = file.read(data_length)
        return file.read(CHUNK_CRC_BYTES) == zlib.crc32(chunk_type + data).to_bytes(CHUNK_CRC_BYTES)
    except Exception:
        return False


def _find_corrupt_jpeg_segments(file: BinaryIO) -> Iterator[slice]:
    """Yield the byte range of each metadata segment that Pillow rejects in an otherwise valid JPEG."""
    for offset, marker, content in iterate_jpeg_segments(file):
        if marker < APP0:
            continue
        try:
            template = _encode_single_pixel_jpeg()
            test_jpeg = template[:2] + encode_jpeg_segment(marker, content) + template[2:]
            JpegImagePlugin.JpegImageFile(io.BytesIO(test_jpeg))
        except Exception:
            yield slice(offset, offset + SEGMENT_HEADER_BYTES + len(content))


@cache
def _encode_single_pixel_jpeg() -> bytes:
    buffer = io.BytesIO()
    Image.new("L", (1, 1)).save(buffer, "JPEG")
    return buffer.getvalue()


def iterate_jpeg_segments(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yield the file offset, marker and content of each segment before the first scan."""
    file.seek(2)
    while True:
        offset = file.tell()
        header = file.read(SEGMENT_HEADER_BYTES)
        if len(header) < SEGMENT_HEADER_BYTES or header[0] != 0xFF or header[1] == SOS_MARKER:
            return
        content_length = max(0, int.from_bytes(header[2:]) - 2)  # The length field counts itself.
        yield offset, header[1], file.read(content_length)


def is_gain_map(segment_contents: Iterable[bytes]) -> bool:
    """Return whether any of the `segment_contents` of a JPEG identifies it as a gain map."""
    for content in segment_contents:
        lowercase_content = content.lower()
        if any(signature in lowercase_content for signature in GAIN_MAP_SIGNATURES):
            return True
    return False


def encode_jpeg_segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content
