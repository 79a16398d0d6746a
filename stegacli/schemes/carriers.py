"""An opened image, video or model. It is decoded once, whichever schemes read it."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from stegacli.files.inputs import Input
from stegacli.media.image.tagged_image import TaggedImage, read_image
from stegacli.progress import NO_PROGRESS, Progress

if TYPE_CHECKING:
    from stegacli.media.video.video import Video
    from stegacli.nerv.model_video import ModelVideo

Value = TypeVar("Value")


class CarrierType(StrEnum):
    IMAGE = "image"
    VIDEO = "video"
    MODEL = "model"


class Carrier:
    """A file that may hold marks. Every carrier can be played as `video`: an image has one frame."""

    type: CarrierType
    video: "Video"

    def __init__(self, source: Input) -> None:
        self.source = source
        self._cache: dict[str, Any] = {}

    def load_or_compute(self, name: str, compute: Callable[[], Value]) -> Value:
        """Return an intermediate result that several steps share, such as a video's trial encodes."""
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    def release_memory(self) -> None:
        """Drop what can be computed again, so that a batch holds one decoded cover at a time."""
        self._cache.clear()


class ImageCarrier(Carrier):
    type = CarrierType.IMAGE

    def __init__(
        self,
        source: Input,
        load_image: Callable[[Input], TaggedImage] = read_image,
        progress: Progress = NO_PROGRESS,
    ) -> None:
        super().__init__(source)
        self._load_image = load_image
        self._progress = progress

    @classmethod
    def from_image(cls, source: Input, image: TaggedImage) -> "ImageCarrier":
        """Wrap an `image` that is decoded already. `source` gives it its name in messages."""
        return cls(source, lambda _: image)

    @property
    def image(self) -> TaggedImage:
        return self.load_or_compute("image", lambda: self._load_image(self.source))

    @cached_property
    def video(self) -> "Video":  # type: ignore[override]
        # FFmpeg is slow to import, and reading a payload does not need it.
        from stegacli.media.video.reader import ImageSequence

        return ImageSequence(self.source, [self.source], self._progress, None)

    def open_copy(self, data: bytes) -> "ImageCarrier":
        """Return the carrier for `data`, an encoded copy of this image."""
        return ImageCarrier(replace(self.source, spool=data, page_index=None))


class VideoCarrier(Carrier):
    type = CarrierType.VIDEO

    def __init__(self, video: "Video") -> None:
        super().__init__(video.source)
        self.video = video


class ModelCarrier(Carrier):
    type = CarrierType.MODEL

    def __init__(self, video: "ModelVideo") -> None:
        super().__init__(video.source)
        self.video = video
        self.model = video.model
