"""JPEG Huffman tables, and the packing of codewords into bytes (ITU-T T.81, annexes C and K)."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_CODE_LENGTH = 16
# The number of symbols in a table that can encode any image.
DC_SYMBOL_COUNT = 12
AC_SYMBOL_COUNT = 162
RST0_MARKER = 0xD0
RESTART_MARKER_COUNT = 8


@dataclass(frozen=True)
class HuffmanTable:
    table_id: int  # the class (0 for DC, 1 for AC) in the high four bits, the destination in the low four
    code_counts: bytes  # the number of codes of each length, from 1 to MAX_CODE_LENGTH
    symbols: bytes  # in order of increasing code length

    def __bytes__(self) -> bytes:
        return bytes([self.table_id]) + self.code_counts + self.symbols

    def compute_codes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the canonical code and the code length of each of the 256 symbols; 0 for an absent one."""
        sorted_lengths = np.repeat(np.arange(1, MAX_CODE_LENGTH + 1), list(self.code_counts))
        # Each code is the prefix of a contiguous interval of 16-bit values.
        interval_sizes = 1 << (MAX_CODE_LENGTH - sorted_lengths)
        interval_starts = np.cumsum(interval_sizes) - interval_sizes
        codes = np.zeros(256, np.int64)
        code_lengths = np.zeros(256, np.int64)
        codes[list(self.symbols)] = interval_starts // interval_sizes
        code_lengths[list(self.symbols)] = sorted_lengths
        return codes, code_lengths

    def adapt_to_frequencies(self, frequencies: NDArray[np.int64]) -> "HuffmanTable":
        """Return the table that the original encoder would use for the 256 symbol `frequencies`.

        A general-purpose table is kept. A table that was optimized for its image is optimized again.
        """
        if not frequencies.any():
            return self
        is_ac_table = self.table_id >> 4 != 0
        is_general_purpose = len(self.symbols) >= (AC_SYMBOL_COUNT if is_ac_table else DC_SYMBOL_COUNT)
        if is_general_purpose:
            _, code_lengths = self.compute_codes()
            if code_lengths[frequencies > 0].all():
                return self
        return _build_optimal_table(self.table_id, frequencies)


def _build_optimal_table(table_id: int, frequencies: NDArray[np.int64]) -> HuffmanTable:
    # A 257th, dummy symbol reserves the all-ones code, which the standard forbids.
    code_lengths = _compute_code_lengths([*frequencies.tolist(), 1])
    code_counts = np.bincount(code_lengths[code_lengths > 0], minlength=MAX_CODE_LENGTH + 1)
    _limit_code_lengths(code_counts)
    longest_length = np.flatnonzero(code_counts)[-1]
    code_counts[longest_length] -= 1  # This removes the dummy symbol.
    symbols = sorted(np.flatnonzero(frequencies).tolist(), key=code_lengths.item)
    return HuffmanTable(table_id, bytes(code_counts[1 : MAX_CODE_LENGTH + 1].tolist()), bytes(symbols))


def _compute_code_lengths(frequencies: list[int]) -> NDArray[np.int64]:
    """Return the depth of each symbol in the Huffman tree, or 0 if its frequency is 0."""
    # Each subtree is (frequency, tie breaker, symbols). Among equal frequencies, the highest symbol is first.
    heap = [(frequency, -symbol, [symbol]) for symbol, frequency in enumerate(frequencies) if frequency]
    heapq.heapify(heap)
    code_lengths = np.zeros(len(frequencies), np.int64)
    while len(heap) > 1:
        first_frequency, tie_breaker, first_symbols = heapq.heappop(heap)
        second_frequency, _, second_symbols = heapq.heappop(heap)
        merged_symbols = first_symbols + second_symbols
        code_lengths[merged_symbols] += 1
        heapq.heappush(heap, (first_frequency + second_frequency, tie_breaker, merged_symbols))
    return code_lengths


