"""Writing a model's weights: rounding them to its precision, and embedding the attachments."""

import hashlib
from dataclasses import dataclass

from stegacli.crypto.keyring import Keyring
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection, FilesDetection, Status, select_detections
from stegacli.schemes.model.decoder import HiddenImageDecoder
from stegacli.schemes.model.losses import create_read_back_error
from stegacli.schemes.model.overlay import SegmentOverlay
from stegacli.schemes.model.session import ModelSession
from stegacli.schemes.model.weight_qim.attachments import ModelAttachments, embed_attachment_chunk
from stegacli.schemes.model.weight_qim.lattice import generate_nonce
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, ModelEmbedder
from stegacli.schemes.reports import FilesReport
from stegacli.schemes.requests import DecoderFile, DetectionContext
from stegacli.training.weights import round_weights


@dataclass(frozen=True)
class WeightQimPlan(EmbeddingPlan):
    scheme_name: str
    session: ModelSession
    keyring: Keyring

    def create_embedder(self, copy_index: int) -> ModelEmbedder:
        session = self.session
        plan = session.plan
        chunk_digests = [hashlib.sha256(chunk).digest() for chunk in plan.chunks]
        session.attachments = plan.kept.attachments
        if plan.files:
            key = self.keyring.get_or_create_payload_key(session.job.progress)
            # A run that resumes must use the nonce of the segments that it has written already.
            resume_directory = session.job.derive_job(
                key.secret, chunk_digests, plan.precision
            ).resume_directory
            nonce = resume_directory.load_or_save_bytes("nonce", generate_nonce())
            session.attachments = ModelAttachments.from_key(key, plan.files, nonce)
        embedder = _WeightQimEmbedder(
            self.scheme_name, session, is_addressed=self.keyring.recipients is not None
        )
        embedder.segment_count = plan.rewritten_segment_count
        secret = session.attachments.secret if session.attachments else None
        embedder.checkpoint_inputs = (secret, chunk_digests, plan.precision)
        return embedder


@dataclass
class _WeightQimEmbedder(ModelEmbedder):
    scheme_name: str
    session: ModelSession
    is_addressed: bool

    def embed_segment(self, overlay: SegmentOverlay, segment_index: int) -> None:
        plan = self.session.plan
        round_weights(overlay.segment.network, plan.precision)
        if self.session.attachments and segment_index < len(plan.chunks):
            embed_attachment_chunk(
                overlay.segment, segment_index, self.session.attachments, plan.chunks[segment_index]
            )

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        attachments = self.session.attachments
        if attachments is None:
            return []

        def check_files(detections: list[Detection]) -> FilesReport:
            actual = select_detections(detections, FilesDetection, Status.PRESENT)
            if [(detection.files, detection.key) for detection in actual] != [
                (attachments.files, attachments.key)
            ]:
                raise create_read_back_error("the attachments", "Try --precision float32.")
            names = self.session.new_file_names if self.is_addressed else list(attachments.files)
            return FilesReport(names, hidden_files=[], payload_bytes=sum(map(len, self.session.plan.chunks)))

        keyring = Keyring.from_keys([attachments.key] if attachments.key else [])
        decoder = HiddenImageDecoder(self.session.model.shape, (), attachments.secret)
        context = DetectionContext(keyring, DecoderFile(copy.source, decoder), extract_payload=False)
        return [Expectation(self.scheme_name, context, check_files)]
