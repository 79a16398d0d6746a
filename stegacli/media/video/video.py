"""The interface of a readable video: upright 8-bit frames with timestamps, as a player displays them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple, cast

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size, composite_on_white
from stegacli.media.video.planes import Frame, get_frame_size
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.tracks.remuxing import TrackSelection
from stegacli.progress import Progress

FrameSelector = Callable[[int], bool]  # a predicate on the frame index
# "rgb" is composited on white, and "rgba" keeps alpha if the video has it.
# "planes" is a `YuvFrame` where the decoder can provide one, and otherwise the same as "rgb".
FrameFormat = Literal["rgb", "rgba", "planes"]


@dataclass(frozen=True)
class VideoMetadata:
    """The properties of a video that are known after decoding at most one frame."""

    size: Size
    frame_count: int
    format: str
    is_lossless: bool
    has_audio: bool = False
    has_alpha: bool = False
    omitted_content: tuple[str, ...] = ()  # descriptions of content that no model or signed copy preserves
    video_track_bytes: int = 0


class TimedFrame(NamedTuple):
    """A frame with its start and end time, in units of `PlaybackMetadata.time_base`."""

    frame: Frame
    start: int
    end: int


def select_every_frame(frame_index: int) -> bool:
    return True


class Video(ABC):
    metadata: VideoMetadata

    def __init__(self, source: Input, progress: Progress, discard_corrupt: bool | None = None) -> None:
        """With `discard_corrupt`, corrupt data is reported and skipped. Otherwise it raises `InputError`.

        `discard_corrupt` is None for a command that has no --discard, so that the hint does not suggest it.
        """
        self.source = source
        self._progress = progress
        self._discard_corrupt = discard_corrupt
        self._reported_notes: set[str] = set()

    @abstractmethod
    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        """Yield the frames whose index satisfies `is_selected`."""

    @abstractmethod
    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        """Return the complete playback metadata.

        Either call this after reading all frames, or pass the `timestamps` from an earlier pass.
        """

    def probe_playback(self) -> PlaybackMetadata:
        """Return the playback metadata that is known before reading the frames.

        The timestamps may cover only one frame of typical duration, and the audio may be absent.
        """
        return self.get_playback()

    def list_auxiliary_tracks(self) -> list[TrackSelection]:
        """Return the audio and subtitle tracks to remux into a copy."""
        return []

    def compute_digest(self) -> bytes:
        return self.source.compute_digest()

    def read_frames(self, is_selected: FrameSelector = select_every_frame) -> Iterator[Pixels]:
        """Yield the RGB frames whose index satisfies `is_selected`."""
        return (cast(Pixels, timed_frame.frame) for timed_frame in self.read_timed_frames("rgb", is_selected))

    def read_excerpts(self, excerpt_count: int, excerpt_length: int) -> Iterator[list[Frame]]:
        """Yield up to `excerpt_count` runs of consecutive frames, in the "planes" format.

        The runs are evenly spaced from the first frame, and never overlap.
        """
        excerpt_count = max(1, min(excerpt_count, self.metadata.frame_count // excerpt_length))
        stride = max(excerpt_length, self.metadata.frame_count // excerpt_count)
        timed_frames = self.read_timed_frames("planes", lambda index: index % stride < excerpt_length)
        for _ in range(excerpt_count):
            if frames := [timed_frame.frame for timed_frame in islice(timed_frames, excerpt_length)]:
                yield frames

    @property
    def frame_rate(self) -> float:
        """The typical number of frames per second."""
        playback = self.probe_playback()
        return (len(playback.timestamps) - 1) / playback.duration_seconds

    def report_omitted_content(self) -> None:
        if self.metadata.omitted_content:
            self._report_once(f"Left out of {self.source}: {'; '.join(self.metadata.omitted_content)}.")

    def _report_once(self, note: str) -> None:
        """Report `note` unless it was already reported, possibly in an earlier pass over the video."""
        if note not in self._reported_notes:
            self._reported_notes.add(note)
            self._progress.note(note)

    def _handle_corruption(self, error: InputError) -> None:
        """Raise `error`, or only report it if corrupt data is discarded."""
        if self._discard_corrupt is None:
            raise error
        if not self._discard_corrupt:
            raise InputError(str(error), "Copy or download it again, or add --discard to use what is left.")
        self._report_once(f"{error}. Reading what is left.")

    def _handle_alpha(self, pixels: Pixels, frame_format: FrameFormat) -> Pixels:
        """Composite `pixels` on white, unless they are RGB or `frame_format` keeps their alpha."""
        if pixels.shape[2] == 3 or (frame_format == "rgba" and self.metadata.has_alpha):
            return pixels
        if pixels[..., 3].min() < 255:
            self._report_once(f"{self.source} has transparency; it is shown on white.")
        return composite_on_white(pixels)


def resolve_frame_range(video: Video, frames: slice) -> range:
    """Return the indexes that `frames` selects in `video`, with the semantics of a Python slice."""
    if frames.step not in (None, 1):
        raise InputError(
            f"frames cannot be taken in steps: the step is {frames.step}; expected 1",
            "Give a start and an end.",
        )
    frame_range = range(video.metadata.frame_count)[frames]
    if not frame_range:
        raise InputError(
            f"{video.source}: has {video.metadata.frame_count:,} frames, and none in that range",
            "Frame indexes start at 0, and the end is exclusive: 0:10 is the first ten frames.",
        )
    return frame_range


def read_checked_timed_frames(video: Video, frame_format: FrameFormat = "rgb") -> Iterator[TimedFrame]:
    """Yield all frames of `video`, and raise `InputError` if one differs in size from the first."""
    expected_width, expected_height = video.metadata.size
    for frame_number, timed_frame in enumerate(video.read_timed_frames(frame_format), 1):
        width, height = get_frame_size(timed_frame.frame)
        if (width, height) != video.metadata.size:
            raise InputError(
                f"{video.source}: frame {frame_number} has another size than the first: "
                f"{width}×{height}; expected {expected_width}×{expected_height}",
                "Scale all frames to the same size.",
            )
        yield timed_frame


def read_checked_frames(video: Video) -> Iterator[Pixels]:
    """Yield the RGB frames of `read_checked_timed_frames`, without timestamps."""
    return (cast(Pixels, timed_frame.frame) for timed_frame in read_checked_timed_frames(video))
