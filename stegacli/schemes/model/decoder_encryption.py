"""Passphrase encryption of decoder files."""

import secrets

import numpy as np

from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.keys import stretch_passphrase
from stegacli.errors import InputError, NothingFoundError
from stegacli.files import container
from stegacli.files.inputs import Input

LOCKED_DECODER_KIND = "locked decoder"
SALT_BYTES = 16
# The cipher needs no nonce, because each file has a new salt and therefore a new key.
DECODER_CIPHER = AeadCipher("locked decoder 1")


class LockedDecoderHeader(container.ContainerHeader, frozen=True):
    kind: str = LOCKED_DECODER_KIND
    version: int = 1


def encrypt_decoder(data: bytes, passphrase: str) -> bytes:
    """Return the contents of a locked decoder file that holds the serialized decoder `data`."""
    salt = secrets.token_bytes(SALT_BYTES)
    ciphertext = DECODER_CIPHER.encrypt(stretch_passphrase(passphrase, salt), data)
    tensors = {"salt": np.frombuffer(salt, np.uint8), "sealed": np.frombuffer(ciphertext, np.uint8)}
    return container.serialize_tensors(LockedDecoderHeader(), tensors)


def is_decoder_encrypted(source: Input) -> bool:
    return container.read_base_header(source).kind == LOCKED_DECODER_KIND


def decrypt_decoder(source: Input, passphrase: str | None) -> Input:
    """Return the decrypted decoder as an in-memory input, or `source` itself if it is not encrypted."""
    if not is_decoder_encrypted(source):
        return source
    _, tensors = container.load_file(source, LockedDecoderHeader)
    container.check_shapes(source, tensors, {"salt": (SALT_BYTES,), "sealed": (None,)})
    if passphrase is None:
        raise InputError(f"{source}: is encrypted with a passphrase", "Add --passphrase.")
    key = stretch_passphrase(passphrase, tensors["salt"].tobytes())
    data = DECODER_CIPHER.decrypt(key, tensors["sealed"].tobytes())
    if data is None:
        raise NothingFoundError(f"{source}: nothing found: the passphrase does not decrypt it", "Try again.")
    return Input(source.path, data)
