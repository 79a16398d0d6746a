"""The geometry and capacity of the level `crop`, and the search for its marks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from stegacli.coding import convolutional
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES
from stegacli.crypto.aead import AeadCipher
from stegacli.media.image.image_io import Size, limit_size
from stegacli.media.image.resampling import downsample_plane
from stegacli.media.image.tagged_image import Region, TaggedImage
from stegacli.schemes.image.marks import Mark
from stegacli.schemes.image.spread_spectrum.canvas import CANVAS_SIDE, MAX_FREQUENCY, KeyedCanvas
from stegacli.schemes.image.spread_spectrum.pages import is_text_page, suppress_ink

if TYPE_CHECKING:
    from stegacli.schemes.image.spread_spectrum.synchronization import CanvasTransform

CODEC_NAME = "crop"
CIPHER = AeadCipher("crop level 1")
MAX_PAYLOAD_BYTES = 32
MIN_CIPHERTEXT_BYTES = CIPHER.overhead_bytes + PAYLOAD_HEADER_BYTES + 1
MAX_CIPHERTEXT_BYTES = CIPHER.overhead_bytes + PAYLOAD_HEADER_BYTES + MAX_PAYLOAD_BYTES
PIXELS_PER_BYTE = 7000

# A larger cover is marked at this resolution, which messaging apps do not downscale.
WORKING_PIXEL_COUNT = 800_000
MIN_COVER_SIDE = 256
# A more elongated tile would not hold MAX_PAYLOAD_BYTES.
MAX_TILE_ASPECT_RATIO = 4.5

# A view is the searched image, downscaled by a power of two.
VIEW_OCTAVE_COUNT = 8
MAX_VIEW_PIXEL_COUNT = 4_200_000
MIN_VIEW_LONG_SIDE = 300
MIN_VIEW_SHORT_SIDE = MIN_COVER_SIDE // 4
# The ciphertext length is not stored, so the search decodes this many of the likeliest lengths.
LENGTH_CANDIDATE_COUNT = 3


@dataclass(frozen=True)
class SpreadSpectrumMark(Mark):
    """A mark, with the view in which it was found."""

    region: Region  # of the searched image
    downscale_factor: int  # from `region` to `luma`
    luma: FloatArray
    transform: "CanvasTransform"  # from `luma` to the canvas
    is_on_paper: bool  # whether it was extracted with the ink suppressed


def get_working_size(size: Size) -> Size:
    """Return the size at which a tile of `size` is marked."""
    long_side = int(max(size) * math.sqrt(WORKING_PIXEL_COUNT / math.prod(size)))
    return limit_size(size, min(CANVAS_SIDE, long_side))


def split_into_tiles(size: Size) -> list[Region]:
    """Return the regions of a cover of `size` that are marked separately. Only a long cover has several.

    Each full tile spans the canvas, so the pilots are continuous across tile boundaries.
    """
    long_side = max(size)
    min_tile_count = math.ceil(long_side / min(size) / MAX_TILE_ASPECT_RATIO)
    tile_length = max(long_side / min_tile_count, CANVAS_SIDE)
    tile_count = math.ceil(long_side / tile_length - 1e-6)
    boundaries = [min(round(index * tile_length), long_side) for index in range(tile_count + 1)]
    return _slice_long_axis(size, pairwise(boundaries))


def compute_ciphertext_capacity(size: Size) -> int:
    """Return the capacity of a cover of `size`, in bytes of ciphertext."""
    if min(size) < MIN_COVER_SIDE:
        return 0
    first_tile = split_into_tiles(size)[0]
    tile_length = max(axis_slice.stop or 0 for axis_slice in first_tile)
    working_size = get_working_size((min(size), tile_length))
    return min(MAX_CIPHERTEXT_BYTES, math.prod(working_size) // PIXELS_PER_BYTE)


def extract_whitened_chips(plane: FloatArray, luma: FloatArray, canvas: KeyedCanvas) -> FloatArray:
    """Return the chips of `plane`, which is `luma` itself or `luma` with its ink suppressed.

    Both must be aligned with the canvas.
    """
    from stegacli.schemes.image.spread_spectrum.whitening import whiten_luma

    return canvas.extract_chips(whiten_luma(plane, MAX_FREQUENCY), canvas.compute_polarities(luma))


def search_image(image: TaggedImage, secrets: Iterable[bytes]) -> SpreadSpectrumMark | None:
    for region in _list_search_windows(image.size):
        region_luma = image.get_luma()[region]
        for downscale_factor in _list_downscale_factors(region_luma.shape):
            luma = downsample_plane(region_luma, downscale_factor)
            for is_on_paper in (False, True) if is_text_page(luma) else (False,):
                for secret, packed, transform in _extract_payloads(luma, is_on_paper, secrets):
                    return SpreadSpectrumMark(
                        CODEC_NAME, secret, packed, region, downscale_factor, luma, transform, is_on_paper
                    )
    return None


def _extract_payloads(
    luma: FloatArray, is_on_paper: bool, secrets: Iterable[bytes]
) -> Iterator[tuple[bytes, bytes, "CanvasTransform"]]:
    """Yield the secret, the packed payload and the transform of each mark in the view `luma`."""
    # This imports scipy, which is slow to import and which no other search needs.
    from stegacli.schemes.image.spread_spectrum.synchronization import PilotSynchronizer

    plane = suppress_ink(luma) if is_on_paper else luma
    synchronizer = PilotSynchronizer(plane)
    for secret in secrets:
        canvas = KeyedCanvas(secret)
        for transform in synchronizer.find_transforms(canvas):
            aligned_luma = transform.warp_to_canvas(luma)
            aligned_plane = transform.warp_to_canvas(plane) if is_on_paper else aligned_luma
            chips = extract_whitened_chips(aligned_plane, aligned_luma, canvas)
            packed = _decode_chips(chips, canvas, secret)
            if packed is not None:
                yield secret, packed, transform


def _decode_chips(chips: FloatArray, canvas: KeyedCanvas, secret: bytes) -> bytes | None:
    """Return the decrypted payload in `chips`, or None if no candidate authenticates."""
    candidates = [
        canvas.despread_chips(chips, convolutional.count_coded_bits(8 * ciphertext_bytes))
        for ciphertext_bytes in range(MIN_CIPHERTEXT_BYTES, MAX_CIPHERTEXT_BYTES + 1)
    ]
    # The chips of a bit add coherently only at the correct length, which therefore has the most energy.
    candidates.sort(key=lambda soft_bits: -float(soft_bits @ soft_bits))
    for soft_bits in candidates[:LENGTH_CANDIDATE_COUNT]:
        for signed_bits in (soft_bits, -soft_bits):
            ciphertext = np.packbits(convolutional.decode_bits(signed_bits)).tobytes()
            packed = CIPHER.decrypt(secret, ciphertext)
            if packed is not None:
                return packed
    return None


def _list_search_windows(size: Size) -> list[Region]:
    """Return half-overlapping windows along a very long image, each of which contains a whole tile."""
    stride = max(round(MAX_TILE_ASPECT_RATIO * min(size)), CANVAS_SIDE)
    starts = range(0, max(1, max(size) - stride), stride)
    return _slice_long_axis(size, ((start, start + 2 * stride) for start in starts))


def _slice_long_axis(size: Size, intervals: Iterable[tuple[int, int]]) -> list[Region]:
    width, height = size
    if width > height:
        return [np.s_[:, start:stop] for start, stop in intervals]
    return [np.s_[start:stop, :] for start, stop in intervals]


def _list_downscale_factors(shape: tuple[int, ...]) -> list[int]:
    """Return the factors of the views of a plane of `shape`, those nearest the working size first."""
    height, width = shape
    distance_by_factor = {}
    for octave in range(VIEW_OCTAVE_COUNT):
        factor = 2**octave
        view_size = math.ceil(width / factor), math.ceil(height / factor)
        pixel_count = math.prod(view_size)
        is_too_small = max(shape) < MIN_VIEW_LONG_SIDE * factor or min(view_size) < MIN_VIEW_SHORT_SIDE
        if not is_too_small and pixel_count <= MAX_VIEW_PIXEL_COUNT:
            distance_by_factor[factor] = abs(math.log(pixel_count / WORKING_PIXEL_COUNT * 1.5))
    return sorted(distance_by_factor, key=lambda factor: distance_by_factor[factor])
