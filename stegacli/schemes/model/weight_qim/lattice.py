"""Dithered quantization index modulation (QIM) on a flat array of weights.

Replacing mantissa bits would make them uniform, and those of trained weights are not quite uniform. Instead,
each weight moves to a keyed, dithered lattice on an arcsinh scale, where floats are about evenly spaced.
Without the secret, the change is noise that is independent of the weight, and every histogram stays smooth.
"""

import math
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.stream import KeyedStream

# float16 or float32, as the model stores them.
FlatWeights = NDArray[np.floating[Any]]

# The cipher needs no nonce, because each model has a new secret.
PAYLOAD_CIPHER = AeadCipher("attachments 1")
NONCE_BITS = 128
# The header is `CHECK_BITS` zeros followed by the length of the ciphertext, XORed with a keyed mask.
CHECK_BITS = 128
LENGTH_BITS = 32
HEADER_BYTES = (CHECK_BITS + LENGTH_BITS) // 8
# A wrong secret matches this many check bits with a probability of 10⁻¹².
MIN_MATCHING_CHECK_BITS = 104
# At either limit, a weight changes by about 0.5%.
MAX_BITS_PER_WEIGHT = {"float16": 4.375, "float32": 17.375}
# Below this magnitude, float16 values are evenly spaced.
LINEAR_RANGE_LIMIT = 2.0**-14
# The ratio of the lattice step to the widest gap between adjacent floats.
STEP_MARGIN_FACTOR = 1.01


class DamagedAttachmentsError(Exception):
    """The header matches the secret, but the payload is incomplete or fails authentication."""


def get_capacity_bytes(weight_count: int, precision: str) -> int:
    """Return the maximum payload size for `weight_count` weights, which is 0 for an integer `precision`."""
    bit_count = int((weight_count - NONCE_BITS) * MAX_BITS_PER_WEIGHT.get(precision, 0))
    return max(0, bit_count // 8 - HEADER_BYTES - PAYLOAD_CIPHER.overhead_bytes)


def generate_nonce() -> bytes:
    return secrets.token_bytes(NONCE_BITS // 8)


def read_nonce(weights: FlatWeights) -> bytes:
    """Return the least significant bits of `NONCE_BITS` weights. They are effectively random in any model."""
    nonce_words = _view_as_words(weights)[_get_nonce_indices(len(weights))]
    return np.packbits(nonce_words & 1).tobytes()


def _write_nonce(weights: FlatWeights, nonce: bytes) -> None:
    words = _view_as_words(weights)
    nonce_indices = _get_nonce_indices(len(weights))
    nonce_bits = np.unpackbits(np.frombuffer(nonce, np.uint8))
    words[nonce_indices] = (words[nonce_indices] >> 1 << 1) | nonce_bits


def embed_payload(weights: FlatWeights, nonce: bytes, secret: bytes, payload: bytes) -> None:
    """Encrypt `payload` with `secret`, and embed it and `nonce` in `weights` in place.

    Bit i goes to weight i mod N of the keyed order, so every weight carries one bit before any carries two.
    """
    _write_nonce(weights, nonce)
    header_mask, weight_indices, dither = _derive_keyed_layout(secret, len(weights))
    ciphertext = PAYLOAD_CIPHER.encrypt(secret, payload)
    header = np.frombuffer(len(ciphertext).to_bytes(HEADER_BYTES), np.uint8) ^ header_mask
    bits = np.unpackbits(np.frombuffer(header.tobytes() + ciphertext, np.uint8))
    weight_indices = weight_indices[: len(bits)]
    dither = dither[: len(bits)]

    # A weight that carries k bits moves to the nearest point of the coset `symbol + dither` modulo 2^k.
    used_weight_count = len(weight_indices)
    symbols = np.zeros(used_weight_count)
    periods = np.ones(used_weight_count)
    for start in range(0, len(bits), used_weight_count):
        bit_plane = bits[start : start + used_weight_count]
        symbols[: len(bit_plane)] += bit_plane * periods[: len(bit_plane)]
        periods[: len(bit_plane)] *= 2
    offsets = symbols + dither
    points = (
        np.rint((_convert_to_lattice_scale(weights[weight_indices]) - offsets) / periods) * periods + offsets
    )
    weights[weight_indices] = LINEAR_RANGE_LIMIT * np.sinh(points * _get_lattice_step(weights))


def extract_payload(weights: FlatWeights, secret: bytes) -> bytes | None:
    """Return the payload, or None if `weights` have none for `secret`.

    Raise `DamagedAttachmentsError` if the header matches but the payload cannot be decrypted.
    """
    header_mask, weight_indices, dither = _derive_keyed_layout(secret, len(weights))

    def read_bytes(byte_count: int) -> NDArray[np.uint8]:
        bit_count = 8 * byte_count
        points = np.rint(
            _convert_to_lattice_scale(weights[weight_indices[:bit_count]]) - dither[:bit_count]
        ).astype(np.int64)
        plane_count = math.ceil(bit_count / len(weight_indices))
        bit_planes = [((points >> plane_index) & 1).astype(np.uint8) for plane_index in range(plane_count)]
        return np.packbits(np.concatenate(bit_planes)[:bit_count])

    header = read_bytes(HEADER_BYTES) ^ header_mask
    matching_bit_count = CHECK_BITS - np.unpackbits(header)[:CHECK_BITS].sum()
    if matching_bit_count < MIN_MATCHING_CHECK_BITS:
        return None
    ciphertext_length = int.from_bytes(header[CHECK_BITS // 8 :].tobytes())
    max_ciphertext_length = (
        get_capacity_bytes(len(weights), weights.dtype.name) + PAYLOAD_CIPHER.overhead_bytes
    )
    if ciphertext_length > max_ciphertext_length:
        raise DamagedAttachmentsError
    ciphertext = read_bytes(HEADER_BYTES + ciphertext_length)[HEADER_BYTES:].tobytes()
    payload = PAYLOAD_CIPHER.decrypt(secret, ciphertext)
    if payload is None:
        raise DamagedAttachmentsError
    return payload


def _derive_keyed_layout(
    secret: bytes, weight_count: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.float32]]:
    """Return the header mask, the keyed order of the non-nonce weights, and their dither in [0, 1)."""
    stream = KeyedStream(secret, "attachments 1")
    header_mask = np.frombuffer(stream.draw_bytes(HEADER_BYTES), np.uint8)
    weight_indices = np.delete(np.arange(weight_count), _get_nonce_indices(weight_count))
    weight_indices = weight_indices[stream.draw_permutation(weight_count - NONCE_BITS)]
    dither = np.frombuffer(stream.draw_bytes(2 * len(weight_indices)), "<u2") / np.float32(1 << 16)
    return header_mask, weight_indices, dither


def _convert_to_lattice_scale(weights: FlatWeights) -> NDArray[np.float64]:
    """Return the position of each weight on the arcsinh scale, in lattice steps."""
    return np.arcsinh(weights.astype(np.float64) / LINEAR_RANGE_LIMIT) / _get_lattice_step(weights)


def _get_lattice_step(weights: FlatWeights) -> float:
    return STEP_MARGIN_FACTOR * float(np.finfo(weights.dtype).eps)


def _get_nonce_indices(weight_count: int) -> NDArray[np.int64]:
    return np.arange(NONCE_BITS) * weight_count // NONCE_BITS


def _view_as_words(weights: FlatWeights) -> NDArray[np.unsignedinteger[Any]]:
    return weights.view(f"u{weights.itemsize}")
