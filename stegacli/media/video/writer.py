"""Encoding of frames to a video file, with timing, color tags, audio, subtitles, chapters and credits."""

import heapq
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import IO, Any

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream

from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, Input
from stegacli.media.image.image_io import Pixels, Size
from stegacli.media.video.color_conversion import BT709, ColorConverter
from stegacli.media.video.containers import open_container
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.timeline import Timeline
from stegacli.media.video.tracks.remuxing import TrackSelection
from stegacli.media.video.tracks.tags import write_tags
from stegacli.media.video.video import TimedFrame
from stegacli.progress import NO_PROGRESS, Progress

DEFAULT_CRF = 16
MIN_CRF = 2
CRF_REFERENCE_PIXEL_COUNT = 640 * 360


@dataclass(frozen=True)
class VideoEncoding:
    container: str
    codec: str
    even_size_pixel_format: str
    odd_size_pixel_format: str  # Chroma subsampling needs an even width and height.
    is_lossless: bool
    codec_options: dict[str, str]
    container_options: dict[str, str]


MP4 = VideoEncoding(
    container="mp4",
    codec="libx264",
    even_size_pixel_format="yuv420p",
    odd_size_pixel_format="yuv444p",
    is_lossless=False,
    codec_options={"preset": "faster", "bf": "0"},
    container_options={"movflags": "faststart"},
)
MKV = VideoEncoding(
    container="matroska",
    codec="ffv1",
    even_size_pixel_format="bgr0",
    odd_size_pixel_format="bgr0",
    is_lossless=True,
    codec_options={"level": "3", "g": "1"},
    # Without this option, the delay of the audio encoder would shift the timestamp of every frame.
    container_options={"avoid_negative_ts": "disabled"},
)
WEBM = VideoEncoding(
    container="webm",
    codec="libvpx-vp9",
    even_size_pixel_format="yuv420p",
    odd_size_pixel_format="yuv420p",
    is_lossless=False,
    codec_options={"cpu-used": "6", "row-mt": "1"},
    container_options={},
)
# PyAV cannot set the pixel aspect ratio of a Matroska track. H.264 stores it in the bitstream,
# and has a lossless RGB mode.
ANAMORPHIC_MKV = replace(MKV, codec="libx264rgb", codec_options={"qp": "0", "preset": "veryfast"})
TRANSPARENT_MKV = replace(MKV, even_size_pixel_format="bgra", odd_size_pixel_format="bgra")
LOSSY_MKV = replace(MP4, container=MKV.container, container_options=MKV.container_options)

ENCODINGS_BY_NAME = {"mp4": MP4, "mkv": MKV}
# These are for a copy that keeps the file name of its source.
LOSSY_ENCODINGS_BY_SUFFIX = {
    ".mp4": MP4,
    ".m4v": MP4,
    ".mov": replace(MP4, container="mov"),
    ".mkv": LOSSY_MKV,
    ".webm": WEBM,
}


def choose_encoding(output_name: str, hint_alternatives: str = "") -> VideoEncoding:
    """Return the encoding for the suffix of `output_name`. `hint_alternatives` extends the error's hint."""
    suffix = ".mkv" if output_name == STDIO_PATH else Path(output_name).suffix
    encoding = ENCODINGS_BY_NAME.get(suffix.lower().removeprefix("."))
    if encoding is None:
        raise InputError(
            f"{output_name}: cannot write {suffix or 'a name with no suffix'}",
            f"Use .mp4 or .mkv{hint_alternatives}.",
        )
    return encoding


def write_video(
    path: Path,
    encoding: VideoEncoding,
    frames: Iterable[Pixels],
    size: Size,
    playback: PlaybackMetadata,
    frame_range: range | None = None,
    progress: Progress = NO_PROGRESS,
) -> None:
    """Write `frames` with the timing, tags, audio and subtitles in `playback`.

    With a `frame_range`, `frames` must contain only that range, and the other tracks are trimmed to it.
    """
    origin_seconds = Fraction(0)
    duration_seconds = None
    if frame_range:
        first_timestamp = playback.timestamps[frame_range.start]
        playback = playback.select_frames(frame_range)
        origin_seconds = (first_timestamp - playback.timestamps[0]) * playback.time_base
        duration_seconds = playback.timestamps[-1] * playback.time_base
    timed_frames = (
        TimedFrame(frame, start, end)
        for frame, (start, end) in zip(frames, pairwise(playback.timestamps), strict=True)
    )
    auxiliary_tracks = [
        TrackSelection(Input(Path("the model"), track_data), Timeline(origin_seconds), duration_seconds)
        for track_data in (playback.audio, playback.subtitles)
        if track_data
    ]
    write_timed_frames(path, encoding, timed_frames, size, playback, auxiliary_tracks, progress)


