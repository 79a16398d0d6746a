"""Writing an ordinary video."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import cast

from stegacli.files.inputs import Input
from stegacli.files.transaction import OutputTransaction
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import FrameFormat, TimedFrame, Video, read_checked_timed_frames
from stegacli.media.video.writer import (
    LOSSY_ENCODINGS_BY_SUFFIX,
    MKV,
    MP4,
    TRANSPARENT_MKV,
    VideoEncoding,
    choose_encoding,
    write_timed_frames,
)
from stegacli.pipeline.drivers.protocol import Candidate, Driver, EmbedderFactory
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import Carrier, VideoCarrier
from stegacli.schemes.protocols import FrameEmbedder
from stegacli.threads import prefetch_items

# A copy's bit rate as a multiple of its source's. The marks need the excess.
BIT_RATE_FACTOR = 1.2
# H.264 needs more bits where it replaces one of these codecs.
EFFICIENT_CODECS = ("hevc", "vp9", "av1")
EFFICIENT_CODEC_BIT_RATE_FACTOR = 1.7
MAX_BITS_PER_PIXEL = 0.5  # more would be wasted on H.264


@dataclass(frozen=True)
class VideoDriver(Driver):
    list_encodings: Callable[[], Sequence[VideoEncoding]]  # called after planning; they are tried in turn
    progress: Progress
    # The progress label of each copy.
    stages: Iterator[str] = field(default_factory=lambda: repeat("Writing"))

    def start_writing(self, cover: Carrier, transaction: OutputTransaction) -> None:
        cover.video.report_omitted_content()

    def write_candidates(
        self, cover: Carrier, create_embedders: EmbedderFactory, temporary_path: Path
    ) -> Iterator[Candidate]:
        stage = next(self.stages)
        for encoding in self.list_encodings():
            embedders = cast(Sequence[FrameEmbedder], create_embedders())
            self._write_copy(cover.video, embedders, encoding, temporary_path, stage)
            yield Candidate(VideoCarrier(open_video(Input(temporary_path), NO_PROGRESS)), embedders)

    def _write_copy(
        self,
        video: Video,
        embedders: Sequence[FrameEmbedder],
        encoding: VideoEncoding,
        path: Path,
        stage: str,
    ) -> None:
        playback = video.probe_playback()
        # Lossy codecs take luma and chroma, so a conversion to RGB would cost time and colour accuracy.
        frame_format: FrameFormat = "rgb" if encoding.is_lossless else "planes"
        if encoding is MKV and video.metadata.has_alpha and playback.pixel_aspect == 1:
            encoding = TRANSPARENT_MKV
            frame_format = "rgba"
        # Decoding, embedding and encoding each have a thread.
        frames: Iterator[TimedFrame] = prefetch_items(read_checked_timed_frames(video, frame_format))
        for embedder in embedders:
            frames = embedder.embed_frames(frames)
        frames = self.progress.track(stage, prefetch_items(frames), video.metadata.frame_count)
        tracks = video.list_auxiliary_tracks()
        write_timed_frames(path, encoding, frames, video.metadata.size, playback, tracks, self.progress)


def list_source_encodings(video: Video, duration_seconds: float, output_name: str) -> list[VideoEncoding]:
    """Return encodings for a copy that is like `video`: at about its bit rate, then at a constant quality."""
    suffix = Path(output_name).suffix.lower()
    metadata = video.metadata
    if metadata.is_lossless and suffix == ".mkv":
        return [choose_encoding(output_name)]
    encoding = LOSSY_ENCODINGS_BY_SUFFIX[suffix]
    replaces_efficient_codec = metadata.format.startswith(EFFICIENT_CODECS) and encoding.codec == MP4.codec
    factor = EFFICIENT_CODEC_BIT_RATE_FACTOR if replaces_efficient_codec else BIT_RATE_FACTOR
    bit_count = 8 * metadata.video_track_bytes * factor
    pixel_count = metadata.frame_count * metadata.size[0] * metadata.size[1]
    if not 0 < bit_count < MAX_BITS_PER_PIXEL * pixel_count:
        return [encoding]
    codec_options = {name: value for name, value in encoding.codec_options.items() if name != "bf"}
    codec_options["b"] = str(round(bit_count / duration_seconds))
    return [replace(encoding, codec_options=codec_options), encoding]
