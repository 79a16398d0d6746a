"""The secret key: its sources, its per-purpose subkeys, and its file format."""

import os
import re
import secrets
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from stegacli.crypto.addresses import PrivateIdentity
from stegacli.crypto.stream import derive_key
from stegacli.errors import InputError
from stegacli.files.inputs import Input, PathLike
from stegacli.files.outputs import Output
from stegacli.files.secret_files import MAX_KEY_BYTES, SecretType
from stegacli.files.suffixes import KEY_SUFFIX, check_suffix
from stegacli.files.transaction import OutputRole, write_outputs
from stegacli.progress import NO_PROGRESS, Progress

IMAGES_KEY_PURPOSE = "images"
SIGNATURES_KEY_PURPOSE = "signatures"
ATTACHMENTS_KEY_PURPOSE = "attachments"
PURPOSES = (IMAGES_KEY_PURPOSE, SIGNATURES_KEY_PURPOSE, ATTACHMENTS_KEY_PURPOSE)
ALL_PURPOSES = "all"
KEY_VERSION = 1
KEY_LINE_PATTERN = re.compile(r"^\s*stegacli-key-([0-9]{1,4}):(\S*)", re.MULTILINE)
SECRET_BYTES = 32
FINGERPRINT_BYTES = 8
CHECKSUM_BYTES = 4

# A salt cannot be extracted from an image before the key is known, so only Argon2's cost slows guessing.
FIXED_SALT = b"stegacli passphrase 1"
ARGON2_PASSES = 3
ARGON2_KIBIBYTES = 256 * 1024
ARGON2_LANES = 4


