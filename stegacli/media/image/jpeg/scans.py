"""Entropy coding of one sequential or progressive JPEG scan (ITU-T T.81, annexes F and G).

No Python library writes given coefficients with the scans and restart intervals of an existing file.
This encoder is vectorized over all blocks: it generates each kind of token separately, with a sort key,
and one stable sort then puts the tokens in bitstream order.

An MCU (minimum coded unit) is one group of interleaved blocks. EOB is the end-of-block symbol, and ZRL
is the symbol for a run of 16 zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stegacli.media.image.jpeg.huffman import HuffmanTable, pack_codewords

CoefficientBlocks = NDArray[np.int16]  # (block rows, block columns, 64), each block in row-major order
Int32Array = NDArray[np.int32]


def _get_zigzag_sort_key(coefficient_index: int) -> tuple[int, int]:
    row, column = divmod(coefficient_index, 8)
    diagonal = row + column
    return diagonal, row if diagonal % 2 else column


ZIGZAG_ORDER = np.array(sorted(range(64), key=_get_zigzag_sort_key))
BIT_LENGTHS = np.frexp(np.arange(1 << 16))[1].astype(np.int32)  # `int.bit_length` as a lookup table
ZRL_SYMBOL = 0xF0
MAX_EOB_RUN = 0x7FFF
AC_TABLE_CLASS = 0x10  # the class bits in the ID of an AC table
TABLE_ID_COUNT = 32
SYMBOLS_PER_TABLE = 256
RAW_BITS_SYMBOL = TABLE_ID_COUNT * SYMBOLS_PER_TABLE  # a pseudo-symbol for bits that have no Huffman code
SORT_KEYS_PER_BLOCK = 128


class ScanComponent(NamedTuple):
    blocks: CoefficientBlocks
    y_sampling: int
    x_sampling: int
    table_selectors: int  # the DC table's destination in the high four bits, the AC table's in the low four


@dataclass(frozen=True)
class JpegScan:
    components: Sequence[ScanComponent]
    spectral_start: int  # the first coefficient, in zigzag order
    spectral_end: int  # the last coefficient, inclusive
    is_refinement: bool  # whether the scan adds one bit of precision to earlier scans
    point_transform: int  # the number of low bits that the scan omits
    restart_interval: int  # in MCUs; 0 for no restart markers


class _Tokens(NamedTuple):
    """Parallel arrays of Huffman symbols and the extra bits that follow their codes."""

    sort_keys: Int32Array  # see `_compute_ac_sort_keys`
    symbols: Int32Array  # SYMBOLS_PER_TABLE * table ID + symbol, or RAW_BITS_SYMBOL
    extra_bits: Int32Array
    extra_bit_counts: Int32Array


class ScanEncoder:
    """Converts a scan to tokens once, so that they can be counted first and then Huffman-coded."""

    def __init__(self, scan: JpegScan) -> None:
        coefficients, mcu_components = _interleave_blocks(scan)
        self._scan = scan
        self._block_count = len(coefficients)
        self._blocks_per_interval = scan.restart_interval * len(mcu_components) or self._block_count
        component_selectors = np.array([component.table_selectors for component in scan.components], np.int32)
        mcu_count = self._block_count // len(mcu_components)
        block_selectors = np.tile(component_selectors[mcu_components], mcu_count)

        token_groups = []
        if scan.spectral_start == 0:
            token_groups.append(self._tokenize_dc(coefficients[:, 0], mcu_components, block_selectors >> 4))
        if scan.spectral_end > 0:
            first_ac_column = 1 if scan.spectral_start == 0 else 0
            token_groups += self._tokenize_ac(
                coefficients[:, first_ac_column:], AC_TABLE_CLASS + (block_selectors & 15)
            )
        tokens = _Tokens(*map(np.concatenate, zip(*token_groups, strict=True)))

        order = tokens.sort_keys.argsort(kind="stable")
        self._symbols = tokens.symbols.take(order)
        self._extra_bits = tokens.extra_bits.take(order)
        self._extra_bit_counts = tokens.extra_bit_counts.take(order)
        interval = self._blocks_per_interval
        interval_end_keys = SORT_KEYS_PER_BLOCK * np.arange(interval, self._block_count + interval, interval)
        self._interval_ends = np.searchsorted(tokens.sort_keys.take(order), interval_end_keys)

    def count_symbols(self) -> NDArray[np.int64]:
        """Return the symbol frequencies, with the shape (TABLE_ID_COUNT, SYMBOLS_PER_TABLE)."""
        counts = np.bincount(self._symbols, minlength=RAW_BITS_SYMBOL + 1)
        return counts[:RAW_BITS_SYMBOL].reshape(-1, SYMBOLS_PER_TABLE)

    def encode(self, tables: Sequence[HuffmanTable]) -> bytes:
        """Return the entropy-coded data of the scan."""
        # The extra row gives RAW_BITS_SYMBOL a code of length 0.
        codes, code_lengths = np.zeros((2, TABLE_ID_COUNT + 1, SYMBOLS_PER_TABLE), np.int64)
        for table in tables:
            codes[table.table_id], code_lengths[table.table_id] = table.compute_codes()
        codewords = (codes.take(self._symbols) << self._extra_bit_counts) | self._extra_bits
        bit_lengths = code_lengths.take(self._symbols) + self._extra_bit_counts
        return pack_codewords(codewords, bit_lengths, self._interval_ends)

    def _tokenize_dc(
        self, coefficients: NDArray[np.int16], mcu_components: NDArray[np.intp], table_ids: Int32Array
    ) -> _Tokens:
        """Return one token per block, for the difference from the component's previous DC coefficient."""
        values = coefficients.astype(np.int32) >> self._scan.point_transform
        sort_keys = SORT_KEYS_PER_BLOCK * np.arange(len(coefficients), dtype=np.int32)
        if self._scan.is_refinement:
            return _create_raw_bit_tokens(sort_keys, values & 1)
        mcu_values = values.reshape(-1, len(mcu_components))
        mcus_per_interval = self._blocks_per_interval // len(mcu_components)
        differences = np.empty_like(mcu_values)
        for component_index in np.unique(mcu_components):
            in_component = mcu_components == component_index
            component_values = mcu_values[:, in_component]
            component_differences = np.diff(component_values.ravel(), prepend=0).reshape(
                component_values.shape
            )
            # The prediction is reset to 0 at the start of each restart interval.
            component_differences[::mcus_per_interval, 0] = component_values[::mcus_per_interval, 0]
            differences[:, in_component] = component_differences
        extra_bits, bit_counts = _encode_magnitudes(differences.ravel())
        return _Tokens(sort_keys, SYMBOLS_PER_TABLE * table_ids + bit_counts, extra_bits, bit_counts)

    def _tokenize_ac(self, coefficients: NDArray[np.int16], table_ids: Int32Array) -> list[_Tokens]:
        """Return the run-length, correction and EOB tokens for `coefficients` of shape (blocks, band)."""
        band_width = np.int32(coefficients.shape[1])
        if self._scan.point_transform:
            coefficients = np.sign(coefficients) * (np.abs(coefficients) >> self._scan.point_transform)
        nonzero_indexes = np.flatnonzero(coefficients != 0).astype(np.int32)
        values = coefficients.ravel().take(nonzero_indexes).astype(np.int32)
        block_indexes = nonzero_indexes // band_width
        columns = nonzero_indexes - block_indexes * band_width
        run_positions = columns  # Within a block, these count only the coefficients that zero runs count.

        token_groups = []
        if self._scan.is_refinement:
            # A coefficient that an earlier scan made nonzero is excluded from the zero runs.
            # Its correction bit follows the symbol whose run passes over it.
            is_known = np.abs(values) > 1
            known_before = np.cumsum(is_known, dtype=np.int32) - is_known
            run_positions = (
                columns - known_before + known_before[np.searchsorted(block_indexes, block_indexes)]
            )
            correction_keys = _compute_ac_sort_keys(block_indexes[is_known], run_positions[is_known]) + 1
            token_groups.append(_create_raw_bit_tokens(correction_keys, values[is_known] & 1))
            is_new = ~is_known
            values = values[is_new]
            block_indexes = block_indexes[is_new]
            columns = columns[is_new]
            run_positions = run_positions[is_new]

        is_last_in_block = np.diff(block_indexes, append=np.int32(-1)) != 0
        token_groups += _tokenize_zero_runs(values, block_indexes, run_positions, is_last_in_block, table_ids)

        last_indexes = np.flatnonzero(is_last_in_block)
        nonempty_blocks = block_indexes[last_indexes]
        eob_positions = np.zeros(self._block_count, np.int32)
        eob_positions[nonempty_blocks] = run_positions[last_indexes] + 1
        needs_eob = np.ones(self._block_count, bool)
        needs_eob[nonempty_blocks] = columns[last_indexes] < band_width - 1
        return [*token_groups, self._tokenize_eob_runs(eob_positions, needs_eob, table_ids)]

    def _tokenize_eob_runs(
        self, eob_positions: Int32Array, needs_eob: NDArray[np.bool_], table_ids: Int32Array
    ) -> _Tokens:
        """Return the EOB tokens. In a progressive scan, one token also covers the following empty blocks."""
        block_indexes = np.flatnonzero(needs_eob).astype(np.int32)
        starts_run = eob_positions[block_indexes] > 0  # The block is not empty.
        starts_run |= np.diff(block_indexes, prepend=-2) > 1  # The previous block has no EOB.
        starts_run |= block_indexes % self._blocks_per_interval == 0  # A restart interval begins.
        starts_run |= self._scan.spectral_start == 0  # A sequential scan has no EOB runs.
        eob_indexes = np.arange(len(block_indexes))
        offsets_in_run = eob_indexes - np.maximum.accumulate(eob_indexes * starts_run)
        run_starts = np.flatnonzero(offsets_in_run % MAX_EOB_RUN == 0)
        run_lengths = np.diff(run_starts, append=len(block_indexes)).astype(np.int32)
        first_blocks = block_indexes[run_starts]
        bit_counts = BIT_LENGTHS[run_lengths] - 1
        return _Tokens(
            sort_keys=_compute_ac_sort_keys(first_blocks, eob_positions[first_blocks]),
            symbols=SYMBOLS_PER_TABLE * table_ids[first_blocks] + 16 * bit_counts,
            extra_bits=run_lengths - (1 << bit_counts),
            extra_bit_counts=bit_counts,
        )


