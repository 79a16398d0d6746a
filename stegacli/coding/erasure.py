"""A systematic rateless erasure code: any symbols decode, given about as many as there are source symbols.

The first symbols are the source data. Each later symbol is a random linear combination, over GF(256), of the
source symbols in one generation. Generations are interleaved, so a burst of losses is spread over all.
"""

import numpy as np
from numpy.typing import NDArray

from stegacli.crypto.stream import KeyedStream

ByteArray = NDArray[np.uint8]

MAX_GENERATION_SYMBOLS = 128  # the cost per symbol grows with the generation size
FIELD_POLYNOMIAL = 0x11D


def _build_multiplication_table() -> ByteArray:
    products = np.zeros((256, 256), np.int64)
    multipliers = np.arange(256)[:, None]
    multiplicands = np.arange(256)
    for bit_index in range(8):
        products ^= (multipliers >> bit_index & 1) * multiplicands
        multiplicands = multiplicands << 1 ^ (multiplicands >> 7) * FIELD_POLYNOMIAL
    return products.astype(np.uint8)


FIELD_PRODUCTS = _build_multiplication_table()
FIELD_INVERSES = (FIELD_PRODUCTS == 1).argmax(1)


class ErasureCode:
    """The encoder and incremental decoder for `data_bytes` of data, in symbols of `symbol_bytes`."""

    def __init__(self, data_bytes: int, symbol_bytes: int) -> None:
        self._data_bytes = data_bytes
        self._symbol_bytes = symbol_bytes
        self.source_symbol_count = -(-data_bytes // symbol_bytes)
        self._generation_count = -(-self.source_symbol_count // MAX_GENERATION_SYMBOLS)
        # For each generation that is not yet decoded, the received symbols by index.
        self._pending_symbols: list[dict[int, bytes]] = [{} for _ in range(self._generation_count)]
        self._decoded_generations: dict[int, ByteArray] = {}

    def encode_symbol(self, data: bytes, symbol_index: int) -> bytes:
        if symbol_index < self.source_symbol_count:
            return self._get_source_symbol(data, symbol_index)
        source_indices = self._get_source_indices(symbol_index)
        generation_data = b"".join(self._get_source_symbol(data, index) for index in source_indices)
        source_symbols = np.frombuffer(generation_data, np.uint8).reshape(-1, self._symbol_bytes)
        terms = FIELD_PRODUCTS[self._compute_coefficients(symbol_index)[:, None], source_symbols]
        return np.bitwise_xor.reduce(terms, 0).tobytes()

    def receive_symbol(self, symbol_index: int, symbol: bytes) -> None:
        """Store `symbol`, and decode its generation if enough independent symbols have arrived."""
        generation_index = symbol_index % self._generation_count
        if generation_index in self._decoded_generations:
            return
        symbols = self._pending_symbols[generation_index]
        symbols[symbol_index] = symbol
        if len(symbols) < len(self._get_source_indices(symbol_index)):
            return
        source_symbols = self._solve_generation(symbols)
        if source_symbols is not None:
            self._decoded_generations[generation_index] = source_symbols
            symbols.clear()

    @property
    def received_fraction(self) -> float:
        """The number of useful symbols received, as a fraction of `source_symbol_count`."""
        pending_count = sum(map(len, self._pending_symbols))
        decoded_count = sum(map(len, self._decoded_generations.values()))
        return (pending_count + decoded_count) / self.source_symbol_count

    def get_decoded_data(self) -> bytes | None:
        """Return the data, or None until every generation is decoded."""
        if len(self._decoded_generations) < self._generation_count:
            return None
        symbols = np.empty((self.source_symbol_count, self._symbol_bytes), np.uint8)
        for generation_index, source_symbols in self._decoded_generations.items():
            symbols[generation_index :: self._generation_count] = source_symbols
        return symbols.tobytes()[: self._data_bytes]

    def _get_source_symbol(self, data: bytes, symbol_index: int) -> bytes:
        start = symbol_index * self._symbol_bytes
        return data[start : start + self._symbol_bytes].ljust(self._symbol_bytes, b"\0")

    def _get_source_indices(self, symbol_index: int) -> range:
        """Return the indices of the source symbols in the generation of `symbol_index`."""
        return range(symbol_index % self._generation_count, self.source_symbol_count, self._generation_count)

    def _compute_coefficients(self, symbol_index: int) -> ByteArray:
        source_indices = self._get_source_indices(symbol_index)
        if symbol_index < self.source_symbol_count:
            return (np.array(source_indices) == symbol_index).astype(np.uint8)
        stream = KeyedStream(bytes(32), f"erasure 1 {symbol_index}")
        return np.frombuffer(stream.draw_bytes(len(source_indices)), np.uint8)

    def _solve_generation(self, symbols: dict[int, bytes]) -> ByteArray | None:
        """Return the source symbols by Gauss-Jordan elimination, or None if the rank is too low."""
        # Sorting puts the source symbols first. They are the cheapest pivots, because they are unit rows.
        matrix = np.array([self._build_augmented_row(index, symbols[index]) for index in sorted(symbols)])
        is_unused_row = np.ones(len(matrix), bool)
        pivot_rows = []
        for column in range(matrix.shape[1] - self._symbol_bytes):
            needs_elimination = matrix[:, column] != 0
            is_pivot_candidate = needs_elimination & is_unused_row
            pivot_row = int(is_pivot_candidate.argmax())
            if not is_pivot_candidate[pivot_row]:
                return None
            is_unused_row[pivot_row] = False
            needs_elimination[pivot_row] = False
            matrix[pivot_row] = FIELD_PRODUCTS[FIELD_INVERSES[matrix[pivot_row, column]]][matrix[pivot_row]]
            factors = matrix[needs_elimination, column, None]
            matrix[needs_elimination] ^= FIELD_PRODUCTS[factors, matrix[pivot_row]]
            pivot_rows.append(pivot_row)
        return matrix[pivot_rows, -self._symbol_bytes :]

    def _build_augmented_row(self, symbol_index: int, symbol: bytes) -> ByteArray:
        return np.append(self._compute_coefficients(symbol_index), np.frombuffer(symbol, np.uint8))
