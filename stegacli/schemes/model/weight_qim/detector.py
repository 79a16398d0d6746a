"""Finding a model's attachments, with keys or with a decoder's secret."""

from dataclasses import dataclass, replace
from typing import cast

from stegacli.errors import NothingFoundError
from stegacli.schemes.attachments.detection import open_files
from stegacli.schemes.carriers import Carrier, ModelCarrier
from stegacli.schemes.detections import Detection, FilesDetection, Status
from stegacli.schemes.model.weight_qim.attachments import extract_attachments
from stegacli.schemes.model.weight_qim.lattice import DamagedAttachmentsError
from stegacli.schemes.protocols import Detector
from stegacli.schemes.requests import DetectionContext

CHANGED_MODEL_HINT = (
    "Any change to a model erases them. Copy it again, or move away a decoder of another model."
)


@dataclass(frozen=True, eq=False)
class WeightQimDetector(Detector):
    scheme_name: str
    context: DetectionContext

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        context = self.context
        decoder_secret = context.decoder.attachment_secret if context.decoder else None
        try:
            stored = extract_attachments(
                cast(ModelCarrier, carrier).model, context.keyring.search_keys, decoder_secret
            )
        except DamagedAttachmentsError:
            return [self._describe_failure(Status.DAMAGED, f"{carrier.source}: its attachments are damaged")]
        detections: list[Detection] = []
        if stored:
            detection = open_files(self.scheme_name, stored, context)
            if detection.status is Status.EXTRACTED or not context.extract_payload:
                return [detection]
            if stored.secret == decoder_secret:
                return [replace(detection, status=Status.EXTRACTED)]
            detections.append(detection)
        if decoder_secret and context.decoder_file:
            message = (
                f"{carrier.source}: lacks the attachments of {context.decoder_file.source}: "
                "its weights have changed, or it is another model"
            )
            detections.append(self._describe_failure(Status.ABSENT, message))
        return detections

    def _describe_failure(self, status: Status, message: str) -> FilesDetection:
        return FilesDetection(
            scheme=self.scheme_name, status=status, error=NothingFoundError(message, CHANGED_MODEL_HINT)
        )
