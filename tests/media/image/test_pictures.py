"""Decoding images to sRGB pixels, and listing the images in a directory."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from support import NoteRecorder, compute_psnr, load_sample_image

from stegacli import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import read_image_metadata, read_srgb_pixels

IMAGE = load_sample_image("chelsea.png", (60, 40))


def decode_image(path, size=None):
    return read_srgb_pixels(Input.from_source(path), size)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif"])
def test_exif_orientation_is_applied(suffix):
    path = f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif.tobytes())
    assert read_image_metadata(Input.from_source(path)).size == (60, 40)
    assert compute_psnr(decode_image(path), IMAGE) > 27
    assert decode_image(path, (15, 10)).shape == (10, 15, 3)


def test_16_bit_grey_is_scaled_to_8_bits():
    Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)).save("a.png")
    assert decode_image("a.png")[0, :, 0].tolist() == [0, 128, 255]


def test_alpha_channel_is_kept_only_if_a_pixel_is_transparent():
    IMAGE.convert("RGBA").save("opaque.png")
    assert decode_image("opaque.png").shape[2] == 3
    palette_image = IMAGE.quantize(8)
    palette_image.save("transparent.png", transparency=2)
    assert np.array_equal(decode_image("transparent.png")[..., 3] == 0, np.array(palette_image) == 2)


def test_icc_profile_is_applied():
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb_profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    IMAGE.save("a.png", icc_profile=bgr_profile)
    assert compute_psnr(decode_image("a.png"), np.array(IMAGE)[..., ::-1]) > 45


def test_truncated_image_error_names_the_file():
    IMAGE.save("a.jpg")
    Path("a.jpg").write_bytes(Path("a.jpg").read_bytes()[:-300])
    with pytest.raises(InputError, match=r"a\.jpg: is a damaged image"):
        decode_image("a.jpg")


def test_directory_is_listed_in_natural_order_without_system_files():
    for name in ["10.png", "2.PNG", "sub/1.jpg", ".DS_Store", "._2.PNG", "Thumbs.db", ".git/a.png", "a.txt"]:
        path = Path("in", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    notes = NoteRecorder()
    assert list_image_paths(Path("in"), notes) == [Path("in/2.PNG"), Path("in/10.png"), Path("in/sub/1.jpg")]
    assert notes == ["Skipped, as not an image: in/a.txt."]
