"""Embedding a receipt's pattern in an image, in the image's format and at about its file size."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from stegacli.coding.dct import encode_blocks
from stegacli.files.transaction import OutputTransaction
from stegacli.media.image.jpeg.jpeg_file import MAX_COEFFICIENT_MAGNITUDE, JpegFile
from stegacli.media.image.jpeg.scans import CoefficientBlocks
from stegacli.media.image.jpeg_tags import apply_cover_tags
from stegacli.media.image.tagged_image import ImageFormat, TaggedImage
from stegacli.metrics import convert_mse_to_psnr, convert_psnr_to_mse
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.fingerprint.issued_receipts import IssuedReceipts
from stegacli.schemes.fingerprint.pattern import scale_pattern
from stegacli.schemes.fingerprint.planes import Plane, downsample_plane, resize_plane
from stegacli.schemes.fingerprint.scheme_detectors import get_reference
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, ImageEmbedder
from stegacli.schemes.requests import EmbedRequest, SignatureRequest

TARGET_PSNR_DB = 50.0
ROUNDING_VARIANCE = 1 / 12  # that rounding to 8 bits adds; in a JPEG, both the cover's and the copy's do
LOSSY_QUALITIES = (20, 30, 35, 40, 45, 50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 98)
JPEG_PATTERN_GAINS = np.geomspace(0.3, 30, 256).tolist()
MAX_SAMPLED_BLOCKS = 20_000  # on which the gain is chosen


@dataclass
class ImageFingerprintPlan(EmbeddingPlan):
    cover: ImageCarrier
    request: EmbedRequest
    signature: SignatureRequest

    def create_embedder(self, copy_index: int) -> ImageEmbedder:
        return _ImageFingerprintEmbedder(self, copy_index)

    def add_outputs(self, transaction: OutputTransaction) -> None:
        self.receipts.add_outputs(transaction)

    @cached_property
    def receipts(self) -> IssuedReceipts:
        return IssuedReceipts.from_request(self.signature, get_reference(self.cover, self.request.progress))

    @cached_property
    def masking_luma(self) -> Plane:
        reference = get_reference(self.cover, self.request.progress)
        return downsample_plane(reference.get_luma(0), reference.band.size)

    @cached_property
    def jpeg(self) -> JpegFile | None:
        """The cover's coefficients, if the copies are written from those."""
        image = self.cover.image
        if self.request.keeps_source_format and image.jpeg:
            return apply_cover_tags(image, image.jpeg, self.cover.source)
        return None

    @cached_property
    def pixel_format(self) -> ImageFormat:
        """A lossy format gets the lowest quality whose file is at least as large as the cover's."""
        image_format = self.request.get_image_format()
        options = image_format.save_options
        if not self.request.keeps_source_format or "lossless" in options or "quality" not in options:
            return image_format
        formats = [
            replace(image_format, save_options=options | {"quality": quality}) for quality in LOSSY_QUALITIES
        ]
        index = bisect_left(
            formats[:-1],
            self.cover.source.get_size(),
            key=lambda candidate: len(self.cover.image.encode(candidate, lossless=False)),
        )
        return formats[index]


@dataclass
class _ImageFingerprintEmbedder(ImageEmbedder):
    plan: ImageFingerprintPlan
    copy_index: int
    psnr_db: float | None = None

    def embed_image(self, cover: ImageCarrier) -> Iterator[ImageCarrier]:
        plan = self.plan
        pattern = plan.receipts.create_pattern(self.copy_index).render_masked_plane(plan.masking_luma)
        if plan.jpeg:
            copy = cover.open_copy(_add_pattern_to_jpeg(plan.jpeg, pattern).encode())
            marked_image = copy.image
        else:
            # This is measured before encoding, since a lossy format's own error would hide the mark's.
            marked_image = _add_pattern_to_pixels(cover.image, pattern)
            copy = cover.open_copy(marked_image.encode(plan.pixel_format, lossless=False))
        squared_error = cv2.norm(marked_image.color, cover.image.color, cv2.NORM_L2SQR)
        self.psnr_db = convert_mse_to_psnr(squared_error / marked_image.color.size)
        del marked_image
        yield copy

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        return [
            self.plan.receipts.expect_pattern(
                self.copy_index, self.psnr_db, frame_count=1, has_signature=lambda: False
            )
        ]


def _add_pattern_to_pixels(image: TaggedImage, pattern: Plane) -> TaggedImage:
    rms_level = (convert_psnr_to_mse(TARGET_PSNR_DB) - 1.1 * ROUNDING_VARIANCE) ** 0.5
    change = scale_pattern(pattern, image.size, rms_level)
    levels = np.rint(change, out=change).astype(np.int8)
    color = cv2.add(image.color, cv2.merge([levels] * image.color.shape[2]), dtype=cv2.CV_8U)
    return replace(image, color=np.atleast_3d(color))


def _add_pattern_to_jpeg(jpeg: JpegFile, pattern: Plane) -> JpegFile:
    """Only luma changes, which in an RGB JPEG takes all three planes."""
    stored_pattern = resize_plane(np.ascontiguousarray(jpeg.undo_orientation(pattern)), jpeg.size)
    planes = list(jpeg.planes)
    for index in range(3 if jpeg.is_rgb else 1):
        planes[index] = _add_pattern_to_blocks(planes[index], jpeg.quantization_tables[index], stored_pattern)
    return replace(jpeg, planes=tuple(planes))


def _add_pattern_to_blocks(
    blocks: CoefficientBlocks, quantization_table: Plane, pattern: Plane
) -> CoefficientBlocks:
    """Quantization rounds much of `pattern` to zero, so it is amplified until the target power remains."""
    row_count, column_count, _ = blocks.shape
    pattern_blocks = (-(-pattern.shape[0] // 8), -(-pattern.shape[1] // 8))
    if (row_count, column_count) != pattern_blocks:  # the plane is subsampled
        pattern = resize_plane(pattern, (8 * column_count, 8 * row_count))
    changes = encode_blocks(pattern, quantization_table).reshape(-1, 64)
    sample = changes[:: 1 + len(changes) // MAX_SAMPLED_BLOCKS]
    target_power = convert_psnr_to_mse(TARGET_PSNR_DB) - 2 * ROUNDING_VARIANCE
    gain_index = bisect_left(
        JPEG_PATTERN_GAINS,
        target_power,
        key=lambda gain: np.square(np.rint(gain * sample) * quantization_table).mean(),
    )
    changes *= JPEG_PATTERN_GAINS[max(0, gain_index - 1)]
    marked = blocks + np.rint(changes, out=changes).astype(np.int16).reshape(row_count, column_count, 64)
    return marked.clip(-MAX_COEFFICIENT_MAGNITUDE, MAX_COEFFICIENT_MAGNITUDE, out=marked)
