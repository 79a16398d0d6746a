"""Choosing the frequency band and the error-correcting code for an image size and a payload."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from stegacli.coding import lattice
from stegacli.coding.convolutional import BitArray
from stegacli.media.image.image_io import Size, limit_size
from stegacli.schemes.image.dct_qim.band import BAND_RADII, FrequencyBand, list_log_aspects
from stegacli.schemes.image.dct_qim.ldpc_framing import (
    MAX_RMS_ERROR_BY_RATE,
    LdpcFrameFormat,
)

if TYPE_CHECKING:
    pass

# A mark in a larger image must survive downscaling to this long side, as messaging apps do.
MESSENGER_MAX_SIDE = 1280
# From this long side upwards, that downscaling is more severe than every other promised distortion.
LARGE_IMAGE_SIDE = 2400
MIN_TRANSMITTED_SIDE = 32

# Band cutoffs, as fractions of the Nyquist frequency at the transmitted size. A lower band is visible as
# blotches, and resizing attenuates a higher one.
MIN_BAND_CUTOFF = 0.16
CHAINED_BAND_CUTOFF = 0.29  # JPEG after a resize attenuates more than either distortion alone
DEFAULT_BAND_CUTOFF = 0.335
MAX_BAND_CUTOFF = 0.42

# Redundancy is the number of DCT coefficients per embedded value. The surplus lets the perturbation avoid
# the gaze point and smooth areas.
PREFERRED_REDUNDANCY = 6
SUFFICIENT_REDUNDANCY = 3
CAPACITY_REDUNDANCY = 1.6
MIN_REDUNDANCY = 1.1
# Clipped pixels accept little perturbation: this fraction of their area is treated as unusable.
CLIPPED_AREA_LOSS = 0.75

# Up to this ciphertext length the convolutional code of version 1 is better, because it needs no header.
MAX_CONVOLUTIONAL_BYTES = 72
CONVOLUTIONAL_MAX_RMS_ERROR = 0.15


@dataclass(frozen=True)
class BandAllocation:
    """The band to embed in, and the channel-coded bits to embed."""

    band: FrequencyBand
    bits: BitArray
    max_rms_error: float  # in quantization steps; the bits still decode at this error


class _AllocationOption(NamedTuple):
    band: FrequencyBand
    frame_format: LdpcFrameFormat | None  # None selects the convolutional code of version 1
    min_redundancy: float


def allocate_band(size: Size, ciphertext: bytes, is_chained: bool, clipped_fraction: float) -> BandAllocation:
    """Choose the band and the channel code for `ciphertext`, which must fit in a cover of `size`.

    The band is the highest that the distortions preserve, unless a lower one has ample redundancy.
    `is_chained` says that the mark must survive chains of distortions. `clipped_fraction` is the fraction
    of the cover's pixels that are nearly black or white.
    """
    for band, frame_format, min_redundancy in _iterate_options(
        size, len(ciphertext), is_chained, clipped_fraction
    ):
        if frame_format is None:
            if band.coefficient_count >= min_redundancy * lattice.count_lattice_values(len(ciphertext)):
                return BandAllocation(band, lattice.encode_message(ciphertext), CONVOLUTIONAL_MAX_RMS_ERROR)
        elif band.coefficient_count >= min_redundancy * frame_format.value_count:
            return BandAllocation(band, frame_format.encode_bits(ciphertext), frame_format.max_rms_error)
    raise ValueError(f"a ciphertext of {len(ciphertext)} bytes exceeds the capacity of {size[0]}×{size[1]}")


def get_transmitted_size(size: Size) -> Size:
    """Return the size of an image of `size` after a messaging app has downscaled it.

    A thin strip is assumed to be downscaled less, because no band would fit in it otherwise.
    """
    transmitted_size = limit_size(size, MESSENGER_MAX_SIDE)
    if list_usable_bands(size, transmitted_size):
        return transmitted_size
    return limit_size(size, math.ceil(MIN_TRANSMITTED_SIDE * max(size) / min(size)))


def _iterate_options(
    size: Size, ciphertext_bytes: int, is_chained: bool, clipped_fraction: float
) -> Iterator[_AllocationOption]:
    """Yield combinations of band and channel code in order of preference.

    A low code rate needs slightly less power, and a high rate leaves more redundancy.
    """
    transmitted_size = get_transmitted_size(size)
    bands = list_usable_bands(size, transmitted_size)
    max_cutoff = CHAINED_BAND_CUTOFF if is_chained else DEFAULT_BAND_CUTOFF
    robust_bands = [band for band in bands if band.get_cutoff(transmitted_size) <= max_cutoff] or bands[:1]

    # In order of increasing code rate.
    ldpc_formats: list[LdpcFrameFormat | None] = [
        LdpcFrameFormat.from_ciphertext_length(ciphertext_bytes, rate_twelfths)
        for rate_twelfths in MAX_RMS_ERROR_BY_RATE
    ]
    if ciphertext_bytes <= MAX_CONVOLUTIONAL_BYTES:
        preferred_format = None
        compact_formats: list[LdpcFrameFormat | None] = [None]
        fallback_formats = [None, *ldpc_formats[1:]]
    else:
        preferred_format = ldpc_formats[0]
        compact_formats = ldpc_formats[1:3] if is_chained else ldpc_formats[1:2]
        fallback_formats = [*ldpc_formats[1:], None]

    for band in robust_bands:
        if band.get_cutoff(transmitted_size) >= MIN_BAND_CUTOFF:
            yield _AllocationOption(band, preferred_format, PREFERRED_REDUNDANCY)
    yield _AllocationOption(robust_bands[-1], preferred_format, SUFFICIENT_REDUNDANCY)

    min_redundancy = MIN_REDUNDANCY / (1 - CLIPPED_AREA_LOSS * clipped_fraction)
    for band in bands[len(robust_bands) - 1 :]:
        for frame_format in compact_formats:
            yield _AllocationOption(band, frame_format, min_redundancy)

    for frame_format in fallback_formats:
        yield _AllocationOption(bands[-1], frame_format, 1)


def list_usable_bands(size: Size, transmitted_size: Size) -> list[FrequencyBand]:
    """Return the bands of a cover of `size` that survive at `transmitted_size`, by increasing radius."""
    log_aspect = list_log_aspects(size)[0]
    bands = (FrequencyBand(radius, log_aspect) for radius in BAND_RADII)
    return [band for band in bands if band.get_cutoff(transmitted_size) <= MAX_BAND_CUTOFF]
