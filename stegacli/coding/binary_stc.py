"""Extraction for a binary syndrome-trellis code (Filler, Judas and Fridrich, 2011).

Version 1 of the `none` level uses it. Each message bit is the parity of some carrier bits. A carrier has the
shape (columns, runs), and a message has the shape (message bits per run, runs).
"""

import numpy as np

from stegacli.coding.convolutional import BitArray
from stegacli.crypto.stream import KeyedStream

CONSTRAINT_HEIGHT = 7  # the number of message bits that one carrier bit affects
STATE_COUNT = 1 << CONSTRAINT_HEIGHT


class BinarySyndromeTrellisCode:
    """The code for runs of `message_bit_count` message bits in `column_count` carrier bits."""

    def __init__(self, stream: KeyedStream, message_bit_count: int, column_count: int) -> None:
        self.message_bit_count = message_bit_count
        self._block_starts = np.arange(message_bit_count + 1) * column_count // message_bit_count
        # Every parity-check column has its first and last bit set. The columns in one block, which start
        # at the same message bit, are distinct.
        block_widths = np.diff(self._block_starts)
        permutations = stream.draw_permutations(len(block_widths), STATE_COUNT // 4)
        middle_bits = permutations[np.arange(permutations.shape[1]) < block_widths[:, None]]
        self._check_columns = (middle_bits << 1 | 1 | STATE_COUNT // 2).astype(np.uint8)

    def compute_syndrome(self, carrier: BitArray) -> BitArray:
        """Return the message that `carrier` encodes."""
        block_sums = np.bitwise_xor.reduceat(carrier * self._check_columns[:, None], self._block_starts[:-1])
        syndrome: BitArray = block_sums & np.uint8(1)
        for delay in range(1, CONSTRAINT_HEIGHT):
            syndrome[delay:] ^= block_sums[:-delay] >> delay & 1
        return syndrome
