"""One conflict check: what `verify` finds in a cover is still in the copy, or the command is refused."""

import itertools
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    concatenate_videos,
    decode_frames,
    get_sample_video_path,
    load_sample_image,
    make_panning_frames,
    make_video,
)

import stegacli
from stegacli import Bits, InputError, PaperOptions, Settings
from stegacli.schemes.registry import get_schemes

VIDEO_SIZE = (256, 144)
LONG_TEXT = "A text that is too long for a signature, so that only the receipt has it"


def embed_payload(level, cover, name, output):
    stegacli.image_embed(cover, name, output, survive=level)


def embed_learned_bits(cover, name, output):
    stegacli.image_embed(cover, Bits("011010"), output, model=GOLDEN_DIRECTORY / "v2.image-model.safetensors")


def sign_for_recipient(cover, name, output):
    stegacli.sign(cover, LONG_TEXT, output, recipients=name)


def attach_to_video(level, cover, name, output):
    stegacli.video_embed(cover, output, attach=name, survive=level)


def sign_video(cover, name, output):
    stegacli.video_embed(cover, output, sign=name)


def hide_in_grid_model(cover, name, output):
    stegacli.embed(cover, f"{name}.png", output, settings=Settings(epochs=1))


def hide_in_paper_model(cover, name, output):
    settings = Settings(epochs=2, paper=PaperOptions(widths=(8,), keep_failed=True))
    stegacli.embed(cover, f"{name}.png", output, source="source.mkv", settings=settings)


def attach_to_model(cover, name, output):
    stegacli.embed(cover, output=output, attach=name)


def sign_model(cover, name, output):
    stegacli.embed(cover, output=output, sign=name)


# For each type of carrier, how each scheme embeds a name. A model's signature includes its fingerprint.
EMBEDDERS = {
    "image.png": {
        "syndrome_trellis": partial(embed_payload, "none"),
        "dct_qim": partial(embed_payload, "jpeg"),
        "spread_spectrum": partial(embed_payload, "crop"),
        "learned": embed_learned_bits,
        "fingerprint": sign_for_recipient,
    },
    "video.mp4": {
        "data_qim_upload": partial(attach_to_video, "upload"),
        "data_qim_none": partial(attach_to_video, "none"),
        "text_watermark": sign_video,
        "fingerprint": sign_for_recipient,
    },
    "grid.safetensors": {
        "analog_jscc": hide_in_grid_model,
        "weight_qim": attach_to_model,
        "text_watermark": sign_model,
    },
    "paper.safetensors": {
        "steganerv": hide_in_paper_model,
        "weight_qim": attach_to_model,
        "text_watermark": sign_model,
    },
}
# In these pairs both marks must be readable afterwards. Every other pair must be refused.
COMPATIBLE_PAIRS = {
    "image.png": {
        *itertools.product(["dct_qim", "spread_spectrum"], ["fingerprint"]),
        *itertools.product(["fingerprint"], ["syndrome_trellis", "dct_qim", "spread_spectrum", "learned"]),
        # Without its model, nothing can see a learned mark.
        *itertools.product(["learned"], EMBEDDERS["image.png"]),
    },
    "video.mp4": {
        *itertools.product(["data_qim_upload"], ["text_watermark", "fingerprint"]),
        *itertools.product(["text_watermark", "fingerprint"], ["data_qim_upload", "data_qim_none"]),
    },
    "grid.safetensors": {
        *itertools.product(["analog_jscc", "weight_qim"], EMBEDDERS["grid.safetensors"]),
        *itertools.product(["text_watermark"], ["analog_jscc", "weight_qim"]),
    },
    "paper.safetensors": {
        *itertools.product(["weight_qim"], EMBEDDERS["paper.safetensors"]),
        *itertools.product(["text_watermark"], ["steganerv", "weight_qim"]),
    },
}


def list_scheme_pairs():
    for carrier_name, embedders in EMBEDDERS.items():
        names = [scheme.name for scheme in get_schemes() if scheme.name in embedders]
        for first, second in itertools.product(names, repeat=2):
            yield carrier_name, first, second


def list_contents(path, decoder=None):
    """Return the names that `verify` finds in `path`, as a text, a file, an image or a recipient."""
    result = stegacli.verify(path, decoder=decoder)
    contents = {trace.recipient for trace in result.traces if trace.recipient}
    for finding in result.findings:
        if finding.kind == "signature":
            contents.add(finding.text)
        elif finding.kind == "payload":
            contents.add(finding.payload)
        else:
            contents.update(name.removesuffix(".png") for name in finding.names)
    return contents


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory, job):
    """Unmarked covers, what is embedded in them, and one user's key and receipts."""
    directory = tmp_path_factory.mktemp("pairs")
    load_sample_image("coffee.png", (420, 340)).save(directory / "image.png")
    make_video(
        directory / "video.mp4", decode_frames(get_sample_video_path("bikes.mp4"), 30), "libx264", "yuv420p"
    )
    shutil.copy(job.clean, directory / "grid.safetensors")
    paper_source = make_video(directory / "source.mkv", make_panning_frames(128, 96, 2))
    settings = Settings(size=150_000, epochs=20, preset="paper")
    stegacli.fit(paper_source, directory / "paper.safetensors", settings=settings)
    for name, sample_name in (("Ann", "astronaut.png"), ("Bob", "chelsea.png")):
        (directory / name).write_text(name)
        load_sample_image(sample_name, (16, 12)).save(directory / f"{name}.png")
    return directory


