"""One pass over the packets of a file, without decoding, to get its frame count, timeline and corruption."""

import io
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, BinaryIO

import av
import av.logging
from av.container import InputContainer
from av.stream import Stream

from stegacli.files.inputs import Input
from stegacli.media.video.containers import open_container
from stegacli.media.video.timeline import CONCATENABLE_FORMATS, DiscontinuityTracker, Timeline

TRUNCATED_REASON = "it ends early"
UNREADABLE_REASON = "a part of it cannot be read"
# These demuxers skip corrupt data, and report it only in the log.
ERROR_SKIPPING_DEMUXERS = ("matroska,webm", "flv", "ogg", "nut")
# These demuxers read the duration from a header, instead of measuring it from the packets.
DEMUXERS_WITH_DECLARED_DURATION = ("matroska,webm", "flv", "mxf")

PACKETS_PER_READ = 1024
MPEGTS_SYNC_BYTE = 0x47
# The packet size and the offset of the sync byte. Blu-ray puts a 4-byte prefix before each packet.
MPEGTS_PACKET_LAYOUTS = ((188, 0), (192, 4), (204, 0))
ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
ASF_DATA_HEADER_BYTES = 50
ASF_BROADCAST_FLAG = 1
GIF_EXTENSION_INTRODUCER = b"!"
GIF_IMAGE_SEPARATOR = b","
GIF_TRAILER = b";"
GIF_COLOR_TABLE_FLAG = 0x80
OGG_MAX_PAGE_BYTES = 1 << 16
OGG_END_OF_STREAM_FLAG = 4

_LOGGING_LOCK = threading.Lock()


@dataclass(frozen=True)
class PacketScan:
    frame_count: int  # counted, because many headers omit it
    video_track_bytes: int
    timeline: Timeline
    corruption_reason: str  # empty if no corruption was detected


class _PacketStatistics:
    """Running totals over the packets of all streams in a container."""

    def __init__(self, video_stream: Stream, demuxer_name: str) -> None:
        self._video_stream = video_stream
        self._demuxer_name = demuxer_name
        self.frame_count = 0
        self.video_track_bytes = 0
        self.end_offset = 0
        self.end_seconds = 0.0
        self.max_duration_seconds = 0.0
        self.has_corrupt_packet = False
        self.discontinuity_tracker = DiscontinuityTracker()

    def add_packet(self, packet: "av.Packet[Any]") -> None:
        if packet.stream is self._video_stream and packet.size > 0 and not packet.is_discard:
            self.frame_count += 1
            self.video_track_bytes += packet.size
        self.end_offset = max(self.end_offset, (packet.pos or 0) + packet.size)
        # The MPEG-TS demuxer also flags a packet at every harmless concatenation.
        if packet.is_corrupt and self._demuxer_name != "mpegts":
            self.has_corrupt_packet = True
        is_concatenable = self._demuxer_name in CONCATENABLE_FORMATS
        if is_concatenable and packet.stream and packet.stream.type in ("video", "audio"):
            self.discontinuity_tracker.track_packet(packet)
        start = packet.dts if packet.pts is None else packet.pts
        if start is not None:
            time_base = float(packet.time_base or 0)
            duration = packet.duration or 0
            self.end_seconds = max(self.end_seconds, (start + duration) * time_base)
            self.max_duration_seconds = max(self.max_duration_seconds, duration * time_base)


def scan_packets(source: Input, video_stream_index: int) -> PacketScan:
    with capture_ffmpeg_errors() as logged_errors, open_container(source) as container:
        stream = container.streams[video_stream_index]
        demuxer_name = container.format.name
        statistics = _PacketStatistics(stream, demuxer_name)
        try:
            for packet in container.demux():
                statistics.add_packet(packet)
            is_unreadable = statistics.has_corrupt_packet
        except av.FFmpegError:
            is_unreadable = True
        if demuxer_name in ERROR_SKIPPING_DEMUXERS and any(
            name == demuxer_name for _, name, _ in logged_errors
        ):
            is_unreadable = True
        is_truncated = _is_truncated(container, stream, statistics, source.get_size())
        origin_seconds = Fraction(max(0, container.start_time or 0), av.time_base)

    corruption_reason = ""
    if is_truncated:
        corruption_reason = TRUNCATED_REASON
    elif is_unreadable:
        corruption_reason = UNREADABLE_REASON
    elif demuxer_name in FRAMING_CHECKS:
        with source.open() as file:
            corruption_reason = FRAMING_CHECKS[demuxer_name](file, source.get_size())
    timeline = Timeline(origin_seconds, statistics.discontinuity_tracker.compute_recording_offsets())
    return PacketScan(statistics.frame_count, statistics.video_track_bytes, timeline, corruption_reason)


def _is_truncated(
    container: InputContainer, stream: Stream, statistics: _PacketStatistics, file_size: int
) -> bool:
    """Return whether the packets end before the index or the header of the file says that they should."""
    demuxer_name = container.format.name
    if stream.index_entries and stream.index_entries[-1].pos >= file_size:
        return True
    if demuxer_name in DEMUXERS_WITH_DECLARED_DURATION and container.duration:
        tolerance_seconds = max(0.05, 0.5 * statistics.max_duration_seconds)
        return statistics.end_seconds < container.duration / av.time_base - tolerance_seconds
    if demuxer_name == "avi" and stream.time_base:
        tolerance_seconds = max(0.1, statistics.max_duration_seconds)
        return statistics.end_seconds < stream.frames * float(stream.time_base) - tolerance_seconds
    # The Y4M demuxer drops a partial last frame, which leaves unread bytes.
    return demuxer_name == "yuv4mpegpipe" and statistics.end_offset < file_size


