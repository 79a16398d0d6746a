"""A raptor-like LDPC code with soft-decision decoding, for any rate from 3/4 down to 1/16.

The protograph is base graph 2 of 5G (3GPP TS 38.212), which reaches rate 1/5. Its last rows are repeated for
lower rates. The circulant shifts are generated here, so that a block can have any size.
Stored formats depend on them.
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.convolutional import BitArray
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream

CheckRow = NDArray[np.intp]  # (columns, lifting size): the indices of the bits in each parity check

# The columns that each row checks, in hexadecimal. Columns 0 to 9 are the message, of which 0 and 1 are
# punctured. The core rows define columns a to d, and every later row defines one more column.
CORE_ROWS = "012369ab 03456789bc 01348acd 12456789ad"
EXTENSION_ROWS = "01b 0157b 0579b 157bd 01c 18ab 0167 079d 13b 018d 16bd 0ab 19bc 15bc 067 01a 14b 08d"
REPEATED_ROWS = "12 035 129 05 27cd 06 125 04 2579 1d 05c 27a 0cd 15b 027 ad 15b 07c 2ad 15b"
CORE_ROW_COUNT = 4
MESSAGE_COLUMNS = 10
PUNCTURED_COLUMNS = 2
CORE_COLUMNS = 14
MAX_TRANSMITTED_COLUMNS = 160
MIN_LIFTING_SIZE = 32
MAX_CODE_RATE = 0.75
CRC_BYTES = 4

MAX_ITERATIONS = 60
# A block is abandoned if its mean absolute belief grows by less than this factor in one interval.
MIN_CONFIDENCE_GROWTH = 1.002
STALL_CHECK_INTERVAL = 6  # iterations
KNOWN_ZERO_BELIEF = 20
MAX_TANH_PRODUCT = 0.99999  # keeps arctanh finite
MIN_TANH_MAGNITUDE = np.float32(1e-12)  # keeps the divisor nonzero
BATCH_MESSAGE_BITS = 1 << 17  # a batch of this size stays in the CPU cache


class LdpcCode:
    """The code for blocks of `block_bytes`. Each block has a CRC, so a decoding failure is detected."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._unpadded_bits = 8 * (block_bytes + CRC_BYTES)
        self._lifting_size = max(MIN_LIFTING_SIZE, -(-self._unpadded_bits // MESSAGE_COLUMNS))
        self._rows = _build_check_rows(self._lifting_size)
        self.message_bits = MESSAGE_COLUMNS * self._lifting_size
        self.max_codeword_bits = MAX_TRANSMITTED_COLUMNS * self._lifting_size

    def encode_blocks(self, blocks: Sequence[bytes], codeword_bits: int) -> BitArray:
        """Return (blocks, `codeword_bits`) bits. Each codeword is a prefix of the longest one."""
        data = b"".join(block + _compute_crc(block) for block in blocks)
        block_bits = np.unpackbits(np.frombuffer(data, np.uint8).reshape(len(blocks), -1), 1)
        core_bits = np.zeros((CORE_COLUMNS * self._lifting_size, len(blocks)), np.uint8)
        core_bits[: block_bits.shape[1]] = block_bits.T

        def compute_parity(row: CheckRow) -> BitArray:
            return np.bitwise_xor.reduce(core_bits[row], 0)

        # In the sum of the core rows, every parity column cancels except column a, shifted by one.
        # Each of the first three rows then determines the next column.
        core_rows = self._rows[:CORE_ROW_COUNT]
        core_columns = core_bits.reshape(CORE_COLUMNS, self._lifting_size, -1)
        row_sum = np.bitwise_xor.reduce([compute_parity(row) for row in core_rows], 0)
        core_columns[MESSAGE_COLUMNS] = np.roll(row_sum, 1, 0)
        for column, row in enumerate(core_rows[:-1], MESSAGE_COLUMNS + 1):
            core_columns[column] = compute_parity(row)

        extension_bits = map(compute_parity, self._rows[CORE_ROW_COUNT : self._count_rows(codeword_bits)])
        transmitted_core_bits = core_bits[PUNCTURED_COLUMNS * self._lifting_size :]
        return np.concatenate([transmitted_core_bits, *extension_bits])[:codeword_bits].T

    def decode_blocks(self, llrs: FloatArray) -> list[bytes | None]:
        """Decode (blocks, codeword bits) `llrs`, which are positive for 0, and 0 for an erasure.

        A block that fails its CRC is None.
        """
        batch_size = max(1, BATCH_MESSAGE_BITS // self.message_bits)
        blocks = []
        for start in range(0, len(llrs), batch_size):
            blocks += self._decode_batch(llrs[start : start + batch_size])
        return blocks

    def _decode_batch(self, llrs: FloatArray) -> list[bytes | None]:
        """Run layered belief propagation. The last axis of every array holds the unfinished blocks."""
        block_count, codeword_bits = llrs.shape
        rows = self._rows[: self._count_rows(codeword_bits)]
        beliefs, extension_factors = self._initialize_beliefs(llrs, len(rows))
        check_messages = [np.zeros((*row.shape, block_count), np.float32) for row in rows]
        blocks: list[bytes | None] = [None] * block_count
        active_indices = np.arange(block_count)
        previous_confidence = np.zeros(block_count)
        for iteration in range(1, MAX_ITERATIONS + 1):
            _update_beliefs(rows, beliefs, check_messages, extension_factors)
            hard_decisions = np.packbits(beliefs[: self._unpadded_bits].T < 0, 1)
            for block_index, decision in zip(active_indices, map(bytes, hard_decisions), strict=True):
                block = decision[: self._block_bytes]
                if _compute_crc(block) == decision[self._block_bytes :]:
                    blocks[block_index] = block

            is_active = np.array([blocks[block_index] is None for block_index in active_indices])
            if iteration % STALL_CHECK_INTERVAL == 0:
                confidence = np.abs(beliefs).mean(0)
                is_active &= confidence > MIN_CONFIDENCE_GROWTH * previous_confidence[active_indices]
                previous_confidence[active_indices] = confidence
            if not is_active.any():
                break
            if not is_active.all():
                active_indices = active_indices[is_active]
                check_messages = [messages.compress(is_active, -1) for messages in check_messages]
                beliefs = beliefs.compress(is_active, -1)
                extension_factors = extension_factors.compress(is_active, -1)
        return blocks

    def _initialize_beliefs(self, llrs: FloatArray, row_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the beliefs of the core bits, and the tanh of the beliefs of the extension bits.

        A belief is half an LLR, which is the argument of tanh in the check update. An extension bit is in
        only one check, so its factor is constant.
        """
        block_count, codeword_bits = llrs.shape
        beliefs = np.zeros(((MESSAGE_COLUMNS + row_count) * self._lifting_size, block_count), np.float32)
        punctured_bits = PUNCTURED_COLUMNS * self._lifting_size
        beliefs[punctured_bits : punctured_bits + codeword_bits] = llrs.T / 2
        beliefs[self._unpadded_bits : self.message_bits] = KNOWN_ZERO_BELIEF  # padding
        core_bit_count = CORE_COLUMNS * self._lifting_size
        extension_factors = np.tanh(beliefs[core_bit_count:]).reshape(-1, self._lifting_size, block_count)
        return beliefs[:core_bit_count], extension_factors

    def _count_rows(self, codeword_bits: int) -> int:
        transmitted_columns = -(-codeword_bits // self._lifting_size)
        return max(CORE_ROW_COUNT, transmitted_columns + PUNCTURED_COLUMNS - MESSAGE_COLUMNS)


def _update_beliefs(
    rows: list[CheckRow], beliefs: FloatArray, check_messages: list[FloatArray], extension_factors: FloatArray
) -> None:
    """Run one sum-product iteration, row by row. Update `beliefs` and `check_messages` in place."""
    for row_index, (row, messages) in enumerate(zip(rows, check_messages, strict=True)):
        extrinsic = beliefs.take(row, 0) - messages
        factors = np.tanh(extrinsic) + np.copysign(MIN_TANH_MAGNITUDE, extrinsic)
        product = factors.prod(0)
        if row_index < CORE_ROW_COUNT:
            product *= MAX_TANH_PRODUCT
        else:
            product *= MAX_TANH_PRODUCT * extension_factors[row_index - CORE_ROW_COUNT]
        np.arctanh(product / factors, out=messages)
        beliefs[row] = extrinsic + messages


def _compute_crc(block: bytes) -> bytes:
    return zlib.crc32(block).to_bytes(CRC_BYTES)


@lru_cache(4)
def _build_check_rows(lifting_size: int) -> list[CheckRow]:
    """Lift the base graph, with circulant shifts that avoid 4-cycles wherever possible."""
    stream = KeyedStream(bytes(32), "ldpc 1")
    offsets = np.arange(lifting_size)
    # For each pair of columns, how often each difference between their shifts has occurred in a row.
    # A repeated difference closes a 4-cycle.
    difference_counts = np.zeros((CORE_COLUMNS, CORE_COLUMNS, lifting_size), np.int64)
    rows = []
    for row_index, base_row in enumerate(_list_base_rows()):
        shifts: dict[int, int] = {}
        for digit in reversed(base_row):
            column = int(digit, 16)
            if row_index < CORE_ROW_COUNT and column >= MESSAGE_COLUMNS:
                # The encoder relies on these shifts: all are 0, except that of column a in row 2.
                shift = int((row_index, column) == (2, MESSAGE_COLUMNS))
            else:
                shift = _choose_shift(stream, difference_counts[:, column], shifts)
            for previous_column, previous_shift in shifts.items():
                difference_counts[previous_column, column, (shift - previous_shift) % lifting_size] += 1
            shifts[column] = shift
        indices = [
            column * lifting_size + (offsets + shift) % lifting_size for column, shift in shifts.items()
        ]
        rows.append(np.array(indices))
    return rows


def _list_base_rows() -> list[str]:
    base_rows = [*CORE_ROWS.split(), *EXTENSION_ROWS.split()]
    max_row_count = MAX_TRANSMITTED_COLUMNS + PUNCTURED_COLUMNS - MESSAGE_COLUMNS
    base_rows += islice(cycle(REPEATED_ROWS.split()), max_row_count - len(base_rows))
    return base_rows


def _choose_shift(stream: KeyedStream, difference_counts: NDArray[np.int64], shifts: dict[int, int]) -> int:
    """Return the shift that closes the fewest 4-cycles with the row's `shifts`. `stream` breaks ties."""
    lifting_size = difference_counts.shape[1]
    candidates = np.roll(np.arange(lifting_size), int.from_bytes(stream.draw_bytes(4)) % lifting_size)
    cycle_counts = np.zeros(lifting_size, np.int64)
    for column, shift in shifts.items():
        cycle_counts += difference_counts[column, (candidates - shift) % lifting_size]
    return int(candidates[cycle_counts.argmin()])