@pytest.fixture
def mark_cover(shared_directory, monkeypatch):
    """Return a function that gives the path of a cover that one scheme has marked with "Ann"."""
    monkeypatch.chdir(shared_directory)
    monkeypatch.setenv("STEGACLI_HOME", str(shared_directory.parent / "pairs-home"))

    def get_marked_path(carrier_name, scheme_name):
        path = Path(f"{scheme_name}-{carrier_name}")
        if not path.exists():
            EMBEDDERS[carrier_name][scheme_name](carrier_name, "Ann", path)
        return path

    return get_marked_path


def test_every_registered_scheme_is_in_a_pair():
    assert {scheme.name for scheme in get_schemes()} == set().union(*EMBEDDERS.values())


@pytest.mark.parametrize(("carrier_name", "first", "second"), list(list_scheme_pairs()))
def test_second_scheme_is_refused_or_keeps_the_first(tmp_path, mark_cover, carrier_name, first, second):
    cover = mark_cover(carrier_name, first)
    output = tmp_path / carrier_name
    embed_second = partial(EMBEDDERS[carrier_name][second], cover, "Bob", output)
    if (first, second) not in COMPATIBLE_PAIRS[carrier_name]:
        with pytest.raises(InputError) as refusal:
            embed_second()
        assert "--discard" in refusal.value.hint
        assert not list(tmp_path.iterdir())
        return
    embed_second()
    contents = list_contents(output)
    if first == "analog_jscc" == second:  # a decoder opens only what one command hid
        contents |= list_contents(output, cover.with_suffix(".decoder.safetensors"))
    assert contents == {name for name, scheme in (("Ann", first), ("Bob", second)) if scheme != "learned"}


@pytest.mark.parametrize("level", ["upload", "none"])
def test_files_are_found_in_a_video_that_opens_with_black_frames(cli, level):
    frames = decode_frames(get_sample_video_path("bikes.mp4"), 50)
    make_video("source.mp4", [np.zeros_like(frames[0])] * 18 + frames, "libx264", "yuv420p")
    Path("first").write_text("1")
    Path("second").write_text("2")
    stegacli.video_embed("source.mp4", "marked.mp4", attach="first", survive=level)
    arguments = ["embed", "marked.mp4", "--attach", "second", "--survive", level, "-o", "again.mp4"]
    assert_input_error(cli, arguments, "carries hidden files")


def test_files_are_found_between_the_excerpts_of_a_longer_video(cli, mark_cover, tmp_path):
    marked = mark_cover("video.mp4", "data_qim_none")
    # The marked frames are 30 to 60, and the excerpts start at 0, 70 and 140.
    joined = concatenate_videos(tmp_path / "joined.mp4", "video.mp4", marked, *["video.mp4"] * 5)
    assert list_contents(joined) == {"Ann"}
    arguments = ["embed", joined, "--attach", "Bob", "-o", tmp_path / "out.mp4"]
    assert_input_error(cli, arguments, "carries hidden files")


@pytest.mark.parametrize("command", [["sign", "--text"], ["embed", "--sign"]], ids=["sign", "embed"])
def test_a_receipt_is_found_after_13_seconds(cli, command):
    make_video("work.mkv", make_panning_frames(*VIDEO_SIZE, 30))
    # The signature's text stays the same, so only the receipt tells that this is Ann's copy.
    stegacli.sign("work.mkv", "me", "ann.mkv", recipients="Ann")
    opening = [np.array(load_sample_image("chelsea.png", VIDEO_SIZE))] * 13
    timestamps_ms = [*range(0, 13_000, 1000), *range(13_000, 13_000 + 30 * 40, 40)]
    make_video("late.mkv", opening + decode_frames("ann.mkv"), timestamps_ms=timestamps_ms)
    assert_input_error(
        cli, [command[0], "late.mkv", command[1], "me", "-o", "out.mp4"], '"me" for Ann already'
    )


def test_a_model_is_not_fitted_and_signed_from_a_recipients_copy(cli, mark_cover, tmp_path):
    arguments = [
        "embed",
        mark_cover("video.mp4", "fingerprint"),
        "--sign",
        "me",
        "-o",
        tmp_path / "m.safetensors",
    ]
    assert_input_error(cli, arguments, "for Ann already")


@pytest.mark.parametrize("carrier_name", ["image.png", "video.mp4"])
def test_discard_holds_for_one_command(cli, shared_directory, carrier_name):
    suffix = Path(carrier_name).suffix
    stegacli.sign(shared_directory / carrier_name, "me", f"ann{suffix}", recipients="Ann")
    stegacli.sign(f"ann{suffix}", "me", f"bob{suffix}", recipients="Bob", discard=True)
    arguments = ["sign", f"ann{suffix}", "--text", "me", "--for", "Cy", "-o", f"cy{suffix}"]
    assert_input_error(cli, arguments, '"me" for Ann already')
    assert cli("sign", shared_directory / carrier_name, *arguments[2:]).code == 0
