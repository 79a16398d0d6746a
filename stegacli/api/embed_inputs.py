"""What `embed` and `video_embed` share: reading the attachments, and requesting and reporting a signature."""

from collections.abc import Sequence

from stegacli.crypto.keyring import Keyring
from stegacli.files.inputs import PathLike
from stegacli.pipeline.embedding import WrittenCopy
from stegacli.progress import Progress
from stegacli.schemes.attachments.bundle import AttachmentFiles, read_attachment_files
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.fingerprint.issuing import ReceiptIssuer
from stegacli.schemes.reports import ReceiptReport
from stegacli.schemes.requests import SignatureRequest
from stegacli.schemes.video.text_watermark.code import check_signature_key, validate_signature_text
from stegacli.schemes.video.text_watermark.embedder import check_signature_frame_size


def read_attachments(paths: Sequence[PathLike], keyring: Keyring) -> AttachmentFiles:
    key = keyring.named_key if keyring.has_key_argument else None
    return read_attachment_files(
        paths, is_public=key is not None and key.is_public and not keyring.recipients
    )


def request_signature(
    cover: Carrier, text: str | None, keyring: Keyring, receipts: PathLike | None, progress: Progress
) -> SignatureRequest | None:
    """Check that `cover` can be signed with `text`, if there is one."""
    if text is None:
        return None
    check_signature_key(keyring.named_key)
    issuer = ReceiptIssuer(keyring, receipts, validate_signature_text(text), progress)
    check_signature_frame_size(cover.source, cover.video.metadata.size)
    return SignatureRequest(issuer, cover.source.path.name)


def report_receipt(signature: SignatureRequest | None, copy: WrittenCopy, progress: Progress) -> None:
    """Call this after the commit."""
    receipt = copy.find_report(ReceiptReport)
    if signature is None or receipt is None:
        return
    if receipt.weakness:
        progress.note(f"Weak, as {receipt.weakness}: {signature.work_name}")
    signature.issuer.report_store()
