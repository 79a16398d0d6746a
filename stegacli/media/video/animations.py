"""Decoding of an animated WebP as a video. Pillow is used, because FFmpeg cannot decode the format."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from PIL import Image, ImageSequence

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import convert_to_srgb, get_display_profile, open_image
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.video import (
    FrameFormat,
    FrameSelector,
    TimedFrame,
    Video,
    VideoMetadata,
    select_every_frame,
)
from stegacli.progress import Progress

# Browsers display a frame with less than the minimum duration for the default duration.
MIN_FRAME_DURATION_MS = 11
DEFAULT_FRAME_DURATION_MS = 100


class AnimatedWebp(Video):
    def __init__(self, source: Input, progress: Progress, discard_corrupt: bool | None) -> None:
        super().__init__(source, progress, discard_corrupt)
        with open_image(source) as image:
            image.load()
            frame_count = getattr(image, "n_frames", 1)
            self.metadata = VideoMetadata(
                image.size, frame_count, "webp", is_lossless=False, has_alpha=image.mode == "RGBA"
            )
            self._timestamps = [0, _get_duration_ms(image)]

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        # Each iterator appends to its own list, in case the video is read more than once at a time.
        timestamps = [0]
        self._timestamps = timestamps
        try:
            with open_image(self.source) as image:
                icc_profile = get_display_profile(self.source, image)
                for frame_index, frame in enumerate(ImageSequence.Iterator(image)):
                    frame.load()
                    start = timestamps[-1]
                    end = start + _get_duration_ms(frame)
                    timestamps.append(end)
                    if is_selected(frame_index):
                        pixels = np.array(convert_to_srgb(frame, icc_profile))
                        yield TimedFrame(self._handle_alpha(pixels, frame_format), start, end)
        except InputError as error:
            self._handle_corruption(error)

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return PlaybackMetadata(timestamps or tuple(self._timestamps), Fraction(1, 1000))


def _get_duration_ms(frame: Image.Image) -> int:
    duration_ms = int(frame.info.get("duration", 0))
    return duration_ms if duration_ms >= MIN_FRAME_DURATION_MS else DEFAULT_FRAME_DURATION_MS
