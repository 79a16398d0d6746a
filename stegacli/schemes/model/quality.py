"""Measuring the images that were read back from a new model."""

from dataclasses import dataclass

from stegacli.errors import ReadBackError, format_name_list
from stegacli.media.image.image_io import Pixels
from stegacli.metrics import psnr
from stegacli.progress import Progress
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.decoder import MIN_MATCH_PSNR_DB
from stegacli.schemes.model.embedder import HiddenImageEmbedder, HiddenImageEmbedding
from stegacli.schemes.model.image_matching import read_comparison_pair
from stegacli.schemes.model.losses import create_read_back_error

TRAIN_LONGER_HINT = "Train for longer, or use another video or precision."


@dataclass(frozen=True)
class EmbeddedPicture:
    name: str  # as reveal writes it
    width: int
    height: int
    shrunk: bool
    psnr: float  # against the original, at its size


@dataclass(frozen=True)
class MeasuredImage:
    result: EmbeddedPicture
    channel_psnr_db: float  # against the image as it was hidden, after any downscaling


def measure_images(
    revealed: list[Pixels], names: list[str], originals: list[NamedImage], embedder: HiddenImageEmbedder
) -> list[MeasuredImage]:
    """The arguments describe the new images, in one order."""
    measured = []
    for index, planned in enumerate(embedder.payload_summary.pictures):
        is_shrunk = planned.size != planned.original_size
        channel_psnr_db = psnr(revealed[index], embedder.images[index])
        psnr_db = channel_psnr_db
        if is_shrunk:
            psnr_db = psnr(*read_comparison_pair(originals[index].source, revealed[index]))
        result = EmbeddedPicture(names[index], *planned.size, is_shrunk, psnr_db)
        measured.append(MeasuredImage(result, channel_psnr_db))
    return measured


def find_quality_error(
    measured: list[MeasuredImage], embedding: HiddenImageEmbedding
) -> ReadBackError | None:
    """Return why the model must not be written, if an image is below the PSNR that `embedding` requires."""
    failed_names = [
        image.result.name
        for image, min_psnr_db in zip(measured, embedding.min_psnrs_db, strict=True)
        if image.channel_psnr_db < min_psnr_db
    ]
    if failed_names:
        return create_read_back_error(format_name_list(failed_names), TRAIN_LONGER_HINT)
    if embedding.failure_reason:
        return ReadBackError(
            f"{embedding.failure_reason}, so nothing was written",
            "Use the default --mask, or train for longer.",
        )
    return None


def report_poor_images(images: list[EmbeddedPicture], progress: Progress) -> None:
    poor_images = [image for image in images if image.psnr < MIN_MATCH_PSNR_DB]
    if not poor_images:
        return
    is_shrunk = any(image.shrunk for image in poor_images)
    remedy = "Hide fewer, or use a longer or larger video." if is_shrunk else "Train for longer."
    progress.note(
        f"PSNR is under {MIN_MATCH_PSNR_DB} dB for {len(poor_images):,} of the hidden images. {remedy}"
    )
