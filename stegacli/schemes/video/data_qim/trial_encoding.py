"""Measuring the capacity of a mark in one video, by marking and re-encoding excerpts of it."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import Size
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.planes import YuvFrame
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import TimedFrame, Video
from stegacli.media.video.writer import MP4, encode_mp4_in_memory
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.video.data_qim.embedder import QimStrength, VideoQimEmbedder
from stegacli.schemes.video.data_qim.grid import VALUES_PER_PATCH, PatchGrid
from stegacli.schemes.video.data_qim.layout import MAX_PATCH_COUNT, get_pilot_indices
from stegacli.schemes.video.data_qim.llr import (
    LlrEstimator,
    compute_lattice_cosines,
    estimate_total_information,
    measure_information,
)

FRAMES_PER_EXCERPT = 13
# The encoder of level `none` does not reorder frames, so a few frames are as informative as many.
EXACT_FRAMES_PER_EXCERPT = 4
EXCERPT_INTERVAL_FRAMES = 150
MIN_EXCERPT_COUNT = 2
MAX_EXCERPT_COUNT = 16
# Bounds on the number of pixels in all excerpts.
MIN_TOTAL_PIXELS = 36_000_000
MAX_TOTAL_PIXELS = 200_000_000

# The x264 options that simulate an upload to a video platform.
PLATFORM_OPTIONS = {"preset": "veryfast", "crf": "28"}
# A video whose short side exceeds DOWNSCALE_THRESHOLD_SIDE is also tried at DOWNSCALED_SIDE.
DOWNSCALE_THRESHOLD_SIDE = 800
DOWNSCALED_SIDE = 480
DOWNSCALED_PLATFORM_OPTIONS = {"preset": "veryfast", "crf": "-1", "b": "1100000"}

MAX_MESSAGES_PER_SECOND = 36  # At a higher frame rate, each message is repeated in several frames.


class _TrialMessage(NamedTuple):
    dither_offsets: FloatArray
    signs: FloatArray  # 1 for bit 0, and −1 for bit 1.


def count_frames_per_message(video: Video, level: str) -> int:
    """Return how many consecutive frames of `video` carry the same message at `level`."""
    if level == "none":
        return 1
    return max(1, -(-round(video.frame_rate) // MAX_MESSAGES_PER_SECOND))


class TrialEncoder:
    """Runs trial encodes on excerpts of `video`, which are decoded once, when first needed."""

    def __init__(self, video: Video, progress: Progress) -> None:
        self.video = video
        self._progress = progress
        self.estimate_max_patches = cache(self._estimate_max_patches)

    def get_frames_per_message(self, level: str) -> int:
        return count_frames_per_message(self.video, level)

    def measure_bits_per_value(self, grid: PatchGrid, strength: QimStrength, patch_count: int) -> FloatArray:
        """Return the mutual information per value after the level's worst re-encode: (excerpts, patches)."""
        self._progress.update("Trying marks", None)
        frames_per_message = self.get_frames_per_message(grid.level)
        value_count = patch_count * VALUES_PER_PATCH
        excerpts = self._excerpts
        if grid.level == "none":
            excerpts = [excerpt[:EXACT_FRAMES_PER_EXCERPT] for excerpt in excerpts]

        stream = KeyedStream(bytes(32), "trial")
        messages_by_excerpt = [
            _draw_frame_messages(stream, len(excerpt), frames_per_message, value_count)
            for excerpt in excerpts
        ]
        embedder = VideoQimEmbedder(grid, strength)
        marked_frames = []
        for frame, message in zip(chain(*excerpts), chain(*messages_by_excerpt), strict=True):
            offsets = np.where(message.signs < 0, message.dither_offsets + 0.5, message.dither_offsets)
            marked_frames.append(embedder.embed_frame(frame, offsets))

        measurements = []
        for codec_options, size in self._list_distortions(grid.level):
            values_by_frame = self._measure_reencoded_values(
                marked_frames, codec_options, size, grid, value_count
            )
            positions_by_frame = (values / np.float32(strength.step) for values in values_by_frame)
            # Each excerpt consumes its own frames from the shared iterator.
            excerpt_information = [
                _measure_excerpt_information(messages, positions_by_frame, frames_per_message, patch_count)
                for messages in messages_by_excerpt
            ]
            measurements.append(np.stack(excerpt_information))
        return min(measurements, key=lambda bits_per_value: float(bits_per_value.mean()))

    def _estimate_max_patches(self, grid: PatchGrid, strength: QimStrength) -> int:
        frames = [excerpt[-1] for excerpt in self._excerpts]
        return min(MAX_PATCH_COUNT, VideoQimEmbedder(grid, strength).estimate_max_patches(frames))

    @cached_property
    def _excerpts(self) -> list[list[YuvFrame]]:
        width, height = self.video.metadata.size
        pixels_per_excerpt = width * height * FRAMES_PER_EXCERPT
        preferred_count = max(
            MIN_TOTAL_PIXELS // pixels_per_excerpt, self.video.metadata.frame_count // EXCERPT_INTERVAL_FRAMES
        )
        max_count = min(MAX_TOTAL_PIXELS // pixels_per_excerpt, MAX_EXCERPT_COUNT)
        excerpt_count = max(MIN_EXCERPT_COUNT, min(preferred_count, max_count))
        frame_count = FRAMES_PER_EXCERPT * min(self.get_frames_per_message("upload"), 2)
        converter = ColorConverter()
        excerpts = self.video.read_excerpts(excerpt_count, frame_count)
        return [list(map(converter.ensure_yuv, excerpt)) for excerpt in excerpts]

    def _list_distortions(self, level: str) -> list[tuple[dict[str, str], Size]]:
        """Return the codec options and frame size of each re-encode that a mark at `level` must survive."""
        size = self.video.metadata.size
        if level == "none":
            return [(MP4.codec_options, size)]
        distortions = [(PLATFORM_OPTIONS, size)]
        if min(size) > DOWNSCALE_THRESHOLD_SIDE:
            width, height = (2 * round(length * DOWNSCALED_SIDE / min(size) / 2) for length in size)
            distortions.append((DOWNSCALED_PLATFORM_OPTIONS, (width, height)))
        return distortions

    def _measure_reencoded_values(
        self,
        frames: list[YuvFrame],
        codec_options: dict[str, str],
        size: Size,
        grid: PatchGrid,
        value_count: int,
    ) -> list[FloatArray]:
        """Encode `frames` at `size`, and return the first `value_count` values of each decoded frame."""
        time_base = Fraction(1 / self.video.frame_rate).limit_denominator(1000) or Fraction(1, 1000)
        playback = PlaybackMetadata((0, 1), time_base)
        timed_frames = (TimedFrame(frame, index, index + 1) for index, frame in enumerate(frames))
        reencoded_video = open_video(
            encode_mp4_in_memory(timed_frames, codec_options, size, playback), NO_PROGRESS
        )
        converter = ColorConverter()
        values_by_frame = []
        for timed_frame in reencoded_video.read_timed_frames("planes"):
            cells = grid.measure_cells(converter.ensure_yuv(timed_frame.frame).luma.astype(np.float32))
            values_by_frame.append(grid.select_values(cells, value_count))
        return values_by_frame


def _draw_frame_messages(
    stream: KeyedStream, frame_count: int, frames_per_message: int, value_count: int
) -> list[_TrialMessage]:
    """Return a random message for each of `frame_count` frames. It changes every `frames_per_message`."""
    messages = []
    for frame_index in range(frame_count):
        if frame_index % frames_per_message == 0:
            message = _TrialMessage(stream.draw_fractions(value_count), stream.draw_signs(value_count))
        messages.append(message)
    return messages


def _measure_excerpt_information(
    messages: list[_TrialMessage],
    positions_by_frame: Iterator[FloatArray],
    frames_per_message: int,
    patch_count: int,
) -> FloatArray:
    """Return the mean bits per value of each patch. Consume one of `positions_by_frame` per message."""
    value_count = patch_count * VALUES_PER_PATCH
    pilot_indices = get_pilot_indices(value_count)
    estimator = LlrEstimator(value_count)
    estimated_totals = []
    information_by_frame = []
    for message, positions in zip(messages, positions_by_frame, strict=False):
        cosines = compute_lattice_cosines(positions, message.dither_offsets)
        pilot_correlation = float((cosines * message.signs)[pilot_indices].mean())
        llrs = estimator.estimate_llrs(positions, cosines, pilot_correlation)
        estimated_totals.append(estimate_total_information(llrs))
        information_by_frame.append(
            measure_information(llrs * message.signs).reshape(patch_count, -1).mean(1)
        )

    # Like the extractor, use the frame of each message that is estimated to be the most informative.
    information_by_message = []
    for start in range(0, len(estimated_totals), frames_per_message):
        best_offset = int(np.argmax(estimated_totals[start : start + frames_per_message]))
        information_by_message.append(information_by_frame[start + best_offset])
    # The first frame of an excerpt is coded as a keyframe, and those are rare in a real copy.
    if len(information_by_message) > 1:
        del information_by_message[0]
    mean_information: FloatArray = np.mean(information_by_message, 0)
    return mean_information
