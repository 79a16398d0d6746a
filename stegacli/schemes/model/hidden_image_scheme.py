"""Images in a model's frames, as a scheme. The two methods differ only in their embedder and extractor."""

from collections.abc import Sequence

from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, CarrierType, ModelCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.model.losses import create_loss_conflict
from stegacli.schemes.protocols import Capacity, Conflict, Detector, EmbeddingPlan, FrameDetector, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest


class HiddenImageScheme(Scheme):
    carrier_types = frozenset(CarrierType)  # a rendering, and any one of its frames, holds images too

    def __init__(self, name: str, uses_unet: bool) -> None:
        self.name = name
        self.uses_unet = uses_unet

    def create_detectors(
        self, carrier: Carrier, context: DetectionContext
    ) -> Sequence[Detector | FrameDetector]:
        decoder = context.decoder
        if decoder is None:
            return []
        extractors = [
            extractor for extractor in decoder.extractors if bool(extractor.part.unet) == self.uses_unet
        ]
        if not extractors:
            return []
        from stegacli.schemes.model.hidden_image_detectors import HiddenImageDetector, PairingDetector

        if not context.extract_payload:
            return [PairingDetector(self.name, decoder, extractors)]
        return [HiddenImageDetector(self.name, carrier, decoder, extractors, context.frame_range)]

    def estimate_capacity(
        self, cover: Carrier, request: EmbedRequest | None, progress: Progress
    ) -> Capacity | None:
        if self.uses_unet or cover.type is CarrierType.IMAGE:
            return None
        from stegacli.schemes.model.default_model import list_default_segment_ends
        from stegacli.schemes.model.layout import DetailCapacity

        size = cover.video.metadata.size
        if isinstance(cover, ModelCarrier):
            segment_ends = [frame_range.stop for frame_range in cover.model.segment_ranges]
            capacity = DetailCapacity.from_segments(size, segment_ends, cover.model.detail_depth)
        else:
            capacity = DetailCapacity.from_segments(size, list_default_segment_ends(cover.video.metadata))
        return Capacity(image_pixels=capacity.max_pixels)

    def is_affected_by(self, request: EmbedRequest) -> bool:
        return request.model is not None

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        # The detail layer is solved again after any change, so only a U-Net's images can be lost.
        if request.model is None or not self.uses_unet:
            return None
        return create_loss_conflict(request.model.get_or_create_plan(request, existing).image_losses)

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        session = request.model
        if session is None:
            return None
        from stegacli.schemes.model.hidden_image_plan import HiddenImagePlan

        extractors = session.get_or_create_plan(request, existing).kept.extractors
        kept_extractors = [
            extractor for extractor in extractors if bool(extractor.part.unet) == self.uses_unet
        ]
        # The preset chooses the method, and only the U-Net's fine-tunes the network.
        has_new_images = bool(session.inputs.images) and session.preset.is_fine_tuning == self.uses_unet
        if has_new_images:
            session.image_embedder = session.preset.create_embedder(
                session.model, session.inputs.images, session.job, session.throughput
            )
        if not has_new_images and not kept_extractors:
            return None
        return HiddenImagePlan(self.name, session, kept_extractors, has_new_images)
