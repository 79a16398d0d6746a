"""Decoding of a video file, or of a directory of frames."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from stegacli.errors import InputError
from stegacli.files.container import is_safetensors, read_base_header
from stegacli.files.inputs import Input
from stegacli.media import c2pa
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import Pixels, read_image_metadata, read_srgb_pixels
from stegacli.media.video import color_conversion
from stegacli.media.video.animations import AnimatedWebp
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.containers import convert_to_fraction, create_corruption_error, open_container
from stegacli.media.video.filters import FrameCropper, normalize_frames
from stegacli.media.video.packet_scan import capture_ffmpeg_errors, scan_packets
from stegacli.media.video.planes import Frame, YuvFrame
from stegacli.media.video.playback import DEFAULT_FRAME_RATE, MAX_FRAME_SIDE, PlaybackMetadata
from stegacli.media.video.timestamps import assign_timestamps
from stegacli.media.video.tracks import tags as video_tags
from stegacli.media.video.tracks.remuxing import AUDIO_STREAM_TYPES, SUBTITLE_STREAM_TYPES, TrackSelection
from stegacli.media.video.tracks.telemetry import find_telemetry_tracks
from stegacli.media.video.video import (
    FrameFormat,
    FrameSelector,
    TimedFrame,
    Video,
    VideoMetadata,
    select_every_frame,
)
from stegacli.progress import Progress

LOSSLESS_IMAGE_FORMATS = {"PNG", "TIFF", "BMP", "PPM"}
MIN_FRAMES_FOR_SEEKING = 600
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's native decoders ignore the alpha of WebM.


def open_video(source: Input, progress: Progress, discard_corrupt: bool | None = None) -> Video:
    """Open a video file, an animated WebP or a directory of frames. See `Video` for `discard_corrupt`."""
    if is_safetensors(source):
        raise InputError(
            f"{source}: is a {read_base_header(source).kind} file, not a video",
            "Give a video here. stegacli embed adds hidden images, files or a signature to a model.",
        )
    if source.is_directory:
        images = [Input(path) for path in list_image_paths(source.path, progress)]
        return ImageSequence(source, images, progress, discard_corrupt)
    if source.read_prefix(12)[8:] == b"WEBP":
        return AnimatedWebp(source, progress, discard_corrupt)
    return VideoFile(source, progress, discard_corrupt)


class ImageSequence(Video):
    """A video whose frames are image files, at `DEFAULT_FRAME_RATE`."""

    def __init__(
        self, source: Input, images: list[Input], progress: Progress, discard_corrupt: bool | None
    ) -> None:
        super().__init__(source, progress, discard_corrupt)
        self._images = images
        self._frame_count = len(images)  # After a pass, this excludes the discarded images.
        first_image = read_image_metadata(images[0])
        self.metadata = VideoMetadata(
            size=first_image.size,
            frame_count=len(images),
            format=first_image.format,
            is_lossless=first_image.format in LOSSLESS_IMAGE_FORMATS,
            has_alpha=first_image.has_alpha,
            omitted_content=("the later pages of its images",) if first_image.page_count > 1 else (),
        )

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        self._frame_count = 0
        for image in self._images:
            try:
                if is_selected(self._frame_count):
                    pixels = self._handle_alpha(read_srgb_pixels(image, apply_profile=False), frame_format)
                    yield TimedFrame(pixels, self._frame_count, self._frame_count + 1)
                self._frame_count += 1
            except InputError as error:
                self._handle_corruption(error)

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return PlaybackMetadata.from_constant_rate(len(timestamps) - 1 if timestamps else self._frame_count)

    def compute_digest(self) -> bytes:
        return b"".join(image.compute_digest() for image in self._images)


class _DisplayOrientation(NamedTuple):
    """The transform that makes a frame upright: an optional transposition, then optional flips."""

    is_transposed: bool
    y_step: int  # 1, or −1 to flip
    x_step: int

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "_DisplayOrientation":
        display_matrix = frame.side_data.get("DISPLAYMATRIX")
        if not display_matrix:
            return cls(is_transposed=False, y_step=1, x_step=1)
        # The matrix is 3 × 3 and row-major. Its top left 2 × 2 block rotates and flips.
        x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
        is_transposed = abs(x_to_y) > abs(x_to_x)
        y_scale = x_to_y if is_transposed else y_to_y
        x_scale = y_to_x if is_transposed else x_to_x
        return cls(is_transposed, y_step=-1 if y_scale < 0 else 1, x_step=-1 if x_scale < 0 else 1)

    def orient_samples(self, samples: Pixels) -> Pixels:
        if self.is_transposed:
            samples = samples.swapaxes(0, 1)
        return np.ascontiguousarray(samples[:: self.y_step, :: self.x_step])


class VideoFile(Video):
    """A video that FFmpeg decodes."""

    def __init__(self, source: Input, progress: Progress, discard_corrupt: bool | None) -> None:
        super().__init__(source, progress, discard_corrupt)
        self._timestamps: list[int] = []
        self._latest_pixel_aspect = Fraction(1)
        with open_container(source) as container:
            stream = self._select_stream(container)
            self._packet_scan = scan_packets(source, stream.index)
            timeline = self._packet_scan.timeline
            telemetry_tracks = find_telemetry_tracks(source) if container.streams.subtitles else frozenset()
            self._tracks = TrackSelection(source, timeline, excluded_indexes=telemetry_tracks)
            codec_name = stream.codec_context.codec.canonical_name
            has_audio = bool(container.streams.audio)
            omitted_content = video_tags.list_omitted_content(container, stream)
            stream_playback = _read_stream_playback(container, stream, timeline.origin_seconds)

        first_frame = self._decode_first_frame()
        if first_frame.side_data.get("A53_CC") is not None:
            omitted_content.append("its closed captions")
        if telemetry_tracks:
            omitted_content.append("its subtitle track with GPS telemetry")
        if c2pa.has_c2pa_manifest(source):
            omitted_content.append(c2pa.MANIFEST_DESCRIPTION)

        self._orientation = _DisplayOrientation.from_frame(first_frame)
        self._stored_size = (first_frame.width, first_frame.height)
        self._first_pixel_aspect = self._latest_pixel_aspect
        display_size = self._stored_size
        pixel_aspect = stream_playback.pixel_aspect
        if self._orientation.is_transposed:
            display_size = (first_frame.height, first_frame.width)
            pixel_aspect = 1 / pixel_aspect
        primaries, transfer = color_conversion.get_color_tags(first_frame)
        self._probed_playback = replace(
            stream_playback, pixel_aspect=pixel_aspect, primaries=primaries, transfer=transfer
        )
        self._default_frame_duration = stream_playback.timestamps[1]
        self.metadata = VideoMetadata(
            size=display_size,
            frame_count=self._packet_scan.frame_count,
            format=f"{codec_name}, {first_frame.format.name}",
            is_lossless=first_frame.format.is_rgb and codec_name != "gif",  # Lossy codecs use YCbCr.
            has_audio=has_audio,
            has_alpha=color_conversion.has_alpha(first_frame),
            omitted_content=tuple(omitted_content),
            video_track_bytes=self._packet_scan.video_track_bytes,
        )

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        if self._packet_scan.corruption_reason:
            self._handle_corruption(create_corruption_error(self.source, self._packet_scan.corruption_reason))
        converter = ColorConverter()
        self._timestamps = []
        timed_frames = normalize_frames(
            assign_timestamps(self._decode_frames(), self._default_frame_duration),
            self._stored_size,
            get_relative_aspect=lambda: self._latest_pixel_aspect / self._first_pixel_aspect,
            report_change=lambda description: self._report_once(f"{self.source} {description}."),
        )
        for frame_index, (frame, start, end) in enumerate(timed_frames):
            self._timestamps[-1:] = start, end  # The start replaces the end of the previous frame.
            if is_selected(frame_index):
                yield TimedFrame(self._convert_frame(frame, frame_format, converter), start, end)

    def read_excerpts(self, excerpt_count: int, excerpt_length: int) -> Iterator[list[Frame]]:
        """Yield excerpts. In a long video they start at keyframes, so that the other frames are skipped."""
        if self.metadata.frame_count < MIN_FRAMES_FOR_SEEKING:
            yield from super().read_excerpts(excerpt_count, excerpt_length)
            return
        yield from super().read_excerpts(1, excerpt_length)
        converter = ColorConverter()
        with open_container(self.source) as container:
            stream = self._select_stream(container)
            for excerpt_index in range(1, excerpt_count):
                with suppress(av.FFmpegError):  # A full pass over the video reports any corruption.
                    frame_index = self.metadata.frame_count * excerpt_index // excerpt_count
                    timestamp = (stream.start_time or 0) + frame_index * self._default_frame_duration
                    container.seek(timestamp, stream=stream)
                    cropped_frames = FrameCropper(stream).crop_frames(
                        islice(container.decode(stream), excerpt_length)
                    )
                    frames = [
                        frame for frame in cropped_frames if (frame.width, frame.height) == self._stored_size
                    ]
                    if frames:
                        yield [self._convert_frame(frame, "planes", converter) for frame in frames]

    def list_auxiliary_tracks(self) -> list[TrackSelection]:
        return [self._tracks]

    def probe_playback(self) -> PlaybackMetadata:
        return self._probed_playback

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        audio = replace(self._tracks, stream_types=AUDIO_STREAM_TYPES).extract_to_bytes(self._progress)
        subtitles = replace(self._tracks, stream_types=SUBTITLE_STREAM_TYPES).extract_to_bytes(self._progress)
        timestamps = timestamps or tuple(self._timestamps)
        return replace(self._probed_playback, timestamps=timestamps, audio=audio, subtitles=subtitles)

    def _convert_frame(
        self, frame: av.VideoFrame, frame_format: FrameFormat, converter: ColorConverter
    ) -> Frame:
        orient_samples = self._orientation.orient_samples
        if frame_format == "planes" and not color_conversion.has_alpha(frame):
            yuv = converter.convert_to_yuv(frame)
            return YuvFrame(orient_samples(yuv.luma), orient_samples(yuv.cb), orient_samples(yuv.cr))
        return self._handle_alpha(orient_samples(converter.convert_to_rgb(frame)), frame_format)

    def _select_stream(self, container: InputContainer) -> VideoStream:
        """Return the main video stream of `container`, ignoring cover art and streams with no decoder."""
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams:
            raise InputError(f"{self.source}: is not a video", "It has no video track that can be decoded.")
        best_stream = container.streams.best("video")
        stream = next((stream for stream in streams if stream is best_stream), streams[0])
        width = stream.codec_context.width
        height = stream.codec_context.height
        if max(width, height) > MAX_FRAME_SIDE:
            raise InputError(
                f"{self.source}: has a side over {MAX_FRAME_SIDE} pixels: it is {width}×{height}",
                "Scale it down first.",
            )
        return stream

    def _decode_first_frame(self) -> av.VideoFrame:
        """Return the first frame, after checking that its color space can be converted."""
        frame = next(self._decode_frames(), None)
        if frame is None:
            raise create_corruption_error(self.source, "it has no frames")
        if matrix_name := color_conversion.UNSUPPORTED_MATRICES.get(frame.colorspace):
            raise InputError(
                f"{self.source}: its colours are in {matrix_name}, which cannot be read",
                "Export it as BT.709.",
            )
        if frame.color_trc in color_conversion.HDR_TRANSFERS:
            self._progress.note(f"{self.source} is HDR; it is tone-mapped to standard range.")
        return frame

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yield the decoded and cropped frames.

        A recording may start between keyframes, so a non-keyframe that fails to decode
        before the first valid frame does not count as corruption.
        """
        with open_container(self.source) as container:
            stream = self._select_stream(container)
            decoder = _create_decoder(stream)
            cropper = FrameCropper(stream)
            has_valid_frame = False
            for packet in chain(self._packet_scan.timeline.demux_packets(container, [stream]), [None]):
                frames, is_valid = _decode_packet(decoder, packet)
                if not is_valid and (has_valid_frame or packet is None or packet.is_keyframe):
                    self._handle_corruption(create_corruption_error(self.source, "a frame cannot be decoded"))
                if is_valid and frames:
                    has_valid_frame = True
                self._latest_pixel_aspect = convert_to_fraction(decoder.sample_aspect_ratio) or Fraction(1)
                yield from cropper.crop_frames(frames)


