"""Images with 16 bits per sample. Pillow has no 16-bit color mode, so FFmpeg's codecs are used instead."""

from contextlib import suppress

import av
import numpy as np
from numpy.typing import NDArray

Samples16 = NDArray[np.uint16]  # (height, width, channels)

DECODERS_BY_FORMAT = {"PNG": "png", "TIFF": "tiff", "PPM": "ppm"}
# FFmpeg's names, without the byte order suffix "be" or "le".
PIXEL_FORMATS_BY_CHANNEL_COUNT = {1: "gray16", 2: "ya16", 3: "rgb48", 4: "rgba64"}
CHANNEL_COUNTS_BY_PIXEL_FORMAT = {name: count for count, name in PIXEL_FORMATS_BY_CHANNEL_COUNT.items()}
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
PNG_CHUNK_OVERHEAD_BYTES = 12  # length, type and CRC


def decode_16_bit_samples(file_data: bytes, format_name: str) -> Samples16 | None:
    """Decode `file_data`, or return None if its samples have another type, such as CMYK or float."""
    with suppress(av.FFmpegError, KeyError, ValueError):
        decoder = av.CodecContext.create(DECODERS_BY_FORMAT[format_name], "r")
        assert isinstance(decoder, av.VideoCodecContext)
        (frame,) = decoder.decode(av.Packet(file_data)) + decoder.decode(None)
        channel_count = CHANNEL_COUNTS_BY_PIXEL_FORMAT[frame.format.name[:-2]]
        return _view_samples(frame, channel_count).astype(np.uint16)
    return None


def encode_16_bit_png(samples: Samples16, metadata_png: bytes) -> bytes:
    """Encode `samples` as a PNG with the profile and tags of `metadata_png`, whose pixels are ignored."""
    height, width, channel_count = samples.shape
    frame = av.VideoFrame(width, height, f"{PIXEL_FORMATS_BY_CHANNEL_COUNT[channel_count]}be")
    _view_samples(frame, channel_count)[:] = samples
    encoder = av.CodecContext.create("png", "w")
    encoder.width = width
    encoder.height = height
    encoder.pix_fmt = frame.format.name
    encoder.options = {"compression_level": "3", "pred": "up"}
    png = b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))
    metadata_chunks = metadata_png[PNG_HEADER_BYTES : _find_idat_offset(metadata_png)]
    return png[:PNG_HEADER_BYTES] + metadata_chunks + png[_find_idat_offset(png) :]


def _view_samples(frame: av.VideoFrame, channel_count: int) -> Samples16:
    """Return a view of the buffer of `frame`, without its row padding."""
    dtype = ">u2" if frame.format.is_big_endian else "<u2"
    padded_rows = np.frombuffer(memoryview(frame.planes[0]), dtype).reshape(frame.height, -1)
    return padded_rows[:, : frame.width * channel_count].reshape(frame.height, -1, channel_count)


def _find_idat_offset(png: bytes) -> int:
    """Return the offset of the first chunk of pixel data."""
    offset = PNG_HEADER_BYTES
    while png[offset + 4 : offset + 8] != b"IDAT":
        offset += PNG_CHUNK_OVERHEAD_BYTES + int.from_bytes(png[offset : offset + 4])
    return offset
