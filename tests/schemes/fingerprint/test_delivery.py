"""Which files `sign` delivers, and under which names."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    load_sample_image,
    make_panning_frames,
    make_video,
    snapshot_files,
)

import stegacli

UNMARKABLE_NAMES = {
    "a.jpg.bak",
    "raw.dng",
    "stereo.mpo",
    "card/clip.LRV",
    "card/clip.THM",
    "card/clip.SRT",
    "flat.png",
}
GOLDEN_NAMES_BY_SECRET_NAME = {
    "key.txt": "v1.key",
    "exported": "v1.receipt",
    "model.dec": "v1.decoder.safetensors",
    "locked": "v1.locked.safetensors",
    "backup.db": "v1.receipts/e6ba55d486da937d.receipts",
}
EXCLUDED_NAMES = [*GOLDEN_NAMES_BY_SECRET_NAME, "utf16.txt", ".hidden.jpg", "linked", "linked.jpg"]


@pytest.fixture
def source_directory():
    """Create a directory with one markable image, UNMARKABLE_NAMES and EXCLUDED_NAMES."""
    directory = Path("sources")
    (directory / "card").mkdir(parents=True)
    image = load_sample_image("coffee.png", (192, 128))
    for name in ("a.jpg", "a.jpg.bak", "card/clip.THM", ".hidden.jpg"):
        image.save(directory / name, "JPEG")
    image.save(directory / "stereo.mpo", save_all=True, append_images=[image])
    image.save(directory / "raw.dng", "TIFF")
    Image.new("RGB", (96, 96), "white").save(directory / "flat.png")
    proxy_path = make_video("proxy.mp4", make_panning_frames(96, 96, 3), "libx264", "yuv420p")
    shutil.move(proxy_path, directory / "card/clip.LRV")
    (directory / "card/clip.SRT").write_text("[latitude: 1.234567]")

    Path("private").mkdir()
    image.save("private/b.jpg")
    (directory / "linked").symlink_to("../private")
    (directory / "linked.jpg").symlink_to("../private/b.jpg")
    for secret_name, golden_name in GOLDEN_NAMES_BY_SECRET_NAME.items():
        shutil.copy(GOLDEN_DIRECTORY / golden_name, directory / secret_name)
    (directory / "utf16.txt").write_text((GOLDEN_DIRECTORY / "v1.key").read_text(), "utf-16")
    return directory


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [([], {"a.jpg"}), (["--include-unmarked"], {"a.jpg", *UNMARKABLE_NAMES})],
    ids=["default", "include unmarked"],
)
def test_sign_delivers_unmarked_files_only_on_request_and_never_secrets(
    source_directory, cli, options, expected_names
):
    result = cli("sign", source_directory, "--text", "me", "--for", "acme", *options)
    assert result.code == 0
    delivered_names = {path.relative_to("signed/acme").as_posix() for path in snapshot_files("signed")}
    assert delivered_names == expected_names
    for name in (*UNMARKABLE_NAMES, *EXCLUDED_NAMES):
        assert f"{source_directory}/{name}" in result.err


def test_sign_result_lists_skipped_files(source_directory):
    skipped_files = stegacli.sign(source_directory, "me", "out/").skipped
    includable_paths = {file.source for file in skipped_files if file.includable}
    assert includable_paths == {source_directory / name for name in UNMARKABLE_NAMES}


def test_sign_rejects_an_explicitly_named_secret(source_directory, cli):
    for secret_name in GOLDEN_NAMES_BY_SECRET_NAME:
        sources = [source_directory / "a.jpg", source_directory / secret_name]
        arguments = ["sign", *sources, "--text", "me", "-o", "out/", "--include-unmarked"]
        assert_input_error(cli, arguments, "is never delivered")


def test_colliding_default_outputs_keep_the_source_suffix():
    for name in ("v.mov", "v.mkv"):
        make_video(name, make_panning_frames(128, 96, 10), "libx264", "yuv420p")
    for name, sample_name in (("a.png", "coffee.png"), ("a.ppm", "chelsea.png"), ("a.jpg", "astronaut.png")):
        load_sample_image(sample_name, (192, 128)).save(name)
    copies = stegacli.sign(["v.mov", "v.mkv", "a.png", "a.ppm", "a.jpg"], "me").copies
    expected_names = [
        "v.mov.signed.mp4",
        "v.mkv.signed.mp4",
        "a.png.signed.png",
        "a.ppm.signed.png",
        "a.signed.jpg",
    ]
    assert [copy.output.name for copy in copies] == expected_names
    assert sorted(path.name for path in Path().glob("*.signed.*")) == sorted(expected_names)


def test_y4m_file_is_signed_as_a_video():
    make_video("frames.y4m", make_panning_frames(128, 96, 10), "rawvideo", "yuv420p")
    (copy,) = stegacli.sign("frames.y4m", "me", recipients="acme").copies
    assert copy.output == Path("signed/acme/frames.y4m.mp4")
    assert copy.signature == "me"
