import json
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import GOLDEN_DIRECTORY, assert_input_error

from stegacli import InputError, Key
from stegacli.crypto.keys import get_personal_key_path


def get_file_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_concurrent_first_uses_create_one_private_personal_key():
    with ThreadPoolExecutor(8) as executor:
        keys = set(executor.map(lambda _: Key.personal(), range(8)))
    assert keys == {Key.load(get_personal_key_path())}
    assert get_file_mode(get_personal_key_path()) == 0o600
    assert keys.pop().secret.hex() not in repr(Key.personal())


@pytest.mark.parametrize("template", ["{}", "\ufeff{}\r\n", "Here it is:\n\n  {}  \nBye"])
def test_key_loads_despite_a_byte_order_mark_or_surrounding_text(template):
    key = Key.new()
    Path("a.key").write_text(template.format(key.text().strip()), encoding="utf-8")
    assert Key.load("a.key") == key


def test_key_with_any_changed_character_is_rejected():
    text = (GOLDEN_DIRECTORY / "v1.key").read_text().strip()
    for index, character in enumerate(text):
        replacement = "3" if character == "2" else "2"
        Path("a.key").write_text(text[:index] + replacement + text[index + 1 :])
        with pytest.raises(InputError):
            Key.load("a.key")


def test_passphrase_is_normalized_and_must_not_be_empty(monkeypatch):
    # Normalization is independent of Argon2's cost, which the tests of golden files fix.
    monkeypatch.setattr("stegacli.crypto.keys.ARGON2_KIBIBYTES", 64)
    key = Key.from_passphrase("café au lait")
    assert Key.from_passphrase("\ufeffcafe\u0301 au lait\r\n") == key
    assert Key.from_passphrase("cafe au lait") != key
    with pytest.raises(InputError, match="empty"):
        Key.from_passphrase("\n")


def test_exported_key_is_valid_only_for_its_purpose(cli):
    assert cli("key", "show").code == 2
    assert cli("key", "new").code == 0
    cli("key", "export", "--for", "images", "-o", "reader.key")
    personal_key = Key.personal()
    exported_key = Key.load("reader.key")
    assert exported_key == personal_key.only_for("images")
    assert len({personal_key.secret, exported_key.secret, personal_key.only_for("signatures").secret}) == 3
    assert get_file_mode("reader.key") == 0o600
    with pytest.raises(InputError, match="is a key for images"):
        exported_key.only_for("signatures")

    personal_key_json = cli("key", "show", "--json").out
    image_fingerprint = json.loads(personal_key_json)["fingerprints"]["images"]
    assert image_fingerprint in cli("key", "show", "--key", "reader.key").out
    assert personal_key.secret.hex() not in personal_key_json


def test_personal_key_is_never_replaced(cli):
    key = Key.personal()
    assert_input_error(cli, ["key", "new", "--force"], "is your personal key")
    export_arguments = ["key", "export", "--for", "images", "-o", get_personal_key_path(), "--force"]
    assert_input_error(cli, export_arguments, "personal")
    assert Key.personal() == key


def test_key_exported_for_two_purposes_is_valid_for_exactly_those(cli):
    personal_key = Key.personal()
    assert cli("key", "export", "--for", "images", "--for", "signatures", "-o", "two.key").code == 0
    exported_key = Key.load("two.key")
    assert exported_key.only_for("images") == personal_key.only_for("images")
    assert exported_key.only_for("signatures") == personal_key.only_for("signatures")
    assert not exported_key.opens("attachments")
    assert personal_key.secret.hex() not in Path("two.key").read_text()


def test_golden_two_purpose_key_derives_from_the_golden_key():
    expected_key = Key.load(GOLDEN_DIRECTORY / "v1.key").only_for("images", "attachments")
    assert Key.load(GOLDEN_DIRECTORY / "v1.two-purposes.key") == expected_key
