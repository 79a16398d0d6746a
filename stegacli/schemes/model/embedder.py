"""The interface of the schemes that embed hidden images in a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.progress import EmbeddingLoad
from stegacli.schemes.model.decoder import HiddenImageExtractor
from stegacli.schemes.model.overlay import SegmentOverlay

# Modifies one segment in place. The range holds the indices of the segment's frames in the model.
SegmentTuner = Callable[[SegmentOverlay, range, TrainingJob], None]
# Applies the tuner to every segment that carries hidden images, writes the model, and returns its file.
ModelSaver = Callable[[SegmentTuner], Input]


@dataclass(frozen=True)
class HiddenImageEmbedding:
    """The result of `HiddenImageEmbedder.embed_images`."""

    extractor: HiddenImageExtractor
    # The PSNR that each image must reach when it is read back.
    min_psnrs_db: list[float]
    # The PSNR of the extractor's output on frames that carry no hidden images.
    unpaired_psnr_db: float | None = None
    failure_reason: str = ""


class HiddenImageEmbedder(Protocol):
    """Embeds images in a model.

    The constructor plans the layout and adds its stages to the job's time budget. The model need not be
    fitted until `embed_images` is called.
    """

    # The images as they are embedded, which may be downscaled.
    images: list[Pixels]
    payload_summary: EmbeddingLoad
    # The number of leading frames that the embedder modifies. It always covers whole segments.
    frame_count: int

    def embed_images(self, job: TrainingJob, save_model: ModelSaver) -> HiddenImageEmbedding:
        """Train the embedding, and write the modified model with one call of `save_model`."""
