"""Listing, exporting, removing and restoring receipts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from unicodedata import normalize

from stegacli.calls import wrap_api_call
from stegacli.crypto.keys import Key, get_personal_key_path
from stegacli.errors import InputError, NothingFoundError, format_name_list
from stegacli.files.inputs import PathLike
from stegacli.files.outputs import OutputDestination
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.fingerprint import catalogue
from stegacli.schemes.fingerprint.fields import ReceiptFields
from stegacli.schemes.fingerprint.issuing import migrate_store
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.fingerprint.store import (
    DAMAGE_HINT,
    ReceiptState,
    ReceiptStore,
    resolve_store_directory,
)

MIN_ID_LENGTH = 6
DISPLAYED_ID_LENGTH = 12


@dataclass(frozen=True)
class ReceiptEntry(ReceiptFields):
    # False if the command ended before it could confirm the copy. None if 0.3.0 made the receipt.
    committed: bool | None


class DamagedStoreError(InputError):
    """Some receipts cannot be read. The request was carried out for the others, which are in `result`."""

    result: list[ReceiptEntry]


@dataclass(frozen=True)
class _ReceiptFilter:
    id_prefixes: list[str]
    recipient: str | None
    work: str | None  # a source name, or the id prefix of one of its receipts

    def filter_receipts(self, receipts: list[Receipt]) -> list[Receipt]:
        """Return the matching `receipts`. The result is empty if any id prefix has no match."""
        if self.work is not None:
            receipts = _filter_by_work(receipts, normalize("NFC", self.work))
        if self.recipient is not None:
            recipient = normalize("NFC", self.recipient.strip())
            receipts = [receipt for receipt in receipts if receipt.statement.recipient == recipient]
        if not self.id_prefixes:
            return receipts
        selected_receipts: set[Receipt] = set()
        for prefix in self.id_prefixes:
            matches = _filter_by_id(receipts, prefix)
            if not matches:
                return []
            selected_receipts.update(matches)
        return [receipt for receipt in receipts if receipt in selected_receipts]

    def check_unambiguous(self, receipts: list[Receipt]) -> None:
        """Raise InputError if an id prefix matches several `receipts`, or `work` several references."""
        for prefix in self.id_prefixes:
            matches = _filter_by_id(receipts, prefix)
            if len(matches) > 1:
                matching_ids = format_name_list([receipt.seed.hex() for receipt in matches])
                raise InputError(
                    f"{prefix} is a prefix of {len(matches)} ids: {matching_ids}", "Give more of the id."
                )
        receipts_by_digest = defaultdict(list)
        for receipt in receipts:
            receipts_by_digest[receipt.statement.work].append(receipt)
        if self.work is not None and not self.id_prefixes and len(receipts_by_digest) > 1:
            choices = format_name_list([_describe_work(group) for group in receipts_by_digest.values()])
            raise InputError(
                f"--work {self.work} matches {len(receipts_by_digest)} different works: {choices}",
                "Give one of these ids to --work, which then selects every receipt of that work.",
            )


@wrap_api_call
def list_receipts(
    ids: Sequence[str] = (),
    *,
    recipient: str | None = None,
    work: str | None = None,
    export: OutputDestination | None = None,
    remove: bool = False,
    removed: bool = False,
    restore: bool = False,
    purge: bool = False,
    receipts: PathLike | None = None,
    key: Key | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> list[ReceiptEntry]:
    """Return the receipts that match all of `ids`, `recipient` and `work`, which is a name or a receipt's id.

    They are written to `export`, if it is given, before their state changes. `removed`, `restore` and
    `purge` select among the removed receipts. Only `purge` cannot be undone.
    """
    id_prefixes = _normalize_id_prefixes(ids)
    new_state = _choose_new_state(remove=remove, removed=removed, restore=restore, purge=purge)
    is_listing_only = new_state is None and export is None
    if not is_listing_only and not (id_prefixes or recipient or work):
        raise InputError("no receipt is selected", "Give ids, --for or --work.")
    export_output = None if export is None else catalogue.create_receipt_output(export, force)

    key = key or _load_personal_key(receipts)
    store = ReceiptStore(key, receipts)
    receipt_filter = _ReceiptFilter(id_prefixes, recipient, work)
    current_state = ReceiptState.REMOVED if removed or restore or purge else ReceiptState.ACTIVE
    selected_receipts = receipt_filter.filter_receipts(store.get_receipts(state=current_state))
    if not selected_receipts and not store.damage_reports:
        raise _create_no_match_error(store, key, current_state)
    if not is_listing_only:
        receipt_filter.check_unambiguous(selected_receipts)

    entries = [
        ReceiptEntry(**vars(ReceiptFields.from_receipt(receipt)), committed=store.is_committed(receipt))
        for receipt in selected_receipts
    ]
    if selected_receipts and export_output:
        catalogue.export_receipts(export_output, store, selected_receipts)
    if selected_receipts and new_state:
        migrate_store(store, progress)
        store.set_state(selected_receipts, new_state)
    # Unless every id was found, a damaged receipt may belong to the selection.
    is_selection_complete = bool(id_prefixes and selected_receipts)
    if store.damage_reports and not is_selection_complete:
        damage_summary = format_name_list(store.damage_reports, 5)
        error = DamagedStoreError(f"some receipts cannot be read: {damage_summary}", DAMAGE_HINT)
        error.result = entries
        raise error
    return entries


def _normalize_id_prefixes(ids: Sequence[str]) -> list[str]:
    if isinstance(ids, str):
        ids = [ids]
    prefixes = [prefix.strip().lower() for prefix in ids]
    for prefix in prefixes:
        if len(prefix) < MIN_ID_LENGTH:
            raise InputError(
                f'the id "{prefix}" is too short: length {len(prefix)}; expected at least {MIN_ID_LENGTH}',
                f"Give at least its first {MIN_ID_LENGTH} characters.",
            )
    return prefixes


def _choose_new_state(*, remove: bool, removed: bool, restore: bool, purge: bool) -> ReceiptState | None:
    """Return the state that the options request, or None. `removed` may accompany `restore` or `purge`."""
    if (remove and (removed or restore or purge)) or (restore and purge):
        raise InputError(
            "the options conflict", "Give only one of --remove, --removed, --restore and --purge."
        )
    if remove:
        return ReceiptState.REMOVED
    if restore:
        return ReceiptState.ACTIVE
    if purge:
        return ReceiptState.PURGED
    return None


def _load_personal_key(store_directory: PathLike | None) -> Key:
    if key := Key.personal_if_any():
        return key
    directory = resolve_store_directory(store_directory)
    raise NothingFoundError(
        f"{directory}: has no such receipt, as {get_personal_key_path()} is missing",
        "Receipts can be decrypted only with the key that made them. Give it with --key or --passphrase.",
    )


def _create_no_match_error(store: ReceiptStore, key: Key, state: ReceiptState) -> NothingFoundError:
    noun = "removed receipt" if state is ReceiptState.REMOVED else "receipt"
    option = " --removed" if state is ReceiptState.REMOVED else ""
    return NothingFoundError(
        f"{store.directory}: has no such {noun} for {key.origin}",
        f"stegacli receipts{option} lists them all. Others may need --receipts, --key or --passphrase.",
    )


def _filter_by_id(receipts: list[Receipt], prefix: str) -> list[Receipt]:
    return [receipt for receipt in receipts if receipt.seed.hex().startswith(prefix)]


def _filter_by_work(receipts: list[Receipt], name_or_id: str) -> list[Receipt]:
    """Return the receipts with this source name or, failing that, all that share a reference with this id."""

    def has_name(receipt: Receipt) -> bool:
        path = normalize("NFC", receipt.statement.name)
        return name_or_id in (path, PurePosixPath(path).name)

    if matches := list(filter(has_name, receipts)):
        return matches
    if len(name_or_id) < MIN_ID_LENGTH:
        return []
    digests = {receipt.statement.work for receipt in _filter_by_id(receipts, name_or_id.lower())}
    return [receipt for receipt in receipts if receipt.statement.work in digests]


def _describe_work(receipts: list[Receipt]) -> str:
    """Describe the `receipts` of one reference, by the first one's id, name and date, and all recipients."""
    fields = ReceiptFields.from_receipt(receipts[0])
    recipients = [receipt.statement.recipient for receipt in receipts if receipt.statement.recipient]
    suffix = f", for {format_name_list(recipients, 3)}" if recipients else ""
    return f"{fields.id[:DISPLAYED_ID_LENGTH]} ({fields.work}, {fields.date[:10]}{suffix})"
