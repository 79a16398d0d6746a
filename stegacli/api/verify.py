"""`verify`: whose copy a carrier is, and what else it holds."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean

from stegacli.calls import wrap_api_call
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError, NothingFoundError
from stegacli.files.inputs import Input, InputSource, PathLike
from stegacli.files.outputs import OutputDestination
from stegacli.media.image.contact_sheet import COVER_PANEL_HEIGHT, FRAME_PANEL_HEIGHT, ContactSheet
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.in_memory import ImageLike, create_image_input
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import Video
from stegacli.pipeline.comparison import CheckedPicture
from stegacli.pipeline.detection import detect_marks
from stegacli.pipeline.findings import Finding, SignatureFinding
from stegacli.pipeline.inputs import open_carrier, open_decoder
from stegacli.pipeline.verification import Verification, verify_carrier
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.attachments.image_names import find_named_images
from stegacli.schemes.carriers import Carrier, VideoCarrier
from stegacli.schemes.detections import (
    ReceiptDetection,
    SignatureDetection,
    Status,
    UntracedDetection,
    get_files,
    select_detections,
)
from stegacli.schemes.fingerprint.catalogue import create_receipt_output
from stegacli.schemes.fingerprint.comparison_sheet import build_trace_rows
from stegacli.schemes.fingerprint.traces import ReceiptSource, Trace
from stegacli.schemes.model.decoder import find_decoder_file
from stegacli.schemes.model.extracted_images import merge_extracted_images
from stegacli.schemes.registry import get_scheme
from stegacli.schemes.requests import DetectionContext
from stegacli.schemes.video.text_watermark.detector import SignatureSpan


@dataclass(frozen=True)
class VerifyResult:
    verified: bool  # something trusted was found, and nothing that should be there is missing
    paired: bool = False  # at least one frame belongs to the decoder
    reason: str = ""  # why it is not verified
    hint: str = ""
    signature: str | None = None
    spans: list[SignatureSpan] = field(default_factory=list)  # the times that carry a signature
    hidden_psnr: float | None = None
    pictures: list[CheckedPicture] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    attachments: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # by decreasing score
    recognised: list[str] = field(default_factory=list)  # a work that it shows, if it holds no pattern
    unsearched: str = ""  # why some or all of the receipts were not searched


@wrap_api_call
def verify(
    carrier: ImageLike,
    *,
    decoder: InputSource | None = None,
    key: Key | None = None,
    passphrase: str | None = None,
    against: ImageLike | Sequence[ImageLike] = (),
    source: InputSource | None = None,
    sheet: OutputDestination | ContactSheet | None = None,
    receipts: PathLike | None = None,
    receipt: InputSource | None = None,
    signer: str | None = None,
    export_receipt: OutputDestination | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> VerifyResult:
    """`against` names the original images. `source` names the original video, for the sheet.

    With a `receipt` or a `signer`, only a trace verifies it. Its signer must be `signer`, or else `key`.
    """
    originals = find_named_images(against, progress)
    if source is not None and sheet is None:
        raise InputError("--source is used only with --sheet", "Add --sheet, or leave out --source.")
    keyring = Keyring(key, passphrase)
    try:
        opened = open_carrier(create_image_input(carrier, is_secret=False), device, progress)
        decoder_file = open_decoder(opened, decoder, passphrase, device, progress)
        receipt_source = ReceiptSource.from_arguments(keyring.private_key, receipt, receipts, signer)
    except NothingFoundError as error:  # a wrong passphrase for the decoder, or an altered receipt
        return VerifyResult(verified=False, reason=str(error), hint=error.hint)
    context = DetectionContext(keyring, decoder_file, receipts=receipt_source, progress=progress)
    sheet_writer = None if sheet is None else _SheetWriter(opened, context, sheet, source, device, force)
    export_output = None if export_receipt is None else create_receipt_output(export_receipt, force)

    verification = verify_carrier(opened, context, originals, exports_receipt=export_output is not None)

    if isinstance(verification.verdict.error, InputError):
        raise verification.verdict.error
    _report_unsearched(opened, verification, receipt_source, progress)
    if sheet_writer:
        sheet_writer.add_rows(verification)
    matches = [detection.match for detection in select_detections(verification.detections, ReceiptDetection)]
    if export_output and matches:
        receipt_source.export_matches(matches, export_output, progress)
    return _build_result(verification)


def list_carriers(name: str, key: Key | None, passphrase: str | None, progress: Progress) -> list[str]:
    """Return the images of the directory `name`, unless they are the frames of one video; else `name`."""
    # Unlike Path.is_dir, this accepts a name that is too long to exist.
    if not os.path.isdir(name):  # noqa: PTH112
        return [name]
    directory = Input.from_source(name)
    if find_decoder_file(directory):
        return [name]
    paths = list_image_paths(directory.path, progress)
    is_rendering = paths[0].name.startswith("frame-")
    if is_rendering or _are_signed_frames(directory, list(map(Input, paths)), Keyring(key, passphrase)):
        return [name]
    return list(map(str, paths))


def _are_signed_frames(directory: Input, images: list[Input], keyring: Keyring) -> bool:
    try:
        size = read_image_metadata(images[0]).size
        if any(read_image_metadata(image).size != size for image in images):
            return False
        frames = VideoCarrier(open_video(directory, NO_PROGRESS))
        return bool(
            detect_marks(
                frames, [get_scheme("text_watermark")], DetectionContext(keyring, is_exhaustive=False)
            )
        )
    except InputError:  # a damaged image gets its own error later
        return False


def _report_unsearched(
    carrier: Carrier, verification: Verification, receipts: ReceiptSource, progress: Progress
) -> None:
    """Damage is always named.

    An empty store matters only for a signed carrier, which should have a receipt.
    """
    verdict = verification.verdict
    is_signed = bool(select_detections(verification.detections, SignatureDetection))
    if verdict.unsearched and not verdict.names_unsearched and (receipts.damage_reports or is_signed):
        progress.note(f"{carrier.source}: {verdict.unsearched}.")


def _build_result(verification: Verification) -> VerifyResult:
    detections = verification.detections
    verdict = verification.verdict
    spans = [
        span
        for finding in verdict.findings
        if isinstance(finding, SignatureFinding)
        for span in finding.spans
    ]
    psnrs_db = [image.psnr for image in verification.comparison.images if image.psnr is not None]
    untraced = select_detections(detections, UntracedDetection, Status.ABSENT)
    return VerifyResult(
        verified=verdict.error is None,
        paired=bool(merge_extracted_images(detections).frame_positions),
        reason=str(verdict.error or ""),
        hint=verdict.error.hint if verdict.error else "",
        signature=spans[0].text if spans else None,
        spans=sorted(spans, key=lambda span: span.start),
        hidden_psnr=fmean(psnrs_db) if psnrs_db else None,
        pictures=verification.comparison.images,
        missing=verdict.missing_names,
        attachments=list(get_files(detections)),
        findings=verdict.findings,
        traces=verdict.traces,
        recognised=list(untraced[0].recognised_names) if untraced else [],
        unsearched=str(verdict.unsearched or ""),
    )


class _SheetWriter:
    """Draws one carrier on `sheet`. Creating it checks that there can be something to draw."""

    def __init__(
        self,
        carrier: Carrier,
        context: DetectionContext,
        sheet: OutputDestination | ContactSheet,
        source: InputSource | None,
        device: str | None,
        force: bool,
    ) -> None:
        self._carrier = carrier
        self._decoder = context.decoder
        self._check_content(context)
        self._source_video = None
        if source is not None:
            self._source_video = open_carrier(Input.from_source(source), device, context.progress).video
            self._check_source_video(self._source_video)
        self._is_shared = isinstance(sheet, ContactSheet)  # the caller writes it, after all carriers
        self._sheet = sheet if isinstance(sheet, ContactSheet) else ContactSheet(sheet, force)

    def add_rows(self, verification: Verification) -> None:
        extracted = merge_extracted_images(verification.detections)
        with nullcontext() if self._is_shared else self._sheet:
            if self._decoder and extracted.images:
                from stegacli.schemes.model.comparison_sheet import build_sheet_rows  # this imports torch

                originals = verification.comparison.originals
                rows = build_sheet_rows(
                    self._carrier.video, self._source_video, self._decoder, extracted, originals
                )
                self._sheet.add_rows(rows, FRAME_PANEL_HEIGHT)
            else:
                self._sheet.add_rows(build_trace_rows(verification.detections), COVER_PANEL_HEIGHT)

    def _check_content(self, context: DetectionContext) -> None:
        assert context.receipts is not None
        if (self._decoder and self._decoder.extractors) or context.receipts.has_references:
            return
        if context.decoder_file and context.decoder_file.error:
            raise context.decoder_file.error
        receipt_status = context.receipts.describe_unsearched() or "there is no receipt"
        raise InputError(
            f"{self._carrier.source}: has no decoder with hidden images to draw, and {receipt_status}",
            "Name a decoder with --decoder or receipts with --receipts, or leave out --sheet.",
        )

    def _check_source_video(self, video: Video) -> None:
        if self._decoder is None:
            return
        expected = self._decoder.shape
        actual = video.metadata
        if actual.size != expected.size or actual.frame_count < expected.frames:
            raise InputError(
                f"{video.source}: is not the video that the model was fitted to: --source is "
                f"{actual.size[0]}×{actual.size[1]} with {actual.frame_count:,} frames; "
                f"expected {expected.size[0]}×{expected.size[1]} with at least {expected.frames:,}",
                "Check --source.",
            )
