"""An adapter that gives a model the `Video` interface."""

from collections.abc import Iterator

import torch

from stegacli.files.inputs import Input
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.video import (
    FrameFormat,
    FrameSelector,
    TimedFrame,
    Video,
    VideoMetadata,
    select_every_frame,
)
from stegacli.nerv.model import NervModel, load_model
from stegacli.progress import NO_PROGRESS, Progress


class ModelVideo(Video):
    def __init__(
        self,
        source: Input,
        device: torch.device,
        model: NervModel | None = None,
        progress: Progress = NO_PROGRESS,
        discard_corrupt: bool | None = None,
    ) -> None:
        """Load the model file `source`, unless the caller passes the loaded `model`."""
        super().__init__(source, progress, discard_corrupt)
        self.model = model or load_model(source, device, self._handle_corruption)
        self.metadata = VideoMetadata(self.model.size, len(self.model), "model", is_lossless=True)

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        """Render the selected frames. They are always RGB, whatever `frame_format` is."""
        timestamps = self.model.playback.timestamps
        for index in filter(is_selected, range(len(self.model))):
            yield TimedFrame(self.model.render_frame(index), timestamps[index], timestamps[index + 1])

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return self.model.playback
