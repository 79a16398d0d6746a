"""Turning extracted attachments into a detection."""

from dataclasses import replace

from stegacli.schemes.attachments.bundle import ExtractedAttachments, open_attachments
from stegacli.schemes.detections import FilesDetection, Status
from stegacli.schemes.requests import DetectionContext


def open_files(scheme_name: str, stored: ExtractedAttachments, context: DetectionContext) -> FilesDetection:
    """Return the detection for `stored`, out of any envelope. What is not for our keys is only PRESENT."""
    detection = FilesDetection(
        scheme=scheme_name, status=Status.PRESENT, key=stored.key, files=stored.files, state=stored
    )
    opened = open_attachments(stored, context.keyring.decryption_keys) if context.extract_payload else None
    if opened is None:
        return detection
    return replace(
        detection,
        status=Status.EXTRACTED,
        key=opened.key,
        files=opened.files,
        is_addressed=opened.is_addressed,
    )