def _read_stream_playback(
    container: InputContainer, stream: VideoStream, origin_seconds: Fraction
) -> PlaybackMetadata:
    """Return the playback metadata in the headers, with the timestamps of one frame at the nominal rate."""
    frame_seconds = 1 / (convert_to_fraction(stream.guessed_rate) or Fraction(DEFAULT_FRAME_RATE))
    time_base = convert_to_fraction(stream.time_base) or frame_seconds
    return PlaybackMetadata(
        timestamps=(0, max(1, round(frame_seconds / time_base))),
        time_base=time_base,
        pixel_aspect=convert_to_fraction(stream.sample_aspect_ratio) or Fraction(1),
        credits=video_tags.read_credits(container),
        chapters=video_tags.read_chapters(container, origin_seconds),
    )


def _create_decoder(stream: VideoStream) -> Any:
    decoder: Any = stream.codec_context
    if decoder.name in ALPHA_DECODERS:
        has_alpha = any(stream.metadata.get(key) == "1" for key in ("alpha_mode", "ALPHA_MODE"))
        if has_alpha:
            decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    # Frame threading would be faster, but it hides errors in the last frames.
    decoder.thread_type = "SLICE"
    return decoder


def _decode_packet(decoder: Any, packet: "av.Packet[Any] | None") -> tuple[list[av.VideoFrame], bool]:
    """Return the frames that `decoder` outputs, and whether it had no errors. None flushes the decoder."""
    # FFV1 conceals a slice with a wrong checksum, and reports it only in the log.
    log_capture: Any = capture_ffmpeg_errors() if decoder.name == "ffv1" else nullcontext()
    try:
        with log_capture as logged_errors:
            frames = decoder.decode(packet)
    except av.FFmpegError:
        return [], False
    return frames, not logged_errors and not any(frame.is_corrupt for frame in frames)
