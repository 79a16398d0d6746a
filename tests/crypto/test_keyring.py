from support import load_sample_image

import stegacli
from stegacli import Key
from stegacli.crypto import keys
from stegacli.crypto.keyring import Keyring


def test_reading_creates_no_personal_key():
    assert Keyring().decryption_keys == [Key.public()]
    assert Keyring().find_user_key() is None
    assert not keys.get_personal_key_path().exists()


def test_a_named_key_excludes_the_default_keys_except_in_a_conflict_check():
    named_key = Key.new()
    personal_key = Key.personal()
    assert Keyring().decryption_keys == [personal_key, Key.public()]
    assert Keyring(named_key).decryption_keys == [named_key]
    assert Keyring(named_key).include_default_keys().decryption_keys == [
        named_key,
        personal_key,
        Key.public(),
    ]


def test_a_command_stretches_its_passphrase_once(cli, monkeypatch):
    salts = []
    monkeypatch.setattr(keys, "stretch_passphrase", lambda _, salt: salts.append(salt) or bytes(range(32)))
    load_sample_image("coffee.png", (64, 64)).save("cover.png")
    stegacli.image_embed("cover.png", "hi", "a.png", key=Key(bytes(range(32))), survive="none")
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "some words")
    assert cli("verify", "a.png", "a.png", "a.png", "--passphrase").code == 0
    assert len(salts) == 1
