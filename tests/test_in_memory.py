"""The Python API with arrays, Pillow images, bytes and file objects instead of paths."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from kornia.metrics import ssim as kornia_ssim
from PIL import ExifTags, Image
from support import compute_psnr, load_sample_image, make_panning_frames, make_video

import stegacli
from stegacli import InputError, Key, Settings
from stegacli.schemes.registry import get_image_codecs

KEY = Key.new()
COVER = load_sample_image("coffee.png", (96, 80))


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def embed_to_buffer(cover, **options):
    buffer = io.BytesIO()
    stegacli.image_embed(cover, "hi", buffer, key=KEY, **options)
    return buffer


def convert_to_batch(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255


class UnseekableStream(io.BytesIO):
    def seekable(self):
        return False


IMAGE_CONVERTERS = {
    "image": lambda image: image,
    "array": np.asarray,
    "floats": lambda image: np.asarray(image) / 255,
    "bytes": encode_image,
    "file": lambda image: io.BytesIO(encode_image(image)),
    "pipe": lambda image: UnseekableStream(encode_image(image)),
}


@pytest.mark.parametrize("convert_image", IMAGE_CONVERTERS.values(), ids=IMAGE_CONVERTERS)
def test_every_image_representation_is_accepted_without_writing_files(convert_image):
    buffer = io.BytesIO()
    result = stegacli.image_embed(convert_image(COVER), "hi", buffer, key=KEY, survive="none")
    stego = Image.open(buffer)
    assert stegacli.image_reveal(convert_image(stego), key=KEY).payload == "hi"
    # A seekable file is read from its start, whatever its current position.
    assert stegacli.image_reveal(buffer, key=KEY).payload == "hi"
    assert stegacli.verify(convert_image(stego), key=KEY).verified
    assert stegacli.info(convert_image(stego)).width == 96
    assert stegacli.psnr(convert_image(stego), COVER) == pytest.approx(result.psnr)
    assert result.psnr == pytest.approx(compute_psnr(stego, COVER))
    assert result.images[0].output is None
    assert not list(Path().iterdir())


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "HSV"])
def test_pillow_image_of_any_mode_keeps_its_appearance(mode):
    cover = COVER.convert(mode)
    stego = Image.open(embed_to_buffer(cover, survive="none"))
    assert compute_psnr(stego.convert("RGB"), cover.convert("RGB")) > 50


def test_pillow_image_keeps_exif_and_has_orientation_applied():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Ann"})
    cover = Image.open(io.BytesIO(encode_image(COVER, "JPEG", exif=exif)))
    stego = Image.open(embed_to_buffer(cover))
    assert stego.size == (80, 96)
    assert stego.getexif()[ExifTags.Base.Artist] == "Ann"


def test_file_object_name_selects_output_format_and_protects_input():
    with Path("out.jpg").open("wb") as file:
        stegacli.image_embed(COVER, "hi", file, key=KEY)
    assert Image.open("out.jpg").format == "JPEG"
    with Path("out.jpg").open("rb") as file, pytest.raises(InputError, match="also an input"):
        stegacli.image_embed(file, "hi", "out.jpg", key=KEY, force=True, discard=True)


def test_unnamed_covers_get_numbered_filenames():
    result = stegacli.image_embed([COVER, np.asarray(COVER)[::-1]], "hi", "out/", key=KEY, survive="none")
    assert [image.output.name for image in result.images] == ["picture-1.stego.png", "picture-2.stego.png"]


@pytest.mark.parametrize(
    "invalid_image",
    [
        np.zeros((3, 40, 40), np.uint8),
        np.full((40, 40, 3), 200.0),
        np.zeros(5, np.uint8),
        io.StringIO("a"),
        b"",
        7,
    ],
)
def test_invalid_in_memory_image_is_rejected(invalid_image):
    with pytest.raises(InputError):
        stegacli.image_reveal(invalid_image, key=KEY)


def test_model_round_trip_runs_in_memory():
    video_bytes = Path(make_video("video.mkv", make_panning_frames(96, 64, 4))).read_bytes()
    images = [
        load_sample_image("astronaut.png", (16, 16)),
        np.asarray(load_sample_image("chelsea.png", (16, 12))),
    ]
    model = io.BytesIO()
    decoder = io.BytesIO()
    stegacli.embed(video_bytes, images, model, decoder=decoder, settings=Settings(size=60_000, epochs=20))
    assert stegacli.verify(model, decoder=decoder, against=images).verified
    assert not stegacli.verify(model, decoder=decoder, against=images[::-1]).verified

    rendered_video = io.BytesIO()
    stegacli.render(model, rendered_video)
    revealed_archive = io.BytesIO()
    stegacli.reveal(rendered_video, revealed_archive, decoder=decoder.getvalue())
    with tarfile.open(fileobj=io.BytesIO(revealed_archive.getvalue())) as archive:
        assert archive.getnames() == ["picture.png", "picture-2.png"]
        assert stegacli.psnr(archive.extractfile("picture-2.png").read(), images[1]) > 30
    assert [path.name for path in Path().iterdir()] == ["video.mkv"]


def test_public_metrics_match_reference_implementations():
    distorted = stegacli.treat(COVER, "jpeg_30", "brightness_90")
    distorted_batch = convert_to_batch(distorted)
    cover_batch = convert_to_batch(COVER)
    expected_ssim = kornia_ssim(distorted_batch, cover_batch, 11, padding="valid").mean().item()
    assert stegacli.ssim(distorted, COVER) == pytest.approx(expected_ssim, abs=1e-4)
    expected_loss = stegacli.MetamericLoss(cover_batch)(distorted_batch).item()
    assert stegacli.metameric_loss(distorted, COVER) == pytest.approx(expected_loss)
    assert stegacli.metameric_loss(COVER, COVER) == 0
    assert 15 < stegacli.psnr(distorted, COVER) < 30
    with pytest.raises(InputError, match="96×80 and 52×44"):
        stegacli.psnr(COVER, stegacli.treat(COVER, "resize_55"))


def test_dir_lists_every_public_name():
    assert {"image_embed", "psnr", "ssim", "metameric_loss", "TREATMENTS", "treat"} < set(dir(stegacli))
    assert all(getattr(stegacli, name) for name in stegacli.__all__)


@pytest.mark.parametrize("level", get_image_codecs().values(), ids=get_image_codecs())
def test_level_survives_its_declared_distortions(level):
    stego = embed_to_buffer(load_sample_image("coffee.png", (600, 400)), survive=level.name)
    chains = [[], *([name] for name in level.survived_distortions)]
    for chain in chains:
        revealed = stegacli.image_reveal(stegacli.treat(stego, *chain), key=KEY)
        assert revealed.payload == "hi", chain
        assert revealed.survive == level.name, chain
