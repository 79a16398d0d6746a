"""Signing a model: its shading layer holds the signature and its receipt's pattern."""

from dataclasses import dataclass

from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.files.transaction import OutputTransaction
from stegacli.nerv.model_video import ModelVideo
from stegacli.nerv.shading import sample_key_patterns
from stegacli.schemes.carriers import Carrier, VideoCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.fingerprint.issued_receipts import IssuedReceipts
from stegacli.schemes.fingerprint.scheme_detectors import get_reference
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.model.losses import create_read_back_error
from stegacli.schemes.model.overlay import SegmentOverlay
from stegacli.schemes.model.session import ModelSession
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, ModelEmbedder
from stegacli.schemes.reports import SignatureReport
from stegacli.schemes.requests import DetectionContext, EmbedRequest
from stegacli.schemes.video.text_watermark.embedder import SignatureEmbedder
from stegacli.schemes.video.text_watermark.frame_detector import list_signatures
from stegacli.schemes.video.text_watermark.letterbox import ActiveAreaTracker


@dataclass
class ModelSignaturePlan(EmbeddingPlan):
    scheme_name: str
    cover: Carrier
    request: EmbedRequest
    session: ModelSession
    _receipts: IssuedReceipts | None = None

    def create_embedder(self, copy_index: int) -> ModelEmbedder:
        text = self.session.plan.text
        if text is None:
            return _KeptSignature(self.scheme_name, self.session.plan.kept.signature)
        key = self.request.keyring.get_or_create_user_key(self.request.progress)
        self._receipts = self._issue_receipt(key, text)
        return _ModelSignatureEmbedder(self.scheme_name, self.session, key, text, self._receipts)

    def add_outputs(self, transaction: OutputTransaction) -> None:
        if self._receipts:
            self._receipts.add_outputs(transaction)

    def _issue_receipt(self, key: Key, text: str) -> IssuedReceipts:
        """The receipt is for the model's frames. A run that resumes keeps the one that it started with."""
        signature = self.request.signature
        assert signature is not None
        model = self.session.model
        frames = (
            VideoCarrier(ModelVideo(model.source, model.device, model)) if self.session.fitter else self.cover
        )
        reference = get_reference(frames, self.request.progress)
        (new_receipt,) = signature.issuer.issue_receipts(reference, signature.work_name, signature.recipients)
        resume_directory = self.session.job.derive_job(key.secret, text, reference.digest).resume_directory
        receipt = Receipt.from_bytes(resume_directory.load_or_save_bytes("receipt", bytes(new_receipt)))
        return IssuedReceipts(signature.issuer, reference, [receipt])


@dataclass
class _KeptSignature(ModelEmbedder):
    """Changes nothing.

    The overlay solves the shading layer again wherever another scheme changes a segment.
    """

    scheme_name: str
    signature: tuple[str, Key] | None  # None if it is under a key that the user lacks

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        if self.signature is None:
            return []
        return [_expect_signature(self.scheme_name, *self.signature, is_exhaustive=False)]


class _ModelSignatureEmbedder(ModelEmbedder):
    def __init__(
        self, scheme_name: str, session: ModelSession, key: Key, text: str, receipts: IssuedReceipts
    ) -> None:
        self._scheme_name = scheme_name
        self._session = session
        self._key = key
        self._text = text
        self._receipts = receipts
        self._pattern = receipts.create_pattern(0)
        self._signature_embedder = SignatureEmbedder(key, text)
        self._area_tracker = ActiveAreaTracker()
        self.segment_count = len(session.model.segment_ranges)
        self.checkpoint_inputs = (key.secret, text, self._pattern.seed)

    def embed_segment(self, overlay: SegmentOverlay, segment_index: int) -> None:
        model = self._session.model
        playback = model.playback
        times = [
            float(playback.timestamps[index] * playback.time_base)
            for index in model.segment_ranges[segment_index]
        ]
        overlay.set_watermark(
            self._signature_embedder, self._area_tracker, *sample_key_patterns(self._pattern, times)
        )

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        # A replaced signature must be gone from every frame.
        replaces_signature = self._session.plan.kept.signature is not None
        return [
            _expect_signature(self._scheme_name, self._text, self._key, is_exhaustive=replaces_signature),
            self._receipts.expect_pattern(0, None, len(self._session.model), has_signature=lambda: True),
        ]


def _expect_signature(scheme_name: str, text: str, key: Key, is_exhaustive: bool) -> Expectation:
    def check_signature(detections: list[Detection]) -> SignatureReport:
        if list_signatures(detections) != [(text, key)]:
            raise create_read_back_error("the signature", "Use a longer or larger video.")
        return SignatureReport(text)

    context = DetectionContext(Keyring.from_keys([key]), is_exhaustive=is_exhaustive)
    return Expectation(scheme_name, context, check_signature)
