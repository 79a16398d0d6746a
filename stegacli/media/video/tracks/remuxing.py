"""Remuxing of the audio and subtitle tracks of a video into another container."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import av
from av.audio.stream import AudioStream
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from stegacli.files.inputs import Input
from stegacli.media.tag_text import decode_escaped_tag
from stegacli.media.video.containers import convert_to_fraction, create_corruption_error, open_container
from stegacli.media.video.timeline import Timeline
from stegacli.media.video.tracks import audio, subtitles
from stegacli.progress import Progress

PacketIterator = Iterator["av.Packet[Any]"]
# Converts an input packet to output packets. None signals the end of the track.
PacketProcessor = Callable[["av.Packet[Any] | None"], Iterable["av.Packet[Any]"]]

AUDIO_STREAM_TYPES = ("audio",)
SUBTITLE_STREAM_TYPES = ("subtitle", "attachment")  # Matroska stores subtitle fonts as attachments.
PRESERVED_TRACK_TAGS = ("language", "title")


@dataclass(frozen=True)
class TrackSelection:
    """The tracks of a media file that are to be remuxed, and their time range."""

    source: Input
    timeline: Timeline = field(default_factory=Timeline)
    duration_seconds: Fraction | None = None  # None for the full duration
    stream_types: tuple[str, ...] = AUDIO_STREAM_TYPES + SUBTITLE_STREAM_TYPES
    compact_audio: bool = False  # whether to transcode the audio at a low bit rate
    excluded_indexes: frozenset[int] = frozenset()  # stream indexes

    def remux_packets(
        self, container: InputContainer, output: OutputContainer, progress: Progress
    ) -> PacketIterator:
        """Add the tracks to `output` immediately, and return a lazy iterator over their packets."""
        processors: dict[Stream, PacketProcessor] = {}
        for track in self._list_tracks(container):
            processor = self._add_output_stream(track, output)
            if processor is None:
                description = "a font" if track.type == "attachment" else "a track of subtitles"
                progress.note(f"Left out, as only an .mkv can hold it: {description} of {self.source}.")
                continue
            processors[track] = processor
            if isinstance(processor, audio.AudioTranscoder) and not self.compact_audio:
                progress.note(f"The audio of {self.source} is converted {processor.describe_conversion()}.")
        return self._process_packets(container, processors)

    def extract_to_bytes(self, progress: Progress) -> bytes:
        """Return a media file that contains only the tracks, on the video's timeline, or b"" for none."""
        with open_container(self.source) as container:
            tracks = self._list_tracks(container)
            if all(track.type == "attachment" for track in tracks):
                return b""
            # MP4 is preferred, because it stores the delay of an audio encoder with sample accuracy.
            can_use_mp4 = all(self._can_copy_stream(track, "mp4") for track in tracks)
            container_format = "mp4" if can_use_mp4 else "matroska"
            options = {"fflags": "+bitexact", "avoid_negative_ts": "disabled"}
            buffer = io.BytesIO()
            try:
                with av.open(buffer, "w", container_format, container_options=options) as output:
                    for packet in self.remux_packets(container, output, progress):
                        output.mux(packet)
            except av.FFmpegError as error:
                reason = f"its {self.stream_types[0]} track cannot be read"
                raise create_corruption_error(self.source, reason) from error
            return buffer.getvalue()

    def _list_tracks(self, container: InputContainer) -> list[Stream]:
        return [
            track
            for track in container.streams
            if track.type in self.stream_types
            and is_supported_track(track)
            and track.index not in self.excluded_indexes
        ]

    def _can_copy_stream(self, track: Stream, container_format: str) -> bool:
        if isinstance(track, AudioStream):
            # Concatenated recordings may differ in sample rate or channel count.
            must_transcode = self.compact_audio or bool(self.timeline.recording_offsets)
            return audio.can_copy_stream(track, container_format) and not must_transcode
        if track.type == "attachment":
            return container_format == "matroska"
        return _get_codec_name(track) in subtitles.CODECS_BY_CONTAINER[container_format]

    def _add_output_stream(self, track: Any, output: OutputContainer) -> PacketProcessor | None:
        """Add a stream for `track` and return its processor, or return None if `output` cannot store it."""
        processor: _StreamCopier | audio.AudioTranscoder | subtitles.SubtitleTranscoder
        if self._can_copy_stream(track, output.format.name):
            stream = output.add_stream_from_template(track)
            processor = _AudioStreamCopier(stream) if track.type == "audio" else _StreamCopier(stream)
        elif track.type == "audio":
            processor = audio.AudioTranscoder(track, output, self.compact_audio)
        elif track.type == "subtitle" and _get_codec_name(track) in subtitles.TEXT_CODECS:
            processor = subtitles.SubtitleTranscoder(track, output)
        else:
            return None
        processor.stream.disposition = track.disposition
        for name, value in track.metadata.items():
            if name in PRESERVED_TRACK_TAGS:
                processor.stream.metadata[name] = decode_escaped_tag(value)
        return processor

    def _process_packets(
        self, container: InputContainer, processors: dict[Stream, PacketProcessor]
    ) -> PacketIterator:
        if not processors:
            return
        for packet in self.timeline.demux_packets(container, list(processors)):
            if packet.stream and self._trim_packet(packet):
                yield from processors[packet.stream](packet)
        for processor in processors.values():
            yield from processor(None)

    def _trim_packet(self, packet: "av.Packet[Any]") -> bool:
        """Return whether `packet` is within the time range. A subtitle is also clipped to it, in place."""
        if packet.pts is None:
            return True
        range_end = None
        if self.duration_seconds is not None:
            range_end = round(self.duration_seconds / convert_to_fraction(packet.time_base))
        if packet.stream and packet.stream.type == "audio":
            return range_end is None or 0 <= packet.pts < range_end
        packet_end = packet.pts + (packet.duration or 0)
        clipped_end = min(packet_end, range_end) if range_end else packet_end
        packet.pts = max(0, packet.pts)
        packet.duration = max(0, clipped_end - packet.pts)
        if range_end is None:
            return packet_end >= 0
        return packet.pts < range_end and packet_end > 0


