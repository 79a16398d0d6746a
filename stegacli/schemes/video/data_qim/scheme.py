"""Files in an ordinary video, as one scheme for each level."""

from collections.abc import Sequence
from functools import partial

from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, CarrierType
from stegacli.schemes.detections import Detection, FilesDetection, Status, select_detections
from stegacli.schemes.protocols import Capacity, Conflict, EmbeddingPlan, FrameDetector, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest

# The search of a longer cover is slow, so too large a payload is refused before it. For a shorter one, an
# existing mark is named first, since no other payload or level would avoid that error.
MIN_LONG_COVER_FRAMES = 600


class DataQimScheme(Scheme):
    carrier_types = frozenset({CarrierType.VIDEO})
    level: str

    def __init__(self, level: str) -> None:
        self.name = f"data_qim_{level}"
        self.level = level

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[FrameDetector]:
        if carrier.video.metadata.frame_count == 1:
            return []
        from stegacli.schemes.video.data_qim.frame_detector import DataQimDetector

        detector = DataQimDetector(self.name, self.level, carrier.video, context)
        return [detector] if detector.synchronizer.has_hypotheses else []

    def estimate_capacity(self, cover: Carrier, request: EmbedRequest | None, progress: Progress) -> Capacity:
        from stegacli.schemes.video.data_qim.plan import get_planner

        return Capacity(payload_bytes=get_planner(cover, self.level, progress).capacity_bytes)

    def check_cover(self, cover: Carrier, request: EmbedRequest) -> None:
        if cover.video.metadata.frame_count >= MIN_LONG_COVER_FRAMES:
            self.plan_embedding(cover, request, ())  # it is cached, and does not depend on existing marks

    def is_affected_by(self, request: EmbedRequest) -> bool:
        """New files overwrite either level. `upload` survives a signature and its re-encode."""
        if request.output_type is not CarrierType.VIDEO:
            return False
        return request.files is not None or self.level == "none"

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        for detection in select_detections(existing, FilesDetection, Status.PRESENT):
            if detection.scheme == self.name:
                from stegacli.schemes.video.data_qim.conflict import create_erasure_conflict

                return create_erasure_conflict(cover, request, detection)
        return None

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        if request.files is None or request.level != self.level:
            return None
        from stegacli.schemes.video.data_qim.plan import plan_files

        create_plan = partial(plan_files, self.name, self.level, cover, request, request.files)
        return cover.load_or_compute("plan for files", create_plan)
