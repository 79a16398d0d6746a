"""What an image codec reads, and the secrets that it reads with."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stegacli.coding.payload_format import describe_payload, unpack_payload
from stegacli.coding.shares import PayloadShare
from stegacli.crypto.envelopes import is_envelope
from stegacli.crypto.keys import IMAGES_KEY_PURPOSE, Key

POINTER_TAG = b"\xc0"  # in an envelope, it precedes the secret of another message in the same image


@dataclass(frozen=True)
class Mark:
    """An authenticated message. A codec's subclass adds where it was found, so that it can be erased."""

    level: str
    secret: bytes = field(repr=False)  # that decrypted it
    packed: bytes = field(repr=False)  # a payload, a share of one, or an envelope


def get_image_secret(key: Key) -> bytes:
    return key.only_for(IMAGES_KEY_PURPOSE).secret


def map_image_secrets(keys: Iterable[Key]) -> dict[bytes, Key]:
    """Return those of `keys` that open images, by their secret for that purpose."""
    return {get_image_secret(key): key for key in keys if key.opens(IMAGES_KEY_PURPOSE)}


def describe_mark(mark: Mark) -> str:
    if is_envelope(mark.packed):
        return "a message to an address"
    if share := PayloadShare.parse(mark.packed):
        return f"part {share.share_index + 1} of a payload"
    return describe_payload(unpack_payload(mark.packed))
