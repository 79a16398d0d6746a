"""Authenticated encryption: decryption fails with a wrong key, or if any bit of the ciphertext changed."""

import secrets
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from stegacli.crypto.stream import derive_key

TAG_BYTES = 16
AES_SIV_KEY_BYTES = 64


@dataclass(frozen=True)
class AeadCipher:
    """AES-SIV under a key that is derived for `label`.

    It is secure without a nonce, but then equal plaintexts give equal ciphertexts.
    """

    label: str
    nonce_bytes: int = 0

    @property
    def overhead_bytes(self) -> int:
        return TAG_BYTES + self.nonce_bytes

    def encrypt(self, secret: bytes, plaintext: bytes) -> bytes:
        """Return a random nonce, followed by the tag and the encrypted `plaintext`."""
        nonce = secrets.token_bytes(self.nonce_bytes)
        return nonce + self._create_cipher(secret).encrypt(plaintext, [nonce] if nonce else None)

    def decrypt(self, secret: bytes, ciphertext: bytes) -> bytes | None:
        """Return the plaintext, or None if authentication fails."""
        nonce = ciphertext[: self.nonce_bytes]
        body = ciphertext[self.nonce_bytes :]
        try:
            return self._create_cipher(secret).decrypt(body, [nonce] if nonce else None)
        except InvalidTag:
            return None

    def _create_cipher(self, secret: bytes) -> AESSIV:
        return AESSIV(derive_key(secret, f"seal {self.label}", AES_SIV_KEY_BYTES))
