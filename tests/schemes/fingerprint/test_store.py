"""The receipt store: old formats, merging, damage, removal and the order of writes."""

import json
import os
import random
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from support import GOLDEN_DIRECTORY, assert_input_error, load_sample_image, snapshot_files

import stegacli
from stegacli import DamagedStoreError, InputError, Key
from stegacli.crypto.stream import derive_key
from stegacli.schemes.fingerprint import records, sqlite_store
from stegacli.schemes.fingerprint.store import ReceiptStore

KEY = Key.load(GOLDEN_DIRECTORY / "v1.key")
KEY_ARGUMENTS = ("--key", GOLDEN_DIRECTORY / "v1.key")
RECEIPTS_COMMAND = ("receipts", *KEY_ARGUMENTS, "--receipts", "store")
STORE_SECRET = derive_key(KEY.secret, "receipt store")
V1_IMAGE_PATH = GOLDEN_DIRECTORY / "v1.receipt-copy.jpg"
V1_VIDEO_PATH = GOLDEN_DIRECTORY / "v1.receipt-copy.mp4"
SQLITE_HEADER_BYTES = 100
SQLITE_PAGE_BYTES = 4096


def sign_image(sample_name, recipients, store_directory="store"):
    """Sign the sample as IMG.jpg in a directory with its name, and return the first copy."""
    path = Path(Path(sample_name).stem, "IMG.jpg")
    path.parent.mkdir(exist_ok=True)
    load_sample_image(sample_name, (192, 128)).save(path, quality=90)
    output = f"{path.parent}/signed/"
    result = stegacli.sign(path, "me", output, recipients=recipients, receipts=store_directory, key=KEY)
    return result.copies[0]


def list_ids(store_directory="store", **options):
    return {entry.id for entry in stegacli.list_receipts(receipts=store_directory, key=KEY, **options)}


def trace_recipients(suspect, store_directory="store"):
    return [trace.recipient for trace in stegacli.verify(suspect, receipts=store_directory, key=KEY).traces]


def copy_v1_store(directory="store"):
    """Copy the golden version 1 store to `directory`, and return the path of its SQLite file."""
    shutil.copytree(GOLDEN_DIRECTORY / "v1.receipts", directory, dirs_exist_ok=True)
    return next(Path(directory).glob("*.receipts"))


def flip_bit(data, offset, bit_index):
    modified_data = bytearray(data)
    modified_data[offset] ^= 1 << bit_index
    return modified_data


def list_structural_offsets(sqlite_path):
    """Return offsets in the file header, and in the header and the last cells of each root page."""
    with closing(sqlite3.connect(sqlite_path)) as database:
        page_numbers = [number for (number,) in database.execute("SELECT rootpage FROM sqlite_master")]
    page_ends = [SQLITE_PAGE_BYTES * number for number in page_numbers]
    offsets = list(range(SQLITE_HEADER_BYTES))
    for page_end in page_ends:
        page_start = page_end - SQLITE_PAGE_BYTES
        offsets.extend(range(page_start, page_start + 16))
    for page_end in page_ends:
        offsets.extend(page_end - distance for distance in range(1, 1000, 7))
    return offsets


def test_version_2_store_is_readable():
    store_directory = GOLDEN_DIRECTORY / "v2.receipts"
    entries = stegacli.list_receipts(receipts=store_directory, key=KEY)
    assert [entry.recipient for entry in entries] == ["acme", "acme", "bolt"]
    assert [entry.committed for entry in entries] == [None, None, True]
    assert len(list_ids(store_directory, removed=True)) == 1
    assert trace_recipients(GOLDEN_DIRECTORY / "v2.receipt-copy.jpg", store_directory) == ["bolt"]
    assert trace_recipients(V1_VIDEO_PATH, store_directory) == ["acme"]


def test_copying_one_store_over_another_gives_their_union():
    v1_ids = list_ids(GOLDEN_DIRECTORY / "v1.receipts")
    sqlite_path = copy_v1_store("desktop")
    desktop_copy = sign_image("coffee.png", "acme", "desktop")
    assert sqlite_path.read_bytes() == (GOLDEN_DIRECTORY / "v1.receipts" / sqlite_path.name).read_bytes()
    laptop_copies = [sign_image(name, "bolt", "laptop") for name in ("coffee.png", "chelsea.png")]
    Path("laptop", sqlite_path.name).touch()  # the laptop's version 1 file overwrites the desktop's
    shutil.copytree("laptop", "desktop", dirs_exist_ok=True)
    assert list_ids("desktop") == v1_ids | {copy.receipt for copy in (desktop_copy, *laptop_copies)}
    assert trace_recipients(desktop_copy.output, "desktop") == ["acme"]
    assert trace_recipients(laptop_copies[1].output, "desktop") == ["bolt"]
    assert trace_recipients(V1_IMAGE_PATH, "desktop") == ["acme"]


