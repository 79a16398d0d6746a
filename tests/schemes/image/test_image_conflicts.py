import itertools
import random

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_input_error, compute_psnr, extract_payloads, load_sample_image

import stegacli
from stegacli import Key
from stegacli.media.image.tagged_image import create_tagged_image
from stegacli.schemes.image.spread_spectrum.extractor import split_into_tiles
from stegacli.schemes.registry import get_image_codecs

KEY = Key(bytes(range(32)))
COVER = load_sample_image("coffee.png", (480, 384))
CODEC_PAIRS = [
    pair
    for pair in itertools.product(get_image_codecs(), get_image_codecs())
    if pair not in {("none", "crop"), ("crop", "none")}
]
CROP_BOXES = [(0, 0, 340, 270), (140, 114, 480, 384)]


def extract_all_payloads(image, key=KEY):
    return extract_payloads(create_tagged_image(image), [key], is_exhaustive=True)


@pytest.fixture(scope="module")
def marked_directory(tmp_path_factory):
    """A directory with my.key and, for each codec, an image that carries the text "Alice"."""
    directory = tmp_path_factory.mktemp("marked")
    COVER.save(directory / "cover.png")
    for survive in get_image_codecs():
        stegacli.image_embed(
            directory / "cover.png", "Alice", directory / f"{survive}.png", key=KEY, survive=survive
        )
    KEY.save(directory / "my.key")
    return directory


@pytest.mark.parametrize("box", CROP_BOXES)
def test_crop_of_first_mark_yields_its_payload(marked_directory, box):
    assert extract_all_payloads(Image.open(marked_directory / "crop.png").crop(box)) == ["Alice"]


@pytest.mark.parametrize(("first_codec", "second_codec"), CODEC_PAIRS)
def test_second_mark_is_refused_or_replaces_first(cli, marked_directory, first_codec, second_codec):
    arguments = ["image-embed", marked_directory / f"{first_codec}.png", "--text", "Bob", "-o", "bob.png"]
    arguments += ["--survive", second_codec, "--key", marked_directory / "my.key"]
    assert_input_error(cli, arguments, f'already carries the text "Alice" (level {first_codec})')
    assert 'Erasing the text "Alice"' in cli(*arguments, "--discard").err
    remarked = Image.open("bob.png")
    assert extract_all_payloads(remarked) == ["Bob"]
    assert compute_psnr(remarked, COVER) > 37
    if first_codec == "crop":
        expected = ["Bob"] if second_codec == "crop" else []
        for box in CROP_BOXES:
            assert extract_all_payloads(remarked.crop(box)) == expected


@pytest.mark.parametrize("survive", ["jpeg", "crop"])
def test_mark_in_rotated_resized_bordered_copy_is_detected_and_erased(marked_directory, survive):
    rotated = Image.open(marked_directory / f"{survive}.png").transpose(Image.Transpose.ROTATE_90)
    ImageOps.expand(rotated.resize((845, 1056)), 20, "white").save("edited.png")
    with pytest.raises(stegacli.InputError, match="Alice"):
        stegacli.image_embed("edited.png", "Bob", key=KEY, survive="none")
    stegacli.image_embed("edited.png", "Bob", key=KEY, survive="none", discard=True)
    assert extract_all_payloads(Image.open("edited.stego.png")) == ["Bob"]


@pytest.mark.parametrize("get_first_key", [Key.public, Key.personal])
def test_mark_under_default_key_conflicts_with_explicit_key(get_first_key):
    COVER.resize((128, 128)).save("cover.png")
    stegacli.image_embed("cover.png", "Alice", "a.png", key=get_first_key())
    with pytest.raises(stegacli.InputError, match="Alice"):
        stegacli.image_embed("a.png", "Bob", key=KEY)
    stegacli.image_embed("a.png", "Bob", "b.png", key=KEY, survive="none", discard=True)
    assert extract_all_payloads(Image.open("b.png"), get_first_key()) == []


@pytest.mark.parametrize("short_side", [79, 80, 99, 256, 300, 1080])
def test_every_documented_size_has_capacity_and_is_tiled(short_side):
    for aspect_ratio in np.geomspace(1, 60, 40):
        long_side = round(short_side * aspect_ratio)
        for size in ((short_side, long_side), (long_side, short_side)):
            assert get_image_codecs()["jpeg"].get_payload_capacity(size) > 0
            if short_side > 500:
                assert get_image_codecs()["crop"].get_payload_capacity(size) >= 32, size
            elif short_side >= 256 and aspect_ratio > 1.5 * 1080 / short_side:
                assert get_image_codecs()["crop"].get_payload_capacity(size) >= 18, size
            tile_ends = [max(rows.stop or 0, columns.stop or 0) for rows, columns in split_into_tiles(size)]
            assert tile_ends[-1] == long_side
            assert tile_ends == sorted(set(tile_ends))


@pytest.mark.parametrize(("size", "survive"), [((4000, 80), "jpeg"), ((20_000, 2), "none")])
def test_thin_strip_round_trips(size, survive):
    load_sample_image("coffee.png", size).save("cover.png")
    payload = random.Random(0).randbytes(get_image_codecs()["jpeg"].get_payload_capacity(size) or 9)
    stegacli.image_embed("cover.png", payload, key=KEY, survive=survive)
    assert stegacli.image_reveal("cover.stego.png", key=KEY).payload == payload


def test_any_section_of_tiled_image_yields_payload():
    names = ("coffee.png", "chelsea.png", "astronaut.png", "rocket.jpg") * 2
    Image.fromarray(np.vstack([load_sample_image(name, (400, 380)) for name in names])).save("cover.png")
    stegacli.image_embed("cover.png", "Example Studio", "out.png", key=KEY, survive="crop")
    marked = Image.open("out.png")
    for copy in (marked, marked.crop((0, 0, 400, 700)), marked.crop((0, 1500, 400, 2300))):
        assert extract_all_payloads(copy) == ["Example Studio"]