@contextmanager
def capture_ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Yield a list that receives the (level, component name, message) of each error that FFmpeg logs.

    The logging settings are global to the process, so they are restored afterwards.
    """
    with _LOGGING_LOCK, av.logging.Capture() as logged_errors:
        previous_level = av.logging.get_level()
        previous_skip_repeated = av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            yield logged_errors
        finally:
            av.logging.set_level(previous_level)
            av.logging.set_skip_repeated(previous_skip_repeated)


def _check_fixed_size_packets(file: BinaryIO, start_offset: int, packet_size: int, packet_count: int) -> str:
    """Check that all packets start with the same byte, as they do in MPEG-TS and ASF."""
    file.seek(start_offset)
    first_bytes: set[int] = set()
    for packet_index in range(0, packet_count, PACKETS_PER_READ):
        data = file.read(packet_size * min(PACKETS_PER_READ, packet_count - packet_index))
        first_bytes.update(data[::packet_size])
    return UNREADABLE_REASON if len(first_bytes) > 1 else ""


def _check_mpegts_framing(file: BinaryIO, file_size: int) -> str:
    header = file.read(2048)
    for packet_size, sync_byte_offset in MPEGTS_PACKET_LAYOUTS:
        for start_offset in range(packet_size):
            if set(header[start_offset::packet_size]) != {MPEGTS_SYNC_BYTE}:
                continue
            packet_count, remaining_bytes = divmod(file_size - start_offset + sync_byte_offset, packet_size)
            if remaining_bytes:
                return TRUNCATED_REASON
            return _check_fixed_size_packets(file, start_offset, packet_size, packet_count)
    return ""


def _check_asf_framing(file: BinaryIO, file_size: int) -> str:
    header = file.read(1 << 20)
    _, _, file_properties = header.partition(ASF_FILE_PROPERTIES_GUID)
    packet_count, flags, packet_size = struct.unpack_from("<40xQ24xII", file_properties.ljust(80, b"\0"))
    if flags & ASF_BROADCAST_FLAG or not packet_size:  # The header of a live stream has no packet count.
        return ""
    header_size = int.from_bytes(header[16:24], "little")
    start_offset = header_size + ASF_DATA_HEADER_BYTES
    if start_offset + packet_count * packet_size > file_size:
        return TRUNCATED_REASON
    return _check_fixed_size_packets(file, start_offset, packet_size, packet_count)


def _check_gif_framing(file: BinaryIO, file_size: int) -> str:
    _skip_gif_descriptor(file, descriptor_size=13, flags_offset=10)
    while True:
        block_type = file.read(1)
        if block_type == b"\0":  # Some encoders put a zero byte between blocks.
            block_type = file.read(1)
        if block_type in (GIF_TRAILER, b""):  # Some encoders omit the trailer.
            return ""
        if block_type == GIF_IMAGE_SEPARATOR:
            _skip_gif_descriptor(file, descriptor_size=9, flags_offset=8)
        elif block_type != GIF_EXTENSION_INTRODUCER:
            return UNREADABLE_REASON
        file.read(1)  # the extension label, or the LZW code size of an image
        if not _skip_gif_sub_blocks(file):
            return TRUNCATED_REASON


def _skip_gif_descriptor(file: BinaryIO, descriptor_size: int, flags_offset: int) -> None:
    """Skip a screen or image descriptor, and the color table that may follow it."""
    descriptor = file.read(descriptor_size)
    flags = int.from_bytes(descriptor[flags_offset : flags_offset + 1])
    if flags & GIF_COLOR_TABLE_FLAG:
        color_count = 2 << (flags & 7)
        file.seek(3 * color_count, io.SEEK_CUR)


def _skip_gif_sub_blocks(file: BinaryIO) -> bool:
    """Skip length-prefixed sub-blocks, and return whether their terminator precedes the end of `file`."""
    while length_byte := file.read(1):
        if length_byte == b"\0":
            return True
        file.seek(length_byte[0], io.SEEK_CUR)
    return False


def _check_ogg_framing(file: BinaryIO, file_size: int) -> str:
    file.seek(max(0, file_size - OGG_MAX_PAGE_BYTES))
    _, _, last_page = file.read().rpartition(b"OggS")
    flags = int.from_bytes(last_page[1:2])
    return "" if flags & OGG_END_OF_STREAM_FLAG else TRUNCATED_REASON


# These demuxers stop at invalid data without reporting an error. Each check takes the file and its size,
# and returns the corruption reason or an empty string.
FRAMING_CHECKS: dict[str, Callable[[BinaryIO, int], str]] = {
    "mpegts": _check_mpegts_framing,
    "asf": _check_asf_framing,
    "gif": _check_gif_framing,
    "ogg": _check_ogg_framing,
}
