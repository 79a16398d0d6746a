"""Entropy coding of small integers with asymmetric numeral systems. Stored models depend on all of it.

Symbols have the shape (slices, items, channels). Each is coded with the histogram of its context: the class
of its channel, its value in the previous slice, and the activity (mean magnitude) of its item in that slice.
No step depends on floating-point rounding.
"""

import struct
import zlib

import constriction
import numpy as np
from numpy.typing import NDArray

SymbolArray = NDArray[np.int16]

MAX_SYMBOL_MAGNITUDE = 2047
CHANNEL_CLASS_COUNT = 8
SYMBOLS_PER_CLASS = 30_000  # each class adds histograms, whose size must be amortized
PREVIOUS_VALUE_COUNT = 5  # the previous value is clipped to the range from −2 to 2
ACTIVITY_LEVEL_COUNT = 5  # the last level is reserved for the first slice
ACTIVITY_THRESHOLDS = (1, 3, 7)  # in quarters of the mean magnitude of an item
CONTEXT_COUNT = CHANNEL_CLASS_COUNT * PREVIOUS_VALUE_COUNT * ACTIVITY_LEVEL_COUNT
# The shape, the minimum and maximum symbol, and the length of the compressed tables.
HEADER_STRUCT = struct.Struct("<3I2hI")
# A histogram count is stored as a one-byte index into this table, whose entries are about 20% apart.
QUANTIZED_COUNTS = np.array([0, *((4 + code % 4) << (code // 4) for code in range(127))], np.float64)


def encode_symbols(symbols: SymbolArray, channel_classes: NDArray[np.uint8] | None = None) -> bytes:
    """Return the header, the tables and the coded `symbols`. By default, `classify_channels` sets classes."""
    if channel_classes is None:
        channel_classes = classify_channels(symbols)
    contexts = _compute_all_contexts(symbols, channel_classes)
    min_symbol = int(symbols.min())
    count_codes = np.searchsorted(QUANTIZED_COUNTS, 4 * _count_symbols(symbols, contexts)).astype(np.uint8)
    max_symbol = min_symbol + count_codes.shape[1] - 1
    models = _build_models(count_codes)
    # The coder is a stack, so symbols are encoded in the reverse of the decoding order.
    coder = constriction.stream.stack.AnsCoder()
    for slice_symbols, slice_contexts in zip(symbols[::-1], contexts[::-1], strict=True):
        for context, indices in reversed(_group_by_context(slice_contexts)):
            coder.encode_reverse(
                slice_symbols.ravel()[indices].astype(np.int32) - min_symbol, models[context]
            )
    compressed_tables = zlib.compress(channel_classes.tobytes() + count_codes.tobytes(), 9)
    header = HEADER_STRUCT.pack(*symbols.shape, min_symbol, max_symbol, len(compressed_tables))
    return header + compressed_tables + coder.get_compressed().astype("<u4").tobytes()


def decode_symbols(data: bytes, expected_count: int) -> SymbolArray:
    """Invert `encode_symbols`. Raise ValueError unless `data` holds exactly `expected_count` symbols."""
    try:
        return _decode_symbols(data, expected_count)
    except (struct.error, zlib.error, LookupError) as error:
        raise ValueError("the entropy coder's header or tables are damaged") from error


def estimate_coded_bits(symbols: SymbolArray) -> float:
    """Return the size of the output of `encode_symbols`, excluding its header and tables."""
    counts = _count_symbols(symbols, _compute_all_contexts(symbols, classify_channels(symbols)))
    probabilities = counts.clip(1) / counts.sum(1, keepdims=True).clip(1)
    return float(-(counts * np.log2(probabilities)).sum())


def classify_channels(symbols: SymbolArray) -> NDArray[np.uint8]:
    """Return a class for each channel, such that channels of similar mean magnitude share one."""
    log_magnitudes = np.log(np.abs(symbols).mean((0, 1)) + 0.01)
    class_count = min(CHANNEL_CLASS_COUNT, 1 + symbols.size // SYMBOLS_PER_CLASS)
    offsets = log_magnitudes - log_magnitudes.min()
    return (0.999 * class_count * offsets / (np.ptp(log_magnitudes) + 1e-9)).astype(np.uint8)


def _decode_symbols(data: bytes, expected_count: int) -> SymbolArray:
    header_fields = HEADER_STRUCT.unpack_from(data)
    slice_count, item_count, channel_count, min_symbol, max_symbol, table_bytes = header_fields
    symbol_count = slice_count * item_count * channel_count
    if symbol_count != expected_count:
        raise ValueError(f"the header has another number of symbols: {symbol_count}, not {expected_count}")
    if not -MAX_SYMBOL_MAGNITUDE <= min_symbol < max_symbol <= MAX_SYMBOL_MAGNITUDE + 1:
        raise ValueError(f"the symbol range from {min_symbol} to {max_symbol} is not valid")

    alphabet_size = max_symbol - min_symbol + 1
    tables_end = HEADER_STRUCT.size + table_bytes
    table_data = zlib.decompressobj().decompress(
        data[HEADER_STRUCT.size : tables_end], channel_count + CONTEXT_COUNT * alphabet_size
    )
    tables = np.frombuffer(table_data, np.uint8)
    channel_classes = tables[:channel_count]
    models = _build_models(tables[channel_count:].reshape(CONTEXT_COUNT, alphabet_size))

    coder = constriction.stream.stack.AnsCoder(np.frombuffer(data[tables_end:], "<u4").astype("u4"))
    symbols = np.zeros((slice_count, item_count, channel_count), np.int16)
    previous_slice = None
    for slice_symbols in symbols:
        slice_contexts = _compute_contexts(previous_slice, channel_classes, item_count)
        for context, indices in _group_by_context(slice_contexts):
            slice_symbols.ravel()[indices] = coder.decode(models[context], len(indices)) + min_symbol
        previous_slice = slice_symbols
    if not coder.is_empty():
        raise ValueError("the coded data continues after the last symbol")
    return symbols


def _compute_contexts(
    previous_slice: SymbolArray | None, channel_classes: NDArray[np.uint8], item_count: int
) -> NDArray[np.uint8]:
    """Return the (items, channels) contexts of the slice that follows `previous_slice`."""
    class_offsets = channel_classes * np.uint8(PREVIOUS_VALUE_COUNT * ACTIVITY_LEVEL_COUNT)
    if previous_slice is None:
        return np.tile(class_offsets + np.uint8(ACTIVITY_LEVEL_COUNT - 1), (item_count, 1))
    activities = 4 * np.abs(previous_slice).sum(1, keepdims=True) // len(channel_classes)
    activity_levels = np.digitize(activities, ACTIVITY_THRESHOLDS).astype(np.int16)
    value_offsets = (previous_slice.clip(-2, 2) + 2) * np.int16(ACTIVITY_LEVEL_COUNT)
    return (class_offsets + value_offsets + activity_levels).astype(np.uint8)


def _compute_all_contexts(symbols: SymbolArray, channel_classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    item_count = symbols.shape[1]
    previous_slices = (None, *symbols[:-1])
    return np.stack(
        [_compute_contexts(previous, channel_classes, item_count) for previous in previous_slices]
    )


def _count_symbols(symbols: SymbolArray, contexts: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return a (contexts, alphabet size) histogram. The alphabet starts at the minimum symbol."""
    alphabet_size = max(2, int(np.ptp(symbols)) + 1)
    bin_indices = contexts.astype(np.int32) * alphabet_size + (symbols - symbols.min())
    counts = np.bincount(bin_indices.ravel(), minlength=CONTEXT_COUNT * alphabet_size)
    return counts.reshape(CONTEXT_COUNT, alphabet_size)


def _build_models(count_codes: NDArray[np.uint8]) -> dict[int, object]:
    """Return a categorical distribution for each context that occurs."""
    return {
        context: constriction.stream.model.Categorical(QUANTIZED_COUNTS[codes], perfect=False)
        for context, codes in enumerate(count_codes)
        if codes.any()
    }


def _group_by_context(contexts: NDArray[np.uint8]) -> list[tuple[int, NDArray[np.intp]]]:
    """Return each context that occurs, in ascending order, with the flat indices at which it does."""
    counts = np.bincount(contexts.ravel())
    used_contexts = np.flatnonzero(counts)
    sorted_indices = np.argsort(contexts.ravel(), kind="stable")
    index_groups = np.split(sorted_indices, counts[used_contexts].cumsum()[:-1])
    return list(zip(used_contexts.tolist(), index_groups, strict=True))
