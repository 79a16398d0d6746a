"""Addresses: the public keys of a Key as one line of text, for signature verification and encryption."""

import base64
import hashlib
from contextlib import suppress
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from stegacli.crypto.stream import derive_key
from stegacli.errors import InputError

ADDRESS_PREFIX = "stegacli-address-"
ADDRESS_VERSION = 1
PUBLIC_KEY_BYTES = 32
CHECKSUM_BYTES = 6
BODY_CHARACTERS = 112  # two public keys and the checksum, in base32
# Mail clients and word processors add or substitute these characters.
INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad"))
DASH_REPLACEMENTS = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")
ENCLOSING_PUNCTUATION = "\"'`<>.,“”"


@dataclass(frozen=True)
class Address:
    signing_key: bytes  # Ed25519
    agreement_key: bytes  # X25519

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse `text`, ignoring case, white space, line wrapping and enclosing punctuation."""
        line = _normalize_address(text)
        if not line.startswith(ADDRESS_PREFIX):
            # The message does not quote `text`, which may be a secret key that was pasted by mistake.
            raise InputError(
                f"an address starts with {ADDRESS_PREFIX}", "stegacli key show prints the address of a key."
            )
        version, _, body = line.removeprefix(ADDRESS_PREFIX).partition(":")
        if version != str(ADDRESS_VERSION):
            raise InputError(
                f"the address has format version {version[:9]}; expected {ADDRESS_VERSION}",
                "Upgrade stegacli to read it.",
            )
        with suppress(ValueError):
            data = base64.b32decode(body, casefold=True)
            address = cls(data[:PUBLIC_KEY_BYTES], data[PUBLIC_KEY_BYTES : 2 * PUBLIC_KEY_BYTES])
            # Formatting recomputes the checksum, so equal text means that the checksum is correct.
            if str(address) == line and len(body) == BODY_CHARACTERS:
                return address
        raise InputError("the address is damaged", "Copy it again, with every character.")

    def __str__(self) -> str:
        public_keys = self.signing_key + self.agreement_key
        checksum = hashlib.sha256(public_keys).digest()[:CHECKSUM_BYTES]
        body = base64.b32encode(public_keys + checksum).decode().lower()
        return f"{ADDRESS_PREFIX}{ADDRESS_VERSION}:{body}"

    def verify_signature(self, message: bytes, signature: bytes) -> bool:
        """Return whether `signature` is a valid signature of `message` by this address."""
        try:
            Ed25519PublicKey.from_public_bytes(self.signing_key).verify(signature, message)
        except InvalidSignature:
            return False
        return True


class PrivateIdentity:
    """The private keys of an address.

    A key that was exported for one purpose derives different ones, so it cannot impersonate its owner.
    """

    def __init__(self, secret: bytes) -> None:
        self._signing_key = Ed25519PrivateKey.from_private_bytes(derive_key(secret, "address signing"))
        self.agreement_key = X25519PrivateKey.from_private_bytes(derive_key(secret, "address agreement"))
        self.address = Address(
            signing_key=self._signing_key.public_key().public_bytes_raw(),
            agreement_key=self.agreement_key.public_key().public_bytes_raw(),
        )

    def sign_message(self, message: bytes) -> bytes:
        return self._signing_key.sign(message)


def _normalize_address(text: str) -> str:
    visible_text = text.translate(INVISIBLE_CHARACTERS).translate(DASH_REPLACEMENTS)
    return "".join(visible_text.split()).strip(ENCLOSING_PUNCTUATION).lower()
