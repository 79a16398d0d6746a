"""Finding files in an ordinary video: synchronization on the shared pass, and then extraction."""

from stegacli.errors import NothingFoundError
from stegacli.media.video.video import TimedFrame, Video
from stegacli.schemes.attachments.detection import open_files
from stegacli.schemes.detections import Detection, FilesDetection, Status
from stegacli.schemes.protocols import FrameDetector
from stegacli.schemes.requests import DetectionContext
from stegacli.schemes.video.data_qim.extractor import extract_files
from stegacli.schemes.video.data_qim.synchronization import MarkSynchronizer


class DataQimDetector(FrameDetector):
    def __init__(self, scheme_name: str, level: str, video: Video, context: DetectionContext) -> None:
        self.synchronizer = MarkSynchronizer(video, context.keyring.search_keys, level)
        self._scheme_name = scheme_name
        self._video = video
        self._context = context

    def needs_frame(self, frame_index: int) -> bool:
        return self.synchronizer.needs_frame(frame_index)

    def process_frame(self, frame: TimedFrame, frame_index: int) -> None:
        self.synchronizer.process_frame(frame.frame, frame_index)
        self.is_finished = self.synchronizer.result is not None

    def get_detections(self) -> list[Detection]:
        synchronization = self.synchronizer.finish_search()
        if synchronization is None:
            return []
        key = synchronization.dither.key
        if not self._context.extract_payload:
            return [
                FilesDetection(
                    scheme=self._scheme_name, status=Status.PRESENT, key=key, state=synchronization
                )
            ]
        try:
            stored = extract_files(self._video, synchronization, self._context.progress)
        except NothingFoundError as error:
            return [FilesDetection(scheme=self._scheme_name, status=Status.DAMAGED, key=key, error=error)]
        return [open_files(self._scheme_name, stored, self._context)]
