"""Key derivation and keyed random streams.

The streams use ChaCha20, because the generators of numpy and torch may change between releases.
"""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from numpy.typing import NDArray

CHACHA20_NONCE_BYTES = 16


def derive_key(secret: bytes, label: str, byte_count: int = 32) -> bytes:
    """Derive a subkey from `secret`. Subkeys with different values of `label` are independent."""
    return HKDFExpand(hashes.SHA256(), byte_count, f"stegacli {label}".encode()).derive(secret)


class KeyedStream:
    """A random generator. Equal `secret` and `label` give the same sequence of draws in every release."""

    def __init__(self, secret: bytes, label: str) -> None:
        algorithm = algorithms.ChaCha20(derive_key(secret, label), bytes(CHACHA20_NONCE_BYTES))
        self._encryptor = Cipher(algorithm, None).encryptor()

    def draw_bytes(self, count: int) -> bytes:
        return self._encryptor.update(bytes(count))

    def draw_signs(self, count: int) -> NDArray[np.float32]:
        """Return `count` values of +1 or −1."""
        byte_count = -(-count // 8)
        bits = np.unpackbits(np.frombuffer(self.draw_bytes(byte_count), np.uint8), count=count)
        return 1 - 2 * bits.astype(np.float32)

    def draw_fractions(self, count: int) -> NDArray[np.float32]:
        """Return `count` uniform values in [0, 1), in steps of 1/256."""
        return np.divide(np.frombuffer(self.draw_bytes(count), np.uint8), 256, dtype=np.float32)

    def draw_permutation(self, count: int) -> NDArray[np.int64]:
        """Return a permutation of range(`count`)."""
        return self.draw_permutations(1, count)[0]

    def draw_permutations(self, permutation_count: int, count: int) -> NDArray[np.int64]:
        """Return what as many calls of `draw_permutation` would, as rows."""
        # The index in the low bits makes every sort key unique, so all sorting algorithms give one order.
        index_mask = np.uint64((1 << count.bit_length()) - 1)
        random_words = np.frombuffer(self.draw_bytes(8 * permutation_count * count), "<u8")
        sort_keys = random_words.reshape(permutation_count, count) & ~index_mask
        sort_keys |= np.arange(count, dtype=np.uint64)
        sort_keys.sort()
        sort_keys &= index_mask
        return sort_keys.view(np.int64)
