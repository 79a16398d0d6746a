"""Detections as `verify` reports them: each with the secret that opened it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stegacli.coding.payload_format import format_payload_as_json, unpack_payload
from stegacli.pipeline.search_summary import SearchSummary
from stegacli.schemes.detections import (
    Detection,
    FilesDetection,
    PayloadDetection,
    SignatureDetection,
    select_detections,
)
from stegacli.schemes.model.extracted_images import merge_extracted_images
from stegacli.schemes.video.text_watermark.detector import SignatureSpan

SecretKind = Literal["personal key", "key", "passphrase", "public", "address", "decoder"]


@dataclass(frozen=True)
class Finding:
    kind: str = field(init=False)
    secret: SecretKind
    origin: str  # the secret's file, if it has one
    trusted: bool  # False if anyone could have written it, as far as the named secrets can tell


@dataclass(frozen=True)
class SignatureFinding(Finding):
    kind: Literal["signature"] = field(default="signature", init=False)
    text: str
    spans: list[SignatureSpan]


@dataclass(frozen=True)
class PicturesFinding(Finding):
    kind: Literal["pictures"] = field(default="pictures", init=False)
    names: list[str]


@dataclass(frozen=True)
class AttachmentsFinding(Finding):
    kind: Literal["attachments"] = field(default="attachments", init=False)
    names: list[str]


@dataclass(frozen=True)
class PayloadFinding(Finding):
    kind: Literal["payload"] = field(default="payload", init=False)
    form: str  # bits, text, file, or part
    payload: str  # in base64, for a file
    survive: str


def list_findings(detections: Sequence[Detection], search: SearchSummary) -> list[Finding]:
    findings: list[Finding] = []
    for signature in select_detections(detections, SignatureDetection):
        if signature.spans:
            findings.append(
                SignatureFinding(*_identify_secret(signature, search), signature.text, signature.spans)
            )
    image_indexes = sorted(merge_extracted_images(detections).images)
    if image_indexes and search.decoder:
        names = [search.decoder.image_names[index] for index in image_indexes]
        findings.append(PicturesFinding(*_identify_decoder(search), names))
    for attachments in select_detections(detections, FilesDetection):
        findings.append(AttachmentsFinding(*_identify_secret(attachments, search), list(attachments.files)))
    for payload in select_detections(detections, PayloadDetection):
        findings.append(
            PayloadFinding(*_identify_secret(payload, search), *_format_payload(payload), payload.level)
        )
    return findings


def _identify_secret(detection: Detection, search: SearchSummary) -> tuple[SecretKind, str, bool]:
    """Return the `secret`, `origin` and `trusted` of the finding for `detection`."""
    key = detection.key
    if key is None:
        return _identify_decoder(search)
    if detection.is_addressed:
        return "address", key.origin, False
    if key.is_public:
        return "public", key.origin, search.named_key is not None and search.named_key.is_public
    if key.passphrase:
        return "passphrase", key.origin, True
    return "key" if search.named_key else "personal key", key.origin, True


def _identify_decoder(search: SearchSummary) -> tuple[SecretKind, str, bool]:
    """A decoder beside the carrier may be from whoever made that, so it does not outweigh a named key."""
    decoder = search.decoder
    assert decoder is not None
    return "decoder", decoder.origin, search.named_key is None or decoder.is_named or decoder.is_encrypted


def _format_payload(detection: PayloadDetection) -> tuple[str, str]:
    if share := detection.share:
        return "part", f"{share.share_index + 1} of {share.share_count}"
    return format_payload_as_json(unpack_payload(detection.packed))
