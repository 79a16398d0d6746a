"""The uses of `FingerprintDetector`: on a suspect, on a cover before signing, and on a new copy."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from stegacli.errors import NothingFoundError, format_name_list
from stegacli.media.image.tagged_image import create_tagged_image
from stegacli.media.video.video import TimedFrame
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.detections import Detection, ReceiptDetection, Status, UntracedDetection
from stegacli.schemes.fingerprint.claims import explain_failed_claim
from stegacli.schemes.fingerprint.detector import FingerprintDetector, ReceiptMatch, trace_reference
from stegacli.schemes.fingerprint.issuing import MIN_ROBUST_VIDEO_SCORE
from stegacli.schemes.fingerprint.planes import extract_luma
from stegacli.schemes.fingerprint.reference import Reference, ReferenceVideo
from stegacli.schemes.fingerprint.traces import ReceiptSource
from stegacli.schemes.protocols import Detector, FrameDetector

# Without a detected pattern as confirmation, a suspect needs this similarity to count as showing a reference.
MIN_RECOGNITION_SIMILARITY = 0.65
# A new video's score is checked at this time, and again whenever the decoded duration doubles.
FIRST_SCORE_CHECK_SECONDS = 2
# If the next check would come after this time, any detection ends the scoring.
LAST_SCORE_CHECK_SECONDS = 40


def get_reference(carrier: Carrier, progress: Progress) -> Reference:
    """Return the small copy of `carrier`. The conflict check and the receipts share it."""
    if isinstance(carrier, ImageCarrier):
        return carrier.load_or_compute("reference", lambda: Reference.from_image(carrier.image))
    return carrier.load_or_compute("reference", lambda: Reference.from_video(carrier.video, progress))


class SuspectTracer(FrameDetector):
    """Traces all frames of a suspect. If no pattern is found, it reports what is known of the reason."""

    def __init__(self, scheme_name: str, receipts: ReceiptSource, carrier: Carrier) -> None:
        self._scheme_name = scheme_name
        self._receipts = receipts
        self._video = carrier.video
        self._is_still_image = carrier.video.metadata.frame_count == 1
        self._time_base = float(carrier.video.probe_playback().time_base)
        self._detector = FingerprintDetector(receipts.catalogue, is_quick=not self._is_still_image)
        self.is_finished = not receipts.has_references

    def process_frame(self, frame: TimedFrame, frame_index: int) -> None:
        self._detector.add_frame(frame.frame, frame.start * self._time_base, frame.end * self._time_base)

    def get_detections(self) -> list[Detection]:
        matches = self._detector.find_receipt_matches()
        detections = _create_detections(self._scheme_name, self._receipts, matches, self._is_still_image)
        if not matches:
            detections += self._explain_absence()
        if error := self._receipts.describe_unsearched():
            detections.append(
                UntracedDetection(scheme=self._scheme_name, status=Status.NOT_SEARCHED, error=error)
            )
        return detections

    def _explain_absence(self) -> list[Detection]:
        source = self._video.source
        reference_matches = self._detector.get_reference_matches()
        match = next(
            (match for match in reference_matches if match.similarity >= MIN_RECOGNITION_SIMILARITY), None
        )
        names = list(dict.fromkeys(receipt.statement.name for receipt in match.receipts)) if match else []
        if isinstance(self._video, ReferenceVideo):  # the suspect is a competing claim
            error = explain_failed_claim(source, match.reference if match else None, format_name_list(names))
        elif match:
            error = NothingFoundError(
                f"{source}: shows {format_name_list(names)}, but the pattern of no receipt was found in it",
                "It may be the original, another copy, or a copy that is too small or too degraded to trace.",
            )
        else:
            return []
        return [
            UntracedDetection(
                scheme=self._scheme_name,
                status=Status.ABSENT,
                error=error,
                recognised_names=tuple(names),
                recognised_match=match,
            )
        ]


@dataclass(frozen=True, eq=False)
class CoverTracer(Detector):
    """Traces all of a cover through its small copy, which its new receipts need anyway."""

    scheme_name: str
    receipts: ReceiptSource
    progress: Progress

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        reference = get_reference(carrier, self.progress)
        matches = trace_reference(self.receipts.catalogue, reference, is_unedited=True)
        return _create_detections(self.scheme_name, self.receipts, matches, not reference.is_video)


@dataclass(frozen=True, eq=False)
class ImageCopyTracer(Detector):
    """Scores a new, unedited image, for which a quick registration is enough."""

    scheme_name: str
    receipts: ReceiptSource

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        image = cast(ImageCarrier, carrier).image
        color = image.color if image.alpha is None else create_tagged_image(image.composite_on_white()).color
        detector = FingerprintDetector(self.receipts.catalogue, is_quick=True)
        detector.add_frame(extract_luma(color)[..., None], 0, 1)
        return _create_detections(
            self.scheme_name, self.receipts, detector.find_receipt_matches(), is_still_image=True
        )


class VideoCopyTracer(FrameDetector):
    """Scores a new, unedited video. It finishes at the first check that finds a robust score."""

    def __init__(self, scheme_name: str, receipts: ReceiptSource, carrier: Carrier) -> None:
        self._scheme_name = scheme_name
        self._receipts = receipts
        self._time_base = float(carrier.video.probe_playback().time_base)
        self._detector = FingerprintDetector(receipts.catalogue, is_quick=True)
        self._next_check_seconds = FIRST_SCORE_CHECK_SECONDS
        self._matches: list[ReceiptMatch] = []

    def process_frame(self, frame: TimedFrame, frame_index: int) -> None:
        end_seconds = frame.end * self._time_base
        self._detector.add_frame(frame.frame, frame.start * self._time_base, end_seconds)
        if end_seconds < self._next_check_seconds:
            return
        self._next_check_seconds *= 2
        self._matches = self._detector.find_receipt_matches()
        if self._matches:
            is_last_check = self._next_check_seconds > LAST_SCORE_CHECK_SECONDS
            self.is_finished = is_last_check or self._matches[0].score >= MIN_ROBUST_VIDEO_SCORE

    def get_detections(self) -> list[Detection]:
        matches = self._matches if self.is_finished else self._detector.find_receipt_matches()
        return _create_detections(self._scheme_name, self._receipts, matches, is_still_image=False)


def _create_detections(
    scheme_name: str, receipts: ReceiptSource, matches: Iterable[ReceiptMatch], is_still_image: bool
) -> list[Detection]:
    return [
        ReceiptDetection(scheme=scheme_name, trace=receipts.create_trace(match, is_still_image), match=match)
        for match in matches
    ]