def write_timed_frames(
    destination: Path | IO[bytes],
    encoding: VideoEncoding,
    frames: Iterable[TimedFrame],
    size: Size,
    playback: PlaybackMetadata,
    auxiliary_tracks: Iterable[TrackSelection],
    progress: Progress,
) -> None:
    """Write `frames`, scaled to `size`, interleaved with `auxiliary_tracks`.

    `playback` provides the time base, the nominal frame rate and the tags.
    """
    if encoding is MKV and playback.pixel_aspect != 1:
        encoding = ANAMORPHIC_MKV
    # The faststart option reopens the output by name, so only a path gets the container options.
    target = f"file:{destination}" if isinstance(destination, Path) else destination
    options = encoding.container_options if isinstance(destination, Path) else {}
    with _translate_ffmpeg_errors(encoding), ExitStack() as stack:
        output = stack.enter_context(av.open(target, "w", encoding.container, container_options=options))
        write_tags(output, playback)
        video_stream = _add_video_stream(output, encoding, size, playback)
        packet_iterators = [_encode_frames(video_stream, frames, playback.time_base)]
        for tracks in auxiliary_tracks:
            container = stack.enter_context(open_container(tracks.source))
            packet_iterators.append(tracks.remux_packets(container, output, progress))
        for packet in heapq.merge(*packet_iterators, key=_get_dts_seconds):
            output.mux(packet)


def encode_mp4_in_memory(
    frames: Iterable[TimedFrame],
    x264_options: dict[str, str],
    size: Size,
    playback: PlaybackMetadata,
    auxiliary_tracks: Iterable[TrackSelection] = (),
) -> Input:
    """Return an in-memory MP4 of `frames`, scaled to `size` and encoded with `x264_options`."""
    buffer = io.BytesIO()
    encoding = replace(MP4, codec_options=x264_options)
    write_timed_frames(buffer, encoding, frames, size, playback, auxiliary_tracks, NO_PROGRESS)
    return Input(Path("copy.mp4"), buffer.getvalue())


def scale_crf(crf: float, size: Size) -> float:
    """Lower `crf` for a `size` below 640×360, where a mark has few pixels and needs finer quantization."""
    pixel_count = size[0] * size[1]
    return max(MIN_CRF, crf + 3 * min(0, math.log2(pixel_count / CRF_REFERENCE_PIXEL_COUNT)))


@contextmanager
def _translate_ffmpeg_errors(encoding: VideoEncoding) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OverflowError) as error:
        if isinstance(error, OSError):
            # The file name is dropped, because FFmpeg reports the temporary path.
            raise OSError(error.errno, error.strerror) from error
        raise InputError(
            f"{encoding.container} cannot hold this video's size, times or tracks",
            "Try the other of .mp4 and .mkv.",
        ) from error


def _get_dts_seconds(packet: "av.Packet[Any]") -> float:
    return (packet.dts or 0) * float(packet.time_base or 0)


def _add_video_stream(
    output: OutputContainer, encoding: VideoEncoding, size: Size, playback: PlaybackMetadata
) -> VideoStream:
    median_duration = median_low(end - start for start, end in pairwise(playback.timestamps))
    frame_rate = Fraction(1 / (median_duration * playback.time_base)).limit_denominator(1001)
    options = {}
    has_target_bit_rate = "b" in encoding.codec_options
    if not encoding.is_lossless and not has_target_bit_rate:
        options["crf"] = f"{scale_crf(DEFAULT_CRF, size):.1f}"
    stream = output.add_stream(encoding.codec, frame_rate, options | encoding.codec_options)
    assert isinstance(stream, VideoStream)

    encoder = stream.codec_context
    encoder.width, encoder.height = size
    has_odd_side = any(side % 2 for side in size)
    encoder.pix_fmt = encoding.odd_size_pixel_format if has_odd_side else encoding.even_size_pixel_format
    stream.time_base = playback.time_base
    encoder.time_base = playback.time_base
    encoder.sample_aspect_ratio = playback.pixel_aspect
    encoder.color_primaries = playback.primaries
    encoder.color_trc = playback.transfer
    encoder.thread_type = "AUTO"
    if not encoding.is_lossless:
        encoder.colorspace = BT709
        encoder.color_range = ColorRange.MPEG
    return stream


def _encode_frames(
    stream: VideoStream, frames: Iterable[TimedFrame], time_base: Fraction
) -> Iterator["av.Packet[Any]"]:
    converter = ColorConverter()
    encoder = stream.codec_context
    durations_by_pts: dict[int, int] = {}

    def encode_frame(av_frame: av.VideoFrame | None) -> Iterator["av.Packet[Any]"]:
        for packet in stream.encode(av_frame):
            packet.duration = durations_by_pts.pop(packet.pts or 0)
            yield packet

    for frame, start, end in frames:
        av_frame = converter.convert_to_av_frame(frame, encoder.pix_fmt or "")
        av_frame = av_frame.reformat(encoder.width, encoder.height, interpolation="BICUBIC")
        av_frame.pts = start
        av_frame.time_base = time_base
        durations_by_pts[start] = end - start
        yield from encode_frame(av_frame)
    yield from encode_frame(None)
