"""The keys of one command: the one that it writes with, and those that it reads with."""

from collections.abc import Sequence
from functools import cached_property

from stegacli.calls import get_current_call
from stegacli.crypto.envelopes import RecipientKeys, derive_inbox_key
from stegacli.crypto.keys import Key
from stegacli.progress import Progress


class Keyring:
    """The secrets that the user named, and the defaults that apply without them.

    `passphrase` stands for the key if `key` is None. Nothing is loaded or stretched before it is needed.
    """

    def __init__(
        self, key: Key | None = None, passphrase: str | None = None, recipients: RecipientKeys | None = None
    ) -> None:
        self._key = key
        self.passphrase = passphrase
        self.recipients = recipients

    @classmethod
    def from_keys(cls, keys: Sequence[Key]) -> "Keyring":
        """Return a keyring that searches and decrypts with exactly `keys`, to read back a new copy."""
        keyring = cls(keys[0] if keys else None)
        keyring.decryption_keys = list(keys)
        keyring.search_keys = list(keys)
        return keyring

    @property
    def has_key_argument(self) -> bool:
        """Whether the user named a key, and not only a passphrase."""
        return self._key is not None

    @property
    def has_public_envelope(self) -> bool:
        """Whether the recipients' envelope is embedded under the public key, so that anyone can detect it."""
        return self.recipients is not None and self.recipients.embedding_key.is_public

    @cached_property
    def named_key(self) -> Key | None:
        """The key that the user named, directly or by a passphrase."""
        if self._key is not None or self.passphrase is None:
            return self._key
        stretched_keys = get_current_call().stretched_keys
        if self.passphrase not in stretched_keys:
            stretched_keys[self.passphrase] = Key.from_passphrase(self.passphrase)
        return stretched_keys[self.passphrase]

    @cached_property
    def decryption_keys(self) -> list[Key]:
        """The keys whose payloads are reported: the named one, or else the personal and the public one."""
        return [self.named_key] if self.named_key else _list_default_keys()

    @cached_property
    def search_keys(self) -> list[Key]:
        """`decryption_keys`, then the keys that locate envelopes for them, under which anyone can write."""
        keys = list(self.decryption_keys)
        private_keys = [key for key in keys if not key.is_public]
        keys += [derive_inbox_key(key.identity.address) for key in private_keys]
        if private_keys:
            keys.append(Key.public())
        if self.recipients:
            keys += [recipient.embedding_key for recipient in self.recipients.split_recipients()]
        return list(dict.fromkeys(keys))

    @property
    def private_key(self) -> Key | None:
        """The first of `decryption_keys`, unless it is the public key."""
        key = self.decryption_keys[0]
        return None if key.is_public else key

    def include_default_keys(self) -> "Keyring":
        """Return a keyring with every key under which this user could have written an existing mark."""
        keyring = Keyring(self.named_key, self.passphrase, self.recipients)
        keyring.decryption_keys = list(dict.fromkeys([*self.decryption_keys, *_list_default_keys()]))
        return keyring

    def find_user_key(self) -> Key | None:
        """Return the named key, or else the personal key if it exists."""
        return self.named_key or Key.personal_if_any()

    def get_or_create_user_key(self, progress: Progress) -> Key:
        """Return the named or the personal key. This may create the latter, so call it after all checks."""
        return self.named_key or Key.personal(progress)

    def get_or_create_payload_key(self, progress: Progress) -> Key:
        """Return the key under which a payload is embedded: the recipients', or else the user's."""
        return self.recipients.embedding_key if self.recipients else self.get_or_create_user_key(progress)

    def describe_keys(self) -> str:
        """Name the `decryption_keys`, for a message."""
        return " or ".join(key.origin for key in self.decryption_keys)


def is_same_key(first: Key | None, second: Key | None, purpose: str) -> bool:
    """Return whether `first`, which opens `purpose`, and `second` have the same secret for it."""
    if first is None or second is None or not second.opens(purpose):
        return False
    return first.only_for(purpose) == second.only_for(purpose)


def _list_default_keys() -> list[Key]:
    personal_key = Key.personal_if_any()
    return [personal_key, Key.public()] if personal_key else [Key.public()]
