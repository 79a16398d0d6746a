"""Format version 1: a binary syndrome-trellis code in the least significant bits of the samples."""

import math
import secrets
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.binary_stc import BinarySyndromeTrellisCode
from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import Pixels
from stegacli.schemes.image.syndrome_trellis.layout import draw_start_and_stride

CIPHER = AeadCipher("exact level 1", nonce_bytes=12)
# The body is coded in independent runs of this many bytes.
RUN_BYTES = 32
RUN_BITS = 8 * RUN_BYTES
RUNS_PER_BATCH = 1024
# A width is the number of samples per bit. A greater width needs fewer changes, of lower cost.
MIN_WIDTH = 2
MAX_WIDTH = 24
# The header has the length and four zero bytes. It is XORed with a keyed pad.
HEADER_BYTES = 8
HEADER_SAMPLE_COUNT = 256
MAX_FIRST_RUN_END = HEADER_SAMPLE_COUNT + MAX_WIDTH * RUN_BITS


def compute_ciphertext_capacity(sample_count: int) -> int:
    """Return the capacity of `sample_count` samples, in bytes of ciphertext."""
    run_count = max(0, sample_count - HEADER_SAMPLE_COUNT) // (MIN_WIDTH * RUN_BITS)
    return run_count * RUN_BYTES


class _Version1Layout:
    """The codes and the sample indexes of one key's message, along a keyed traversal of the samples."""

    def __init__(self, secret: bytes, sample_count: int) -> None:
        self._secret = secret
        self._sample_count = sample_count
        stream = KeyedStream(secret, "exact level 1")
        self._start, self._stride = draw_start_and_stride(stream, sample_count)
        self.header_pad = int.from_bytes(stream.draw_bytes(HEADER_BYTES))

    def locate_header(self) -> tuple[BinarySyndromeTrellisCode, NDArray[np.int64]]:
        stream = KeyedStream(self._secret, "exact level 1 header")
        code = BinarySyndromeTrellisCode(stream, 8 * HEADER_BYTES, HEADER_SAMPLE_COUNT)
        return code, self.get_indexes(np.arange(HEADER_SAMPLE_COUNT)[:, None])

    def locate_body(
        self, ciphertext_bytes: int
    ) -> Iterator[tuple[BinarySyndromeTrellisCode, NDArray[np.int64]]]:
        """Yield the code and the sample indexes, of shape (samples per run, runs), of each batch of runs."""
        run_count = math.ceil(ciphertext_bytes / RUN_BYTES)
        samples_per_run = min(MAX_WIDTH * RUN_BITS, (self._sample_count - HEADER_SAMPLE_COUNT) // run_count)
        stream = KeyedStream(self._secret, "exact level 1 body")
        code = BinarySyndromeTrellisCode(stream, RUN_BITS, samples_per_run)
        first_run_offsets = HEADER_SAMPLE_COUNT + np.arange(samples_per_run)[:, None]
        for first_run_index in range(0, run_count, RUNS_PER_BATCH):
            run_indexes = np.arange(first_run_index, min(run_count, first_run_index + RUNS_PER_BATCH))
            yield code, self.get_indexes(first_run_offsets + run_indexes * samples_per_run)

    def get_indexes(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the indexes of the samples at `offsets` along the traversal."""
        return (offsets * self._stride + self._start) % self._sample_count


def extract_payload(samples: Pixels, secret: bytes) -> bytes | None:
    """Return the decrypted payload in the one-dimensional `samples`, or None."""
    capacity_bytes = compute_ciphertext_capacity(len(samples))
    if not capacity_bytes:
        return None
    layout = _Version1Layout(secret, len(samples))
    header = int.from_bytes(_extract_bytes(samples, *layout.locate_header())) ^ layout.header_pad
    ciphertext_bytes, zero_field = divmod(header, 1 << 32)
    if zero_field or not 0 < ciphertext_bytes <= capacity_bytes:
        return None
    batches = layout.locate_body(ciphertext_bytes)
    body = b"".join(_extract_bytes(samples, code, indexes) for code, indexes in batches)
    return CIPHER.decrypt(secret, body[:ciphertext_bytes])


def erase_payload(samples: Pixels, secret: bytes) -> Pixels:
    """Return a copy of the one-dimensional `samples` with the header and the first run randomized.

    The first run holds the nonce and the authentication tag, without which the rest cannot be decrypted.
    """
    layout = _Version1Layout(secret, len(samples))
    indexes = layout.get_indexes(np.arange(min(len(samples), MAX_FIRST_RUN_END)))
    erased_samples = samples.copy()
    erased_samples[indexes] ^= np.frombuffer(secrets.token_bytes(len(indexes)), np.uint8) & 1
    return erased_samples


def _extract_bytes(samples: Pixels, code: BinarySyndromeTrellisCode, indexes: NDArray[np.int64]) -> bytes:
    return np.packbits(code.compute_syndrome(samples[indexes] & np.uint8(1)).T).tobytes()
