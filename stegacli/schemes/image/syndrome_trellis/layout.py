"""Format version 2: which cover elements carry a message. Existing marked images depend on all of it.

A short header stores the length. The body follows in passes over disjoint subsets of the elements, so the
changes of a later pass can be synchronized with those of an earlier one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.ternary_stc import (
    TernarySyndromeTrellisCode,
    TritArray,
    convert_bytes_to_trits,
    convert_trits_to_bytes,
    count_trits,
)
from stegacli.crypto.stream import KeyedStream

IndexArray = NDArray[np.intp]

# From its lowest bit, the header has the length, one bit for `is_narrow`, and zeros. It is XORed with a
# keyed pad.
HEADER_BYTES = 7
LENGTH_BITS = 28
# A width is the number of cover elements per trit.
HEADER_WIDTH = 64
NARROW_WIDTH = 16
MAX_WIDTH = 480
# A body uses at most MAX_BODY_VALUE_COUNT elements, unless its width would then fall below MIN_WIDTH.
MAX_BODY_VALUE_COUNT = 1 << 24
MIN_WIDTH = 12


class EncryptedMessage(NamedTuple):
    secret: bytes
    ciphertext: bytes
    is_narrow: bool = False  # A narrow message leaves most of the cover elements to other messages.


class CoverElements(ABC):
    """The integers that embedding may change, split into `pass_count` disjoint sets of `pass_size`."""

    values: NDArray[np.integer]  # one-dimensional
    pass_count: int
    pass_size: int

    @abstractmethod
    def get_indexes(self, pass_index: int, offsets: IndexArray) -> IndexArray:
        """Return the indexes into `values` of the elements at `offsets` within a pass."""


class PixelElements(CoverElements):
    """Samples of pixels. A pass has one sample per channel of each 2×2 block, so no two are neighbors."""

    pass_count = 4

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        height, width, channel_count = pixels.shape
        self.values = pixels.ravel()
        # A single row or column is treated as two rows.
        self.shape = pixels.shape if min(height, width) > 1 else (2, height * width // 2, channel_count)
        self.pass_size = (self.shape[0] // 2) * (self.shape[1] // 2) * channel_count

    def get_indexes(self, pass_index: int, offsets: IndexArray) -> IndexArray:
        _, width, channel_count = self.shape
        channels = np.arange(channel_count)
        corner_ys, corner_xs = np.divmod((pass_index + channels) % 4, 2)
        block_xs = 2 * np.arange(width // 2)[:, None]
        first_row_indexes = ((corner_ys * width + corner_xs + block_xs) * channel_count + channels).ravel()
        row_length = len(first_row_indexes)
        block_rows = offsets // row_length
        return block_rows * (2 * width * channel_count) + first_row_indexes.take(
            offsets - block_rows * row_length
        )


class JpegElements(CoverElements):
    """The quantized DCT coefficients of one JPEG plane."""

    pass_count = 1

    def __init__(self, blocks: NDArray[np.int16]) -> None:
        self.values = blocks.ravel()
        self.pass_size = blocks.size

    def get_indexes(self, pass_index: int, offsets: IndexArray) -> IndexArray:
        return offsets


class MessageLayout:
    """The codes and the element indexes of one key's message. A part is the header or one body pass."""

    def __init__(self, elements: CoverElements, secret: bytes) -> None:
        self._elements = elements
        self._secret = secret
        self._header_pad = int.from_bytes(KeyedStream(secret, "exact level 2 pad").draw_bytes(HEADER_BYTES))

    def iterate_parts(
        self, ciphertext: bytes, is_narrow: bool
    ) -> Iterator[tuple[TernarySyndromeTrellisCode, IndexArray, TritArray]]:
        """Yield the code, the element indexes and the trits of the header, and then of each pass."""
        header = (len(ciphertext) | is_narrow << LENGTH_BITS) ^ self._header_pad
        code, indexes = self._locate_header()
        yield code, indexes, convert_bytes_to_trits(header.to_bytes(HEADER_BYTES))
        trits_by_pass = convert_bytes_to_trits(ciphertext).reshape(self._elements.pass_count, -1)
        body_parts = self._locate_body(len(ciphertext), is_narrow)
        for (code, indexes), trits in zip(body_parts, trits_by_pass, strict=True):
            yield code, indexes, trits

    def extract_ciphertext(self) -> bytes | None:
        """Return the unauthenticated ciphertext, or None if the header is invalid."""
        if self._elements.pass_size < 4 * count_trits(HEADER_BYTES):
            return None
        header_trits = self._extract_trits(*self._locate_header())
        header = int.from_bytes(convert_trits_to_bytes(header_trits, HEADER_BYTES)) ^ self._header_pad
        flags, ciphertext_bytes = divmod(header, 1 << LENGTH_BITS)
        element_count = self._elements.pass_count * self._elements.pass_size
        if flags > 1 or not 0 < 2 * count_trits(ciphertext_bytes) < element_count:
            return None
        body_parts = self._locate_body(ciphertext_bytes, is_narrow=bool(flags))
        body_trits = np.concatenate([self._extract_trits(code, indexes) for code, indexes in body_parts])
        return convert_trits_to_bytes(body_trits, ciphertext_bytes)

    def _extract_trits(self, code: TernarySyndromeTrellisCode, indexes: IndexArray) -> TritArray:
        return code.compute_syndrome(self._elements.values.take(indexes))

    def _locate_header(self) -> tuple[TernarySyndromeTrellisCode, IndexArray]:
        trit_count = count_trits(HEADER_BYTES)
        max_element_count = max(
            2 * trit_count, min(HEADER_WIDTH * trit_count, self._elements.pass_size // 16)
        )
        return self._locate_part("header", 0, trit_count, max_element_count, is_narrow=True)

    def _locate_body(
        self, ciphertext_bytes: int, is_narrow: bool
    ) -> Iterator[tuple[TernarySyndromeTrellisCode, IndexArray]]:
        pass_count = self._elements.pass_count
        trits_per_pass = count_trits(ciphertext_bytes) // pass_count
        if is_narrow:
            max_element_count = NARROW_WIDTH * trits_per_pass
        else:
            element_budget = max(MAX_BODY_VALUE_COUNT // pass_count, MIN_WIDTH * trits_per_pass)
            max_element_count = min(MAX_WIDTH * trits_per_pass, element_budget)
        max_element_count = min(max_element_count, self._elements.pass_size)
        for pass_index in range(pass_count):
            yield self._locate_part("body", pass_index, trits_per_pass, max_element_count, is_narrow)

    def _locate_part(
        self, label: str, pass_index: int, trit_count: int, max_element_count: int, is_narrow: bool
    ) -> tuple[TernarySyndromeTrellisCode, IndexArray]:
        stream = KeyedStream(self._secret, f"exact level 2 {label} {pass_index}")
        code = TernarySyndromeTrellisCode(stream, trit_count, max_element_count)
        draw_offsets = _draw_random_offsets if is_narrow else _draw_strided_offsets
        offsets = draw_offsets(stream, self._elements.pass_size, code.carrier_shape)
        return code, self._elements.get_indexes(pass_index, offsets)


def draw_start_and_stride(stream: KeyedStream, element_count: int) -> tuple[int, int]:
    """Return the start and the stride of a keyed traversal of `element_count` elements.

    The stride is coprime to `element_count`, so the traversal visits each element once. It is near the
    golden ratio of `element_count`, so any run of the traversal is spread over the image.
    """
    start = int.from_bytes(stream.draw_bytes(8)) % element_count
    jitter = int.from_bytes(stream.draw_bytes(8)) % (element_count // 100 + 1)
    stride = element_count * 618 // 1000 + jitter
    while math.gcd(stride, element_count) > 1:
        stride += 1
    return start, stride


def _draw_strided_offsets(stream: KeyedStream, pass_size: int, shape: tuple[int, int, int]) -> IndexArray:
    """Return distinct offsets below `pass_size`, in `shape`, from a keyed traversal."""
    depth, column_count, run_count = shape
    run_length = depth * column_count
    start, stride = draw_start_and_stride(stream, pass_size)
    run_starts = (np.arange(run_count) * (run_length * stride % pass_size) + start) % pass_size
    offsets = (np.arange(run_length) * stride % pass_size).reshape(depth, column_count, 1) + run_starts
    offsets -= pass_size * (offsets >= pass_size)
    return offsets


def _draw_random_offsets(stream: KeyedStream, pass_size: int, shape: tuple[int, int, int]) -> IndexArray:
    """Return distinct random offsets below `pass_size`, in `shape`.

    Two strided traversals could share a long run, in which the later message could change nothing.
    """
    offset_count = math.prod(shape)
    if 4 * offset_count > pass_size:
        return stream.draw_permutation(pass_size)[:offset_count].reshape(shape)
    draws = (np.frombuffer(stream.draw_bytes(16 * offset_count + 512), "<u8") % pass_size).astype(np.intp)
    _, first_occurrences = np.unique(draws, return_index=True)
    return draws[np.sort(first_occurrences)[:offset_count]].reshape(shape)
