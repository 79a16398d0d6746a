import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    build_command_line,
    load_sample_image,
    make_panning_frames,
    make_video,
)

import stegacli
from stegacli import InputError, Key
from stegacli.crypto.keys import get_personal_key_path
from stegacli.files.outputs import Output


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Create a key, a cover, and a copy of the cover that is marked under the key."""
    directory = tmp_path_factory.mktemp("template")
    key = Key.new()
    key.save(directory / "my.key")
    load_sample_image("coffee.png", (128, 128)).save(directory / "cover.png")
    stegacli.image_embed(directory / "cover.png", b"bytes", directory / "marked.png", key=key, survive="none")
    return directory


@pytest.fixture
def user_files(job, template_directory):
    """Fill the working directory with files that commands read, and make my.key the personal key."""
    shutil.copytree(template_directory, ".", dirs_exist_ok=True)
    Key.load("my.key").save(get_personal_key_path())
    shutil.copy("my.key", "unused")
    shutil.copy(job.video, "video")
    shutil.copy(job.model, "m.safetensors")
    shutil.copy(job.decoder, "m.decoder.safetensors")
    shutil.copy(GOLDEN_DIRECTORY / "v1.none-level.png", "payload.png")
    Path("link.png").hardlink_to("payload.png")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("image-reveal marked.png -o PERSONAL", "is a key"),
        ("image-reveal marked.png --key my.key -o my.key", "is a key"),
        ("image-reveal marked.png -o marked.png", "is also an input"),
        ("fit video -o unused", "is a key"),
        ("fit video -o video", "is also an input"),
        ("key export --for images -o my.key", "is a key"),
        ("image-embed cover.png --file payload.png --survive none -o link.png", "is also an input"),
        ("embed m.safetensors --sign a --key my.key --decoder my.key", "not a .key file"),
        ("embed m.safetensors --sign a --decoder unused", "is a key"),
        ("verify m.safetensors --against cover.png --sheet cover.png", "is also an input"),
        ("fit video -o out.mp4", "would be a model, and not a .mp4 file"),
        ("embed video --sign a -o a.decoder.safetensors", "would be a model"),
        ("embed video --hide cover.png --decoder a.png", "would be a decoder"),
        ("train autoencoder . -o a.pt", "would be a model"),
        ("reveal m.safetensors -o x.mp4", "would be a directory"),
        ("benchmark -o results.json", "would be a directory"),
        ("key new -o a.png", "would be a key"),
        ("image-embed cover.png --file a --file b", "--file is given 2 times"),
    ],
)
def test_force_does_not_allow_replacing_an_input_or_key_or_a_wrong_suffix(
    user_files, cli, command, expected_message
):
    arguments = command.replace("PERSONAL", str(get_personal_key_path())).split()
    assert_input_error(cli, [*arguments, "--force"], expected_message)


def test_force_does_not_allow_replacing_a_receipt_store(user_files, cli):
    shutil.copytree(GOLDEN_DIRECTORY / "v1.receipts", "store")
    shutil.copytree(GOLDEN_DIRECTORY / "v2.receipts", "store", dirs_exist_ok=True)
    sqlite_path = next(Path("store").glob("*.receipts"))
    record_path = next(Path("store").rglob("*.statement"))
    renamed_paths = [shutil.copy(path, f"backup-{path.suffix[1:]}") for path in (sqlite_path, record_path)]
    record_path.write_bytes(b"damaged")
    for path in (sqlite_path, record_path, *renamed_paths):
        for arguments in (["image-reveal", "marked.png"], ["key", "new"]):
            assert_input_error(cli, [*arguments, "-o", path, "--force"], "receipt store")


def test_render_never_mixes_frames_of_two_models_in_one_directory(job, cli):
    assert cli("render", job.model, "-o", "frames/", "--frames", "0:6").code == 0
    assert cli("render", job.model, "-o", "frames/", "--frames", "6:").code == 0
    partial_render_arguments = ["render", job.clean, "-o", "frames/", "--frames", "2:5", "--force"]
    assert_input_error(cli, partial_render_arguments, "another model")
    assert cli("render", job.clean, "-o", "frames/", "--force").code == 0


def test_longest_input_name_is_read_and_a_longer_one_does_not_abort_a_batch(user_files, cli):
    longest_name = shutil.copy("marked.png", "a" * 251 + ".png")
    result = cli("verify", longest_name, "b" * 300, "marked.png")
    assert result.code == 2
    assert result.out.count(": verified") == 2
    assert result.err.count("error: ") == 1
    assert_input_error(cli, ["sign", longest_name, "--text", "a"], "Name a shorter output")


def test_longest_output_name_is_written(cli):
    make_video("video.mkv", make_panning_frames(32, 32, 2))
    assert cli("fit", "video.mkv", "--epochs", 1, "-o", "c" * 243 + ".safetensors").code == 0


def test_extracted_attachment_does_not_replace_the_decoder_in_use(job, cli):
    Path("in").mkdir()
    Path("in/model.decoder.safetensors").write_text("another file")
    stegacli.embed(job.clean, attach="in/model.decoder.safetensors")
    assert_input_error(cli, ["reveal", "model.safetensors", "-o", ".", "--force"], "is also an input")


def test_hint_for_an_existing_file_does_not_suggest_force():
    Path("old").touch()
    with pytest.raises(InputError) as error_info:
        Output.from_destination("old", force=False)
    assert "--force" not in error_info.value.hint


def test_commands_work_on_a_file_system_without_hard_links_or_modes(cli, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", raise_permission_error)
    monkeypatch.setattr(os, "chmod", raise_permission_error)
    load_sample_image("coffee.png", (96, 96)).save("cover.png")
    assert cli("key", "new", "-o", "a.key").code == 0
    assert cli("image-embed", "cover.png", "--text", "a").code == 0
    assert cli("image-reveal", "cover.stego.png").out == "a"
    assert cli("key", "new", "-o", "a.key").code == 2


@pytest.mark.parametrize(
    ("closed_descriptor", "command", "expected_code", "expected_message"),
    [
        (1, "key new -o a.key", 0, ""),
        (1, "key new -o -", 2, "error: stdout is closed"),
        (0, "info -", 2, "error: stdin is closed"),
        (2, "info gone", 2, ""),
    ],
)
def test_closed_standard_stream_is_handled(closed_descriptor, command, expected_code, expected_message):
    process = subprocess.run(
        build_command_line(*command.split()),
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.close(closed_descriptor),
    )
    assert process.returncode == expected_code
    assert process.stdout == ""
    assert process.stderr.partition("\n")[0] == expected_message
