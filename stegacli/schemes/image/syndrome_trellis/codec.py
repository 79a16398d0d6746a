"""The codec of --survive none: its capacity, its search and its erasure."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from secrets import token_bytes
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES
from stegacli.crypto.aead import AeadCipher
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Size
from stegacli.media.image.jpeg.jpeg_file import JpegFile
from stegacli.media.image.tagged_image import TaggedImage, read_image
from stegacli.schemes.image.codec import ImageCodec, MarkSearches
from stegacli.schemes.image.marks import Mark
from stegacli.schemes.image.syndrome_trellis import version1
from stegacli.schemes.image.syndrome_trellis.layout import (
    CoverElements,
    EncryptedMessage,
    JpegElements,
    MessageLayout,
    PixelElements,
)

if TYPE_CHECKING:
    from stegacli.perceptual.perturbation import PerceptualContext


class _ReferenceCover(NamedTuple):
    """A typical cover of the steganalysis benchmark."""

    usable_element_count: int  # textured samples, or non-zero AC coefficients
    secure_bit_count: int  # the payload that the detectors almost always miss in it


CODEC_NAME = "none"
CIPHER = AeadCipher("exact level 2", nonce_bytes=12)
OVERHEAD_BYTES = CIPHER.overhead_bytes + PAYLOAD_HEADER_BYTES
# Limits for a JPEG cover: the payload as a fraction of the file size, and the number of luma blocks.
MAX_FILE_FRACTION = 0.12
MIN_BLOCK_COUNT = 16
SECURE_GREY_REFERENCE = _ReferenceCover(40_000, 6500)
SECURE_COLOR_REFERENCE = _ReferenceCover(120_000, 2400)
SECURE_JPEG_REFERENCE = _ReferenceCover(14_000, 1400)
# A sample counts as textured if its embedding cost is below this.
MAX_TEXTURED_COST = 1.0


@dataclass(frozen=True)
class SyndromeTrellisMark(Mark):
    """A mark, with the format version and the cover elements that hold it."""

    version: int
    channel_count: int  # of the pixels that hold the mark, or 0 if JPEG coefficients hold it


class SyndromeTrellisCodec(ImageCodec):
    """Changes of ±1 to samples or JPEG coefficients, chosen by a syndrome-trellis code."""

    name = CODEC_NAME
    cipher = CIPHER
    survived_distortions = ()
    use_case = "exact copies only"

    def get_ciphertext_capacity(self, size: Size, channels: int) -> int:
        return version1.compute_ciphertext_capacity(math.prod(size) * channels)

    def create_searches(self, image: TaggedImage) -> MarkSearches:
        return MarkSearches(fast=_SyndromeTrellisExtractor(image).search_secrets)

    def erase_mark(
        self, image: TaggedImage, mark: Mark, get_context: Callable[[], "PerceptualContext"]
    ) -> TaggedImage:
        """Return `image` with `mark` overwritten by random bytes."""
        from stegacli.schemes.image.syndrome_trellis.embedder import embed_in_jpeg, embed_in_pixels

        assert isinstance(mark, SyndromeTrellisMark)
        noise = EncryptedMessage(mark.secret, token_bytes(len(mark.packed) + CIPHER.overhead_bytes))
        if image.jpeg and not mark.channel_count:
            erased_image = read_image(Input(Path("the cover"), embed_in_jpeg(image.jpeg, [noise]).encode()))
            return replace(image, color=erased_image.color, origin=erased_image.origin)

        marked_pixels = image.color[..., : mark.channel_count]
        if mark.version == 1:
            erased_pixels = version1.erase_payload(marked_pixels.ravel(), mark.secret)
        else:
            erased_pixels = embed_in_pixels(marked_pixels, [noise])
        # For a grey image that was saved as RGB, the changes to one channel broadcast to all three.
        changes = erased_pixels.reshape(marked_pixels.shape).astype(np.int16) - marked_pixels
        return replace(image, color=(image.color + changes).clip(0, 255).astype(np.uint8))


class _SyndromeTrellisExtractor:
    """Searches one image: its coefficients if it is a supported JPEG, and otherwise its pixels."""

    def __init__(self, image: TaggedImage) -> None:
        self._pixels = image.color
        # The coefficients are decoded now, because the search may run in another thread.
        self._jpeg = image.jpeg

    def search_secrets(self, secrets: Iterable[bytes]) -> SyndromeTrellisMark | None:
        for secret in secrets:
            mark = self._search_jpeg(self._jpeg, secret) if self._jpeg else self._search_pixels(secret)
            if mark:
                return mark
        return None

    def _search_jpeg(self, jpeg: JpegFile, secret: bytes) -> SyndromeTrellisMark | None:
        if packed := _extract_payload(JpegElements(jpeg.planes[0]), secret):
            return SyndromeTrellisMark(CODEC_NAME, secret, packed, version=2, channel_count=0)
        return None

    def _search_pixels(self, secret: bytes) -> SyndromeTrellisMark | None:
        for elements in self._pixel_elements:
            channel_count = elements.shape[2]
            if packed := _extract_payload(elements, secret):
                return SyndromeTrellisMark(CODEC_NAME, secret, packed, version=2, channel_count=channel_count)
            if packed := version1.extract_payload(np.asarray(elements.values, np.uint8), secret):
                return SyndromeTrellisMark(CODEC_NAME, secret, packed, version=1, channel_count=channel_count)
        return None

    @cached_property
    def _pixel_elements(self) -> list[PixelElements]:
        candidates = [PixelElements(self._pixels)]
        if self._pixels.shape[2] > 1:
            # A marked grey image may have been saved as RGB since.
            candidates.append(PixelElements(self._pixels[..., :1]))
        return candidates


def compute_jpeg_capacity(jpeg: JpegFile, file_bytes: int) -> int:
    """Return the payload capacity of `jpeg` in bytes.

    It is a fraction of `file_bytes`, limited to one bit per non-zero AC coefficient and to half a bit per
    coefficient.
    """
    coefficient_count = jpeg.planes[0].size
    if coefficient_count < 64 * MIN_BLOCK_COUNT:
        return 0
    capacity_bytes = min(
        int(MAX_FILE_FRACTION * file_bytes),
        _count_nonzero_ac_coefficients(jpeg) // 8 - OVERHEAD_BYTES,
        coefficient_count // 16,
    )
    return max(0, capacity_bytes)


def estimate_secure_capacity(cover: TaggedImage | JpegFile) -> int:
    """Return the payload size in bytes that the benchmark's detectors would almost always miss in `cover`.

    It is extrapolated from a reference cover: by the square root law upwards, and linearly downwards.
    """
    if isinstance(cover, JpegFile):
        usable_element_count = _count_nonzero_ac_coefficients(cover)
        reference = SECURE_JPEG_REFERENCE
    else:
        from stegacli.schemes.image.syndrome_trellis.costs import compute_pixel_costs

        usable_element_count = int((compute_pixel_costs(cover.color) < MAX_TEXTURED_COST).sum())
        reference = SECURE_GREY_REFERENCE if cover.color.shape[2] == 1 else SECURE_COLOR_REFERENCE
    size_ratio = usable_element_count / reference.usable_element_count
    secure_bit_count = int(reference.secure_bit_count * min(size_ratio, math.sqrt(size_ratio)))
    return max(0, secure_bit_count // 8 - OVERHEAD_BYTES)


def _count_nonzero_ac_coefficients(jpeg: JpegFile) -> int:
    luma_blocks = jpeg.planes[0]
    return int(np.count_nonzero(luma_blocks) - np.count_nonzero(luma_blocks[..., 0]))


def _extract_payload(elements: CoverElements, secret: bytes) -> bytes | None:
    ciphertext = MessageLayout(elements, secret).extract_ciphertext()
    return CIPHER.decrypt(secret, ciphertext) if ciphertext else None
