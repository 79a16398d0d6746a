"""The reader of version 1 of the store: one SQLite file, in which every value is encrypted.

SQLite has no checksums, and a damaged page can hide rows without an error. So each row is queried both
with its table's index and without it, and only authenticated values are returned.
"""

import sqlite3
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from stegacli.crypto.aead import AeadCipher
from stegacli.errors import InputError
from stegacli.schemes.fingerprint.records import DamageReporter

CIPHER = AeadCipher("receipt store 1")
LOCK_TIMEOUT_SECONDS = 2


class SqliteStore:
    def __init__(self, path: Path, secret: bytes, report_damage: DamageReporter) -> None:
        self.path = path
        self._secret = secret
        self._report_damage = report_damage

    def read_receipts(self) -> Iterator[bytes]:
        """Yield each serialised receipt that passes authentication."""
        # A file without tables remains if the first write was interrupted.
        if self._run_query("SELECT count(*) FROM sqlite_master") == [(0,)]:
            return
        if self._run_query("PRAGMA integrity_check(receipts)") != [(b"ok",)]:
            self._report_damage(self.path, "is damaged: its table of receipts is inconsistent")
        table_rows = self._run_query("SELECT rowid FROM receipts NOT INDEXED")
        index_rows = self._run_query("SELECT rowid FROM receipts ORDER BY work, id")
        for row_id in dict.fromkeys(table_rows + index_rows):
            yield from self._decrypt_values("SELECT receipt FROM receipts WHERE rowid = ?", row_id)

    def read_versions(self, name: str) -> Iterator[bytes]:
        """Yield the values that correspond to the version 2 record `name` of a reference."""
        reference_key, *part_indices, column = name.split(".")
        table = "parts" if part_indices else "works"
        condition = "work = ? AND number = ?" if part_indices else "work = ?"
        parameters = (bytes.fromhex(reference_key), *map(int, part_indices))
        for source in (table, f"{table} NOT INDEXED"):
            yield from self._decrypt_values(f"SELECT {column} FROM {source} WHERE {condition}", parameters)

    def _decrypt_values(self, query: str, parameters: tuple[object, ...]) -> Iterator[bytes]:
        for (value,) in self._run_query(query, parameters):
            content = CIPHER.decrypt(self._secret, value) if isinstance(value, bytes) else None
            if content is None:
                self._report_damage(self.path, "is damaged: a row fails authentication")
            else:
                yield content

    def _run_query(self, query: str, parameters: tuple[object, ...] = ()) -> list[tuple[Any, ...]]:
        """Return the rows of `query` that precede any damage."""
        rows = []
        try:
            for row in self._connection.execute(query, parameters):
                rows.append(row)
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise InputError(
                    f"{self.path}: is locked by another program, so its receipts cannot be searched",
                    "Close that program, or wait for it to finish. Then run the command again.",
                ) from error
            self._report_damage(self.path, f"is damaged or unreadable: {error}")
        return rows

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        # The file is not opened read-only, because SQLite must roll back the journal of a killed writer.
        connection = sqlite3.connect(
            self.path, LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.text_factory = bytes  # one flipped bit can change a blob's type to text
        weakref.finalize(self, connection.close)
        return connection
