"""Attachments in a model's weights, as a scheme."""

from collections.abc import Sequence

from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, CarrierType, ModelCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.model.losses import create_loss_conflict
from stegacli.schemes.protocols import Capacity, Conflict, Detector, EmbeddingPlan, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest


class WeightQimScheme(Scheme):
    name = "weight_qim"
    carrier_types = frozenset({CarrierType.VIDEO, CarrierType.MODEL})  # a video is fitted first

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[Detector]:
        if not isinstance(carrier, ModelCarrier):
            return []
        from stegacli.schemes.model.weight_qim.detector import WeightQimDetector

        return [WeightQimDetector(self.name, context)]

    def estimate_capacity(self, cover: Carrier, request: EmbedRequest | None, progress: Progress) -> Capacity:
        from stegacli.schemes.model.default_model import list_default_shapes
        from stegacli.schemes.model.weight_qim.capacity import get_attachment_capacity_bytes
        from stegacli.schemes.model.weight_qim.lattice import MAX_BITS_PER_WEIGHT

        shapes = (
            cover.model.shapes
            if isinstance(cover, ModelCarrier)
            else list_default_shapes(cover.video.metadata)
        )
        attachment_bytes = {
            precision: get_attachment_capacity_bytes(shapes, precision) for precision in MAX_BITS_PER_WEIGHT
        }
        return Capacity(attachment_bytes=attachment_bytes)

    def is_affected_by(self, request: EmbedRequest) -> bool:
        return request.model is not None

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        assert request.model is not None
        return create_loss_conflict(request.model.get_or_create_plan(request, existing).attachment_losses)

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        """Every model has this plan, since it also rounds changed weights to the model's precision."""
        if request.model is None:
            return None
        from stegacli.schemes.model.attachment_plan import WeightQimPlan

        request.model.get_or_create_plan(request, existing)
        return WeightQimPlan(self.name, request.model, request.keyring)
