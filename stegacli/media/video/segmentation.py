"""Splitting of a source video into segments at scene cuts, and loading of one segment at a time."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stegacli.errors import InputError
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.frame_store import FrameStore
from stegacli.media.video.planes import Frame, YuvFrame
from stegacli.media.video.playback import MAX_FRAMES
from stegacli.media.video.video import Video, read_checked_timed_frames
from stegacli.progress import Progress

MAX_SEGMENTS = 4096
READING_PROGRESS_LABEL = "Reading the video"
# A frame difference is the mean absolute difference, in 8-bit levels, of the means of blocks of this size.
DIFFERENCE_BLOCK_SIZE = 16
# At a scene cut, the frame difference exceeds both an absolute threshold and a multiple
# of the median difference of the neighboring frames on both sides.
SCENE_CUT_MIN_DIFFERENCE = 10
SCENE_CUT_MIN_RATIO = 2.5
SCENE_CUT_CONTEXT_FRAMES = 3
# As a fraction of the maximum length. A shorter segment would spend too many parameters on its kernels.
MIN_SEGMENT_FRACTION = 0.3


def compute_frame_ranges(segment_lengths: Iterable[int]) -> list[range]:
    """Return consecutive ranges of frame indexes, starting at 0, with `segment_lengths`."""
    return [range(start, stop) for start, stop in pairwise(accumulate(segment_lengths, initial=0))]


def choose_segment_lengths(frame_differences: Sequence[float], max_length: int) -> list[int]:
    """End each segment at its last possible scene cut. Without a cut, divide the remaining frames evenly.

    `frame_differences[n]` is the difference between frames n − 1 and n.
    """
    min_length = math.ceil(MIN_SEGMENT_FRACTION * max_length)
    lengths = []
    start = 0
    remaining_count = len(frame_differences)
    while remaining_count > max_length:
        length = math.ceil(remaining_count / math.ceil(remaining_count / max_length))
        for candidate_length in range(min(max_length, remaining_count - min_length), min_length - 1, -1):
            if _is_scene_cut(frame_differences, start + candidate_length):
                length = candidate_length
                break
        lengths.append(length)
        start += length
        remaining_count -= length
    return [*lengths, remaining_count]


def _is_scene_cut(frame_differences: Sequence[float], frame_index: int) -> bool:
    """Return whether the frame at `frame_index` is the first of a scene."""
    previous_differences = frame_differences[max(1, frame_index - SCENE_CUT_CONTEXT_FRAMES) : frame_index]
    next_differences = frame_differences[frame_index + 1 : frame_index + 1 + SCENE_CUT_CONTEXT_FRAMES]
    median_difference = float(np.median([*previous_differences, *next_differences] or [0]))
    threshold = max(SCENE_CUT_MIN_DIFFERENCE, SCENE_CUT_MIN_RATIO * median_difference)
    return frame_differences[frame_index] > threshold


def _compute_block_means(frame: Frame) -> NDArray[np.int16]:
    """Return the block means of luma, or of green for RGB. For speed, only every second sample is used."""
    plane = frame.luma if isinstance(frame, YuvFrame) else frame[..., 1]
    return np.asarray(Image.fromarray(plane[::2, ::2]).reduce(DIFFERENCE_BLOCK_SIZE // 2)).astype(np.int16)


class SegmentStatistics(NamedTuple):
    frame_count: int
    mean_frame_difference: float = 0  # see DIFFERENCE_BLOCK_SIZE


class SegmentFrameSource:
    """Thread-safe access to the segments of a video. Loading them in order avoids repeated decoding."""

    def __init__(self, video: Video, progress: Progress) -> None:
        self.video = video
        self._progress = progress
        self._lock = threading.Lock()
        self._cache: dict[range, FrameStore] = {}  # the most recently loaded segment
        self._decoded_frames: Iterator[Pixels] = iter(())
        self._next_frame_index = MAX_FRAMES  # This value makes the first load start the decoder.

    def split_into_segments(self, max_length: int, single_segment: bool = False) -> list[SegmentStatistics]:
        """Decode the whole video, which detects any corruption, and return its segments.

        With `single_segment`, raise `InputError` unless all frames fit in one `FrameStore`.
        """
        metadata = self.video.metadata
        self._check_frame_count(max_length)
        # The store is created even if it stays empty, so that its limits are checked before decoding.
        stored_frame_count = metadata.frame_count if single_segment else min(metadata.frame_count, max_length)
        frame_store = FrameStore(self.video.source, metadata.size, stored_frame_count)
        if metadata.frame_count <= max_length:
            frame_differences = self._measure_frame_differences(frame_store)
            self._cache[range(len(frame_store))] = frame_store
            segment_lengths = [len(frame_differences)]
        else:
            frame_differences = self._measure_frame_differences(None)
            segment_lengths = choose_segment_lengths(frame_differences, max_length)

        clipped_differences = np.minimum(frame_differences, SCENE_CUT_MIN_DIFFERENCE)
        segments = []
        for frame_range in compute_frame_ranges(segment_lengths):
            total_difference = clipped_differences[frame_range.start + 1 : frame_range.stop].sum()
            segments.append(SegmentStatistics(len(frame_range), float(total_difference / len(frame_range))))
        return segments

    def load_frames(self, frame_range: range) -> FrameStore:
        """Return the RGB frames in `frame_range`."""
        with self._lock:
            if frame_range not in self._cache:
                self._cache.clear()
                self._cache[frame_range] = self._decode_frames(frame_range)
            return self._cache[frame_range]

    def _check_frame_count(self, max_length: int) -> None:
        frame_count = self.video.metadata.frame_count
        max_frame_count = min(MAX_FRAMES, MAX_SEGMENTS * math.ceil(MIN_SEGMENT_FRACTION * max_length))
        if frame_count > max_frame_count:
            raise InputError(
                f"{self.video.source}: has {frame_count:,} frames, and the limit is {max_frame_count:,}",
                "Cut it into parts." if frame_count > MAX_FRAMES else "Use longer segments (--segment).",
            )

    def _measure_frame_differences(self, frame_store: FrameStore | None) -> list[float]:
        """Return each frame's difference from the previous one. Append the frames to any `frame_store`."""
        timed_frames = read_checked_timed_frames(self.video, "planes" if frame_store is None else "rgb")
        frame_count = self.video.metadata.frame_count
        frame_differences: list[float] = [0]
        previous_means = None
        for frame, _, _ in self._progress.track(READING_PROGRESS_LABEL, timed_frames, frame_count):
            if frame_store is not None and not isinstance(frame, YuvFrame):
                frame_store.extend([frame])
            block_means = _compute_block_means(frame)
            if previous_means is not None:
                frame_differences.append(float(np.abs(previous_means - block_means).mean()))
            previous_means = block_means
        return frame_differences

    def _decode_frames(self, frame_range: range) -> FrameStore:
        if frame_range.start < self._next_frame_index:
            # The selector reads the attribute on every call, so later loads can skip ahead.
            self._decoded_frames = self.video.read_frames(lambda index: index >= self._next_frame_index)
        self._next_frame_index = frame_range.start
        frame_store = FrameStore(self.video.source, self.video.metadata.size, len(frame_range))
        frame_store.extend(islice(self._decoded_frames, len(frame_range)))
        self._next_frame_index = frame_range.stop
        if len(frame_store) < len(frame_range):
            raise InputError(f"{self.video.source}: changed while it was read", "Try again.")
        return frame_store
