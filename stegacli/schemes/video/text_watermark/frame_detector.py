"""`SignatureDetector` as a frame detector of the pipeline."""

from stegacli.crypto.keys import Key
from stegacli.media.video.video import TimedFrame
from stegacli.schemes.carriers import Carrier, ModelCarrier
from stegacli.schemes.detections import Detection, SignatureDetection, select_detections
from stegacli.schemes.protocols import FrameDetector
from stegacli.schemes.requests import DetectionContext
from stegacli.schemes.video.text_watermark.code import is_signature_key
from stegacli.schemes.video.text_watermark.detector import SignatureDetector


def create_frame_detectors(
    scheme_name: str, carrier: Carrier, context: DetectionContext
) -> list[FrameDetector]:
    keys = [key for key in context.keyring.decryption_keys if is_signature_key(key)]
    if not keys:
        return []
    # One shading layer covers all frames of a model, so a conflict check has seen it after its first text.
    is_uniform = (
        isinstance(carrier, ModelCarrier) and carrier.model.has_shading and not context.extract_payload
    )
    time_base = float(carrier.video.probe_playback().time_base)
    detector = _SignatureFrameDetector(scheme_name, keys, time_base, is_uniform or not context.is_exhaustive)
    detector.frame_range = context.frame_range
    return [detector]


def list_signatures(detections: list[Detection]) -> list[tuple[str, Key | None]]:
    return [
        (detection.text, detection.key) for detection in select_detections(detections, SignatureDetection)
    ]


class _SignatureFrameDetector(FrameDetector):
    def __init__(self, scheme_name: str, keys: list[Key], time_base: float, stop_at_first: bool) -> None:
        self._scheme_name = scheme_name
        self._detectors = [SignatureDetector(key) for key in keys]
        self._time_base = time_base
        self._stop_at_first = stop_at_first

    def process_frame(self, frame: TimedFrame, frame_index: int) -> None:
        for detector in self._detectors:
            detector.process_frame(frame.frame, frame.start * self._time_base, frame.end * self._time_base)
        self.is_finished = self._stop_at_first and any(detector.texts for detector in self._detectors)

    def get_detections(self) -> list[Detection]:
        detections: list[Detection] = []
        for detector in self._detectors:
            spans = detector.finalize_spans()
            for text in detector.texts:
                text_spans = [span for span in spans if span.text == text]
                detections.append(
                    SignatureDetection(
                        scheme=self._scheme_name, key=detector.key, text=text, spans=text_spans
                    )
                )
        return detections
