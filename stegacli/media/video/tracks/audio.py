"""Transfer of an audio track between containers: by stream copy where possible, otherwise by transcoding."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av.filter
from av.audio.stream import AudioStream
from av.container import OutputContainer

from stegacli.media.video.containers import convert_to_fraction, drain_filter_graph

# MP4 supports more codecs, but players and Matroska handle the others inconsistently.
MP4_CODECS = {"aac", "mp3", "ac3", "eac3", "alac", "opus", "flac"}
LITTLE_ENDIAN_PCM = {"pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"}
BIG_ENDIAN_PCM = {name.replace("le", "be") for name in LITTLE_ENDIAN_PCM}
CODECS_BY_CONTAINER = {
    "mp4": MP4_CODECS,
    "mov": (MP4_CODECS - {"opus", "flac"}) | LITTLE_ENDIAN_PCM | BIG_ENDIAN_PCM,
    "matroska": MP4_CODECS | {"vorbis", "mp2", "dts"} | LITTLE_ENDIAN_PCM,
    "webm": {"opus", "vorbis"},
}
# By (codec, demuxer). DTS in AVI has wrong timestamps, and AC-3 in NUT may really be E-AC-3.
UNCOPYABLE_SOURCES = (("dts", "avi"), ("ac3", "nut"))
MIN_MP3_SAMPLE_RATE_IN_MP4 = 16_000
MAX_PRIMING_PACKETS = 3  # An encoder puts at most this many packets before the first sample.

FALLBACK_ENCODERS = {"mp4": "aac", "mov": "aac", "matroska": "flac", "webm": "libopus"}
SAMPLE_FORMATS = {"aac": "fltp", "flac": "s32", "libopus": "flt"}
CHANNEL_LAYOUT_OVERRIDES = {3: "3.0", 7: "6.1"}  # by channel count
MAX_CHANNELS = 8  # Every fallback encoder supports this many.
DEFAULT_SAMPLE_RATE = 48000
DEFAULT_BIT_RATE_PER_CHANNEL = 96_000
MAX_BITS_PER_SAMPLE = 4
COMPACT_SAMPLE_RATE = 24_000
COMPACT_BIT_RATE_PER_CHANNEL = 20_000
COMPACT_MAX_CHANNELS = 2


def can_copy_stream(track: AudioStream, container_format: str) -> bool:
    """Return whether `track` can be copied into `container_format` without transcoding."""
    codec_name = track.codec_context.codec.canonical_name
    if (codec_name, track.container.format.name) in UNCOPYABLE_SOURCES:
        return False
    if container_format in ("matroska", "webm") and _is_trimmed(track):
        return False  # These containers have no edit list, so the decoded samples must be trimmed.
    if container_format == "mp4" and codec_name == "mp3":
        return track.codec_context.sample_rate >= MIN_MP3_SAMPLE_RATE_IN_MP4
    return codec_name in CODECS_BY_CONTAINER[container_format]


def _is_trimmed(track: AudioStream) -> bool:
    """Return whether an edit list trims the start of `track`.

    FFmpeg counts the trimmed samples as initial padding, together with the encoder's priming samples.
    """
    decoder = track.codec_context
    has_priming = not decoder.codec.lossless or decoder.codec.lossy
    max_priming_samples = (MAX_PRIMING_PACKETS + 1) * max(decoder.frame_size, 1024) if has_priming else 0
    return decoder.initial_padding > max_priming_samples


def _add_audio_stream(output: OutputContainer, track: AudioStream, compact: bool) -> AudioStream:
    """Add a stream that uses the fallback encoder of `output`, with the supported format nearest `track`."""
    encoder_name = FALLBACK_ENCODERS[output.format.name]
    supported_rates = av.Codec(encoder_name, "w").audio_rates
    sample_rate = track.codec_context.sample_rate
    if supported_rates and sample_rate not in supported_rates:
        sample_rate = DEFAULT_SAMPLE_RATE
    channel_count = min(track.codec_context.channels, MAX_CHANNELS)
    bit_rate_per_channel = DEFAULT_BIT_RATE_PER_CHANNEL
    if compact:
        sample_rate = min(sample_rate, COMPACT_SAMPLE_RATE)
        channel_count = min(channel_count, COMPACT_MAX_CHANNELS)
        bit_rate_per_channel = COMPACT_BIT_RATE_PER_CHANNEL
    layout = CHANNEL_LAYOUT_OVERRIDES.get(channel_count, f"{channel_count}c")
    stream = output.add_stream(encoder_name, sample_rate, layout=layout, format=SAMPLE_FORMATS[encoder_name])
    assert isinstance(stream, AudioStream)
    stream.codec_context.bit_rate = (
        min(bit_rate_per_channel, MAX_BITS_PER_SAMPLE * sample_rate) * channel_count
    )
    return stream


class AudioTranscoder:
    """Transcodes a track to the fallback codec of a container. The input format may change mid-stream."""

    def __init__(self, track: AudioStream, output: OutputContainer, compact: bool) -> None:
        self.stream = _add_audio_stream(output, track, compact)
        self._decoder = track.codec_context
        self._has_timestamps = track.container.format.name != "avi"  # AVI only counts its packets.
        self._input_format = ""  # the abuffer options of `_resampler`
        self._resampler: av.filter.Graph | None = None
        self._next_pts: int | None = None

    def describe_conversion(self) -> str:
        decoder = self._decoder
        encoder = self.stream.codec_context
        description = f"from {decoder.codec.canonical_name} to {encoder.codec.canonical_name}"
        if decoder.channels > encoder.channels:
            description += f", and from {decoder.channels} channels to {encoder.channels}"
        return description

    def __call__(self, packet: "av.Packet[Any] | None") -> Iterator["av.Packet[Any]"]:
        """Yield the output packets for `packet`. None flushes the decoder, the resampler and the encoder."""
        frames = []
        with suppress(av.InvalidDataError):  # A recording may start or stop in the middle of a packet.
            frames = self._decoder.decode(packet)
        for frame in frames:
            is_first_frame = not self._input_format
            if not self._has_timestamps and not is_first_frame:
                frame.pts = None
            input_format = (
                f"sample_rate={frame.sample_rate}:sample_fmt={frame.format.name}"
                f":channel_layout={frame.layout.name}"
            )
            if input_format != self._input_format:
                yield from self._resample_and_encode(None)
                time_base = convert_to_fraction(packet.time_base if packet else frame.time_base)
                self._resampler = self._create_resampler(f"{input_format}:time_base={time_base}")
                self._input_format = input_format
            yield from self._resample_and_encode(frame)
        if packet is None:
            yield from self._resample_and_encode(None)
            yield from self.stream.encode(None)

    def _create_resampler(self, input_options: str) -> av.filter.Graph:
        encoder = self.stream.codec_context
        sample_format = encoder.format.name if encoder.format else None
        resample_options = f"{encoder.sample_rate}:osf={sample_format}:ochl={encoder.layout.name}"
        if self._has_timestamps:
            # This fills gaps with silence, and smooths timestamps that the container has rounded.
            resample_options += ":async=1"
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add("abuffer", input_options),
            graph.add("aresample", resample_options),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def _resample_and_encode(self, frame: av.AudioFrame | None) -> Iterator["av.Packet[Any]"]:
        """Yield the output packets for `frame`. None flushes only the resampler."""
        if self._resampler is None:
            return
        self._resampler.push(frame)
        for resampled_frame in drain_filter_graph(self._resampler):
            pts = resampled_frame.pts or 0
            if self._next_pts is not None:
                pts = max(pts, self._next_pts)
            resampled_frame.pts = pts
            self._next_pts = pts + resampled_frame.samples
            yield from self.stream.encode(resampled_frame)
