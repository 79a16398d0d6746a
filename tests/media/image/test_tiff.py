"""Every TIFF variant that tifffile writes is either decoded correctly or rejected with its cause."""

import io
import itertools
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from support import NoteRecorder, assert_input_error, load_sample_image

import stegacli
from stegacli import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.covers import read_cover
from stegacli.media.image.image_io import read_srgb_pixels
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX

RGB = np.array(load_sample_image("coffee.png", (32, 16))) / 255
GREY = RGB.mean(2, keepdims=True)
ALPHA = np.linspace(0.4, 1, 32)[None, :, None].repeat(16, 0)
COLORS_BY_PHOTOMETRIC = {
    "minisblack": GREY,
    "miniswhite": GREY,
    "rgb": RGB,
    "separated": np.dstack([1 - RGB, 0 * GREY]),
}
# The values of the ExtraSamples tag.
UNSPECIFIED = 0
ASSOCIATED_ALPHA = 1
UNASSOCIATED_ALPHA = 2
EXTRA_SAMPLE_LAYOUTS = [
    (),
    (UNSPECIFIED,),
    (ASSOCIATED_ALPHA,),
    (UNASSOCIATED_ALPHA,),
    (UNASSOCIATED_ALPHA, UNSPECIFIED),
]
SAMPLE_DTYPES = ["u1", "<u2", ">u2", "u4", "i1", "i2", "i4", "f2", "<f4", ">f4", "f8"]


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def encode_test_image(photometric, dtype, extra_samples, planar_config, compression):
    color = COLORS_BY_PHOTOMETRIC[photometric]
    if ASSOCIATED_ALPHA in extra_samples:
        color = color * ALPHA
    if photometric == "miniswhite":
        color = 1 - color
    extra_channels = [1 - ALPHA if extra_sample == UNSPECIFIED else ALPHA for extra_sample in extra_samples]
    values = np.dstack([color, *extra_channels])
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        values = np.rint(limits.min + values * (float(limits.max) - limits.min))
    samples = values.astype(dtype)
    if samples.shape[2] == 1:
        return encode_tiff(samples[..., 0], photometric=photometric, compression=compression)
    return encode_tiff(
        samples.transpose(2, 0, 1) if planar_config == "separate" else samples,
        photometric=photometric,
        extrasamples=extra_samples,
        planarconfig=planar_config,
        compression=compression,
    )


def encode_camera_raw():
    """Encode a preview with the sensor data in a sub-IFD, as in DNG, NEF and ARW."""
    preview = np.array(load_sample_image("coffee.png", (192, 128)))
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(preview, photometric="rgb", subifds=1, subfiletype=1)
        writer.write(np.zeros((64, 64), np.uint16), photometric="cfa")
    return buffer.getvalue()


def replace_tag(data, tag_name, value):
    buffer = io.BytesIO(data)
    with tifffile.TiffFile(buffer, mode="r+b") as file:
        file.pages[0].tags[tag_name].overwrite(value)
    return buffer.getvalue()


def assert_decodes_to(data, expected_color, expected_alpha=1.0):
    """Check `data` both as an image to hide and as a cover. The expected values are in [0, 1]."""
    source = Input(Path("in.tif"), data)
    pixels = read_srgb_pixels(source)
    pixels_alpha = pixels[..., 3:] if pixels.shape[2] == 4 else 255
    cover = read_cover(source, FORMATS_BY_SUFFIX[".png"], keep_private=False)
    cover_alpha = 255 if cover.alpha is None else cover.alpha
    for color, alpha in ((pixels[..., :3], pixels_alpha), (cover.color, cover_alpha)):
        assert np.abs(color - 255 * expected_color).max() < 5
        assert np.abs(alpha - 255 * expected_alpha).max() < 2


@pytest.mark.parametrize("photometric", COLORS_BY_PHOTOMETRIC)
def test_every_sample_format_is_decoded_or_rejected_with_its_cause(photometric):
    expected_color = GREY if photometric.startswith("minis") else RGB
    dtypes = map(np.dtype, SAMPLE_DTYPES)
    readable_dtype_names = set()
    for variant in itertools.product(dtypes, EXTRA_SAMPLE_LAYOUTS, ["contig", "separate"], [None, "zlib"]):
        dtype, extra_samples, *_ = variant
        has_alpha = ASSOCIATED_ALPHA in extra_samples or UNASSOCIATED_ALPHA in extra_samples
        data = encode_test_image(photometric, *variant)
        try:
            assert_decodes_to(data, expected_color, ALPHA if has_alpha else 1.0)
        except InputError as error:
            expected_message = f"is a TIFF that cannot be read: its samples are {8 * dtype.itemsize}-bit"
            assert expected_message in str(error), variant
        else:
            readable_dtype_names.add(dtype.name)
    assert readable_dtype_names >= {"uint8", "uint16"}


