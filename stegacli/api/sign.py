"""`sign`: a receipt and a pattern for each copy of images and videos."""

import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from stegacli.api.delivery import (
    DeliveryItem,
    DeliveryPlan,
    DeliveryPlanner,
    SkippedFile,
    normalize_recipients,
)
from stegacli.calls import wrap_api_call
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, PathLike, get_source_name
from stegacli.files.outputs import OutputDestination
from stegacli.files.transaction import OutputTransaction, reject_duplicate_outputs
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.in_memory import ImageLike, create_image_input, normalize_image_list
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX, check_output_format, get_source_format
from stegacli.media.video.reader import open_video
from stegacli.media.video.writer import VideoEncoding, choose_encoding
from stegacli.pipeline.drivers.image import ImageDriver
from stegacli.pipeline.drivers.video import VideoDriver, list_source_encodings
from stegacli.pipeline.embedding import EmbedTask, WrittenCopy, open_transaction, plan_task, run_task
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import CarrierType, VideoCarrier
from stegacli.schemes.fingerprint.issued_receipts import TOO_PLAIN_REASON, UntraceableCopyError
from stegacli.schemes.fingerprint.issuing import ReceiptIssuer
from stegacli.schemes.fingerprint.reference import MIN_SOURCE_SIDE
from stegacli.schemes.fingerprint.scheme_detectors import get_reference
from stegacli.schemes.reports import ReceiptReport, SignatureReport
from stegacli.schemes.requests import EmbedRequest, SignatureRequest
from stegacli.schemes.video.text_watermark.code import check_signature_key, normalize_signature_text


@dataclass(frozen=True)
class SignedCopy:
    source: Path
    output: Path | None  # None for a stream
    recipient: str | None
    receipt: str | None = None  # its id; None if the file was copied unchanged
    score: float | None = None  # of the copy as it was written; for a video, of its first seconds
    mark_psnr: float | None = None
    frames: int = 0
    signature: str | None = None  # that a video holds beside the pattern
    warning: str = ""  # why it is weak, or why it has no mark


@dataclass(frozen=True)
class SignResult:
    output: Path | None  # a file or a directory; None for a stream, or for several files beside their sources
    signature: str  # the text
    frames: int  # of all works; an image has one
    mark_psnr: float  # of the marked frames against the source's, before any lossy encoding
    seconds: float
    copies: list[SignedCopy]
    skipped: list[SkippedFile]  # what was not delivered


