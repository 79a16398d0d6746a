import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import assert_input_error, decode_frames, load_sample_image, make_panning_frames, make_video

import stegacli

TORCH_IMPORT_SCRIPT = """
import sys
from stegacli.cli.app import run_cli
commands = ["info signed.mp4", "verify signed.mp4", "verify album", "image-reveal album", "info album/a.png"]
assert [run_cli(command.split()) for command in commands] == [0, 0, 1, 1, 0]
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def album(isolated_environment):
    """Write the directory album/: a.png carries text, b.png is unmarked, and c.png carries a file."""
    Path("album").mkdir()
    cover = load_sample_image("coffee.png", (64, 48))
    stegacli.image_embed(cover, "Alice\nand Bob", "album/a.png", survive="none")
    load_sample_image("chelsea.png", (64, 48)).save("album/b.png")
    stegacli.image_embed(cover, b"\0", "album/c.png", survive="none")


def parse_json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def write_signed_video(path):
    stegacli.sign(make_video("in.mkv", make_panning_frames(192, 128, 6)), "Ann", path)


def test_image_reveal_prints_one_line_per_image(cli):
    result = cli("image-reveal", "album", "--json")
    assert result.code == 1
    kinds = [(record["file"], record["kind"]) for record in parse_json_lines(result)]
    assert kinds == [("album/a.png", "text"), ("album/b.png", None), ("album/c.png", "file")]

    result = cli("image-reveal", "album/a.png", "album/c.png")
    assert result.code == 0
    assert result.out == "album/a.png: Alice\\nand Bob\nalbum/c.png: a file, which -o writes\n"
    assert_input_error(cli, ["image-reveal", "album", "-o", "out.txt"], "several payloads")


@pytest.mark.parametrize("command", ["image-reveal", "verify"])
def test_invalid_input_does_not_stop_remaining_inputs(cli, command):
    result = cli(command, "missing.png", "album/a.png", "album/b.png", "--json")
    assert result.code == 2
    assert ["error" in record for record in parse_json_lines(result)] == [True, False, False]


def test_verify_distinguishes_image_directory_from_frame_directory(cli):
    result = cli("verify", "album", "--json")
    assert result.code == 1
    assert [record["verified"] for record in parse_json_lines(result)] == [True, False, True]

    write_signed_video("signed.mkv")
    Path("frames").mkdir()
    for index, frame in enumerate(decode_frames("signed.mkv")):
        Image.fromarray(frame).save(f"frames/{index}.png")
    result = cli("verify", "frames", "signed.mkv", "--json")
    assert result.code == 0
    assert [record["signature"] for record in parse_json_lines(result)] == ["Ann", "Ann"]


def test_reading_images_and_ordinary_videos_does_not_import_torch():
    write_signed_video("signed.mp4")
    subprocess.run([sys.executable, "-c", TORCH_IMPORT_SCRIPT], check=True, capture_output=True)
