"""Assignment of presentation times to decoded frames, as a player would do it."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

import av

# AVI timestamps frames in storage order, so the timestamps are sorted within a window of this size.
REORDER_WINDOW_FRAMES = 8
# A larger backward jump means that the clock restarted, as it does where recordings were concatenated.
MAX_BACKWARD_JUMP_FRAMES = 50


def assign_timestamps(
    frames: Iterable[av.VideoFrame], default_duration: int
) -> Iterator[tuple[av.VideoFrame, int, int]]:
    """Yield each frame with its start and end time, in units of the stream's time base.

    The start times increase strictly. `default_duration` applies where a frame has no timestamp or duration.
    """
    pending_frames: deque[av.VideoFrame] = deque()
    timestamp_heap: list[int] = []
    clock_origin = 0
    max_timestamp = -default_duration
    previous_end = 0

    def pop_frame() -> tuple[av.VideoFrame, int, int]:
        nonlocal previous_end
        frame = pending_frames.popleft()
        start = max(previous_end, heapq.heappop(timestamp_heap))
        next_start = timestamp_heap[0] if timestamp_heap else start + (frame.duration or default_duration)
        previous_end = max(start + 1, next_start)
        return frame, start, previous_end

    for frame in frames:
        if frame.pts is None:
            timestamp = max_timestamp + default_duration
        else:
            min_timestamp = max(0, max_timestamp - MAX_BACKWARD_JUMP_FRAMES * default_duration)
            if frame.pts - clock_origin < min_timestamp:
                clock_origin = frame.pts - max_timestamp - default_duration
            timestamp = frame.pts - clock_origin
        max_timestamp = max(max_timestamp, timestamp)
        heapq.heappush(timestamp_heap, timestamp)
        pending_frames.append(frame)
        if len(pending_frames) > REORDER_WINDOW_FRAMES:
            yield pop_frame()
    while pending_frames:
        yield pop_frame()
