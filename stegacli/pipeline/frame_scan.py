"""One decoding of a video for all frame detectors."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.video import FrameFormat, FrameSelector, TimedFrame, Video, select_every_frame
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.protocols import FrameDetector
from stegacli.threads import prefetch_items

STAGE = "Reading frames"


class FrameScan(Video):
    """`video`, with `detectors` attached. The first complete read feeds them, whoever makes it."""

    def __init__(self, video: Video, detectors: Sequence[FrameDetector], frame_range: range | None) -> None:
        super().__init__(video.source, NO_PROGRESS)
        self.metadata = video.metadata
        self._video = video
        self._detectors = detectors
        self._frame_range = frame_range
        self._is_pending = bool(detectors)
        needs_rgb = any(detector.needs_rgb for detector in detectors)
        self._frame_format: FrameFormat = "rgb" if needs_rgb else "planes"

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        can_share = (
            self._is_pending and frame_format == self._frame_format and is_selected is select_every_frame
        )
        for frame_index, frame in enumerate(self._video.read_timed_frames(frame_format, is_selected)):
            if can_share:
                _feed_detectors(self._select_detectors(frame_index), frame, frame_index)
            yield frame
        if can_share:
            self._is_pending = False

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return self._video.get_playback(timestamps)

    def probe_playback(self) -> PlaybackMetadata:
        return self._video.probe_playback()

    def finish_scan(self, progress: Progress, stop_at_first: bool, prefetch: bool) -> None:
        """Feed the detectors, unless a complete read has done so. Stop as soon as they are finished."""
        if not self._is_pending or all(detector.is_finished for detector in self._detectors):
            return
        are_finished = any if stop_at_first else all
        frame_range = self._frame_range or range(self.metadata.frame_count)
        selected_frames = self._read_selected_frames()
        if prefetch:
            # A detector may read the video again, so this pass must have ended by then.
            selected_frames = prefetch_items(selected_frames, join=True)
        with closing(selected_frames):
            for detectors, frame, frame_index in selected_frames:
                progress.update(STAGE, min(1, (frame_index - frame_range.start) / len(frame_range)))
                _feed_detectors(detectors, frame, frame_index)
                if are_finished(detector.is_finished for detector in self._detectors):
                    break
        progress.update(STAGE, 1)

    def _read_selected_frames(self) -> Generator[tuple[list[FrameDetector], TimedFrame, int], None, None]:
        """Yield each frame that is needed, with the detectors that need it and its index."""
        detectors: list[FrameDetector] = []
        frame_index = 0

        def select_frame(index: int) -> bool:
            nonlocal detectors, frame_index
            frame_index = index
            is_in_range = self._frame_range is None or index in self._frame_range
            detectors = self._select_detectors(index) if is_in_range else []
            return bool(detectors)

        for frame in self._video.read_timed_frames(self._frame_format, select_frame):
            yield detectors, frame, frame_index
            if self._frame_range and frame_index == self._frame_range[-1]:
                return

    def _select_detectors(self, frame_index: int) -> list[FrameDetector]:
        return [
            detector
            for detector in self._detectors
            if not detector.is_finished and detector.needs_frame(frame_index)
        ]


def _feed_detectors(detectors: Sequence[FrameDetector], frame: TimedFrame, frame_index: int) -> None:
    for detector in detectors:
        if not detector.is_finished:
            detector.process_frame(frame, frame_index)
