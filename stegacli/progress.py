"""Callbacks through which a long operation reports its plan and its progress."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class PlannedImage:
    name: str
    original_size: tuple[int, int]
    size: tuple[int, int]
    frames: int  # the number of frames that the image is tiled over


@dataclass(frozen=True)
class EmbeddingLoad:
    """The images that a fit will hide, and the capacity that they use."""

    pictures: tuple[PlannedImage, ...] = ()
    detail_parameters: int = 0
    room_used: float = 0  # a fraction of the capacity; images are downscaled so that it does not exceed 1


@dataclass(frozen=True)
class Plan:
    """The parameters of a fit, reported before it starts."""

    frames: int
    size: tuple[int, int]
    parameters: int
    device: str
    seconds: float
    load: EmbeddingLoad
    segments: int = 1


class Progress:
    """A receiver that ignores every event. Subclass it to display or record events."""

    def plan(self, plan: Plan) -> None:
        """Receive the plan, after the inputs are validated and before training starts."""

    def note(self, text: str) -> None:
        """Receive a message for the user, such as the name of a skipped file."""

    def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
        """Receive the completed fraction of `stage`, from 0 to 1, or None if its length is unknown."""

    def track(self, stage: str, items: Iterable[Item], total: int | None) -> Iterator[Item]:
        """Yield `items`, and call `update` before each. `total` is their expected number, if known."""
        for index, item in enumerate(items):
            self.update(stage, min(1, index / total) if total else None)
            yield item
        self.update(stage, 1)


NO_PROGRESS = Progress()
