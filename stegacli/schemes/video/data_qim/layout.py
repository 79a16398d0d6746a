"""The mapping from the values of each frame to bits. All of it is part of the stored format.

Consecutive frames form a stripe. Each codeword is interleaved over all frames of its stripe, so that all
codewords see the same mix of well and poorly preserved frames. Every frame also has pilots, which identify
its sequence index, and part of a short header. The header is in the base patches, which every mark has.
"""

import math
import zlib
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stegacli.coding import convolutional
from stegacli.coding.convolutional import BitArray
from stegacli.coding.ldpc import LdpcCode
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES
from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.keys import ATTACHMENTS_KEY_PURPOSE, Key
from stegacli.crypto.stream import KeyedStream
from stegacli.schemes.video.data_qim.grid import MIN_PATCH_COUNT, VALUES_PER_PATCH

FORMAT_VERSION = 1
CIPHER = AeadCipher("upload 1", nonce_bytes=8)
MAX_STRIPE_FRAMES = 1024
MAX_STRIPE_SLOTS = 1 << 23  # A slot is one value of one frame.
# A sequence index encodes the parity of a frame's stripe, and the frame's index in that stripe.
SEQUENCE_LENGTH = 2 * MAX_STRIPE_FRAMES
SYMBOL_INDEX_BYTES = 3
MAX_SYMBOL_BYTES = 1000

HEADER_FIELD_BITS = (3, 11, 14, 4, 12, 10, 27)  # In the order of the fields of StripeHeader.
HEADER_CHECKSUM_BITS = 24
MAX_PATCH_COUNT = 2 ** HEADER_FIELD_BITS[2] - 1
CODED_HEADER_BITS = convolutional.count_coded_bits(sum(HEADER_FIELD_BITS) + HEADER_CHECKSUM_BITS)
# Near the golden section of CODED_HEADER_BITS, so that each frame has bits from all parts of the header.
HEADER_STRIDE = 87

BASE_VALUE_COUNT = MIN_PATCH_COUNT * VALUES_PER_PATCH
# Cell indices in a base patch. A header uses a prefix of HEADER_CELLS, with one of HEADER_CELL_COUNTS cells.
PILOT_CELLS = (1, 10)
HEADER_CELLS = (6, 13, 3, 8, 0, 5, 11, 14)
HEADER_CELL_COUNTS = (1, 2, 4, 8)
EXTENSION_PILOT_SPACING = 4 * VALUES_PER_PATCH  # After the base patches, every fourth patch has one pilot.


@dataclass(frozen=True)
class StripeHeader:
    """The parameters that the extractor needs to build a StripeLayout."""

    version: int
    frame_count: int  # Per stripe.
    patch_count: int
    header_cell_count: int  # Per base patch.
    codeword_count: int  # Per stripe.
    symbol_bytes: int
    ciphertext_bytes: int

    @property
    def value_count(self) -> int:
        return self.patch_count * VALUES_PER_PATCH

    @property
    def is_valid(self) -> bool:
        """Whether all fields are in range.

        Anyone can embed with the public key, so a header must not be able to cause a large allocation.
        """
        slot_count = self.frame_count * self.value_count
        return (
            self.version == FORMAT_VERSION
            and 0 < self.frame_count <= MAX_STRIPE_FRAMES
            and self.patch_count >= MIN_PATCH_COUNT
            and slot_count <= MAX_STRIPE_SLOTS
            and 0 < 8 * self.codeword_count * self.symbol_bytes < slot_count
            and 0 < self.ciphertext_bytes <= 2 * MAX_PAYLOAD_BYTES
        )

    @property
    def is_single_stripe(self) -> bool:
        """Whether one stripe holds the whole ciphertext. If so, every stripe repeats the first."""
        return self.codeword_count * self.symbol_bytes >= self.ciphertext_bytes

    def encode_bits(self) -> BitArray:
        """Return the fields and their checksum, convolutionally coded."""
        digits = "".join(
            f"{value:0{bit_count}b}"
            for value, bit_count in zip(astuple(self), HEADER_FIELD_BITS, strict=True)
        )
        digits += _compute_checksum(digits)
        return convolutional.encode_bits(np.array(list(digits), np.uint8))

    @classmethod
    def from_llrs(cls, llrs: FloatArray) -> "StripeHeader | None":
        """Decode the `llrs` of a coded header. Return None if the checksum does not match."""
        digits = "".join(map(str, convolutional.decode_bits(llrs)))
        if digits[-HEADER_CHECKSUM_BITS:] != _compute_checksum(digits[:-HEADER_CHECKSUM_BITS]):
            return None
        field_values = []
        start = 0
        for bit_count in HEADER_FIELD_BITS:
            field_values.append(int(digits[start : start + bit_count], 2))
            start += bit_count
        return cls(*field_values)


