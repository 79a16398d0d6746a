"""Public-key encryption to addresses with HPKE (RFC 9180), so that sender and recipient share no secret.

An envelope starts with a tag byte. For one recipient, the HPKE ciphertext of the data follows. For several,
there follow one slot per recipient, with the HPKE ciphertext of a content key, and the data under that key.
"""

import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from stegacli.crypto.addresses import Address
from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.keys import Key
from stegacli.crypto.stream import derive_key
from stegacli.errors import InputError

HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
HPKE_INFO = b"stegacli envelope 1"
BODY_CIPHER = AeadCipher("envelope 1")
# The tag byte is this value plus the recipient count. The first byte of a packed payload is always lower.
ENVELOPE_TAG_BASE = 0x80
MAX_RECIPIENT_COUNT = 63
HPKE_OVERHEAD_BYTES = 48
CONTENT_KEY_BYTES = 32
SLOT_BYTES = HPKE_OVERHEAD_BYTES + CONTENT_KEY_BYTES
MULTIPLE_RECIPIENTS_WARNING = (
    "With several addresses, anyone with stegacli can tell that there is a message, though not read it."
)


@dataclass(frozen=True)
class RecipientKeys:
    """The distinct addresses to which an envelope is encrypted."""

    addresses: tuple[Address, ...]

    @classmethod
    def parse(cls, lines: str | Sequence[str]) -> "RecipientKeys | None":
        """Parse and validate one address or several. Return None if `lines` is an empty sequence."""
        if isinstance(lines, str):
            lines = [lines]
        addresses = tuple(dict.fromkeys(map(Address.parse, lines)))
        if not addresses:
            return None
        if len(addresses) > MAX_RECIPIENT_COUNT:
            raise InputError(
                f"--to has {len(addresses)} addresses; expected at most {MAX_RECIPIENT_COUNT}",
                f"Give up to {MAX_RECIPIENT_COUNT}.",
            )
        if Key.public().identity.address in addresses:
            raise InputError(
                "--to is the address of the public key, which everyone has",
                "Ask the recipient for the address of their own key.",
            )
        recipients = cls(addresses)
        recipients.encrypt(b"")  # raises InputError for an invalid X25519 public key
        return recipients

    @property
    def embedding_key(self) -> Key:
        """The key that locates the envelope in a cover. Every recipient can derive it, so it is no secret."""
        if len(self.addresses) > 1:
            return Key.public()
        return derive_inbox_key(self.addresses[0])

    @property
    def overhead_bytes(self) -> int:
        """The size of an envelope minus the size of its data."""
        if len(self.addresses) > 1:
            return 1 + len(self.addresses) * SLOT_BYTES + BODY_CIPHER.overhead_bytes
        return 1 + HPKE_OVERHEAD_BYTES

    def split_recipients(self) -> list["RecipientKeys"]:
        return [RecipientKeys((address,)) for address in self.addresses]

    def encrypt(self, data: bytes) -> bytes:
        """Return an envelope that each recipient can decrypt to `data`."""
        tag = bytes([ENVELOPE_TAG_BASE + len(self.addresses)])
        if len(self.addresses) == 1:
            return tag + _encrypt_to_address(data, self.addresses[0])
        content_key = secrets.token_bytes(CONTENT_KEY_BYTES)
        slots = b"".join(_encrypt_to_address(content_key, address) for address in self.addresses)
        return tag + slots + BODY_CIPHER.encrypt(content_key, data)


def is_envelope(data: bytes) -> bool:
    return ENVELOPE_TAG_BASE < int.from_bytes(data[:1]) <= ENVELOPE_TAG_BASE + MAX_RECIPIENT_COUNT


def decrypt_envelope(envelope: bytes, keys: Iterable[Key]) -> tuple[bytes, Key] | None:
    """Return the data and the first of `keys` that decrypts it, or None."""
    for key in keys:
        if key.is_public:
            continue
        data = _decrypt_with_key(envelope, key)
        if data:
            return data, key
    return None


def _encrypt_to_address(plaintext: bytes, address: Address) -> bytes:
    try:
        public_key = X25519PublicKey.from_public_bytes(address.agreement_key)
        return HPKE_SUITE.encrypt(plaintext, public_key, HPKE_INFO)
    except ValueError:
        raise InputError("an address holds no usable key", "Ask the recipient for it again.") from None


def _decrypt_with_key(envelope: bytes, key: Key) -> bytes | None:
    recipient_count = envelope[0] - ENVELOPE_TAG_BASE
    body = envelope[1:]
    if recipient_count <= 1:
        return _decrypt_hpke(body, key)
    slots_end = recipient_count * SLOT_BYTES
    for slot_start in range(0, slots_end, SLOT_BYTES):
        content_key = _decrypt_hpke(body[slot_start : slot_start + SLOT_BYTES], key)
        if content_key is None:
            continue
        with suppress(ValueError):  # the ciphertext may be truncated
            data = BODY_CIPHER.decrypt(content_key, body[slots_end:])
            if data:
                return data
    return None


def _decrypt_hpke(ciphertext: bytes, key: Key) -> bytes | None:
    try:
        return HPKE_SUITE.decrypt(ciphertext, key.identity.agreement_key, HPKE_INFO)
    except (InvalidTag, ValueError):
        return None


def derive_inbox_key(address: Address) -> Key:
    """Return the embedding key of envelopes whose only recipient is `address`."""
    return Key(derive_key(address.agreement_key, "inbox"), origin="an address")
