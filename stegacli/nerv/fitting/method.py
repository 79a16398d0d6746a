"""The interface between the training pipeline and a network architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from stegacli.media.image.image_io import Size
from stegacli.media.video.frame_store import MAX_STORED_FRAMES, FrameSequence
from stegacli.media.video.segmentation import SegmentStatistics
from stegacli.nerv.segment import SegmentNetwork
from stegacli.nerv.shape import NetworkShape
from stegacli.progress import Progress
from stegacli.settings import Settings
from stegacli.training.loop import StepResult

MAX_BATCH_SIZE = 4


class NetworkFitter(Protocol):
    """Creates an untrained network, and computes its training steps."""

    optimizers: list[Optimizer]
    network: SegmentNetwork

    def get_state(self) -> Mapping[str, Tensor]:
        """Return every tensor that training modifies, except for the optimizers' state."""

    def initialize_network(self) -> None:
        """Initialize the network from the frames. This is skipped if a checkpoint has set the state."""

    def compute_step(self, frame_indices: Sequence[int], /) -> StepResult:
        """Return the loss for a batch of frames."""

    def update_schedule(self, step: int, completed_fraction: float, /) -> float:
        """Update any state that depends on `step`, and return the fraction of the peak learning rate."""

    def finalize_network(self, progress: Progress) -> None:
        """Complete the network after the last step."""


@dataclass(frozen=True)
class FitMethod:
    """The functions and the defaults with which one architecture is fitted.

    Attributes:
        get_default_segment_length: Returns the maximum number of frames in a segment, for a frame size.
            None if the method never splits a video.
        plan_shapes: Takes the frame size, the segments, the value of --size and the precision.
        create_fitter: Takes the shape, the frames, the device, whether to cache the frames on the device,
            and the precision.
        min_steps: The minimum length of a default fit, since a short clip needs more epochs than a long one.
        compact_step_factor: Multiplies `epochs` and `min_steps` for the precision `compact`.
        min_watchable_steps: The number of steps below which the frames are unusable.
        batch_pixels: The number of pixels that a GPU processes in the time that it takes to launch a step.
    """

    get_default_segment_length: Callable[[Size], int] | None
    plan_shapes: Callable[[Size, Sequence[SegmentStatistics], int | str | None, str], Sequence[NetworkShape]]
    create_fitter: Callable[[NetworkShape, FrameSequence, torch.device, bool, str], NetworkFitter]
    epochs: int
    min_steps: int
    compact_step_factor: int
    min_watchable_steps: int
    batch_pixels: int

    def count_fit_steps(self, frame_count: int, requested_epochs: int | None) -> int:
        if requested_epochs:
            return requested_epochs * frame_count
        return max(self.epochs * frame_count, self.min_steps)

    def get_batch_size(self, size: Size, device: torch.device) -> int:
        if device.type != "cuda":
            return 1
        return min(MAX_BATCH_SIZE, max(1, self.batch_pixels // (size[0] * size[1])))

    def get_max_segment_length(self, size: Size, settings: Settings) -> int:
        if settings.segment:
            return settings.segment
        if self.get_default_segment_length:
            return self.get_default_segment_length(size)
        return MAX_STORED_FRAMES
