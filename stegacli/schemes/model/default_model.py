"""The model that `fit` would make of a video by default, for estimates of capacity."""

from itertools import accumulate

from stegacli.media.video.playback import MAX_FRAMES
from stegacli.media.video.segmentation import SegmentStatistics, choose_segment_lengths
from stegacli.media.video.video import VideoMetadata
from stegacli.nerv.shape import NetworkShape
from stegacli.nerv.sizing import get_default_parameter_count, get_default_segment_length, plan_grid_shapes


def list_default_segment_ends(metadata: VideoMetadata) -> list[int]:
    return list(accumulate(_list_segment_lengths(metadata)))


def list_default_shapes(metadata: VideoMetadata) -> list[NetworkShape]:
    statistics = [SegmentStatistics(length) for length in _list_segment_lengths(metadata)]
    return list(plan_grid_shapes(metadata.size, statistics, None))


def count_default_parameters(metadata: VideoMetadata) -> int:
    return sum(
        get_default_parameter_count(metadata.size, length) for length in _list_segment_lengths(metadata)
    )


def _list_segment_lengths(metadata: VideoMetadata) -> list[int]:
    """Scene cuts will give a few more segments than this, and so a little more capacity."""
    frame_differences = [0] * min(metadata.frame_count, MAX_FRAMES)
    return choose_segment_lengths(frame_differences, get_default_segment_length(metadata.size))