def test_sync_conflict_copy_of_version_1_store_is_read():
    sqlite_path = copy_v1_store()
    sqlite_path.rename(sqlite_path.with_stem(f"{sqlite_path.stem} (conflicted copy)"))
    assert trace_recipients(V1_IMAGE_PATH) == ["acme"]


def test_version_1_store_rolls_back_an_interrupted_write():
    with closing(sqlite3.connect(copy_v1_store(), isolation_level=None)) as database:
        database.executescript("PRAGMA cache_size = 0; BEGIN; DELETE FROM receipts; DELETE FROM parts;")
        shutil.copytree("store", "interrupted")  # includes the journal
    assert trace_recipients(V1_IMAGE_PATH, "interrupted") == ["acme"]


def test_damaged_record_is_reported_and_affects_only_its_receipts():
    copies = [sign_image("coffee.png", "acme"), sign_image("chelsea.png", "bolt")]
    failure_counts_by_suffix = {}
    for path, data in snapshot_files("store").items():
        path.write_bytes(flip_bit(data, offset=-1, bit_index=0))
        results = [
            stegacli.verify(copy.output, receipts="store", key=KEY, signer=KEY.address) for copy in copies
        ]
        failures = [result for result in results if not result.verified]
        assert all(path.name in result.reason for result in failures)
        failure_counts_by_suffix.setdefault(path.suffix, []).append(len(failures))
        path.write_bytes(data)
    assert failure_counts_by_suffix == {
        ".statement": [1, 1],
        ".manifest": [1, 1],
        ".part": [1, 1],
        ".views": [0, 0],
        ".committed": [0, 0],
    }


@pytest.mark.parametrize(
    "damage_file", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["deleted", "emptied"]
)
def test_listing_prints_valid_receipts_and_reports_damaged_ones(cli, damage_file):
    sign_image("coffee.png", ["acme", "bolt"])
    statement_path = next(Path("store").rglob("*.statement"))
    damage_file(statement_path)
    result = cli(*RECEIPTS_COMMAND, "--json")
    assert result.code == 2
    assert len(result.out.splitlines()) == 1
    assert statement_path.stem in result.err


def test_bit_flip_in_version_1_store_never_hides_a_receipt_silently():
    sqlite_path = copy_v1_store()
    data = sqlite_path.read_bytes()
    expected_ids = list_ids()
    generator = random.Random(0)
    damaged_count = 0
    for offset in list_structural_offsets(sqlite_path):
        sqlite_path.write_bytes(flip_bit(data, offset, generator.randrange(8)))
        store = ReceiptStore(KEY, "store")
        ids = {receipt.seed.hex() for receipt in store.get_receipts()}
        indexed_digests = {digest for digest, _ in store.feature_index.keyframes}
        assert ids <= expected_ids
        if store.damage_reports:
            damaged_count += 1
        else:
            assert ids == expected_ids
            assert len(indexed_digests) == 2
    assert damaged_count > 100


def test_damaged_row_in_version_1_store_affects_only_its_receipt():
    with closing(sqlite3.connect(copy_v1_store())) as database, database:
        database.execute("UPDATE receipts SET receipt = CAST(receipt AS TEXT) || 'x' WHERE rowid = 1")
    with pytest.raises(DamagedStoreError, match="a row fails") as error_info:
        list_ids()
    assert len(error_info.value.result) == 1
    assert sorted(map(trace_recipients, (V1_IMAGE_PATH, V1_VIDEO_PATH))) == [[], ["acme"]]


@pytest.mark.parametrize(
    ("table", "column", "alter_content"),
    [
        ("receipts", "receipt", lambda content: bytes(64) + content[64:]),
        ("receipts", "receipt", lambda content: content.replace(b"acme", b"bolt")),
        ("works", "manifest", lambda content: content + b" "),
    ],
    ids=["zeroed signature", "altered statement", "altered manifest"],
)
def test_stored_receipt_is_validated_like_an_exported_one(table, column, alter_content):
    def alter_ciphertext(cipher, ciphertext):
        return cipher.encrypt(STORE_SECRET, alter_content(cipher.decrypt(STORE_SECRET, ciphertext)))

    with closing(sqlite3.connect(copy_v1_store("v1"))) as database, database:
        for row_id, ciphertext in database.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
            altered_value = alter_ciphertext(sqlite_store.CIPHER, ciphertext)
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (altered_value, row_id))
    shutil.copytree(GOLDEN_DIRECTORY / "v2.receipts", "v2")
    for path in Path("v2").rglob("*.statement" if table == "receipts" else "*.manifest"):
        ciphertext = path.read_bytes().removeprefix(records.RECORD_HEADER)
        path.write_bytes(records.RECORD_HEADER + alter_ciphertext(records.CIPHER, ciphertext))
    for store_directory in ("v1", "v2"):
        result = stegacli.verify(V1_IMAGE_PATH, receipts=store_directory, key=KEY)
        assert result.verified is False
        assert result.traces == []
        assert "damaged" in result.reason


