"""Extraction, for any carrier.

carrier ─► the detectors of the schemes that hide content ─► detections ─► files, images or a payload
"""

from collections.abc import Sequence
from dataclasses import replace

from stegacli.pipeline.detection import detect_marks
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection, FilesDetection, SignatureDetection, select_detections
from stegacli.schemes.registry import get_schemes
from stegacli.schemes.requests import DetectionContext

SIGNATURE_HINT_FRAME_COUNT = (
    60  # in which a signature is searched for, only to name the command that reads it
)


def extract_content(carrier: Carrier, context: DetectionContext) -> list[Detection]:
    """Return what is hidden in `carrier`.

    The search ends at the first scheme that has found all of its content.
    """
    schemes = [scheme for scheme in get_schemes(carrier.type) if scheme.is_revealable]
    detections = detect_marks(carrier, schemes, replace(context, is_exhaustive=False))
    warn_about_untrusted_files(detections, context.progress)
    return detections


def has_signature(carrier: Carrier, context: DetectionContext) -> bool:
    """Return whether the first frames of `carrier` are signed, which `extract_content` does not report."""
    schemes = [scheme for scheme in get_schemes(carrier.type) if not scheme.is_revealable]
    frame_range = range(SIGNATURE_HINT_FRAME_COUNT)
    quick_context = replace(context, progress=NO_PROGRESS, is_exhaustive=False, frame_range=frame_range)
    return bool(select_detections(detect_marks(carrier, schemes, quick_context), SignatureDetection))


def warn_about_untrusted_files(detections: Sequence[Detection], progress: Progress) -> None:
    for detection in select_detections(detections, FilesDetection):
        if detection.is_addressed:
            progress.note(
                "These files were sent to your address: anyone who knows that could have written them."
            )
        elif detection.key and detection.key.is_public:
            progress.note(
                "These attachments are public: anyone can read them, and anyone could have written them."
            )
