"""The conflict with files that a cover carries already, and their erasure under --discard."""

from dataclasses import dataclass
from typing import cast

from stegacli.crypto.keyring import Keyring
from stegacli.errors import ReadBackError
from stegacli.schemes.carriers import Carrier, VideoCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.protocols import Conflict, Expectation
from stegacli.schemes.reports import ErasureReport
from stegacli.schemes.requests import DetectionContext, EmbedRequest
from stegacli.schemes.video.data_qim.erasure import ErasedVideo
from stegacli.schemes.video.data_qim.layout import KeyedDither
from stegacli.schemes.video.data_qim.synchronization import SynchronizationResult


def create_erasure_conflict(cover: Carrier, request: EmbedRequest, detection: Detection) -> Conflict:
    eraser = _MarkEraser(detection.scheme, cast(SynchronizationResult, detection.state), request)
    return Conflict(
        reasons=["carries hidden files, which the new video would lose"],
        hint="Start from the original, or add --discard to allow that.",
        notes=[f"Erasing the files that {cover.source} carries. That adds noise, which the original lacks."],
        erase=eraser.erase_mark,
        list_expectations=eraser.list_expectations,
    )


@dataclass
class _MarkEraser:
    scheme_name: str
    mark: SynchronizationResult
    request: EmbedRequest
    erased_video: ErasedVideo | None = None

    def erase_mark(self, cover: Carrier) -> Carrier:
        self.erased_video = ErasedVideo(cover.video, self.mark)
        return VideoCarrier(self.erased_video)

    def list_expectations(self) -> list[Expectation]:
        context = DetectionContext(Keyring.from_keys([self.mark.dither.key]), extract_payload=False)
        return [Expectation(self.scheme_name, context, self._check_erased)]

    def _check_erased(self, detections: list[Detection]) -> ErasureReport:
        assert self.erased_video is not None
        if detections and not self._is_replaced():
            raise ReadBackError(
                f"{self.erased_video.source}: its earlier files could not be erased, so nothing was written",
                "Start from the original.",
            )
        return ErasureReport(self.erased_video.mean_mse)

    def _is_replaced(self) -> bool:
        """A new mark with the same key and level cannot be told from the erased one, and has replaced it."""
        request = self.request
        if request.files is None or request.level != self.mark.grid.level:
            return False
        key = request.keyring.get_or_create_payload_key(request.progress)
        return KeyedDither(key).secret == self.mark.dither.secret
