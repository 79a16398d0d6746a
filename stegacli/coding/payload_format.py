"""Serialization of a payload of bits, text or bytes, which preserves its type.

A packed payload is one header byte, followed by the data. From its highest bit, the header holds the version
(2 bits), the kind (2 bits), a compression flag (1 bit), and the number of padding bits in the data (3 bits).
"""

import re
import unicodedata
import zlib
from base64 import b64encode
from dataclasses import dataclass

import numpy as np

from stegacli.errors import InputError

MAX_PAYLOAD_BYTES = 64 << 20  # before compression, and so also after unpacking
PAYLOAD_VERSION = 1
PAYLOAD_HEADER_BYTES = 1
KIND_BYTES = 0
KIND_TEXT = 1
KIND_BITS = 2
VERSION_SHIFT = 6
KIND_SHIFT = 4
KIND_MASK = 0b11
COMPRESSED_FLAG = 0b1000
PADDING_MASK = 0b111

RAW_DEFLATE_WBITS = -15
FAST_COMPRESSION_THRESHOLD_BYTES = 1 << 20
PREVIEW_CHARACTERS = 60


@dataclass(frozen=True)
class Bits:
    """A string of the digits 0 and 1. White space in `digits` is removed."""

    digits: str

    def __post_init__(self) -> None:
        invalid_match = re.search(r"[^01\s\ufeff]", self.digits)
        if invalid_match:
            character = invalid_match[0]
            character_name = unicodedata.name(character, "unnamed").lower()
            raise InputError(
                f"the bits hold {character!r} ({character_name}) at character {invalid_match.start() + 1:,}",
                "Use only 0 and 1, or give it as --text or --file.",
            )
        object.__setattr__(self, "digits", "".join(self.digits.replace("\ufeff", "").split()))

    def __str__(self) -> str:
        return self.digits


Payload = Bits | str | bytes


def count_payload_bits(payload: Payload) -> int:
    """Return the size of `payload` before packing."""
    if isinstance(payload, Bits):
        return len(payload.digits)
    return 8 * len(_encode_data(payload))


def format_payload_as_file(payload: Payload) -> bytes:
    """Return the file content for `payload`. Bits are written as a line of digits."""
    if isinstance(payload, Bits):
        return f"{payload}\n".encode()
    return _encode_data(payload)


def format_payload_as_json(payload: Payload) -> tuple[str, str]:
    """Return the kind of `payload` and its value as text. Bytes are encoded in base64."""
    if isinstance(payload, bytes):
        return "file", b64encode(payload).decode()
    kind = "bits" if isinstance(payload, Bits) else "text"
    return kind, str(payload)


def describe_payload(payload: Payload) -> str:
    """Return a short noun phrase for use in messages."""
    if isinstance(payload, bytes):
        return f"a file of {len(payload):,} bytes"
    preview = f"{payload}"
    if len(preview) > PREVIEW_CHARACTERS:
        preview = preview[:PREVIEW_CHARACTERS] + "…"
    return f"the bits {preview}" if isinstance(payload, Bits) else f'the text "{preview}"'


def pack_payload(payload: Payload) -> bytes:
    """Return the header byte and the data, which is compressed if that makes it shorter."""
    data = _encode_data(payload)
    if not data:
        raise InputError("the payload is empty", "Give at least one bit.")
    if len(data) > MAX_PAYLOAD_BYTES:
        raise InputError(f"the payload is over the limit of {MAX_PAYLOAD_BYTES >> 20} MB", "Split it.")
    compression_level = 9 if len(data) < FAST_COMPRESSION_THRESHOLD_BYTES else 6
    compressed_data = zlib.compress(data, compression_level, RAW_DEFLATE_WBITS)
    padding_bits = -count_payload_bits(payload) % 8
    header = PAYLOAD_VERSION << VERSION_SHIFT | _get_kind(payload) << KIND_SHIFT | padding_bits
    if len(compressed_data) < len(data):
        return bytes([header | COMPRESSED_FLAG]) + compressed_data
    return bytes([header]) + data


def unpack_payload(packed: bytes) -> Payload:
    """Invert `pack_payload`. `packed` is validated, because anyone can encrypt under the public key."""
    header = int.from_bytes(packed[:PAYLOAD_HEADER_BYTES])
    data = packed[PAYLOAD_HEADER_BYTES:]
    kind = header >> KIND_SHIFT & KIND_MASK
    if header >> VERSION_SHIFT != PAYLOAD_VERSION or kind > KIND_BITS:
        raise _create_invalid_payload_error()
    try:
        if header & COMPRESSED_FLAG:
            data = _decompress_data(data)
        if kind == KIND_BITS:
            return _decode_bits(data, header & PADDING_MASK)
        return data.decode() if kind == KIND_TEXT else data
    except (zlib.error, UnicodeDecodeError):
        raise _create_invalid_payload_error() from None


def _get_kind(payload: Payload) -> int:
    if isinstance(payload, Bits):
        return KIND_BITS
    return KIND_BYTES if isinstance(payload, bytes) else KIND_TEXT


def _encode_data(payload: Payload) -> bytes:
    if isinstance(payload, Bits):
        # The lowest bit of an ASCII 0 or 1 is the digit's value.
        return np.packbits(np.frombuffer(payload.digits.encode(), np.uint8) & 1).tobytes()
    if isinstance(payload, bytes):
        return payload
    try:
        return payload.encode()
    except UnicodeEncodeError:
        raise InputError("the text is not UTF-8", "Save it as UTF-8, or give it as --file.") from None


def _decode_bits(data: bytes, padding_bits: int) -> Bits:
    bit_count = max(0, 8 * len(data) - padding_bits)
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=bit_count)
    return Bits((bits + ord("0")).tobytes().decode())


def _decompress_data(compressed_data: bytes) -> bytes:
    decompressor = zlib.decompressobj(RAW_DEFLATE_WBITS)
    data = decompressor.decompress(compressed_data, MAX_PAYLOAD_BYTES + 1)
    if not decompressor.eof or len(data) > MAX_PAYLOAD_BYTES:
        raise _create_invalid_payload_error()
    return data


def _create_invalid_payload_error() -> InputError:
    return InputError("the payload decrypts correctly, but is not valid", "A newer stegacli may read it.")
