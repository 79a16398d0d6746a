"""Version 2 of the store: a directory with one immutable, encrypted file for each record.

A file's name depends only on the key and on what the file describes. Therefore two directories merge when one
is copied over the other, writers need no lock, and damage to one file affects no other.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from stegacli.crypto.aead import AeadCipher
from stegacli.errors import InputError
from stegacli.files.outputs import Output
from stegacli.files.secret_files import STORE_RECORD_MAGIC, SecretType
from stegacli.files.transaction import OutputRole, OutputTransaction

STORE_VERSION = 2
RECORD_HEADER = b"%s%d\n" % (STORE_RECORD_MAGIC, STORE_VERSION)
CIPHER = AeadCipher("receipt store 2")

DamageReporter = Callable[[Path, str], None]  # receives the path of the damaged file and the cause


class RecordDirectory:
    def __init__(self, path: Path, secret: bytes, report_damage: DamageReporter) -> None:
        self.path = path
        self._secret = secret
        self._report_damage = report_damage

    def list_names(self) -> list[str]:
        try:
            # Creating a Path for each of 50,000 names would be slow.
            return os.listdir(self.path)  # noqa: PTH208
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}", "Check the permissions.") from error

    def read_versions(self, name: str) -> Iterator[bytes]:
        """Yield the content of the record `name`, unless it is absent or damaged."""
        path = self.path / name
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return
        except OSError as error:
            self._report_damage(path, f"cannot be read: {error.strerror}")
            return
        if not data.startswith(RECORD_HEADER):
            self._report_damage(path, f"is damaged, or has a format version other than {STORE_VERSION}")
            return
        content = CIPHER.decrypt(self._secret, data[len(RECORD_HEADER) :])
        if content is None:
            self._report_damage(path, "is damaged")
        else:
            yield content

    def add_record(self, transaction: OutputTransaction, name: str, content: bytes, role: OutputRole) -> None:
        """Add the record `name` to `transaction`.

        An existing file with that name is replaced, because it either has equivalent content or is damaged.
        """
        for directory in (self.path.parent, self.path):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        output = Output(self.path / name, force=True, replaceable_secret=SecretType.STORE)
        data = RECORD_HEADER + CIPHER.encrypt(self._secret, content)
        transaction.add_bytes(output, data, role, is_secret=True)
