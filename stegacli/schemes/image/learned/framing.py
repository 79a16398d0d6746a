"""Converting a payload to and from the fixed number of bits that a learned model carries."""

import secrets

import numpy as np

from stegacli.coding.convolutional import BitArray
from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES, Bits, Payload, pack_payload
from stegacli.crypto.aead import AeadCipher
from stegacli.errors import InputError
from stegacli.files.inputs import Input

CIPHER = AeadCipher("learned model 1")
RAW_BITS_CAVEAT = "neither private nor checked"


def get_capacity_bytes(bit_count: int) -> int:
    """Return the largest compressed payload in `bit_count` bits. If it is 0, the model carries raw bits."""
    return max(0, bit_count // 8 - CIPHER.overhead_bytes - PAYLOAD_HEADER_BYTES)


def check_payload(payload: Payload, bit_count: int, model_source: Input) -> None:
    """Raise InputError if a model of `bit_count` bits cannot carry `payload`."""
    capacity_bytes = get_capacity_bytes(bit_count)
    if capacity_bytes == 0:
        if not isinstance(payload, Bits) or len(payload.digits) != bit_count:
            raise InputError(
                f"{model_source}: has too few bits for encryption or a length field, "
                f"so it carries exactly {bit_count} raw bits",
                f"Give {bit_count} digits to --bits, or leave out --model.",
            )
        return
    payload_bytes = len(pack_payload(payload)) - PAYLOAD_HEADER_BYTES
    if payload_bytes > capacity_bytes:
        raise InputError(
            f"{model_source}: holds {8 * capacity_bytes:,} bits ({capacity_bytes:,} bytes), "
            f"and the payload takes {payload_bytes:,} bytes",
            "Shorten it, train a model with more --bits, or leave out --model.",
        )


def encrypt_to_bits(payload: Payload, bit_count: int, secret: bytes) -> BitArray:
    """Return `payload`, encrypted and padded with random bits to `bit_count`."""
    padded_ciphertext = CIPHER.encrypt(secret, pack_payload(payload)) + secrets.token_bytes(bit_count // 8)
    return np.unpackbits(np.frombuffer(padded_ciphertext, np.uint8), count=bit_count)


def decrypt_bits(bits: BitArray, secret: bytes) -> bytes | None:
    """Return the packed payload in `bits`, or None. No length is stored: only one prefix authenticates."""
    padded_ciphertext = np.packbits(bits).tobytes()
    for length in range(CIPHER.overhead_bytes + 1, len(padded_ciphertext) + 1):
        if packed_payload := CIPHER.decrypt(secret, padded_ciphertext[:length]):
            return packed_payload
    return None
