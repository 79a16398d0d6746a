"""Detection of the subtitle tracks in which drones and dashboard cameras log their position."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

import av

from stegacli.files.inputs import Input
from stegacli.media.video.containers import open_container
from stegacli.media.video.tracks.subtitles import TEXT_CODECS

POSITION_PATTERN = re.compile(
    rb"""
    \b(gps|rtk|home|lat|latitude|lon|lng|longt?itude)\b [^a-z0-9]{0,6} [NSEW]?\ ?-? [0-9]{1,3}\.[0-9]{3}
    | \bG[PN](RMC|GGA|GLL),                                  # an NMEA sentence
    | \b[NSEW]:?\ ?[0-9]{1,5}\.[0-9]{4} | [0-9]\.[0-9]{4,}\W{0,3}[NSEW]\b
    | [0-9]\.[0-9]{4,}[,;\ ]+-?[0-9]{1,3}\.[0-9]{4}          # a bare pair of degrees
    | [0-9]\xc2\xb0\ ?[0-9]{1,2}('|\xe2\x80\xb2)\ ?[0-9]     # degrees, minutes and seconds
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Ordinary subtitles may mention a position once. A log repeats it, but may start before it has a GPS fix.
MIN_POSITION_FRACTION = 0.05
MOV_TEXT_LENGTH_PREFIX_BYTES = 2
ASS_STYLE_PATTERN = re.compile(rb"\{\\[^{}]*\}")


def find_telemetry_tracks(source: Input) -> frozenset[int]:
    """Return the stream indexes of the subtitle tracks of `source` that log a position."""
    cue_counts = Counter[int]()
    position_counts = Counter[int]()
    with open_container(source) as container, suppress(av.FFmpegError):  # Decoding reports any corruption.
        tracks = [
            track
            for track in container.streams.subtitles
            if track.codec_context and track.codec_context.codec.canonical_name in TEXT_CODECS
        ]
        if not tracks:
            return frozenset()
        for packet in container.demux(*tracks):
            if (
                packet.size <= MOV_TEXT_LENGTH_PREFIX_BYTES
            ):  # MP4 fills the gaps between cues with empty cues.
                continue
            cue_counts[packet.stream_index] += 1
            if POSITION_PATTERN.search(_get_cue_text(packet)):
                position_counts[packet.stream_index] += 1
    return frozenset(
        stream_index
        for stream_index, cue_count in cue_counts.items()
        if position_counts[stream_index] >= MIN_POSITION_FRACTION * cue_count
    )


def _get_cue_text(packet: "av.Packet[Any]") -> bytes:
    """Return the text of a cue, without the MP4 length prefix or ASS styles, which contain number pairs."""
    data = bytes(packet)
    if packet.stream and packet.stream.codec_context.codec.canonical_name == "mov_text":
        data = data[MOV_TEXT_LENGTH_PREFIX_BYTES:]
    return ASS_STYLE_PATTERN.sub(b"", data)
