"""Transcoding of a text subtitle track for a container that does not support its codec."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, cast

import av
from av.container import OutputContainer
from av.subtitles.stream import SubtitleStream

TEXT_CODECS = {"subrip", "ass", "ssa", "webvtt", "mov_text", "text"}
BITMAP_CODECS = {"dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle"}
CODECS_BY_CONTAINER = {
    "mp4": {"mov_text"},
    "mov": {"mov_text"},
    "matroska": {"subrip", "ass", "webvtt", *BITMAP_CODECS},
    "webm": {"webvtt"},
}
FALLBACK_ENCODERS = {"mp4": "mov_text", "mov": "mov_text", "matroska": "ass", "webm": "webvtt"}
SUBTITLE_TIME_BASE = Fraction(1, 1000)


class SubtitleTranscoder:
    def __init__(self, track: SubtitleStream, output: OutputContainer) -> None:
        self._decoder = cast(Any, track.codec_context)
        self._decoder.open(strict=False)
        self.stream = cast(Any, output.add_stream(FALLBACK_ENCODERS[output.format.name]))
        self.stream.time_base = SUBTITLE_TIME_BASE
        self._encoder: Any = self.stream.codec_context
        self._encoder.subtitle_header = self._decoder.subtitle_header
        self._encoder.time_base = SUBTITLE_TIME_BASE

    def __call__(self, packet: "av.Packet[Any] | None") -> Iterator["av.Packet[Any]"]:
        if not packet:
            return
        with suppress(av.InvalidDataError):  # The cue is not UTF-8. Players skip such cues too.
            cue = self._decoder.decode2(packet)
            if not cue:
                return
            output_packet = self._encoder.encode_subtitle(cue)
            output_packet.stream = self.stream
            output_packet.time_base = packet.time_base
            output_packet.pts = packet.pts
            output_packet.dts = packet.pts
            output_packet.duration = packet.duration
            yield output_packet