class StripeLayout:
    """Divides a frame's values into known values (header and pilots) and data, and interleaves the data."""

    def __init__(self, header: StripeHeader) -> None:
        self.header = header
        self._coded_header = header.encode_bits()
        self.known_indices = np.concatenate(
            [get_header_value_indices(header.header_cell_count), get_pilot_indices(header.value_count)]
        )
        self.data_indices = np.delete(np.arange(header.value_count), self.known_indices)
        self.block_code = LdpcCode(SYMBOL_INDEX_BYTES + header.symbol_bytes)
        self._slot_count = header.frame_count * len(self.data_indices)
        slots_per_codeword = -(-self._slot_count // header.codeword_count)
        self.codeword_bits = min(self.block_code.max_codeword_bits, slots_per_codeword)
        self._interleaver_stride = _choose_interleaver_stride(self._slot_count)

    @cached_property
    def sequence_indices(self) -> NDArray[np.intp]:
        """The sequence indices that frames cycle through: an even stripe, then an odd one."""
        frame_indices = np.arange(self.header.frame_count)
        return np.concatenate([frame_indices, MAX_STRIPE_FRAMES + frame_indices])

    def get_known_bits(self, sequence_index: int) -> BitArray:
        """Return the bits at `known_indices`: part of the header, and then the pilots, which are 0."""
        bit_indices = get_header_bit_indices(sequence_index, self.header.header_cell_count)
        header_bits = self._coded_header[bit_indices]
        return np.pad(header_bits, (0, len(self.known_indices) - len(header_bits)))

    def get_bit_indices(self, sequence_index: int) -> NDArray[np.int64]:
        """Return, for each data value of a frame, a flat index into the (codewords, codeword_bits) stripe."""
        data_value_count = len(self.data_indices)
        first_slot = sequence_index % MAX_STRIPE_FRAMES * data_value_count
        slots = first_slot + np.arange(data_value_count, dtype=np.int64)
        interleaved_slots = slots * self._interleaver_stride % self._slot_count
        bit_indices, codeword_indices = np.divmod(interleaved_slots, self.header.codeword_count)
        return codeword_indices * self.codeword_bits + bit_indices % self.codeword_bits


class KeyedDither:
    """The keyed offset of each value's lattice, in steps. It differs for each sequence index."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.secret = key.only_for(ATTACHMENTS_KEY_PURPOSE).secret
        stream = KeyedStream(self.secret, "upload dither 1")
        offsets = stream.draw_fractions(SEQUENCE_LENGTH * BASE_VALUE_COUNT)
        self.base_offsets = offsets.reshape(SEQUENCE_LENGTH, BASE_VALUE_COUNT)

    def get_offsets(self, sequence_index: int, value_count: int) -> FloatArray:
        """Return the offsets of the first `value_count` values of the frame at `sequence_index`."""
        stream = KeyedStream(self.secret, f"upload dither 1 {sequence_index}")
        extension_offsets = stream.draw_fractions(value_count - BASE_VALUE_COUNT)
        return np.concatenate([self.base_offsets[sequence_index], extension_offsets])


def get_pilot_indices(value_count: int) -> NDArray[np.intp]:
    """Return the indices of the pilots among the first `value_count` values."""
    extension_indices = np.arange(BASE_VALUE_COUNT + PILOT_CELLS[0], value_count, EXTENSION_PILOT_SPACING)
    return np.concatenate([_get_base_value_indices(PILOT_CELLS), extension_indices])


def get_header_value_indices(header_cell_count: int) -> NDArray[np.intp]:
    """Return the indices of the values that carry header bits."""
    return _get_base_value_indices(HEADER_CELLS[:header_cell_count])


def get_header_bit_indices(sequence_index: int, header_cell_count: int) -> NDArray[np.intp]:
    """Return the index in the coded header of the bit that each header value carries at `sequence_index`."""
    bits_per_frame = header_cell_count * MIN_PATCH_COUNT
    return HEADER_STRIDE * (bits_per_frame * sequence_index + np.arange(bits_per_frame)) % CODED_HEADER_BITS


def _get_base_value_indices(cell_indices: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the value index of each of `cell_indices` in every base patch."""
    patch_starts = np.arange(0, BASE_VALUE_COUNT, VALUES_PER_PATCH)
    return np.add.outer(cell_indices, patch_starts).ravel()


def _choose_interleaver_stride(slot_count: int) -> int:
    """Return a stride that is coprime to `slot_count` and near its golden section.

    Such a stride spreads any run of slots evenly over all bits.
    """
    stride = slot_count * 618_034 // 1_000_000
    while math.gcd(stride, slot_count) != 1:
        stride += 1
    return stride


def _compute_checksum(digits: str) -> str:
    """Return the truncated CRC-32 of a string of binary `digits`, as binary digits."""
    return f"{zlib.crc32(digits.encode()):032b}"[:HEADER_CHECKSUM_BITS]