def _tokenize_zero_runs(
    values: Int32Array,
    block_indexes: Int32Array,
    run_positions: Int32Array,
    is_last_in_block: NDArray[np.bool_],
    table_ids: Int32Array,
) -> list[_Tokens]:
    """Return a (run length, magnitude) token for each of the nonzero AC `values`, and any ZRL tokens."""
    run_starts = np.roll((run_positions + 1) * ~is_last_in_block, 1)
    run_lengths = run_positions - run_starts
    sort_keys = _compute_ac_sort_keys(block_indexes, run_starts)
    symbol_offsets = SYMBOLS_PER_TABLE * table_ids.take(block_indexes)
    token_groups = []
    for zero_count in (16, 32, 48):
        long_runs = np.flatnonzero(run_lengths >= zero_count)
        zrl_keys = sort_keys[long_runs] + 2 * (zero_count - 16)
        no_bits = np.zeros_like(zrl_keys)
        token_groups.append(_Tokens(zrl_keys, symbol_offsets[long_runs] + ZRL_SYMBOL, no_bits, no_bits))
    extra_bits, bit_counts = _encode_magnitudes(values)
    # The ZRL tokens cover `run_lengths & 48` zeros, and the high four bits of the symbol hold the remainder.
    symbols = symbol_offsets + 16 * (run_lengths & 15) + bit_counts
    token_groups.append(_Tokens(sort_keys + 2 * (run_lengths & 48), symbols, extra_bits, bit_counts))
    return token_groups


