"""Signing an ordinary video: each copy gets its receipt's pattern, and the signature if the text fits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from stegacli.coding.signature_grid import MIN_SIGNATURE_SIDE_PIXELS
from stegacli.crypto.keyring import Keyring, is_same_key
from stegacli.crypto.keys import SIGNATURES_KEY_PURPOSE
from stegacli.errors import ReadBackError
from stegacli.files.transaction import OutputTransaction
from stegacli.media.video.video import TimedFrame
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection, SignatureDetection, select_detections
from stegacli.schemes.fingerprint.issued_receipts import IssuedReceipts
from stegacli.schemes.fingerprint.scheme_detectors import get_reference
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, FrameEmbedder
from stegacli.schemes.reports import SignatureReport
from stegacli.schemes.requests import DetectionContext, EmbedRequest
from stegacli.schemes.video.text_watermark.code import fits_in_signature
from stegacli.schemes.video.text_watermark.embedder import SignatureEmbedder
from stegacli.schemes.video.text_watermark.frame_detector import list_signatures
from stegacli.schemes.video.text_watermark.frame_signer import FrameSigner


def choose_signature_text(cover: Carrier, request: EmbedRequest) -> str | None:
    """Return the requested text, or None if it is too long or the frames are too small for a signature."""
    assert request.signature is not None
    is_large_enough = min(cover.video.metadata.size) >= MIN_SIGNATURE_SIDE_PIXELS
    return request.signature.text if is_large_enough and fits_in_signature(request.signature.text) else None


def list_other_texts(cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]) -> list[str]:
    """Return the texts of the `existing` signatures that differ from the new one, in text or in key."""
    key = request.keyring.find_user_key()
    text = choose_signature_text(cover, request)
    return [
        detection.text
        for detection in select_detections(existing, SignatureDetection)
        if detection.text != text or not is_same_key(detection.key, key, SIGNATURES_KEY_PURPOSE)
    ]


@dataclass
class VideoSignaturePlan(EmbeddingPlan):
    scheme_name: str
    cover: Carrier
    request: EmbedRequest
    replaced_texts: list[str]

    def create_embedder(self, copy_index: int) -> FrameEmbedder:
        return _VideoSignatureEmbedder(self, copy_index)

    def add_outputs(self, transaction: OutputTransaction) -> None:
        self.receipts.add_outputs(transaction)

    @cached_property
    def receipts(self) -> IssuedReceipts:
        assert self.request.signature is not None
        return IssuedReceipts.from_request(
            self.request.signature, get_reference(self.cover, self.request.progress)
        )


class _VideoSignatureEmbedder(FrameEmbedder):
    def __init__(self, plan: VideoSignaturePlan, copy_index: int) -> None:
        self._plan = plan
        self._copy_index = copy_index
        self._key = plan.request.keyring.get_or_create_user_key(plan.request.progress)
        self._text = choose_signature_text(plan.cover, plan.request)
        self._has_signature = False
        embedder = None if self._text is None else SignatureEmbedder(self._key, self._text)
        self._signer = FrameSigner(embedder, plan.receipts.create_pattern(copy_index))

    def embed_frames(self, frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
        time_base = float(self._plan.cover.video.probe_playback().time_base)
        for frame in frames:
            yield frame._replace(frame=self._signer.sign_frame(frame.frame, frame.start * time_base))

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        signer = self._signer
        pattern_expectation = self._plan.receipts.expect_pattern(
            self._copy_index, signer.mean_psnr_db, signer.frame_count, lambda: self._has_signature
        )
        if self._text is None:
            return [pattern_expectation]
        # A replaced signature must be gone from every frame.
        context = DetectionContext(
            Keyring.from_keys([self._key]), is_exhaustive=bool(self._plan.replaced_texts)
        )
        return [Expectation(self._plan.scheme_name, context, self._check_signature), pattern_expectation]

    def _check_signature(self, detections: list[Detection]) -> SignatureReport | None:
        plan = self._plan
        source = plan.cover.source
        if self._signer.has_unsigned_slides and not detections:
            plan.request.progress.note(
                f"{source} is too white for a signature in RGB, so it has only its receipt. An .mp4 has both."
            )
            return None
        if self._text is None or list_signatures(detections) != [(self._text, self._key)]:
            hint = "Use a longer or larger video, or the other of .mp4 and .mkv."
            raise ReadBackError(
                f"{source}: the signature did not read back, so nothing was written",
                "Sign the original." if plan.replaced_texts else hint,
            )
        for text in plan.replaced_texts:
            plan.request.progress.note(f'Signed over "{text}".')
        self._has_signature = True
        return SignatureReport(self._text)