def _limit_code_lengths(code_counts: NDArray[np.intp]) -> None:
    """Adjust `code_counts`, which is indexed by length, in place until no code exceeds MAX_CODE_LENGTH."""
    while code_counts[MAX_CODE_LENGTH + 1 :].any():
        # Of two deepest leaves, one replaces their parent, and the other is paired with a shallower leaf.
        longest_length = np.flatnonzero(code_counts)[-1]
        shorter_length = np.flatnonzero(code_counts[: longest_length - 1])[-1]
        code_counts[longest_length] -= 2
        code_counts[longest_length - 1] += 1
        code_counts[shorter_length + 1] += 2
        code_counts[shorter_length] -= 1


def parse_huffman_tables(dht_content: bytes) -> Iterator[HuffmanTable]:
    """Yield the tables in the content of a DHT segment."""
    symbols_start = 1 + MAX_CODE_LENGTH
    while dht_content:
        code_counts = dht_content[1:symbols_start]
        symbols_end = symbols_start + sum(code_counts)
        yield HuffmanTable(dht_content[0], code_counts, dht_content[symbols_start:symbols_end])
        dht_content = dht_content[symbols_end:]


def pack_codewords(
    codewords: NDArray[np.int64], bit_lengths: NDArray[np.int64], interval_ends: NDArray[np.intp]
) -> bytes:
    """Return the entropy-coded data for `codewords` of up to 32 bits, with stuffing and restart markers.

    `interval_ends` has the exclusive end index of each restart interval. `codewords` and `bit_lengths`
    are modified in place.
    """
    # The last codeword of each interval is padded with one bits to a byte boundary.
    last_indexes = interval_ends - 1
    end_bits = np.cumsum(bit_lengths)
    padding_lengths = -np.diff(end_bits[last_indexes], prepend=0) % 8
    codewords[last_indexes] = ((codewords[last_indexes] + 1) << padding_lengths) - 1
    bit_lengths[last_indexes] += padding_lengths
    np.cumsum(bit_lengths, out=end_bits)

    bitstream = _concatenate_bits(codewords, end_bits, last_indexes)
    byte_offsets = [0, *(end_bits[last_indexes] // 8).tolist()]
    parts = []
    for interval_index, (start, end) in enumerate(pairwise(byte_offsets)):
        if interval_index > 0:
            parts.append(bytes([0xFF, RST0_MARKER + (interval_index - 1) % RESTART_MARKER_COUNT]))
        parts.append(bitstream[start:end].replace(b"\xff", b"\xff\0"))
    return b"".join(parts)


def _concatenate_bits(
    codewords: NDArray[np.int64], end_bits: NDArray[np.int64], padded_indexes: NDArray[np.intp]
) -> bytes:
    """Return a big-endian bitstream in which each of `codewords` ends at its offset in `end_bits`.

    The stream is assembled in 32-bit words. A codeword ends in one word and may start in the previous one.
    Only the padded codewords, at `padded_indexes`, may extend into a third word.
    """
    word_indexes = (end_bits - 1) >> 5
    shifts = -end_bits & 31
    aligned_codewords = codewords.view(np.uint64) << shifts.view(np.uint64)
    # The codewords that end in the same word have disjoint bits, so their sum equals their bitwise OR.
    group_starts = np.flatnonzero(np.diff(word_indexes, prepend=-1))
    group_sums = np.add.reduceat(aligned_codewords, group_starts)
    group_word_indexes = word_indexes[group_starts]

    # Two extra leading words keep the indexes of the preceding words non-negative.
    words = np.zeros(word_indexes[-1] + 3, np.uint32)
    words[group_word_indexes + 2] = group_sums
    words[group_word_indexes + 1] |= (group_sums >> 32).astype(np.uint32)
    overflow_bits = codewords[padded_indexes] >> np.minimum(64 - shifts[padded_indexes], 63)
    words[word_indexes[padded_indexes]] |= overflow_bits.astype(np.uint32)
    return words[2:].astype(">u4").tobytes()
