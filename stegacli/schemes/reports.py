"""What was measured while a copy was written and read back. Commands build their results from these."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stegacli.schemes.attachments.media_compression import HiddenFile
    from stegacli.schemes.model.embedder import HiddenImageEmbedding
    from stegacli.schemes.model.quality import MeasuredImage


class Report:
    @property
    def is_weak(self) -> bool:
        """Whether the copy should be written again with a higher quality, if the driver has one left."""
        return False


@dataclass(frozen=True)
class FilesReport(Report):
    names: list[str]
    hidden_files: "list[HiddenFile]"  # those that were given as images or videos
    payload_bytes: int  # with their names, after compression
    psnr_db: float | None = None


@dataclass(frozen=True)
class SignatureReport(Report):
    text: str


@dataclass(frozen=True)
class ReceiptReport(Report):
    receipt_id: str
    score: float
    psnr_db: float | None  # before any lossy encoding
    frame_count: int
    weakness: str  # why edited copies may not be traced, if there is a reason

    @property
    def is_weak(self) -> bool:
        return not self.score


@dataclass(frozen=True)
class ErasureReport(Report):
    mse: float  # of the change that erased an existing mark, in 8-bit levels


@dataclass(frozen=True)
class HiddenImagesReport(Report):
    kept_count: int  # of the cover's images
    images: "list[MeasuredImage]"  # the new ones
    embedding: "HiddenImageEmbedding | None"
