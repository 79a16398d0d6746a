"""Checks of whether an image is the original of a hidden image.

They use digests or the largest local residual, as a mean over all pixels would miss one changed digit.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterator

import numpy as np

from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size, get_image_size, read_srgb_pixels, resize_pixels
from stegacli.media.image.in_memory import load_pixel_pair
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.decoder import HiddenImageMetadata

DIGEST_BYTES = 15
# An extracted image lacks fine detail, especially in color, so the residual is blurred before it is tested.
LUMA_BLUR_SIGMA = 1.2
COLOR_BLUR_SIGMA = 3.0
# No blurred residual may exceed this many levels plus this multiple of the median residual.
RESIDUAL_TOLERANCE_LEVELS = 12
RESIDUAL_TOLERANCE_MEDIANS = 10


def compute_image_digests(original: Input) -> Iterator[str]:
    """Yield the digest of the file `original`, then the digest of its pixels.

    The file digest matches even if two JPEG decoders round differently. The pixel digest matches after a
    lossless conversion to another format.
    """
    file_hash = hashlib.sha256(b"%s %r" % (original.compute_digest(), original.page_index))
    yield _encode_digest(file_hash.digest())

    pixels = read_srgb_pixels(original)
    pixel_hash = hashlib.sha256(repr(pixels.shape).encode())
    pixel_hash.update(pixels.data)
    yield _encode_digest(pixel_hash.digest())


def _encode_digest(digest: bytes) -> str:
    return b64encode(digest[:DIGEST_BYTES]).decode()


def build_hidden_image_metadata(
    named_images: list[NamedImage], sizes: list[Size]
) -> tuple[HiddenImageMetadata, ...]:
    """Return the decoder header entries of `named_images`, which are embedded at `sizes`."""
    return tuple(
        HiddenImageMetadata(name=image.name, size=size, digests=tuple(compute_image_digests(image.source)))
        for image, size in zip(named_images, sizes, strict=True)
    )


def read_comparison_pair(original: Input, revealed: Pixels) -> tuple[Pixels, Pixels]:
    """Return the pixels of `original`, and `revealed` at that size, so that metrics include downscaling."""
    original_pixels = read_srgb_pixels(original)
    return load_pixel_pair(original_pixels, resize_pixels(revealed, get_image_size(original_pixels)))


def is_original_image(metadata: HiddenImageMetadata, candidate: Input, revealed: Pixels) -> bool:
    """Return whether `candidate` is the image that was hidden. `revealed` is used if there are no digests."""
    if metadata.digests:
        return any(digest in metadata.digests for digest in compute_image_digests(candidate))
    resized_candidate, revealed = load_pixel_pair(
        read_srgb_pixels(candidate, get_image_size(revealed)), revealed
    )
    return all(
        residuals.max() <= RESIDUAL_TOLERANCE_LEVELS + RESIDUAL_TOLERANCE_MEDIANS * np.median(residuals)
        for residuals in _compute_blurred_residuals(resized_candidate, revealed)
    )


def _compute_blurred_residuals(expected: Pixels, actual: Pixels) -> Iterator[np.ndarray]:
    """Yield the magnitude of the blurred difference: first in luma, then in each channel."""
    from scipy import ndimage  # It is slow to import, and only version 1 decoders need it.

    difference = expected.astype(np.float32) - actual
    yield np.abs(ndimage.gaussian_filter(difference[..., :3].mean(2), LUMA_BLUR_SIGMA))
    for channel in difference.transpose(2, 0, 1):
        yield np.abs(ndimage.gaussian_filter(channel, COLOR_BLUR_SIGMA))
