"""The filters that a player applies before it displays a frame: cropping, deinterlacing and scaling."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import groupby

import av.filter
from av.video.stream import VideoStream

from stegacli.media.image.image_io import Size
from stegacli.media.video.containers import drain_filter_graph

TimedAvFrame = tuple[av.VideoFrame, int, int]  # frame, start time and end time
FilterSpec = tuple[str, str]  # the name and the options of an FFmpeg filter

MIN_DEINTERLACE_SIDE = 8


def create_filter_graph(frame: av.VideoFrame, *filters: FilterSpec) -> av.filter.Graph:
    """Return a linear graph of `filters`, for frames with the size and format of `frame`."""
    graph = av.filter.Graph()
    source_options = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}"
        f":time_base=1/1000:colorspace={frame.colorspace}:range={frame.color_range}"
    )
    source = graph.add("buffer", source_options)
    filter_nodes = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(source, *filter_nodes, graph.add("buffersink")).configure()
    return graph


class FrameCropper:
    """Applies a container-level crop: the clean aperture of QuickTime, or the PixelCrop of Matroska."""

    def __init__(self, stream: VideoStream) -> None:
        side_data = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        self._top, self._bottom, self._left, self._right = struct.unpack_from("<4I", side_data)
        self._graphs: dict[tuple[int, int, str], av.filter.Graph] = {}

    def crop_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        for frame in frames:
            width = frame.width - self._left - self._right
            height = frame.height - self._top - self._bottom
            if (width, height) == (frame.width, frame.height) or min(width, height) < 1:
                yield frame
                continue
            graph_key = frame.width, frame.height, frame.format.name
            if graph_key not in self._graphs:
                options = f"{width}:{height}:{self._left}:{self._top}:exact=1"
                self._graphs[graph_key] = create_filter_graph(frame, ("crop", options))
            graph = self._graphs[graph_key]
            graph.vpush(frame)
            yield graph.vpull()


def normalize_frames(
    frames: Iterable[TimedAvFrame],
    size: Size,
    get_relative_aspect: Callable[[], Fraction],
    report_change: Callable[[str], None],
) -> Iterator[TimedAvFrame]:
    """Deinterlace `frames` and letterbox them to `size`, and describe each change to `report_change`.

    `get_relative_aspect` returns the pixel aspect ratio of the latest frame, divided by that of the first.
    """
    for (frame_size, is_interlaced, _), frame_group in groupby(frames, _get_frame_properties):
        filters = []
        if is_interlaced and min(frame_size) >= MIN_DEINTERLACE_SIDE:
            report_change("is interlaced; each pair of fields becomes one whole frame")
            filters.append(("bwdif", "mode=send_frame"))
        if frame_size != size:
            report_change(f"changes its size; every frame is scaled to {size[0]}×{size[1]}")
            filters += _build_letterbox_filters(frame_size, get_relative_aspect(), size)
        if filters:
            yield from _apply_filters(frame_group, filters)
        else:
            yield from frame_group


def _get_frame_properties(timed_frame: TimedAvFrame) -> tuple[Size, bool, str]:
    frame, _, _ = timed_frame
    return (frame.width, frame.height), frame.interlaced_frame, frame.format.name


def _build_letterbox_filters(
    frame_size: Size, relative_aspect: Fraction, target_size: Size
) -> list[FilterSpec]:
    target_width, target_height = target_size
    display_width = float(frame_size[0] * relative_aspect)
    display_height = frame_size[1]
    scale = min(target_width / display_width, target_height / display_height)
    width = min(target_width, _round_to_even_side(scale * display_width))
    height = min(target_height, _round_to_even_side(scale * display_height))
    return [
        ("scale", f"{width}:{height}"),
        ("format", "yuv444p|yuv444p10le|yuva444p|rgb24|rgba"),
        ("pad", f"{target_width}:{target_height}:-1:-1"),
    ]


def _round_to_even_side(length: float) -> int:
    return 2 * max(1, round(length / 2))


def _apply_filters(frames: Iterable[TimedAvFrame], filters: list[FilterSpec]) -> Iterator[TimedAvFrame]:
    """Filter `frames`. The `filters` must output one frame per input frame, but may delay it."""
    graph = None
    pending_times: deque[tuple[int, int]] = deque()
    for frame, start, end in frames:
        if graph is None:
            graph = create_filter_graph(frame, *filters)
        frame.pts = start
        pending_times.append((start, end))
        graph.push(frame)
        for filtered_frame in drain_filter_graph(graph):
            yield filtered_frame, *pending_times.popleft()
    if graph is not None:
        graph.push(None)
        for filtered_frame in drain_filter_graph(graph):
            yield filtered_frame, *pending_times.popleft()