def _compute_ac_sort_keys(block_indexes: Int32Array, run_positions: Int32Array) -> Int32Array:
    """Return the sort keys of the AC symbols whose runs start at `run_positions`.

    The first key of a block belongs to its DC token. Odd keys are reserved for correction bits.
    """
    return SORT_KEYS_PER_BLOCK * block_indexes + 2 * run_positions + 2


def _interleave_blocks(scan: JpegScan) -> tuple[NDArray[np.int16], NDArray[np.intp]]:
    """Return the (blocks, band) coefficients in coding order, and the component of each block in an MCU."""
    band = ZIGZAG_ORDER[scan.spectral_start : scan.spectral_end + 1]
    if len(scan.components) == 1:
        return scan.components[0].blocks.reshape(-1, 64).take(band, 1), np.zeros(1, np.intp)
    component_mcus = [_group_blocks_by_mcu(component, band) for component in scan.components]
    blocks_per_mcu = [mcus.shape[1] for mcus in component_mcus]
    mcu_components = np.repeat(np.arange(len(component_mcus)), blocks_per_mcu)
    return np.concatenate(component_mcus, 1).reshape(-1, len(band)), mcu_components


def _group_blocks_by_mcu(component: ScanComponent, band: NDArray[np.intp]) -> NDArray[np.int16]:
    """Return the `band` coefficients of `component`, with the shape (MCUs, blocks per MCU, band).

    Partial MCUs are padded as in libjpeg, with blocks whose AC coefficients and DC difference are 0.
    """
    blocks, y_sampling, x_sampling, _ = component
    row_count, column_count = blocks.shape[:2]
    row_padding = -row_count % y_sampling
    column_padding = -column_count % x_sampling
    padded_blocks = np.pad(blocks.take(band, 2), ((0, row_padding), (0, column_padding), (0, 0)), "edge")
    padded_blocks[row_count:, :, 1:] = 0
    padded_blocks[:, column_count:, 1:] = 0
    mcu_column_count = padded_blocks.shape[1] // x_sampling
    # The axes become (MCU row, MCU column, block row, block column, coefficient).
    mcus = padded_blocks.reshape(-1, y_sampling, mcu_column_count, x_sampling, len(band)).swapaxes(1, 2)
    mcus[-1, :, y_sampling - row_padding :, :, 0] = mcus[-1, :, -1:, -1:, 0]
    return mcus.reshape(-1, y_sampling * x_sampling, len(band))


def _encode_magnitudes(values: Int32Array) -> tuple[Int32Array, Int32Array]:
    """Return the extra bits of `values`, in ones' complement if negative, and the count of those bits."""
    bit_counts = BIT_LENGTHS.take(np.abs(values))
    extra_bits = (values + (values >> 31)) & ((1 << bit_counts) - 1)
    return extra_bits.astype(np.int32, copy=False), bit_counts


def _create_raw_bit_tokens(sort_keys: Int32Array, bits: Int32Array) -> _Tokens:
    return _Tokens(sort_keys, np.full_like(sort_keys, RAW_BITS_SYMBOL), bits, np.ones_like(sort_keys))
