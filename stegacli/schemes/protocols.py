"""The interfaces between the pipeline and a scheme. docs/architecture.md walks through an example."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from stegacli.files.transaction import OutputTransaction
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, CarrierType, ImageCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.reports import Report
from stegacli.schemes.requests import DetectionContext, EmbedRequest

if TYPE_CHECKING:
    from stegacli.media.video.video import TimedFrame
    from stegacli.schemes.model.overlay import SegmentOverlay


class Detector(Protocol):
    """Searches a carrier by random access. An image's detectors run on separate threads."""

    is_slow: bool = False  # a search that wants one payload runs it only after the others have failed

    def detect_marks(self, carrier: Carrier) -> list[Detection]: ...


class FrameDetector(Protocol):
    """Searches frames in order. All frame detectors share one decoding of the carrier."""

    needs_rgb: bool = False  # otherwise it also accepts a codec's luma and chroma planes
    is_finished: bool = False  # it has found its mark, and needs no more frames
    frame_range: range | None = None  # if set, it gets only these frames

    def needs_frame(self, frame_index: int) -> bool:
        """A frame that no detector needs is not converted.

        This is asked in advance, on another thread.
        """
        return True

    def process_frame(self, frame: "TimedFrame", frame_index: int) -> None: ...

    def get_detections(self) -> list[Detection]:
        """Return the result. It is called once, after the last frame."""


@dataclass(frozen=True)
class Expectation:
    """What a reader must find in a written copy before it is committed."""

    scheme: str  # whose detectors read the copy
    context: DetectionContext  # what that reader has
    check: Callable[[list[Detection]], Report | None]  # raises ReadBackError if the copy fails


class Embedder(Protocol):
    """Writes one copy. It also implements the protocol for the type of that copy."""

    def list_expectations(self, copy: Carrier) -> list[Expectation]: ...


class ImageEmbedder(Embedder, Protocol):
    def embed_image(self, cover: ImageCarrier) -> Iterator[ImageCarrier]:
        """Yield encoded copies from `cover.open_copy`, the faintest first.

        The first that reads back is kept.
        """


class FrameEmbedder(Embedder, Protocol):
    def embed_frames(self, frames: Iterable["TimedFrame"]) -> Iterator["TimedFrame"]:
        """Yield the marked frames. The embedders of one copy are chained, and share one encode."""


class ModelEmbedder(Embedder, Protocol):
    segment_count: int = 0  # it changes this many of the model's first segments
    checkpoint_inputs: tuple[object, ...] = ()  # an interrupted run resumes only if these are the same

    def embed_segment(self, overlay: "SegmentOverlay", segment_index: int) -> None:
        """Change the segment's weights, or the layers that `overlay` will write on top of them."""
        return


class EmbeddingPlan(Protocol):
    """What one scheme adds to the copies of one cover.

    Creating it checks the request, and changes nothing.
    """

    def create_embedder(self, copy_index: int) -> Embedder:
        """Return the embedder for one copy. All checks have passed, so this may create the personal key."""

    def add_outputs(self, transaction: OutputTransaction) -> None:
        """Add what is committed together with the copies, such as receipts."""
        return


@dataclass(frozen=True)
class Conflict:
    """An existing mark that the request would destroy or contradict. Only --discard allows that."""

    reasons: list[str]  # each completes "FILE: "
    hint: str
    notes: list[str]  # shown with --discard
    erase: Callable[[Carrier], Carrier] | None = None  # returns the cover without the mark
    list_expectations: Callable[[], list[Expectation]] = list  # that confirm the erasure


@dataclass(frozen=True)
class Capacity:
    """What a cover holds under one scheme. A field that does not apply is None."""

    payload_bytes: int | None = None  # after compression
    secure_bytes: int | None = None  # that a trained detector is unlikely to notice
    image_pixels: int | None = None  # of hidden images, before they must shrink
    attachment_bytes: dict[str, int] | None = None  # by a model's precision


class Scheme(Protocol):
    """An entry of the registry.

    Importing one must not import torch or FFmpeg: import those in its methods.
    """

    name: str
    carrier_types: frozenset[CarrierType]  # for which the pipeline calls it
    level: str | None = None  # the value of --survive that selects it
    is_revealable: bool = True  # `reveal` writes what it extracts; otherwise only `verify` reports that

    def create_detectors(
        self, carrier: Carrier, context: DetectionContext
    ) -> Sequence[Detector | FrameDetector]:
        """Return the searches for this scheme's marks; none if `context` lacks the secret for them."""

    def estimate_capacity(
        self, cover: Carrier, request: EmbedRequest | None, progress: Progress
    ) -> Capacity | None:
        """Return what `cover` holds. `request` is None for `info`, which assumes the default options."""
        return None

    def check_cover(self, cover: Carrier, request: EmbedRequest) -> None:
        """Raise InputError if `cover` cannot hold this scheme's part of `request`. It precedes any search."""
        return

    def is_affected_by(self, request: EmbedRequest) -> bool:
        """Return whether `request` can harm this scheme's marks. If so, the cover is searched for them."""

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        """Return what `request` would do to this scheme's marks among `existing`, if that needs consent."""

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        """Return this scheme's part of `request`, or None if it has none."""
