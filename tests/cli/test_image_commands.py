import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    load_sample_image,
    read_pixels,
    run_in_terminal,
    run_piped,
)

from stegacli import Key
from stegacli.crypto.keys import get_personal_key_path

SURVIVE_NONE = ("--survive", "none")


@pytest.fixture(autouse=True)
def cover_file(isolated_environment):
    load_sample_image("chelsea.png", (128, 128)).save("cover.png")


def test_round_trip_creates_personal_key_and_needs_matching_key(cli):
    result = cli("image-reveal", "cover.png")
    assert result.code == 1
    assert result.out == ""
    assert not get_personal_key_path().exists()

    result = cli("image-embed", "cover.png", "--bits", "000 101\n1", "--json")
    for fragment in (str(get_personal_key_path()), "Back it up", "key export"):
        assert fragment in result.err
    embed_result = json.loads(result.out)
    assert embed_result["bits"] == 7
    assert embed_result["psnr"] > 40
    assert cli("image-reveal", "cover.stego.png").out == "0001011\n"

    cli("key", "new", "-o", "other.key")
    result = cli("image-reveal", "cover.stego.png", "--key", "other.key")
    assert result.code == 1
    assert result.out == ""

    cli("key", "export", "--for", "images", "-o", "reader.key")
    get_personal_key_path().unlink()
    assert cli("image-reveal", "cover.stego.png", "--key", "reader.key").out == "0001011\n"


def test_public_payload_is_never_attributed_to_private_key(cli):
    cli("image-embed", "cover.png", "--text", "© 文字 🙂", "--public", *SURVIVE_NONE)
    assert not get_personal_key_path().exists()
    result = cli("image-reveal", "cover.stego.png")
    assert result.out == "© 文字 🙂"
    assert "anyone could have written it" in result.err
    assert json.loads(cli("image-reveal", "cover.stego.png", "--json").out)["public"] is True
    Key.new().save("a.key")
    assert cli("image-reveal", "cover.stego.png", "--key", "a.key").code == 1


def test_passphrase_is_read_from_terminal_or_environment(cli, monkeypatch):
    arguments = ("image-embed", "cover.png", "--text", "hello", "--passphrase", *SURVIVE_NONE)
    exit_code, output = run_in_terminal(*arguments, answers=["long words", "long words"])
    assert exit_code == 0
    assert "long words" not in output
    assert cli("image-reveal", "cover.stego.png").code == 1
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "long words")
    assert cli("image-reveal", "cover.stego.png").out == "hello"
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "")
    assert_input_error(cli, [*arguments, "--force"], "passphrase is empty")


def test_payload_and_cover_round_trip_through_pipes():
    payload = random.Random(0).randbytes(2000)
    stego_bytes = run_piped(payload, "image-embed", "cover.png", "--file", "-", *SURVIVE_NONE, "-o", "-")
    assert run_piped(stego_bytes, "image-reveal", "-") == payload
    cover_bytes = Path("cover.png").read_bytes()
    run_piped(cover_bytes, "image-embed", "-", "--text", "a\r\nb\n", *SURVIVE_NONE, "-o", "a.png")
    assert run_piped(b"", "image-reveal", "a.png") == b"a\r\nb\n"


def test_payload_control_codes_never_reach_terminal(cli):
    cli("image-embed", "cover.png", "--text", "a\x1b[2Jb\nc\rd", *SURVIVE_NONE, "-o", "text.png")
    assert run_in_terminal("image-reveal", "text.png") == (0, "a\\x1b[2Jb\r\nc\\rd\r\n")

    Path("data").write_bytes(b"\x1b[2J")
    cli("image-embed", "cover.png", "--file", "data", *SURVIVE_NONE, "-o", "file.png")
    exit_code, output = run_in_terminal("image-reveal", "file.png")
    assert exit_code == 2
    assert "\x1b" not in output
    assert cli("image-reveal", "file.png", "-o", "copy").code == 0
    assert Path("copy").read_bytes() == b"\x1b[2J"


