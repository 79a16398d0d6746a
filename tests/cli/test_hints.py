"""Each case runs a command that fails, and then the command that its hint asks for."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main
from support import GOLDEN_DIRECTORY, load_sample_image, make_panning_frames, make_video

import stegacli
from stegacli.cli.app import app

EMBED_TEXT = "image-embed a.png --text hi --survive none"
EMBED_IN_MODEL = "embed model.safetensors -o b.safetensors"
CASES = [
    ("key show", "stegacli key new", "key new"),
    ("key show --key notes.txt", "stegacli key new -o NAME.key", "key new -o NAME.key"),
    (f"{EMBED_TEXT} --key a.key --public", "Use one of", f"{EMBED_TEXT} --public"),
    (f"{EMBED_TEXT} --margin 3", "Leave out --margin", EMBED_TEXT),
    (f"{EMBED_TEXT} -o b.png --format jpg", "Leave out --format", f"{EMBED_TEXT} -o b.png"),
    (f"{EMBED_TEXT} photos -o c.png", "Give -o a directory", f"{EMBED_TEXT} photos -o c/"),
    ("image-embed a.png --bits 0x1 --survive none", "--text", "image-embed a.png --text 0x1 --survive none"),
    (
        "image-embed a.png --file a.key --survive none --public",
        "Leave out --public",
        "image-embed a.png --file a.key --survive none",
    ),
    (
        "image-embed alpha.png --text hi --survive none -o b.jpg",
        "Use .png or .webp.",
        "image-embed alpha.png --text hi --survive none -o b.webp",
    ),
    (
        "image-embed public.png --text hi --survive none",
        "add --discard",
        "image-embed public.png --text hi --survive none --discard",
    ),
    ("verify public.png", "Add --public", "verify public.png --public"),
    ("sign public.png --text me", "Add --discard", "sign public.png --text me --discard"),
    ("sign a.png --text me --public", "Leave out --public", "sign a.png --text me"),
    ("sign a.png photos --text me -o c.png", "Give -o a directory", "sign a.png photos --text me -o c/"),
    ("verify copy.jpg --key a.key", "--receipts", "verify copy.jpg --key a.key --receipts store"),
    ("receipts --receipts store", "--key", "receipts --receipts store --key a.key"),
    (
        "receipts --receipts store --key a.key --remove",
        "--for",
        "receipts --receipts store --key a.key --remove --for bolt",
    ),
    (EMBED_IN_MODEL, "--attach", f"{EMBED_IN_MODEL} --attach notes.txt"),
    (
        f"{EMBED_IN_MODEL} --attach notes.txt --size 1M",
        "Leave out --size",
        f"{EMBED_IN_MODEL} --attach notes.txt",
    ),
    (
        f"{EMBED_IN_MODEL} --attach notes.txt --precision int8",
        "Leave out --precision",
        f"{EMBED_IN_MODEL} --attach notes.txt",
    ),
    (
        f"{EMBED_IN_MODEL} --attach secrets",
        "give it to --attach by name",
        f"{EMBED_IN_MODEL} --attach secrets/a.key",
    ),
    (
        f"{EMBED_IN_MODEL} --attach notes.txt --source video.mkv",
        "Leave out --source",
        f"{EMBED_IN_MODEL} --attach notes.txt",
    ),
    (
        "embed model.safetensors --attach notes.txt -o b.mp4",
        "stegacli render",
        "render model.safetensors -o b.mp4",
    ),
    ("sign cut.mkv --text me", "add --discard", "sign cut.mkv --text me --discard"),
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, job):
    directory = tmp_path_factory.mktemp("hints")
    for name in ("photos", "secrets"):
        (directory / name).mkdir()
    cover = load_sample_image("coffee.png", (192, 128))
    cover.save(directory / "a.png")
    load_sample_image("chelsea.png", (192, 128)).save(directory / "photos/b.png")
    cover.putalpha(200)
    cover.save(directory / "alpha.png")
    public_key = stegacli.Key.public()
    stegacli.image_embed(directory / "a.png", "hi", directory / "public.png", survive="none", key=public_key)
    video_data = Path(make_video(directory / "video.mkv", make_panning_frames(192, 128, 8))).read_bytes()
    (directory / "cut.mkv").write_bytes(video_data[: len(video_data) * 2 // 3])
    (directory / "notes.txt").write_text("notes")
    shutil.copy(job.clean, directory / "model.safetensors")
    shutil.copy(GOLDEN_DIRECTORY / "v1.key", directory / "a.key")
    shutil.copy(GOLDEN_DIRECTORY / "v1.key", directory / "secrets/a.key")
    shutil.copy(GOLDEN_DIRECTORY / "v2.receipt-copy.jpg", directory / "copy.jpg")
    shutil.copytree(GOLDEN_DIRECTORY / "v2.receipts", directory / "store")
    return directory


@pytest.mark.parametrize(("failing_command", "advice", "corrected_command"), CASES)
def test_command_corrected_by_hint_succeeds(input_directory, cli, failing_command, advice, corrected_command):
    shutil.copytree(input_directory, ".", dirs_exist_ok=True)
    failure = cli(*shlex.split(failing_command))
    assert failure.code != 0
    assert advice in failure.err.partition("hint: ")[2]
    success = cli(*shlex.split(corrected_command))
    assert success.code == 0, success.err


def list_flags(command):
    """Return the flags of `command` and of all its subcommands."""
    flags = set()
    for parameter in command.params:
        flags.update(parameter.opts, parameter.secondary_opts)
    for subcommand in getattr(command, "commands", {}).values():
        flags |= list_flags(subcommand)
    return flags


def test_every_flag_mentioned_in_source_exists():
    mentioned_flags = set()
    for path in Path(stegacli.__file__).parent.rglob("*.py"):
        mentioned_flags.update(re.findall(r"(?<![\w-])--[a-z][a-z-]+", path.read_text()))
    assert mentioned_flags - list_flags(typer.main.get_command(app)) == {"--help"}