class _StreamCopier:
    """Copies packets to `stream`, with strictly increasing timestamps.

    MP4 requires that, but some source containers omit or round timestamps.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._previous_interval: tuple[int, int] | None = None  # the start and end of the previous packet

    def __call__(self, packet: "av.Packet[Any] | None") -> PacketIterator:
        if packet is None:
            return
        start = packet.pts or 0
        if self._previous_interval:
            previous_start, previous_end = self._previous_interval
            start = previous_end if packet.pts is None else max(start, previous_start + 1)
        self._previous_interval = (start, start + (packet.duration or 1))
        packet.stream = self.stream
        packet.pts = start
        packet.dts = start
        yield packet


class _AudioStreamCopier(_StreamCopier):
    """Also drops the packets that an edit list trims, which would play if the list were lost or ignored."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        # The last packets before the start of playback. This is None once playback has started.
        self._leading_packets: deque[av.Packet[Any]] | None = deque(maxlen=audio.MAX_PRIMING_PACKETS + 1)

    def __call__(self, packet: "av.Packet[Any] | None") -> PacketIterator:
        if packet is None:
            return
        is_before_start = (
            packet.pts is not None and packet.pts < 0 and packet.pts + (packet.duration or 0) <= 0
        )
        if is_before_start or packet.is_discard:
            if self._leading_packets is not None:
                self._leading_packets.append(packet)
            return
        leading_packets = list(self._leading_packets or ())
        self._leading_packets = None
        # More packets than priming can explain are trimmed audio. The decoder needs only the last of them.
        if len(leading_packets) > audio.MAX_PRIMING_PACKETS:
            leading_packets = leading_packets[-1:]
        for kept_packet in (*leading_packets, packet):
            yield from super().__call__(kept_packet)


def is_supported_track(track: Stream) -> bool:
    """Return whether `track` is decodable audio, a subtitle track in a known codec, or a font."""
    if isinstance(track, AudioStream):
        return _can_decode_audio(track)
    if track.type == "subtitle":
        return _get_codec_name(track) in subtitles.TEXT_CODECS | subtitles.BITMAP_CODECS
    return track.type == "attachment" and "font" in str(track.metadata).lower()


def _can_decode_audio(track: AudioStream) -> bool:
    """Return whether FFmpeg can decode `track`. It cannot decode the spatial audio that phones add."""
    decoder = track.codec_context
    if not (decoder and decoder.sample_rate and decoder.channels):
        return False
    try:
        decoder.open(strict=False)
    except av.FFmpegError:
        return False
    return True


def _get_codec_name(track: Stream) -> str:
    return track.codec_context.codec.canonical_name if track.codec_context else ""
