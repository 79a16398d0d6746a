"""Receipts: signed statements about one copy of a source, from which that copy's pattern is derived."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from stegacli.crypto.addresses import Address
from stegacli.crypto.keys import Key
from stegacli.errors import InputError
from stegacli.files.container import HeaderRecord
from stegacli.schemes.fingerprint.pattern import FingerprintPattern
from stegacli.schemes.fingerprint.reference import HexDigest, Reference, ReferenceManifest, compute_digest

SIGNATURE_BYTES = 64
SIGNING_CONTEXT = b"stegacli receipt 1\n"


class ReceiptStatement(HeaderRecord, frozen=True):
    version: Literal[1]
    text: str
    recipient: str | None
    name: str  # the source's file name
    date: str
    nonce: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    work: HexDigest  # the digest of the reference
    signer: str


@dataclass(frozen=True)
class Receipt:
    statement_json: bytes  # exactly as signed
    signature: bytes

    @classmethod
    def from_reference(
        cls, key: Key, reference: Reference, source_name: str, text: str, recipient: str | None
    ) -> "Receipt":
        """Create a receipt with the current date and a random nonce, and sign it with `key`."""
        statement = ReceiptStatement(
            version=1,
            text=text,
            recipient=recipient,
            name=source_name.encode(errors="backslashreplace").decode(),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            nonce=secrets.token_hex(16),
            work=reference.digest,
            signer=key.address,
        )
        statement_json = statement.model_dump_json().encode()
        return cls(statement_json, key.identity.sign_message(SIGNING_CONTEXT + statement_json))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Receipt":
        return cls(statement_json=data[SIGNATURE_BYTES:], signature=data[:SIGNATURE_BYTES])

    def __bytes__(self) -> bytes:
        return self.signature + self.statement_json

    @cached_property
    def statement(self) -> ReceiptStatement:
        return ReceiptStatement.model_validate_json(self.statement_json)

    @cached_property
    def seed(self) -> bytes:
        """The seed of the pattern, which is also the receipt's id.

        The statement includes the reference's digest, so the reference is fixed before the pattern is known.
        """
        return hashlib.sha256(SIGNING_CONTEXT + self.statement_json).digest()

    def create_pattern(self, reference: Reference) -> FingerprintPattern:
        return FingerprintPattern(reference.band, self.seed)


class InvalidReceiptError(ValueError):
    """A receipt failed validation. The message gives the cause."""


class AlteredReceiptError(InvalidReceiptError):
    """A receipt can be parsed, but differs from what its signer signed."""


def validate_receipt(receipt: Receipt, get_manifest: Callable[[str], bytes | None]) -> None:
    """Raise InvalidReceiptError unless the signature of `receipt` and its reference's manifest are valid.

    This validates every receipt that is read, from a store or from an exported file. `get_manifest` takes the
    digest of a reference. `Reference.decode_part` checks each part against the manifest when it is used.
    """
    try:
        statement = receipt.statement
        signer = Address.parse(statement.signer)
    except (ValidationError, InputError):
        raise InvalidReceiptError("its statement cannot be read") from None
    if not signer.verify_signature(SIGNING_CONTEXT + receipt.statement_json, receipt.signature):
        raise AlteredReceiptError("its signature does not match its statement")
    manifest_json = get_manifest(statement.work)
    if manifest_json is None or compute_digest(manifest_json) != statement.work:
        raise AlteredReceiptError("the manifest of its work is missing or altered")
    try:
        ReferenceManifest.model_validate_json(manifest_json)
    except ValidationError:
        raise InvalidReceiptError("the manifest of its work cannot be read") from None
