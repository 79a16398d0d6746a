"""Detection of files that must never be disclosed by accident: keys, decoders and receipts."""

import re
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from stegacli.errors import InputError
from stegacli.files import suffixes
from stegacli.files.inputs import Input

KEY_PATTERN = re.compile(rb"stegacli-key-[0-9]+:[a-z]+:[0-9a-f]{64}", re.IGNORECASE)
MAX_KEY_BYTES = 4096
STORE_RECORD_MAGIC = b"stegacli receipt store "
# A version 1 store with its journal and a sync tool's conflict copies, or the directory of a later one.
STORE_NAME_PATTERN = re.compile(r"[0-9a-f]{16}.*\.receipts")
SQLITE_MAGIC = b"SQLite format 3\0"
SQLITE_SCHEMA_FRAGMENT = b"receipts (work BLOB, id BLOB, receipt BLOB"


class SecretType(StrEnum):
    KEY = "a key"
    DECODER = "a decoder"
    RECEIPT = "an exported receipt"
    STORE = "part of a receipt store"


SECRET_TYPES_BY_CONTAINER_KIND = {
    "decoder": SecretType.DECODER,
    "locked decoder": SecretType.DECODER,
    "receipt": SecretType.RECEIPT,
}


def identify_key_or_store(path: Path, prefix: bytes) -> SecretType | None:
    """Classify `path`. `prefix` is its first MAX_KEY_BYTES, or empty if the file does not exist."""
    if KEY_PATTERN.search(prefix.replace(b"\0", b"")):  # PowerShell redirects text as UTF-16
        return SecretType.KEY
    is_sqlite_store = prefix.startswith(SQLITE_MAGIC) and SQLITE_SCHEMA_FRAGMENT in prefix
    has_store_name = any(STORE_NAME_PATTERN.match(name) for name in (path.name, path.absolute().parent.name))
    if is_sqlite_store or prefix.startswith(STORE_RECORD_MAGIC) or has_store_name:
        return SecretType.STORE
    return None


def identify_secret(source: Input) -> SecretType | None:
    """Classify `source` by content, to detect a renamed copy, and by name, to detect a damaged one."""
    secret_type = identify_key_or_store(source.path, source.read_prefix(MAX_KEY_BYTES))
    if secret_type:
        return secret_type
    # The import is deferred because it loads numpy, which would slow down --help.
    from stegacli.files import container

    if container.is_safetensors(source):
        with suppress(InputError):
            return SECRET_TYPES_BY_CONTAINER_KIND.get(container.read_base_header(source).kind)
    name = source.path.name.lower()
    if name.endswith(suffixes.DECODER_SUFFIX):
        return SecretType.DECODER
    if name.endswith(suffixes.RECEIPT_SUFFIX):
        return SecretType.RECEIPT
    return None


def reject_public_secret(source: Input) -> None:
    """Reject `source` as a payload under the public key if it is a secret file."""
    secret_type = identify_secret(source)
    if secret_type:
        raise InputError(
            f"{source}: is {secret_type}, and anyone could read it under the public key",
            "Leave out --public. --to ADDRESS sends it to one reader.",
        )
