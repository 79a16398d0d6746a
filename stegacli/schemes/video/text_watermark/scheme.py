"""The signature, as a scheme."""

from collections.abc import Sequence

from stegacli.schemes.carriers import Carrier, CarrierType
from stegacli.schemes.detections import Detection
from stegacli.schemes.fingerprint.scheme import SIGNED_HINT
from stegacli.schemes.model.losses import create_loss_conflict
from stegacli.schemes.protocols import Conflict, EmbeddingPlan, FrameDetector, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest


class TextWatermarkScheme(Scheme):
    name = "text_watermark"
    carrier_types = frozenset(CarrierType)  # an image may be one frame of a signed video
    is_revealable = False

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[FrameDetector]:
        from stegacli.schemes.video.text_watermark.frame_detector import create_frame_detectors

        return create_frame_detectors(self.name, carrier, context)

    def is_affected_by(self, request: EmbedRequest) -> bool:
        if request.model and request.model.has_signature:
            return True  # it must be read back after any change
        return request.signature is not None and request.output_type is not CarrierType.IMAGE

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        if request.model:
            return create_loss_conflict(request.model.get_or_create_plan(request, existing).signature_losses)
        from stegacli.schemes.video.text_watermark.video_plan import choose_signature_text, list_other_texts

        other_texts = list_other_texts(cover, request, existing)
        if not other_texts:
            return None
        notes = []  # a signature that is replaced is named once the new one has been read back
        if choose_signature_text(cover, request) is None:
            notes = [
                f'Copies of {cover.source} keep its earlier signature, "{text}".' for text in other_texts
            ]
        return Conflict([f'is signed "{text}" already' for text in other_texts], SIGNED_HINT, notes)

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        if not self.is_affected_by(request):
            return None
        if request.model:
            from stegacli.schemes.video.text_watermark.model_plan import ModelSignaturePlan

            request.model.get_or_create_plan(request, existing)
            return ModelSignaturePlan(self.name, cover, request, request.model)
        from stegacli.schemes.video.text_watermark.video_plan import VideoSignaturePlan, list_other_texts

        return VideoSignaturePlan(self.name, cover, request, list_other_texts(cover, request, existing))