def test_12_bit_samples_are_scaled_from_their_range():
    bits = np.unpackbits(np.rint(GREY * 4095).astype(">u2").view(np.uint8), axis=2)[..., 4:]
    data = encode_tiff(np.packbits(bits.reshape(16, -1), axis=1))
    data = replace_tag(data, "BitsPerSample", 12)
    data = replace_tag(data, "ImageWidth", 32)
    assert_decodes_to(data, GREY)


def test_signed_samples_are_scaled_from_the_declared_range():
    samples = np.rint(GREY[..., 0] * 3000 - 1000).astype(np.int16)
    min_value_tag = (340, "h", 1, -1000)
    max_value_tag = (341, "h", 1, 2000)
    assert_decodes_to(encode_tiff(samples, extratags=[min_value_tag, max_value_tag]), GREY)


@pytest.mark.parametrize("scale", [1, 257])
def test_palette_entries_may_have_8_or_16_bits(scale):
    color_map = np.tile(np.arange(256, dtype=np.uint16) * scale, (3, 1))
    indices = np.rint(255 * GREY[..., 0]).astype(np.uint8)
    assert_decodes_to(encode_tiff(indices, photometric="palette", colormap=color_map), GREY)


def test_unspecified_extra_channel_is_reported_and_16_bits_are_kept():
    data = encode_test_image("rgb", np.dtype("u2"), (UNSPECIFIED,), "contig", "zlib")
    notes = NoteRecorder()
    cover = read_cover(Input(Path("in.tif"), data), FORMATS_BY_SUFFIX[".png"], False, notes)
    assert cover.low_bytes.shape == RGB.shape
    assert "saved selection" in notes[0]


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (GREY[..., 0].astype("f4") * 255, {}, "not 0 to 1"),
        (np.full((4, 4), np.nan, "f4"), {}, "not 0 to 1"),
        (
            np.zeros((4, 4, 4), "u1"),
            {"photometric": "separated", "extratags": [(332, "H", 1, 2)]},
            "not CMYK",
        ),
        (
            np.zeros((4, 4, 4), "u1"),
            {"photometric": "separated", "extratags": [(336, "B", 2, (9, 99))]},
            "DotRange",
        ),
        (
            np.zeros((4, 4, 3), "u1"),
            {"photometric": "ycbcr", "extratags": [(529, "2I", 3, (1, 5, 7, 10, 1, 10))]},
            "YCbCr",
        ),
        (np.zeros((4, 4, 3), "u2"), {"photometric": "cielab"}, "16-bit unsigned Lab"),
    ],
)
def test_samples_with_ambiguous_interpretation_are_rejected(samples, options, cause):
    with pytest.raises(InputError, match=cause):
        read_srgb_pixels(Input(Path("in.tif"), encode_tiff(samples, **options)))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.dng", encode_camera_raw(), "must be developed first"),
        ("renamed.tif", encode_camera_raw(), "is a camera raw file"),
        ("renamed.mp4", b"\0\0\0\x18ftypcrx " + bytes(99), "is a camera raw file"),
        ("a.jxl", b"\xff\x0a" + bytes(99), "is JPEG XL"),
        ("renamed.jpg", b"\0\0\0\x0cJXL \r\n\x87\n" + bytes(99), "is JPEG XL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_camera_raw_and_jpeg_xl_are_rejected_with_their_format_name(cli, job, name, data, cause):
    Path(name).write_bytes(data)
    for arguments in (
        ["sign", name, "--text", "a"],
        ["sign", name, "--text", "a", "--for", "acme"],
        ["image-embed", name, "--text", "a", "-o", "out.png"],
        ["embed", job.clean, "--hide", name],
        ["verify", name],
        ["info", name],
    ):
        assert_input_error(cli, arguments, cause)


def test_avif_is_cropped_to_its_clean_aperture():
    image = load_sample_image("coffee.png", (128, 96))
    # The `colr` box of this profile has the length of a `clap` box, which then replaces it.
    placeholder_profile = bytes(28)
    buffer = io.BytesIO()
    image.save(buffer, "AVIF", quality=100, subsampling="4:4:4", icc_profile=placeholder_profile)
    clean_aperture = b"clap" + struct.pack(">8i", 64, 1, 80, 1, -32, 1, 0, 1)
    data = bytearray(buffer.getvalue().replace(b"colrprof" + placeholder_profile, clean_aperture))
    associations_offset = data.index(b"ipma") + 15
    association_count = data[associations_offset - 1]
    for offset in range(associations_offset, associations_offset + association_count):
        data[offset] |= 0x80  # marks the property as essential
    assert stegacli.psnr(bytes(data), np.array(image)[8:88, :64]) > 45
