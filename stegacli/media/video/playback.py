"""The data that playback needs in addition to the frames: timing, color tags, other tracks and tags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

MAX_FRAME_SIDE = 8192
MAX_FRAMES = 250_000
DEFAULT_FRAME_RATE = 25
CREDIT_TAGS = ("title", "copyright", "artist", "description")  # the container tags that are preserved


class Chapter(NamedTuple):
    start_ms: int
    end_ms: int
    title: str


@dataclass(frozen=True)
class PlaybackMetadata:
    timestamps: tuple[int, ...]  # the start of each frame, followed by the end of the last one
    time_base: Fraction  # seconds per timestamp unit
    pixel_aspect: Fraction = Fraction(1)
    primaries: int = 1  # an ITU-T H.273 code; 1 is BT.709
    transfer: int = 1  # an ITU-T H.273 code; 1 is BT.709
    audio: bytes = b""  # a media file that contains only the audio tracks
    subtitles: bytes = b""  # a media file that contains only the subtitle tracks and their fonts
    credits: Mapping[str, str] = field(default_factory=dict)
    chapters: tuple[Chapter, ...] = ()

    @classmethod
    def from_constant_rate(cls, frame_count: int, frame_rate: int = DEFAULT_FRAME_RATE) -> "PlaybackMetadata":
        return cls(tuple(range(frame_count + 1)), Fraction(1, frame_rate))

    @property
    def duration_seconds(self) -> float:
        return float((self.timestamps[-1] - self.timestamps[0]) * self.time_base)

    def select_frames(self, frame_range: range) -> "PlaybackMetadata":
        """Return the timestamps and chapters of `frame_range`, relative to its start.

        `audio` and `subtitles` are not trimmed.
        """
        origin = self.timestamps[frame_range.start] if frame_range.start else 0
        range_start_ms = round(1000 * origin * self.time_base)
        range_end_ms = round(1000 * self.timestamps[frame_range.stop] * self.time_base)
        chapters = []
        for start_ms, end_ms, title in self.chapters:
            start_ms = max(start_ms, range_start_ms) - range_start_ms
            end_ms = min(end_ms, range_end_ms) - range_start_ms
            if start_ms < end_ms:
                chapters.append(Chapter(start_ms, end_ms, title))
        timestamps = self.timestamps[frame_range.start : frame_range.stop + 1]
        return replace(
            self, timestamps=tuple(timestamp - origin for timestamp in timestamps), chapters=tuple(chapters)
        )