@wrap_api_call
def sign(
    video: ImageLike | Sequence[ImageLike],
    text: str,
    output: OutputDestination | None = None,
    *,
    recipients: str | Sequence[str] = (),
    receipts: PathLike | None = None,
    key: Key | None = None,
    keep_private: bool = False,
    include_unmarked: bool = False,
    discard: bool = False,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> SignResult:
    """Sign videos, images or directories of both. Each recipient gets a directory inside `output`.

    With no recipient, the default output is NAME.signed beside each source, and for a video an .mp4.
    What is damaged or signed already is refused, unless `discard` is given. A file that cannot be marked is
    not delivered, unless `include_unmarked` is given.
    """
    start_time = time.monotonic()
    text = normalize_signature_text(text)
    recipient_names = normalize_recipients(recipients)
    check_signature_key(key)
    sources = [create_image_input(item, is_secret=False) for item in normalize_image_list(video)]
    if not sources:
        raise InputError("there is nothing to sign", "Name images, videos or directories of them.")
    delivery = DeliveryPlanner(recipient_names, include_unmarked, force, progress).plan_delivery(
        sources, output
    )
    keyring = Keyring(key)
    issuer = ReceiptIssuer(keyring, receipts, text, progress)
    _check_outputs(delivery, issuer.store_directory)
    signer = _DeliverySigner(
        keyring, issuer, tuple(recipient_names) or (None,), keep_private, discard, progress
    )

    copies, skipped = signer.sign_delivery(delivery, include_unmarked)

    issuer.report_store()
    copies_per_source = len(signer.recipients)
    _report_exceptions(copies[::copies_per_source], skipped, progress)
    marked_copies = [copy for copy in copies if copy.receipt]
    return SignResult(
        output=delivery.output,
        signature=text,
        frames=sum(copy.frames for copy in marked_copies) // copies_per_source,
        mark_psnr=fmean(copy.mark_psnr or 0 for copy in marked_copies),
        seconds=time.monotonic() - start_time,
        copies=copies,
        skipped=skipped,
    )


@dataclass(frozen=True)
class _DeliverySigner:
    keyring: Keyring
    issuer: ReceiptIssuer
    recipients: tuple[str | None, ...]
    keep_private: bool
    discard: bool
    progress: Progress

    def sign_delivery(
        self, delivery: DeliveryPlan, include_unmarked: bool
    ) -> tuple[list[SignedCopy], list[SkippedFile]]:
        # Every source is opened before any is signed. The search for existing marks costs about as much as
        # signing, and shares its decoding, so each source is planned only when its turn comes.
        tasks = {item: self._create_task(item) for item in delivery.items if item.source_type != "unmarkable"}
        first_source = next(iter(tasks)).source
        copies: list[SignedCopy] = []
        skipped = list(delivery.skipped)
        item_count = len(delivery.items)
        items = (
            self.progress.track("Signing", delivery.items, item_count) if item_count > 1 else delivery.items
        )
        with open_transaction() as transaction:
            for item in items:
                if item.source_type == "unmarkable":
                    copies += self._copy_unmarked(item, item.unmarked_reason, transaction)
                elif signed_copies := self._sign_source(tasks.pop(item), transaction):
                    copies += signed_copies
                elif include_unmarked:
                    copies += self._copy_unmarked(item, TOO_PLAIN_REASON, transaction)
                else:
                    skipped.append(SkippedFile(item.source.path, TOO_PLAIN_REASON, includable=True))
            if not any(copy.receipt for copy in copies):
                raise UntraceableCopyError(first_source)
        return copies, skipped

    def _sign_source(self, task: EmbedTask, transaction: OutputTransaction) -> list[SignedCopy]:
        """Return no copies if the source is too plain for any mark."""
        try:
            written_copies = run_task(plan_task(task), transaction)
        except UntraceableCopyError:
            for output in task.outputs:
                transaction.discard_output(output)
            return []
        copies = [
            _describe_copy(written, task.cover.source.path, output.path, recipient)
            for written, output, recipient in zip(written_copies, task.outputs, self.recipients, strict=True)
        ]
        # The copies of one source differ only by chance, so a weakness of one is that of all.
        warning = next((copy.warning for copy in copies if copy.warning), "")
        return [replace(copy, warning=warning) for copy in copies]

    def _copy_unmarked(
        self, item: DeliveryItem, reason: str, transaction: OutputTransaction
    ) -> list[SignedCopy]:
        copies = []
        for output, recipient in zip(item.outputs, self.recipients, strict=True):
            with item.source.open() as source, transaction.add_file(output).open("wb") as target:
                shutil.copyfileobj(source, target)
            copies.append(SignedCopy(item.source.path, output.path, recipient, warning=reason))
        return copies

    def _create_task(self, item: DeliveryItem) -> EmbedTask:
        request = EmbedRequest(
            CarrierType.VIDEO if item.source_type == "video" else CarrierType.IMAGE,
            self.keyring,
            self.progress,
            self.discard,
            signature=SignatureRequest(self.issuer, item.relative_path.as_posix(), self.recipients),
            keeps_source_format=item.keeps_source_format,
        )
        if request.output_type is CarrierType.VIDEO:
            return self._create_video_task(item, request)
        image_format = get_source_format(item.source) if item.keeps_source_format else None
        if image_format is None:
            image_format = FORMATS_BY_SUFFIX.get(
                Path(str(item.outputs[0])).suffix.lower(), FORMATS_BY_SUFFIX[".png"]
            )
        check_output_format(read_image_metadata(item.source).size, image_format, False, str(item.source))
        driver = ImageDriver(
            image_format, self.keep_private, self.progress, item.source, "Sign it to a .png."
        )
        return EmbedTask(
            driver.open_cover(item.source), replace(request, image_format=image_format), driver, item.outputs
        )

    def _create_video_task(self, item: DeliveryItem, request: EmbedRequest) -> EmbedTask:
        output_name = get_source_name(item.outputs[0].path or item.outputs[0].file or STDIO_PATH)
        named_encoding = None if item.keeps_source_format else choose_encoding(output_name)
        cover = VideoCarrier(open_video(item.source, self.progress, discard_corrupt=self.discard))
        if min(cover.video.metadata.size) < MIN_SOURCE_SIDE:
            raise InputError(
                f"{item.source}: is too small to sign", f"It needs {MIN_SOURCE_SIDE} pixels a side."
            )

        def list_encodings() -> list[VideoEncoding]:
            if named_encoding:
                return [named_encoding]
            frame_times = get_reference(cover, self.progress).frame_times
            duration_seconds = frame_times[-1] - frame_times[0] + 1 / cover.video.frame_rate
            return list_source_encodings(cover.video, duration_seconds, output_name)

        stages = (f"Signing for {recipient}" if recipient else "Signing" for recipient in self.recipients)
        return EmbedTask(cover, request, VideoDriver(list_encodings, self.progress, stages), item.outputs)


def _describe_copy(
    written: WrittenCopy, source: Path, output: Path | None, recipient: str | None
) -> SignedCopy:
    receipt = written.find_report(ReceiptReport)
    assert receipt is not None
    signature = written.find_report(SignatureReport)
    return SignedCopy(
        source=source,
        output=output,
        recipient=recipient,
        receipt=receipt.receipt_id,
        score=receipt.score,
        mark_psnr=written.include_erasure(receipt.psnr_db),
        frames=receipt.frame_count,
        signature=signature.text if signature else None,
        warning=receipt.weakness,
    )


def _check_outputs(delivery: DeliveryPlan, store_directory: Path) -> None:
    if delivery.output and store_directory.resolve().is_relative_to(delivery.output.resolve()):
        raise InputError(
            f"{delivery.output}: would contain your receipts, which must not be delivered",
            "Name another directory with -o.",
        )
    reject_duplicate_outputs(output for item in delivery.items for output in item.outputs)


def _report_exceptions(copies: list[SignedCopy], skipped: list[SkippedFile], progress: Progress) -> None:
    """Name every source that did not become a strongly marked copy."""
    paths_by_message = defaultdict(list)
    for copy in copies:
        if copy.warning:
            outcome = "Weak" if copy.receipt else "Copied with no mark"
            paths_by_message[f"{outcome}, as {copy.warning}"].append(str(copy.source))
    for file in skipped:
        paths_by_message[f"Not delivered, as {file.reason}"].append(str(file.source))
    for message, paths in paths_by_message.items():
        progress.note(f"{message}: {', '.join(paths)}")
    if any(file.includable for file in skipped):
        progress.note("--include-unmarked delivers files that cannot be marked, with all that they contain.")
