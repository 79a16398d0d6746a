"""The receipt store of one key. Record names are keyed hashes; docs/formats.md lists them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path

import pydantic

from stegacli.crypto.keys import Key, get_personal_key_path
from stegacli.crypto.stream import derive_key
from stegacli.errors import InputError
from stegacli.files.inputs import PathLike
from stegacli.files.transaction import OutputRole, OutputTransaction
from stegacli.schemes.fingerprint.catalogue import ReceiptBundle
from stegacli.schemes.fingerprint.features import KeyframeFeatures, compute_keyframes, parse_keyframes
from stegacli.schemes.fingerprint.index import FeatureIndex
from stegacli.schemes.fingerprint.records import RecordDirectory
from stegacli.schemes.fingerprint.reference import DamagedReferenceError, Reference, compute_digest
from stegacli.schemes.fingerprint.sqlite_store import SqliteStore
from stegacli.schemes.fingerprint.statement import InvalidReceiptError, Receipt, validate_receipt

DIGEST_LENGTH = 64
RECEIPT_RECORD_PATTERN = re.compile(
    r"(?P<entry>[0-9a-f]{32}\.[0-9a-f]{32})\."
    r"(?:(?P<type>statement|committed|imported)|(?P<revision>[0-9]+)\.(?P<state>active|removed|purged))"
)
REFERENCE_RECORD_SUFFIXES = (".manifest", ".views", ".part")  # `.views` holds the keyframe features
DAMAGE_HINT = (
    "The other receipts still work. Move the damaged files elsewhere, and restore them from a backup."
)


class ReceiptState(StrEnum):
    ACTIVE = "active"
    REMOVED = "removed"
    PURGED = "purged"


@dataclass
class _StoreEntry:
    """The state of one receipt, as far as the record names show it."""

    name: str  # the record keys of its reference and of its id, joined by a dot
    record_types: set[str]
    revision: int = 0
    state: ReceiptState = ReceiptState.ACTIVE
    sqlite_receipt: Receipt | None = None

    @property
    def has_statement(self) -> bool:
        return "statement" in self.record_types

    def get_visible_state(self) -> ReceiptState | None:
        """Return the state under which the receipt is listed, or None if it is not listed."""
        if self.state is ReceiptState.PURGED:
            # A merge can bring back the statement of a purged receipt, which then counts as removed.
            return ReceiptState.REMOVED if self.has_statement else None
        return self.state if self.has_statement or self.sqlite_receipt else None


def resolve_store_directory(directory: PathLike | None) -> Path:
    """Return `directory`, or the default store directory beside the personal key."""
    path = get_personal_key_path().parent / "receipts" if directory is None else Path(directory)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is not a receipt directory", "Give an exported receipt to --receipt.")
    return path


class ReceiptStore:
    """A catalogue of the receipts that were in `directory` when it was first read.

    Damaged records are skipped, and listed in `damage_reports`.
    """

    min_score = 0.0

    def __init__(self, key: Key, directory: PathLike | None) -> None:
        self.directory = resolve_store_directory(directory)
        self._secret = derive_key(key.secret, "receipt store")
        self._damage_by_path: dict[Path, str] = {}
        self._added_digests: set[str] = set()
        # The receipts of a reference are loaded consecutively, and each is validated against its manifest.
        self._get_manifest = lru_cache(1)(self._read_manifest)
        stem = derive_key(self._secret, "name", 8).hex()
        records_path = self.directory / f"{stem}.receipts.d"
        self._records = RecordDirectory(records_path, self._secret, self._report_damage)
        # Sync tools keep both sides of a conflict, and extend the name of one.
        sqlite_paths = sorted(self.directory.glob(f"{stem}*.receipts"))
        self.sqlite_stores = [SqliteStore(path, self._secret, self._report_damage) for path in sqlite_paths]

    @property
    def damage_reports(self) -> list[str]:
        """A message for each damaged file that has been read so far."""
        return [f"{path}: {cause}" for path, cause in self._damage_by_path.items()]

    @property
    def is_empty(self) -> bool:
        return not self._select_entries(ReceiptState.ACTIVE)

    @cached_property
    def feature_index(self) -> FeatureIndex:
        active_entries = self._select_entries(ReceiptState.ACTIVE)
        reference_keys = dict.fromkeys(_get_reference_key(entry.name) for entry in active_entries)
        return FeatureIndex(filter(None, map(self._load_keyframes, reference_keys)))

    def get_reference(self, digest: str) -> Reference:
        return self._load_reference(self._derive_record_key(digest))

    def get_receipts(
        self, digest: str | None = None, state: ReceiptState = ReceiptState.ACTIVE
    ) -> list[Receipt]:
        """Return the valid receipts in `state`, the oldest first. `digest` selects one reference."""
        reference_key = self._derive_record_key(digest) if digest else None
        receipts = self._load_receipts(self._select_entries(state, reference_key))
        return sorted(receipts, key=_get_sort_key)

    def is_committed(self, receipt: Receipt) -> bool | None:
        """Return whether the copy for `receipt` was published, or None if version 1 did not record it."""
        entry = self._get_entry(receipt)
        if "committed" in entry.record_types:
            return True
        if entry.sqlite_receipt or "imported" in entry.record_types:
            return None
        return False

    def add_bundle(self, bundle: ReceiptBundle, transaction: OutputTransaction) -> None:
        """Store the receipts before the outputs of `transaction` appear, and confirm them afterwards."""
        # A source directory can hold the same image twice.
        for digest in bundle.references.keys() - self._added_digests:
            self._add_reference(bundle.references[digest], bundle.keyframes[digest], transaction)
            self._added_digests.add(digest)
        for receipt in bundle.get_receipts():
            self._add_receipt(receipt, "committed", transaction)

    def set_state(self, receipts: Sequence[Receipt], state: ReceiptState) -> None:
        """Add a revision with `state` to each receipt. The latest revision wins when two stores merge."""
        entries = [self._get_entry(receipt) for receipt in receipts]
        with OutputTransaction() as transaction:
            for entry in entries:
                record_name = f"{entry.name}.{entry.revision + 1}.{state}"
                self._records.add_record(transaction, record_name, b"", OutputRole.OUTPUT)
        if state is ReceiptState.PURGED:
            self._delete_records(entries)
        del self._entries_by_reference

    def migrate_receipts(self) -> int:
        """Copy the receipts that only a version 1 file holds into records, and return their number."""
        receipt_count = 0
        for reference_key, entries in self._entries_by_reference.items():
            receipts = self._load_receipts(
                entry for entry in entries.values() if entry.get_visible_state() and not entry.has_statement
            )
            if not receipts:
                continue
            digest_and_keyframes = self._load_keyframes(reference_key)
            if digest_and_keyframes is None:
                continue
            _, keyframes = digest_and_keyframes
            with OutputTransaction() as transaction:
                self._add_reference(self._load_reference(reference_key), keyframes, transaction)
                for receipt in receipts:
                    self._add_receipt(receipt, "imported", transaction)
            for receipt in receipts:
                self._get_entry(receipt).record_types |= {"statement", "imported"}
            receipt_count += len(receipts)
        return receipt_count

    @cached_property
    def _entries_by_reference(self) -> dict[str, dict[str, _StoreEntry]]:
        """All entries, by reference key and then by entry name."""
        entries = self._scan_record_names()
        self._merge_sqlite_receipts(entries)
        entries_by_reference: dict[str, dict[str, _StoreEntry]] = defaultdict(dict)
        for entry in entries.values():
            entries_by_reference[_get_reference_key(entry.name)][entry.name] = entry
            if entry.state is ReceiptState.ACTIVE and not entry.get_visible_state():
                for record_type in entry.record_types:
                    path = self._get_record_path(entry, record_type)
                    self._report_damage(path, "belongs to a receipt whose statement is missing")
        return dict(entries_by_reference)

    def _scan_record_names(self) -> dict[str, _StoreEntry]:
        entries: dict[str, _StoreEntry] = {}
        for record_name in sorted(self._records.list_names()):
            match = RECEIPT_RECORD_PATTERN.fullmatch(record_name)
            if match is None:
                continue
            entry = entries.setdefault(match["entry"], _StoreEntry(match["entry"], set()))
            if match["type"]:
                entry.record_types.add(match["type"])
            elif int(match["revision"]) > entry.revision:  # in a tie, `active` sorts first and wins
                entry.revision = int(match["revision"])
                entry.state = ReceiptState(match["state"])
        return entries

    def _merge_sqlite_receipts(self, entries: dict[str, _StoreEntry]) -> None:
        for sqlite_store in self.sqlite_stores:
            for receipt in map(Receipt.from_bytes, sqlite_store.read_receipts()):
                try:
                    entry_name = self._derive_entry_name(receipt)
                except pydantic.ValidationError:
                    self._report_damage(sqlite_store.path, "is damaged: a statement cannot be parsed")
                    continue
                entry = entries.setdefault(entry_name, _StoreEntry(entry_name, set()))
                entry.sqlite_receipt = receipt

    def _select_entries(self, state: ReceiptState, reference_key: str | None = None) -> list[_StoreEntry]:
        if reference_key is None:
            groups = list(self._entries_by_reference.values())
        else:
            groups = [self._entries_by_reference.get(reference_key, {})]
        entries = chain.from_iterable(group.values() for group in groups)
        return [entry for entry in entries if entry.get_visible_state() is state]

    def _get_entry(self, receipt: Receipt) -> _StoreEntry:
        entry_name = self._derive_entry_name(receipt)
        return self._entries_by_reference[_get_reference_key(entry_name)][entry_name]

    def _load_receipts(self, entries: Iterable[_StoreEntry]) -> list[Receipt]:
        """Return the receipts of `entries`, without those that are damaged."""
        return list(filter(None, map(self._load_receipt, entries)))

    def _load_receipt(self, entry: _StoreEntry) -> Receipt | None:
        candidates = list(map(Receipt.from_bytes, self._records.read_versions(f"{entry.name}.statement")))
        if entry.sqlite_receipt:
            candidates.append(entry.sqlite_receipt)
        for receipt in candidates:
            try:
                validate_receipt(receipt, lambda digest: self._get_manifest(self._derive_record_key(digest)))
                if self._derive_entry_name(receipt) != entry.name:
                    raise InvalidReceiptError("it is stored under the name of another receipt")
            except InvalidReceiptError as error:
                self._report_damage(self._locate_entry(entry), f"has a damaged receipt: {error}")
            else:
                return receipt
        return None

    def _load_reference(self, reference_key: str) -> Reference:
        def read_part(part_index: int) -> bytes:
            expected_digest = reference.manifest.parts[part_index]
            record_name = f"{reference_key}.{part_index}.part"
            part = self._read_record(record_name, lambda content: compute_digest(content) == expected_digest)
            if not part:
                raise DamagedReferenceError(
                    f"{self.directory}: the small copy of a work is damaged", DAMAGE_HINT
                )
            return part

        manifest_json = self._read_manifest(reference_key)
        try:
            reference = Reference(manifest_json or b"", read_part)
        except pydantic.ValidationError:
            raise DamagedReferenceError(
                f"{self.directory}: the manifest of a work is damaged", DAMAGE_HINT
            ) from None
        return reference

    def _load_keyframes(self, reference_key: str) -> tuple[str, list[KeyframeFeatures]] | None:
        """Return the digest and the keyframes of a reference. Recompute them if their record is damaged."""

        def is_valid_record(content: bytes) -> bool:
            return self._derive_record_key(content[:DIGEST_LENGTH].decode("latin-1")) == reference_key

        if content := self._read_record(f"{reference_key}.views", is_valid_record):
            return content[:DIGEST_LENGTH].decode(), parse_keyframes(content[DIGEST_LENGTH:])
        try:
            reference = self._load_reference(reference_key)
            return reference.digest, compute_keyframes(reference)
        except DamagedReferenceError:
            return None

    def _read_manifest(self, reference_key: str) -> bytes | None:
        def is_valid_record(content: bytes) -> bool:
            return self._derive_record_key(compute_digest(content)) == reference_key

        return self._read_record(f"{reference_key}.manifest", is_valid_record)

    def _read_record(self, record_name: str, is_valid: Callable[[bytes], bool]) -> bytes | None:
        """Return the first valid version of a reference's record. If there is none, report the damage."""
        for content in self._read_versions(record_name):
            if is_valid(content):
                return content
        record_type = record_name.rpartition(".")[2]
        cause = f"has a work whose {record_type} is missing or damaged"
        for entry in self._entries_by_reference.get(_get_reference_key(record_name), {}).values():
            self._report_damage(self._locate_entry(entry), cause)
        return None

    def _read_versions(self, record_name: str) -> Iterator[bytes]:
        yield from self._records.read_versions(record_name)
        for sqlite_store in self.sqlite_stores:
            yield from sqlite_store.read_versions(record_name)

    def _add_reference(
        self, reference: Reference, keyframes: list[KeyframeFeatures], transaction: OutputTransaction
    ) -> None:
        reference_key = self._derive_record_key(reference.digest)
        add_record = partial(self._records.add_record, transaction, role=OutputRole.PREREQUISITE)
        add_record(f"{reference_key}.manifest", reference.manifest_json)
        add_record(f"{reference_key}.views", b"".join([reference.digest.encode(), *map(bytes, keyframes)]))
        for part_index in range(len(reference.manifest.parts)):
            with suppress(DamagedReferenceError):  # the other parts of a migrated video are still usable
                add_record(f"{reference_key}.{part_index}.part", reference.read_part(part_index))

    def _add_receipt(self, receipt: Receipt, confirmation_type: str, transaction: OutputTransaction) -> None:
        entry_name = self._derive_entry_name(receipt)
        add_record = partial(self._records.add_record, transaction)
        add_record(f"{entry_name}.statement", bytes(receipt), OutputRole.PREREQUISITE)
        add_record(f"{entry_name}.{confirmation_type}", b"", OutputRole.CONFIRMATION)

    def _delete_records(self, entries: list[_StoreEntry]) -> None:
        """Delete the records of `entries`, and those of every reference that loses its last statement."""
        for entry in entries:
            for record_type in sorted(entry.record_types):
                self._get_record_path(entry, record_type).unlink(missing_ok=True)
        record_names = self._records.list_names()
        used_keys = {_get_reference_key(name) for name in record_names if name.endswith(".statement")}
        unused_keys = {_get_reference_key(entry.name) for entry in entries} - used_keys
        for name in record_names:
            if _get_reference_key(name) in unused_keys and name.endswith(REFERENCE_RECORD_SUFFIXES):
                (self._records.path / name).unlink(missing_ok=True)

    def _locate_entry(self, entry: _StoreEntry) -> Path:
        """Return the path of the file that holds the statement of `entry`."""
        if entry.sqlite_receipt and not entry.has_statement:
            return self.sqlite_stores[0].path
        return self._get_record_path(entry, "statement")

    def _get_record_path(self, entry: _StoreEntry, record_type: str) -> Path:
        return self._records.path / f"{entry.name}.{record_type}"

    def _derive_record_key(self, identifier: str) -> str:
        return derive_key(self._secret, f"row {identifier}", 16).hex()

    def _derive_entry_name(self, receipt: Receipt) -> str:
        reference_key = self._derive_record_key(receipt.statement.work)
        receipt_key = self._derive_record_key(receipt.seed.hex())
        return f"{reference_key}.{receipt_key}"

    def _report_damage(self, path: Path, cause: str) -> None:
        self._damage_by_path.setdefault(path, cause)


def _get_reference_key(name: str) -> str:
    """Return the reference key, which is the first component of an entry's or a record's `name`."""
    return name.partition(".")[0]


def _get_sort_key(receipt: Receipt) -> tuple[str, str, str]:
    statement = receipt.statement
    return statement.date, statement.name, statement.recipient or ""
