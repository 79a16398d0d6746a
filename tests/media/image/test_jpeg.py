"""Reading and writing JPEG coefficients, and what a marked JPEG keeps of its cover."""

import io
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageEnhance, ImageOps
from support import NoteRecorder, compute_psnr, load_sample_image, read_pixels

import stegacli
from stegacli.files.inputs import Input
from stegacli.media.image.chunks import encode_jpeg_segment
from stegacli.media.image.image_io import read_srgb_pixels
from stegacli.media.image.jpeg.jpeg_file import read_jpeg
from stegacli.media.image.jpeg_reencoding import CoverReencoder, list_jpeg_formats
from stegacli.media.image.tagged_image import read_image

ASTRONAUT = load_sample_image("astronaut.png", (96, 96))
COFFEE = load_sample_image("coffee.png", (256, 176))
JPEG_OPTIONS = st.fixed_dictionaries(
    {
        "quality": st.integers(5, 100),
        "subsampling": st.integers(0, 2),
        "progressive": st.booleans(),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 1, 7]),
    }
)
JFIF_END_OFFSET = 20
ROTATION_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="6"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def parse_jpeg(data):
    return read_jpeg(Input.from_source(data))


def create_orientation_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def duplicate_component_ids(data):
    """Give all three components the id 1, in the frame header and in the scan header."""
    data = bytearray(data)
    frame_offset = data.index(b"\xff\xc0")
    scan_offset = data.index(b"\xff\xda")
    data[frame_offset + 10 : frame_offset + 19 : 3] = b"\1\1\1"
    data[scan_offset + 5 : scan_offset + 11 : 2] = b"\1\1\1"
    return bytes(data)


def insert_segments(data, marker, content, count=1):
    return data[:JFIF_END_OFFSET] + count * encode_jpeg_segment(marker, content) + data[JFIF_END_OFFSET:]


def insert_bytes_before_end_marker(data):
    return data[:-2] + bytes(range(1, 40)) + data[-2:]


UNUSUAL_JPEGS = {
    "RGB": encode_jpeg(COFFEE, quality=90, keep_rgb=True),
    "duplicate ids": duplicate_component_ids(encode_jpeg(COFFEE, quality=90)),
    "many segments": insert_segments(encode_jpeg(COFFEE, quality=90), 0xEE, b"Adobe\0d\0\0\0\0\1", 60),
    "extraneous bytes": insert_bytes_before_end_marker(encode_jpeg(COFFEE, quality=90)),
    "orientation in XMP": encode_jpeg(COFFEE, quality=90, xmp=ROTATION_XMP),
}


@given(st.integers(1, 96), st.integers(1, 96), st.sampled_from(["L", "RGB"]), JPEG_OPTIONS)
def test_unchanged_jpeg_is_reencoded_byte_for_byte(width, height, mode, options):
    # libjpeg ends long runs early in progressive scans, which changes the bytes at high quality.
    if options["quality"] >= 80 and options["restart_marker_blocks"] == 0:
        options["progressive"] = False
    data = encode_jpeg(ASTRONAUT.crop((0, 0, width, height)).convert(mode), **options)
    assert parse_jpeg(data).encode() == data


@given(JPEG_OPTIONS, st.integers(0, 99), st.sampled_from([0.002, 0.1, 1]))
def test_random_coefficients_round_trip(options, seed, density):
    jpeg = parse_jpeg(encode_jpeg(ASTRONAUT.resize((70, 50)), **options))
    generator = np.random.default_rng(seed)
    expected_planes = []
    for plane in jpeg.planes:
        coefficients = generator.integers(-1023, 1024, plane.shape) >> generator.integers(0, 11, plane.shape)
        is_nonzero = generator.random(plane.shape) < density
        expected_planes.append((coefficients * is_nonzero).astype(np.int16))
    decoded_jpeg = parse_jpeg(replace(jpeg, planes=expected_planes).encode())
    for actual_plane, expected_plane in zip(decoded_jpeg.planes, expected_planes, strict=True):
        assert np.array_equal(actual_plane, expected_plane)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_undo_orientation_restores_the_stored_pixel_order(orientation):
    data = encode_jpeg(ASTRONAUT.resize((24, 16)), exif=create_orientation_exif(orientation))
    stored_image = Image.open(io.BytesIO(data))
    upright_pixels = np.array(ImageOps.exif_transpose(stored_image))
    assert np.array_equal(parse_jpeg(data).undo_orientation(upright_pixels), stored_image)


def test_cmyk_jpeg_is_recompressed_with_a_note():
    data = encode_jpeg(ASTRONAUT.convert("CMYK"))
    assert parse_jpeg(data) is None
    notes = NoteRecorder()
    stegacli.image_embed(data, "a", "out.jpg", survive="none", progress=notes)
    assert "is compressed again" in " ".join(notes)