def test_cover_directory_gets_distinct_outputs_and_contact_sheet(cli):
    Path("in/sub").mkdir(parents=True)
    for name in ("a.png", "a.jpg", "sub/b.webp"):
        load_sample_image("coffee.png", (96, 96)).save(f"in/{name}")
    arguments = ("image-embed", "in", "cover.png", "--text", "hi", *SURVIVE_NONE)
    assert cli(*arguments, "-o", "out/", "--format", "webp", "--sheet", "sheet.png").code == 0
    expected_names = ["a.jpg.stego.webp", "a.png.stego.webp", "cover.stego.webp", "sub/b.stego.webp"]
    assert sorted(Path("out").rglob("*.webp")) == [Path("out", name) for name in expected_names]
    for name in expected_names:
        assert cli("image-reveal", f"out/{name}").out == "hi"
    sheet = read_pixels("sheet.png").astype(int)
    is_red = sheet[..., 0] - sheet[..., 1] > 200
    assert is_red.any()

    # The second run must not use the outputs of the first as covers.
    assert cli(*arguments).code == 0
    assert cli(*arguments, "--force").code == 0
    assert len(list(Path("in").rglob("*.stego.*"))) == 3


def test_info_reports_capacity_of_each_level(cli):
    load_sample_image("chelsea.png", (512, 512)).save("large.png")
    small_capacity = json.loads(cli("info", "cover.png", "--json").out)["capacity_bits"]
    large_capacity = json.loads(cli("info", "large.png", "--json").out)["capacity_bits"]
    assert 0 < 10 * small_capacity["jpeg"] < large_capacity["jpeg"] < large_capacity["none"]
    assert f"{small_capacity['jpeg']:,} bits" in cli("info", "cover.png").out


def test_image_reveal_does_not_import_torch():
    script = "import sys, stegacli.cli.app as app; app.run_cli(sys.argv[1:]); print('torch' in sys.modules)"
    arguments = ["image-reveal", GOLDEN_DIRECTORY / "v1.jpeg-level.jpg", "--key", GOLDEN_DIRECTORY / "v1.key"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert output == "0010110\nFalse\n"


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("cover.png --bits 0120", "'2' (digit two) at character 3"),
        ("cover.png", "exactly one payload"),
        ("cover.png --bits 1 --text a", "exactly one payload"),
        ("cover.png --text=", "payload is empty"),
        ("cover.png --file data", "use --survive none"),
        ("cover.png --file data", "use a cover of"),
        ("cover.png --file .", "is a directory"),
        ("dot.png --text a", "holds 0 bits"),
        ("data --text a", "data: is not an image"),
        ("moving.gif --text a", "is animated"),
        ("cover.png --text a --survive none -o a.avif", "AVIF is lossy"),
        ("clear.png --text a --public -o a.jpg", "cannot keep the transparency"),
        ("cover.png --text a -o a.gif", "cannot write .gif"),
        ("cover.png --text a -o cover.png --force", "is also an input"),
        ("cover.png --text a -o a.png --sheet a.png", "the same name"),
        ("cover.png clear.png --text a -o a.png", "-o names one file, but there are 2 covers"),
        ("cover.png --text a --gaze 120,80", "outside the image"),
        ("cover.png --text a --gaze left", "not X,Y"),
        ("cover.png --text a --foveation -1", "--foveation is -1"),
        ("cover.png --text a --survive fire", "no level fire"),
        ("cover.png --text a --key data", "not a stegacli key"),
        ("cover.png --text a --public --passphrase", "more than one secret"),
        ("cover.png --text a --autoencoder data", "not a file made by stegacli"),
        ("- --file -", "2 inputs read from stdin"),
    ],
)
def test_invalid_input_reports_one_error_and_creates_no_key(cli, command_line, expected_message):
    Path("data").write_bytes(random.Random(0).randbytes(500))
    Image.new("RGB", (1, 1)).save("dot.png")
    Image.new("RGBA", (128, 128)).save("clear.png")
    Image.new("L", (128, 128)).save("moving.gif", append_images=[Image.new("L", (128, 128), 99)])
    assert_input_error(cli, ["image-embed", *command_line.split()], expected_message)
    assert not get_personal_key_path().exists()
