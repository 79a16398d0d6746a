"""Receipts, as a scheme."""

from collections.abc import Sequence

from stegacli.schemes.carriers import Carrier, CarrierType, ImageCarrier, ModelCarrier
from stegacli.schemes.detections import Detection, ReceiptDetection, select_detections
from stegacli.schemes.fingerprint import SCHEME_NAME
from stegacli.schemes.protocols import Conflict, Detector, EmbeddingPlan, FrameDetector, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest

SIGNED_HINT = "Sign the original, or add --discard to sign over that."


class FingerprintScheme(Scheme):
    name = SCHEME_NAME
    carrier_types = frozenset(CarrierType)
    is_revealable = False

    def create_detectors(
        self, carrier: Carrier, context: DetectionContext
    ) -> Sequence[Detector | FrameDetector]:
        if context.receipts is None:
            return []
        from stegacli.schemes.fingerprint import scheme_detectors

        if not context.extract_payload:
            return [scheme_detectors.CoverTracer(self.name, context.receipts, context.progress)]
        if context.is_exhaustive:
            return [scheme_detectors.SuspectTracer(self.name, context.receipts, carrier)]
        if isinstance(carrier, ImageCarrier):
            return [scheme_detectors.ImageCopyTracer(self.name, context.receipts)]
        return [scheme_detectors.VideoCopyTracer(self.name, context.receipts, carrier)]

    def is_affected_by(self, request: EmbedRequest) -> bool:
        """A pattern survives signing, so a copy of one recipient's copy would be traced to both."""
        return request.signature is not None

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        assert request.signature is not None
        descriptions = []
        for detection in select_detections(existing, ReceiptDetection):
            trace = detection.trace
            if trace.recipient:
                descriptions.append(f'"{trace.text}" for {trace.recipient}')
            elif trace.text != request.signature.text:
                descriptions.append(f'"{trace.text}"')
        if not descriptions:
            return None
        # A new signature replaces a model's shading layer, which holds the pattern unless the network does.
        verb = "may" if isinstance(cover, ModelCarrier) and cover.model.has_shading else "can"
        return Conflict(
            reasons=[f"is signed {description} already" for description in descriptions],
            hint=SIGNED_HINT,
            notes=[
                f"Copies of {cover.source} {verb} still be traced to its earlier receipt, {description}."
                for description in descriptions
            ],
        )

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        """In frames, `text_watermark` embeds the pattern too: the two marks share one distortion budget."""
        if request.signature is None or request.output_type is not CarrierType.IMAGE:
            return None
        from stegacli.schemes.fingerprint.image_embedder import ImageFingerprintPlan

        assert isinstance(cover, ImageCarrier)
        return ImageFingerprintPlan(cover, request, request.signature)
