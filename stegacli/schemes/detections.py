"""What a detector reports. Commands depend on these types, and never on the scheme that produced one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, TypeVar

from stegacli.coding.shares import PayloadShare
from stegacli.crypto.keys import Key
from stegacli.errors import StegaError

if TYPE_CHECKING:
    from stegacli.schemes.attachments.bundle import AttachmentFiles
    from stegacli.schemes.fingerprint.detector import ReceiptMatch, ReferenceMatch
    from stegacli.schemes.fingerprint.traces import Trace
    from stegacli.schemes.model.decoder import ExtractedImages, HiddenImageExtractor
    from stegacli.schemes.video.text_watermark.detector import SignatureSpan


class Status(StrEnum):
    EXTRACTED = "extracted"
    PRESENT = "present"  # found, but not ours to decrypt, or not extracted on request
    DAMAGED = "damaged"  # found, but too little of it is left
    ABSENT = "absent"  # not found, and the detector can say more than that
    NOT_SEARCHED = "not searched"


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The result of one scheme's search. A detector that finds nothing usually reports no detection."""

    scheme: str  # its name in the registry
    status: Status = Status.EXTRACTED
    key: Key | None = None  # that located or decrypted the mark; None if a decoder or a receipt did
    is_addressed: bool = False  # it was sent to the address of `key`, so anyone could have written it
    error: StegaError | None = None  # why nothing was extracted
    # What the scheme needs to erase or keep it.
    state: object = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class PayloadDetection(Detection):
    """Bits, text or bytes, or one share of them."""

    level: str
    packed: bytes = field(repr=False)  # from `pack_payload`; with the status PRESENT, as it is stored
    is_authenticated: bool = True

    @property
    def share(self) -> PayloadShare | None:
        return PayloadShare.parse(self.packed)


@dataclass(frozen=True, kw_only=True)
class FilesDetection(Detection):
    files: "AttachmentFiles" = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class SignatureDetection(Detection):
    text: str
    spans: "list[SignatureSpan]"


@dataclass(frozen=True, kw_only=True)
class HiddenImagesDetection(Detection):
    """The images that some of a decoder's extractors read. PRESENT means that frames are paired with them."""

    extracted: "ExtractedImages | None" = None  # indexed by the image's position in the whole decoder
    extractors: "tuple[HiddenImageExtractor, ...]" = ()


@dataclass(frozen=True, kw_only=True)
class ReceiptDetection(Detection):
    """One receipt whose pattern was found."""

    trace: "Trace"
    match: "ReceiptMatch" = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class UntracedDetection(Detection):
    """Why no receipt's pattern was found (ABSENT), or why some receipts were NOT_SEARCHED."""

    recognised_names: tuple[str, ...] = ()  # of the work that the suspect shows
    recognised_match: "ReferenceMatch | None" = field(default=None, repr=False, compare=False)


DetectionType = TypeVar("DetectionType", bound=Detection)


def select_detections(
    detections: Iterable[Detection], detection_type: type[DetectionType], *statuses: Status
) -> list[DetectionType]:
    """Return the `detections` of `detection_type` that have one of `statuses`; by default, EXTRACTED."""
    return [
        detection
        for detection in detections
        if isinstance(detection, detection_type) and detection.status in (statuses or [Status.EXTRACTED])
    ]


def get_files(detections: Iterable[Detection]) -> "AttachmentFiles":
    """Return the extracted files.

    A carrier holds one set, since new files overwrite or join existing ones.
    """
    return next((detection.files for detection in select_detections(detections, FilesDetection)), {})