@dataclass(frozen=True)
class Key:
    """A secret that is valid for all purposes, or only for those that it was exported for."""

    secret: bytes = field(repr=False)
    purpose: str = ALL_PURPOSES
    origin: str = field(default="the key", compare=False)  # how messages refer to this key
    # Formats that can store a salt stretch the passphrase again with that salt.
    passphrase: str | None = field(default=None, repr=False, compare=False)
    others: tuple["Key", ...] = ()  # the additional subkeys of a key that was exported for several purposes

    @classmethod
    def new(cls) -> "Key":
        """Generate a random key."""
        return cls(secrets.token_bytes(SECRET_BYTES))

    @classmethod
    def public(cls) -> "Key":
        """Return the all-zero key, which everyone has."""
        return cls(bytes(SECRET_BYTES), origin="the public key")

    @classmethod
    def from_passphrase(cls, passphrase: str) -> "Key":
        return cls(stretch_passphrase(passphrase, FIXED_SALT), origin="the passphrase", passphrase=passphrase)

    @classmethod
    def load(cls, file: PathLike) -> "Key":
        """Read a key file. Lines that are not key lines are ignored."""
        source = Input.from_source(file, is_secret=True)
        text = "" if source.is_directory else source.read_prefix(MAX_KEY_BYTES).decode("utf-8-sig", "replace")
        keys = [cls._parse_line(source, line_match) for line_match in KEY_LINE_PATTERN.finditer(text)]
        if not keys:
            raise InputError(
                f"{source}: is not a stegacli key in UTF-8",
                "Name a key file, saved as UTF-8. stegacli key new -o NAME.key makes another key.",
            )
        first_key, *other_keys = keys
        if first_key.purpose == ALL_PURPOSES:
            return first_key
        return replace(first_key, others=tuple(other_keys))

    @classmethod
    def personal(cls, progress: Progress = NO_PROGRESS) -> "Key":
        """Return the user's personal key, and create it on first use."""
        path = get_personal_key_path()
        if not os.path.lexists(path):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(InputError):  # a concurrent call may have created the file first
                key_data = cls.new().text().encode()
                write_outputs({Output(path): key_data}, OutputRole.PREREQUISITE, is_secret=True)
                progress.note(f"Made your personal key: {path}")
                progress.note("Back it up: data encrypted with it cannot be read without it.")
                progress.note(
                    "To let someone else read your images: stegacli key export -o reader.key --for images "
                    "(or signatures, or attachments)."
                )
        return cls.load(path)

    @classmethod
    def personal_if_any(cls) -> "Key | None":
        """Return the personal key, or None if it does not exist. Extraction must never create one."""
        path = get_personal_key_path()
        return cls.load(path) if os.path.lexists(path) else None

    @property
    def is_public(self) -> bool:
        """Whether this is the public key, or was exported from it."""
        return self.fingerprints.items() <= Key.public().fingerprints.items()

    @property
    def fingerprints(self) -> dict[str, str]:
        """A public identifier for each purpose, which an exported key shares with its parent key."""
        return {
            purpose: derive_key(self.only_for(purpose).secret, "fingerprint", FINGERPRINT_BYTES).hex()
            for purpose in PURPOSES
            if self.opens(purpose)
        }

    @property
    def identity(self) -> PrivateIdentity:
        return PrivateIdentity(self.secret)

    @property
    def address(self) -> str:
        """The public keys, as one line that is safe to publish."""
        return str(self.identity.address)

    def opens(self, purpose: str) -> bool:
        """Return whether this key is valid for `purpose`."""
        return self._find_purpose_key(purpose) is not None

    def only_for(self, purpose: str, *more: str) -> "Key":
        """Derive a key for `purpose` and those in `more`, which reveals nothing about other purposes."""
        if purpose not in PURPOSES:
            raise InputError(f"{purpose} is not a purpose", f"Use one of: {', '.join(PURPOSES)}.")
        parent_key = self._find_purpose_key(purpose)
        if parent_key is None:
            raise InputError(
                f"{self.origin}: is a key for {' and '.join(self.fingerprints)}",
                f"Ask for a key for {purpose}.",
            )
        secret = parent_key.secret
        if parent_key.purpose != purpose:
            secret = derive_key(secret, purpose)
        return Key(secret, purpose, self.origin, others=tuple(map(self.only_for, more)))

    def text(self) -> str:
        """Return the content of the key file: one line for each subkey."""
        return "".join(key._format_line() for key in (self, *self.others))

    def save(self, file: PathLike, *, force: bool = False) -> None:
        """Write the key with mode 0600.

        With `force`, only a key for all purposes replaces a different key, and never the personal key.
        """
        path = Path(file)
        personal_key_path = get_personal_key_path()
        if personal_key_path.exists() and path.resolve() == personal_key_path.resolve():
            raise InputError(f"{file}: is your personal key", "Name another file with -o.")
        check_suffix(file, "a key", [KEY_SUFFIX, ".txt"], f"Use the suffix {KEY_SUFFIX}.")
        data = self.text().encode()
        is_unchanged = path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
        replaceable_secret = SecretType.KEY if is_unchanged or self.purpose == ALL_PURPOSES else None
        output = Output.from_destination(file, force, is_text=True, replaceable_secret=replaceable_secret)
        write_outputs({output: data}, is_secret=True)

    @classmethod
    def _parse_line(cls, source: Input, line_match: re.Match[str]) -> "Key":
        version, fields = line_match.groups()
        if int(version) != KEY_VERSION:
            raise InputError(
                f"{source}: has format version {version}; expected {KEY_VERSION}",
                "Upgrade stegacli to read it.",
            )
        with suppress(ValueError):
            purpose, secret_hex, checksum = fields.lower().split(":")
            key = cls(bytes.fromhex(secret_hex), purpose, str(source))
            is_well_formed = len(key.secret) == SECRET_BYTES and purpose in (ALL_PURPOSES, *PURPOSES)
            if is_well_formed and checksum == key._compute_checksum():
                return key
        raise InputError(f"{source}: is a damaged key", "Copy it again, with every character.")

    def _format_line(self) -> str:
        return f"stegacli-key-{KEY_VERSION}:{self.purpose}:{self.secret.hex()}:{self._compute_checksum()}\n"

    def _compute_checksum(self) -> str:
        return derive_key(self.secret, f"check {self.purpose}", CHECKSUM_BYTES).hex()

    def _find_purpose_key(self, purpose: str) -> "Key | None":
        for key in (self, *self.others):
            if key.purpose in (ALL_PURPOSES, purpose):
                return key
        return None


def get_personal_key_path() -> Path:
    stegacli_home = os.environ.get("STEGACLI_HOME")
    if stegacli_home:
        return Path(stegacli_home).expanduser() / "personal.key"
    config_variable = "APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME"
    config_directory = Path(os.environ.get(config_variable) or Path.home() / ".config")
    return config_directory / "stegacli" / "personal.key"


def encode_passphrase(passphrase: str) -> bytes:
    """Return `passphrase` as UTF-8 in NFC form, without a byte-order mark or trailing line breaks."""
    text = unicodedata.normalize("NFC", passphrase.removeprefix("\ufeff").rstrip("\r\n"))
    if not text:
        raise InputError("the passphrase is empty", "Give a long one, such as six random words.")
    return text.encode(errors="surrogateescape")


def stretch_passphrase(passphrase: str, salt: bytes) -> bytes:
    """Derive a secret from `passphrase` with Argon2id."""
    argon2 = Argon2id(
        salt=salt,
        length=SECRET_BYTES,
        iterations=ARGON2_PASSES,
        lanes=ARGON2_LANES,
        memory_cost=ARGON2_KIBIBYTES,
    )
    return argon2.derive(encode_passphrase(passphrase))
