from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    compute_psnr,
    extract_payloads,
    load_sample_image,
    make_text_page,
)

import stegacli
from stegacli import Bits, Key
from stegacli.media.distortions import EDITS, compress_jpeg, crop_randomly, simulate_screenshot
from stegacli.media.image.tagged_image import create_tagged_image
from stegacli.schemes.image.spread_spectrum.canvas import KeyedCanvas
from stegacli.schemes.image.spread_spectrum.embedder import SpreadSpectrumProjection

KEY = Key(bytes(range(32)))
BITS = Bits("".join(Random(0).choices("01", k=96)))
COVER = load_sample_image("coffee.png", (600, 400))


def extract_after_jpeg(image, survive="crop", key=KEY):
    """Return the payload of `image` after JPEG compression at quality 75, or None."""
    payloads = extract_payloads(compress_jpeg(create_tagged_image(image), 75), [key], survive)
    return payloads[0] if payloads else None


def embed_payload(cover, payload=BITS, directory=Path(), survive="crop", **options):
    # Low compression is lossless too, and much faster for a large cover.
    cover.save(directory / "cover.png", compress_level=1)
    stegacli.image_embed(directory / "cover.png", payload, key=KEY, force=True, survive=survive, **options)
    with Image.open(directory / "cover.stego.png") as image:
        return image.copy()


@pytest.fixture(scope="module")
def marked_image(tmp_path_factory):
    """COVER with BITS embedded."""
    return embed_payload(COVER, directory=tmp_path_factory.mktemp("crop"))


@pytest.mark.parametrize("edit", EDITS)
def test_payload_survives_edit(marked_image, edit):
    for seed in range(2):
        assert extract_after_jpeg(EDITS[edit](marked_image, Random(seed))) == BITS


def test_mark_psnr_exceeds_38_db(marked_image):
    assert compute_psnr(COVER, marked_image) > 38


def test_reveal_identifies_codec_in_mirrored_rotated_crop(marked_image, cli):
    crop_randomly(ImageOps.mirror(marked_image), Random(0)).rotate(90, expand=True).save("copy.png")
    KEY.save("my.key")
    assert '"survive": "crop"' in cli("image-reveal", "copy.png", "--key", "my.key", "--json").out
    assert cli("image-reveal", "copy.png").code == 1


def test_large_image_survives_messenger_and_edit():
    text = "© 2027 Example Studio"
    marked = embed_payload(load_sample_image("astronaut.png", (3001, 2251)), text)
    downscaled = create_tagged_image(marked.resize((1280, 960), Image.Resampling.LANCZOS))
    transmitted = compress_jpeg(downscaled, 70).to_pil_image()
    assert extract_after_jpeg(crop_randomly(marked, Random(1))) == text
    assert extract_after_jpeg(crop_randomly(transmitted, Random(2))) == text
    assert extract_after_jpeg(simulate_screenshot(transmitted, Random(3))) == text


@pytest.mark.parametrize("cover_type", ["L", "RGBA", "white"])
def test_grey_transparent_and_blank_covers_survive_crop(cover_type):
    if cover_type == "white":
        cover = Image.new("RGB", (512, 384), "white")
    else:
        cover = load_sample_image("chelsea.png", (512, 384)).convert(cover_type)
    if cover_type == "RGBA":
        cover.paste((0, 0, 0, 0), (0, 0, 150, 384))
    marked = embed_payload(cover, "hi")
    assert marked.mode == cover.mode
    assert extract_after_jpeg(marked.crop((170, 20, 512, 340))) == "hi"


def test_smooth_area_receives_weaker_perturbation():
    cover = COVER.copy()
    cover.paste((120, 160, 220), (0, 0, 600, 80))
    change = np.asarray(embed_payload(cover), float) - np.asarray(cover)
    assert change[:64].std() < 0.2 * change[80:].std()


def test_text_page_mark_is_achromatic_robust_and_erasable():
    cover = make_text_page((640, 480))
    marked = embed_payload(cover)
    change = np.asarray(marked, int) - np.asarray(cover)
    assert np.abs(change).max() <= 12
    assert not np.ptp(change, axis=2).any()
    for edit in ("crop", "tilt", "caption"):
        assert extract_after_jpeg(EDITS[edit](marked, Random(0))) == BITS, edit
    assert extract_after_jpeg(embed_payload(marked, "other", discard=True, survive="none")) is None


@pytest.mark.parametrize("gain", [1, 4])
def test_perturbation_copied_to_other_image_does_not_decode(marked_image, gain):
    perturbation = np.asarray(marked_image, float) - np.asarray(COVER, float)

    def add_perturbation(image):
        return Image.fromarray((np.asarray(image) + gain * perturbation).clip(0, 255).astype(np.uint8))

    assert extract_after_jpeg(add_perturbation(COVER)) == BITS
    assert extract_after_jpeg(add_perturbation(load_sample_image("rocket.jpg", (600, 400)))) is None


def test_wrong_keys_and_unmarked_image_yield_nothing(marked_image):
    wrong_keys = [Key(bytes([key_index]) * 32) for key_index in range(10)]
    compressed = compress_jpeg(create_tagged_image(marked_image), 75)
    assert extract_payloads(compressed, wrong_keys, "crop") == []
    assert extract_after_jpeg(COVER, survive=None) is None


def test_small_cover_or_long_payload_is_refused(cli):
    load_sample_image("coffee.png", (300, 200)).save("small.png")
    load_sample_image("coffee.png", (900, 600)).save("large.png")
    arguments = ["image-embed", "--survive", "crop", "--bits"]
    long_bits = "".join(Random(0).choices("01", k=264))
    assert_input_error(cli, [*arguments, BITS, "small.png"], "use a cover of 576×384 or more")
    assert_input_error(cli, [*arguments, long_bits, "large.png"], "shorten it to 32 bytes")


@settings(max_examples=10)
@given(st.integers(40, 300), st.integers(40, 300), st.integers(0, 99))
def test_backprojection_is_transpose_of_projection(width, height, seed):
    luma, plane = np.random.default_rng(seed).normal(128, 30, (2, height, width)).astype(np.float32)
    projection = SpreadSpectrumProjection(KeyedCanvas(bytes([seed]) * 32), luma, 50)
    values = projection.project_luma(luma - 128)
    backprojection = projection.backproject_values(values, (width, height))
    expected = values @ projection.project_luma(plane - 128)
    assert (backprojection * (plane - 128)).sum() == pytest.approx(expected, abs=5)


def test_version_1_golden_file_decodes():
    key = Key.load(GOLDEN_DIRECTORY / "v1.key")
    result = stegacli.image_reveal(GOLDEN_DIRECTORY / "v1.crop-level.jpg", key=key)
    assert result.payload == "golden"
    assert result.survive == "crop"


def test_jpeg_codec_survives_flips_rotations_and_borders():
    marked = embed_payload(load_sample_image("chelsea.png", (330, 220)), survive="jpeg")
    copies = [marked.transpose(method) for method in Image.Transpose]
    copies += [
        ImageOps.expand(marked, 21, "white"),
        ImageOps.expand(marked.transpose(Image.Transpose.ROTATE_90), (0, 45), "black"),
        ImageOps.expand(marked, (3, 10, 30, 64), "#203060"),
    ]
    assert [extract_after_jpeg(copy, "jpeg") for copy in copies] == [BITS] * len(copies)