@pytest.mark.parametrize("variant", UNUSUAL_JPEGS)
def test_unusual_jpeg_keeps_its_parameters_without_libjpeg_warnings(variant, capfd):
    data = UNUSUAL_JPEGS[variant]
    Path("in.jpg").write_bytes(data)
    stegacli.sign("in.jpg", "me")
    stegacli.image_embed("in.jpg", "hello", survive="none")
    assert stegacli.verify("in.signed.jpg").traces
    assert stegacli.image_reveal("in.stego.jpg").payload == "hello"
    for copy_name, min_psnr_db in (("in.signed.jpg", 49), ("in.stego.jpg", 60)):
        with Image.open("in.jpg") as source, Image.open(copy_name) as copy:
            assert copy.layer == source.layer
            assert copy.quantization == source.quantization
            assert compute_psnr(ImageOps.exif_transpose(source), ImageOps.exif_transpose(copy)) > min_psnr_db
            assert "exif" not in copy.info
    assert Path("in.stego.jpg").stat().st_size == pytest.approx(len(data), rel=0.02)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux supports anonymous files")
def test_reading_coefficients_creates_no_named_file(monkeypatch):
    Path("tmp").mkdir()
    os.utime("tmp", ns=(0, 0))
    monkeypatch.setattr("tempfile.tempdir", str(Path("tmp").resolve()))
    assert parse_jpeg(encode_jpeg(ASTRONAUT)) is not None
    assert Path("tmp").stat().st_mtime_ns == 0


@pytest.mark.parametrize(("subsampling", "orientation"), [(0, 1), (1, 1), (2, 1), (2, 3), (2, 6)])
def test_reencoding_preserves_saturated_chroma(subsampling, orientation):
    cover = ImageEnhance.Color(ASTRONAUT).enhance(5)
    exif = create_orientation_exif(orientation)
    source = Input.from_source(encode_jpeg(cover, quality=85, subsampling=subsampling, exif=exif))
    image = read_image(source)
    source_format = list_jpeg_formats(source)[0]
    from_rgb = read_image(Input.from_source(image.encode(source_format, False)))
    from_ycbcr = read_image(Input.from_source(CoverReencoder(source).encode_image(image, source_format)))
    assert compute_psnr(from_ycbcr.color, image.color) > compute_psnr(from_rgb.color, image.color) + 6


def test_jpeg_output_psnr_is_close_to_png_output_psnr():
    ImageEnhance.Color(load_sample_image("astronaut.png", (256, 256))).enhance(5).save("in.jpg", quality=90)
    jpeg_psnr_db = stegacli.image_embed("in.jpg", "hello", "a.jpg").psnr
    png_psnr_db = stegacli.image_embed("in.jpg", "hello", "a.png").psnr
    assert jpeg_psnr_db > png_psnr_db - 6


def test_adobe_rgb_declared_only_in_exif_is_preserved():
    interop_tags = {ExifTags.Interop.InteropIndex: "R03"}
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: interop_tags}
    COFFEE.save("in.jpg", exif=exif)
    stegacli.sign("in.jpg", "me", "out.jpg")
    stegacli.sign("in.jpg", "me", "out.png")
    with Image.open("out.jpg") as copy:
        assert copy.getexif().get_ifd(ExifTags.IFD.Interop) == interop_tags
    # Adobe RGB (1998) has sRGB's red, blue and white, so only its green mixes into other channels.
    adobe_to_srgb = np.array([[1.39835, -0.39835, 0], [0, 1, 0], [0, -0.04293, 1.04293]])
    linear = ((read_pixels("in.jpg") / 255) ** (563 / 256) @ adobe_to_srgb.T).clip(0, 1)
    expected = 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    assert compute_psnr(read_pixels("in.jpg"), expected) < 32
    for name in ("in.jpg", "out.jpg", "out.png"):
        assert compute_psnr(read_srgb_pixels(Input.from_source(name)), expected) > 40


@pytest.mark.parametrize(
    ("data", "description"),
    [
        (
            insert_segments(encode_jpeg(COFFEE), 0xEB, b"JP\0\1\0\0\0\1\0\0\0\x26jumb\0\0\0\x1ejumdc2pa"),
            "its C2PA manifest",
        ),
        (encode_jpeg(COFFEE) + b"\0\0\0\x18ftypmp42" + bytes(99), "its video"),
    ],
    ids=["C2PA", "motion photo"],
)
def test_dropped_content_is_reported(data, description, job):
    Path("in.jpg").write_bytes(data)
    sign_notes = NoteRecorder()
    stegacli.sign("in.jpg", "me", progress=sign_notes)
    assert description in " ".join(sign_notes)
    embed_notes = NoteRecorder()
    stegacli.embed(job.clean, "in.jpg", settings=stegacli.Settings(epochs=1), progress=embed_notes)
    assert description in " ".join(embed_notes)