def test_locked_version_1_store_is_reported_as_locked(monkeypatch):
    monkeypatch.setattr(sqlite_store, "LOCK_TIMEOUT_SECONDS", 0.01)
    with closing(sqlite3.connect(copy_v1_store(), isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        with pytest.raises(InputError, match="is locked by another program") as error_info:
            trace_recipients(V1_IMAGE_PATH)
    assert "Close that program" in error_info.value.hint
    assert trace_recipients(V1_IMAGE_PATH) == ["acme"]


def test_verify_reports_the_directory_of_an_empty_store(cli):
    result = cli("verify", V1_IMAGE_PATH, *KEY_ARGUMENTS, "--json")
    store_directory = Path(os.environ["STEGACLI_HOME"], "receipts")
    expected_message = f"there are no receipts to search in {store_directory}"
    assert result.code == 1
    assert expected_message in result.err
    assert expected_message in json.loads(result.out)["unsearched"]


def test_ambiguous_removal_lists_choices_and_removal_is_reversible(cli):
    coffee_copy = sign_image("coffee.png", ["acme", "bolt"])
    chelsea_copy = sign_image("chelsea.png", "acme")
    for copy in (coffee_copy, chelsea_copy):
        for action in (["--remove"], ["--export", "a.receipt"]):
            assert_input_error(cli, [*RECEIPTS_COMMAND, "--work", "IMG.jpg", *action], copy.receipt[:12])

    assert "Removed 2 receipts" in cli(*RECEIPTS_COMMAND, "--work", coffee_copy.receipt[:12], "--remove").err
    assert list_ids() == {chelsea_copy.receipt}
    assert trace_recipients(coffee_copy.output) == []

    shutil.copytree("store", "backup")
    assert cli(*RECEIPTS_COMMAND, "--work", "IMG.jpg", "--restore").code == 0
    shutil.copytree("backup", "store", dirs_exist_ok=True)  # an older revision must not undo the restoration
    assert len(list_ids()) == 3
    assert trace_recipients(coffee_copy.output) == ["acme"]
    assert cli(*RECEIPTS_COMMAND, chelsea_copy.receipt, "--purge").code == 1  # it must be removed first


def test_version_1_receipt_can_be_removed_restored_and_purged():
    copy_v1_store()
    first_id, second_id = list_ids()
    change_receipt = partial(stegacli.list_receipts, first_id, receipts="store", key=KEY)
    change_receipt(remove=True)
    assert list_ids() == {second_id}
    change_receipt(restore=True)
    assert list_ids() == {first_id, second_id}
    change_receipt(remove=True)
    assert list_ids() == {second_id}
    change_receipt(purge=True)
    sign_image("coffee.png", "acme")
    assert first_id not in list_ids()
    assert len(list(Path("store").rglob("*.statement"))) == 2


def test_receipt_is_stored_before_its_copy_and_confirmed_after_it(monkeypatch):
    original_link = os.link
    snapshots = []

    def link_and_take_snapshot(source, target, **options):
        original_link(source, target, **options)
        store = ReceiptStore(KEY, "store")
        copy_exists = Path("coffee/signed/acme/IMG.jpg").exists()
        committed_flags = tuple(map(store.is_committed, store.get_receipts()))
        snapshots.append((copy_exists, committed_flags))

    monkeypatch.setattr(os, "link", link_and_take_snapshot)
    sign_image("coffee.png", "acme")
    assert list(dict.fromkeys(snapshots)) == [
        (False, ()),
        (False, (False,)),
        (True, (False,)),
        (True, (True,)),
    ]


def test_output_race_leaves_an_uncommitted_receipt(monkeypatch, cli):
    original_link = os.link

    def link_after_competing_write(source, target, **options):
        if Path(target).name == "IMG.jpg":
            Path(target).write_text("written by another process")
        original_link(source, target, **options)

    monkeypatch.setattr(os, "link", link_after_competing_write)
    with pytest.raises(InputError, match="already exists"):
        sign_image("coffee.png", "acme")
    assert "IMG.jpg (not committed)" in cli(*RECEIPTS_COMMAND).out


def test_identical_images_with_different_names_are_traced_separately():
    Path("in").mkdir()
    for name in ("a.png", "b.png"):
        load_sample_image("coffee.png", (192, 128)).save(f"in/{name}")
    copies = stegacli.sign("in", "me", "out/", receipts="store", key=KEY).copies
    traces = stegacli.verify(copies[1].output, receipts="store", key=KEY).traces
    assert [trace.work for trace in traces] == ["b.png"]
