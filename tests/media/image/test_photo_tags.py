"""The tags and auxiliary images that a marked copy keeps, and tolerance of malformed metadata."""

import io
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin
from support import NoteRecorder, assert_input_error, compute_psnr, load_sample_image, read_pixels

import stegacli
from stegacli import Key, Settings
from stegacli.files.inputs import Input
from stegacli.media.image.covers import read_cover
from stegacli.media.image.image_io import read_srgb_pixels
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX

Tag = ExifTags.Base
KEY = Key(bytes(range(32)))
COVER = load_sample_image("chelsea.png", (120, 96))
OWNER = "© José 東京"
PRIVATE_TEXT = "tell-tale"
XMP = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:r="http://ns.adobe.com/xap/1.0/rights/"
xmlns:e="http://ns.adobe.com/exif/1.0/" r:WebStatement="terms.html" e:GPSLatitude="{PRIVATE_TEXT}">
<dc:rights><rdf:Alt><rdf:li xml:lang="x-default">{OWNER}</rdf:li></rdf:Alt></dc:rights>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()
EXIF_PREFIX = b"Exif\0\0"

# Every known tag, with extra weight on those that the product interprets.
FUZZED_TAGS = [int(tag) for tag in (*Tag, *ExifTags.IFD) if tag > 0 and tag != Tag.Orientation]
FUZZED_TAGS += 30 * [Tag.XResolution, Tag.Artist, ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo]
FUZZED_JPEG_SEGMENTS = [
    (0xE0, b"JFIF"),
    (0xE2, b"ICC_PROFILE\0\1\1"),
    (0xE2, b"ICC_PROFILE\0"),
    (0xE2, b"MPF\0"),
    (0xED, b"Photoshop 3.0\x008BIM"),
    (0xE1, b"http://ns.adobe.com/xap/1.0/\0"),
]
FUZZED_PNG_CHUNK_TYPES = [b"iCCP", b"pHYs", b"gAMA", b"cHRM", b"sRGB", b"tEXt", b"zTXt", b"iTXt", b"tIME"]


def embed_and_get_notes(cover_path, output_path):
    notes = NoteRecorder()
    stegacli.image_embed(cover_path, "a", output_path, key=KEY, force=True, progress=notes)
    return " ".join(notes)


def transcode_cover(cover_path, suffix):
    """Process the tags as embedding does when it keeps private ones, without embedding a payload."""
    image_format = FORMATS_BY_SUFFIX[suffix]
    cover = read_cover(Input(Path(cover_path)), image_format, True)
    return Image.open(io.BytesIO(cover.encode(image_format, False)))


def encode_jpeg_segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def encode_png_chunk(chunk_type, content, is_crc_valid=True):
    crc = zlib.crc32(chunk_type + content) if is_crc_valid else 1
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", crc)


def encode_exif(entries):
    """Encode `entries`, each a tag, a type, a count and a value of four bytes, without validating them."""
    body = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return EXIF_PREFIX + b"MM\0*\0\0\0\x08" + struct.pack(">H", len(entries)) + body + bytes(4)


def generate_malformed_exif(generator, random_bytes):
    entries = []
    for _ in range(8):
        tag = generator.choice(FUZZED_TAGS)
        value_type = generator.randint(1, 13)
        count = generator.choice([0, 1, 1, 2, 9])
        value = generator.choice([b"\0\0\0\x08", random_bytes])
        entries.append((tag, value_type, count, value))
    return generator.choice([encode_exif(entries)] * 3 + [EXIF_PREFIX + random_bytes])


def insert_malformed_segments(jpeg_data, generator, exif, random_bytes):
    marker, prefix = generator.choice(FUZZED_JPEG_SEGMENTS)
    segments = encode_jpeg_segment(0xE1, exif) + encode_jpeg_segment(marker, prefix + random_bytes)
    return jpeg_data[:2] + segments + jpeg_data[2:]


def insert_malformed_chunks(png_data, generator, exif, random_bytes):
    chunk_type = generator.choice(FUZZED_PNG_CHUNK_TYPES)
    content = generator.choice([random_bytes, b"a\0\0" + zlib.compress(random_bytes)])
    is_crc_valid = generator.choice([True, True, False])
    chunks = encode_png_chunk(b"eXIf", exif.removeprefix(EXIF_PREFIX))
    chunks += encode_png_chunk(chunk_type, content, is_crc_valid)
    offset = generator.choice([33, -12])  # after IHDR, or before IEND
    return png_data[:offset] + chunks + png_data[offset:]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "avif"])
def test_credits_are_kept_and_private_tags_are_removed(suffix):
    private_bytes = PRIVATE_TEXT.encode()
    exif = Image.Exif()
    exif.update({Tag.Copyright: OWNER.encode(), Tag.HostComputer: PRIVATE_TEXT, Tag.XPComment: private_bytes})
    exif[ExifTags.IFD.Exif] = {
        Tag.CameraOwnerName: PRIVATE_TEXT,
        Tag.UserComment: private_bytes,
        0xFDE8: PRIVATE_TEXT,
    }
    byline_dataset = b"\x1c\x02\x50\0\x04Zo\xe9e"
    city_dataset = b"\x1c\x02\x5a\0\x09" + private_bytes
    iptc = byline_dataset + city_dataset
    iptc_resource = b"Photoshop 3.0\x008BIM\4\4\0\0" + struct.pack(">I", len(iptc)) + iptc + b"\0"
    COVER.save("cover.jpg", exif=exif, xmp=XMP, extra=encode_jpeg_segment(0xED, iptc_resource))

    output_path = Path(f"out.{suffix}")
    notes = embed_and_get_notes("cover.jpg", output_path)
    assert "private tags; comments and tags other than credits" in notes
    assert private_bytes not in output_path.read_bytes()
    with Image.open(output_path) as copy:
        assert copy.getexif()[Tag.Copyright].encode("latin-1").decode() == OWNER
        for credit in (OWNER, "terms.html", "Zoée"):
            assert credit in copy.info["xmp"].decode()
        if suffix == "jpg":
            assert IptcImagePlugin.getiptcinfo(copy)[2, 80].decode() == "Zoée"
    assert transcode_cover("cover.jpg", f".{suffix}").info["exif"].count(private_bytes) == 5


def test_png_text_credits_are_kept():
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Copyright", OWNER)
    COVER.save("cover.png", pnginfo=png_info)
    assert transcode_cover("cover.png", ".png").text["Copyright"] == OWNER
    assert OWNER.encode() in transcode_cover("cover.png", ".jpg").info["xmp"]


def test_only_tags_of_the_wrong_type_are_dropped():
    entries = [
        (Tag.Orientation, 3, 1, b"\0\6"),
        (Tag.XResolution, 2, 4, b"abc\0"),  # ASCII instead of a rational
        (Tag.Artist, 2, 3, b"me\0"),
        (Tag.Make, 11, 1, b"?abc"),  # a float instead of ASCII
    ]
    COVER.transpose(Image.Transpose.ROTATE_90).save("cover.jpg", exif=encode_exif(entries))
    assert "the faulty tag" in embed_and_get_notes("cover.jpg", "out.jpg")
    assert Image.open("out.jpg").getexif()[Tag.Artist] == "me"
    assert compute_psnr(read_pixels("out.jpg"), COVER) > 29


def test_oversized_tags_are_dropped_from_jpeg_and_kept_in_png():
    exif = Image.Exif()
    exif.update({Tag.ImageDescription: "a" * 70_000, Tag.Artist: "me"})
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", XMP.decode() + " " * 3_000_000, zip=True)
    COVER.save("cover.png", exif=exif, pnginfo=png_info)
    assert "ImageDescription, which is too large" in embed_and_get_notes("cover.png", "out.jpg")
    with Image.open("out.jpg") as copy:
        assert dict(copy.getexif()) == {Tag.Artist: "me"}
        assert OWNER.encode() in copy.info["xmp"]
    assert len(transcode_cover("cover.png", ".png").getexif()[Tag.ImageDescription]) == 70_000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_malformed_metadata_never_prevents_reading_or_writing(suffix):
    generator = random.Random(0)
    cover_path = Path(f"cover.{suffix}")
    COVER.save(cover_path)
    valid_data = cover_path.read_bytes()
    for _ in range(60):
        random_bytes = generator.randbytes(generator.choice([0, 1, 3, 9, 200]))
        exif = generate_malformed_exif(generator, random_bytes)
        if suffix == "jpg":
            cover_path.write_bytes(insert_malformed_segments(valid_data, generator, exif, random_bytes))
        elif suffix == "png":
            cover_path.write_bytes(insert_malformed_chunks(valid_data, generator, exif, random_bytes))
        else:
            COVER.save(cover_path, exif=exif, xmp=random_bytes, icc_profile=random_bytes)
        assert read_srgb_pixels(Input(cover_path)).shape == (96, 120, 3)
        output_suffix = generator.choice(list(FORMATS_BY_SUFFIX))
        assert compute_psnr(transcode_cover(cover_path, output_suffix), COVER) > 28


def test_gain_map_is_kept_in_jpeg_and_rotated_with_the_image():
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    gain_map = Image.linear_gradient("L").resize((30, 24))
    gain_map.encoderinfo = {
        "xmp": b'<a xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:GainMapMax="2"/>'
    }
    COVER.save("cover.jpg", "MPO", save_all=True, append_images=[gain_map], exif=exif)
    assert "gain map, which only a .jpg keeps" in embed_and_get_notes("cover.jpg", "out.png")
    assert embed_and_get_notes("cover.jpg", "out.jpg") == ""

    data = Path("out.jpg").read_bytes()
    copy = Image.open("out.jpg")
    _, gain_map_size, relative_offset = struct.unpack_from(">III", copy.info["mp"], 66)
    gain_map_offset = copy.info["mpoffset"] + relative_offset
    copied_gain_map = Image.open(io.BytesIO(data[gain_map_offset:]))
    assert len(data) == gain_map_offset + gain_map_size
    assert f'Item:Length="{gain_map_size}"'.encode() in copy.info["xmp"]
    assert b'GainMapMax="2"' in copied_gain_map.info["xmp"]
    assert compute_psnr(copied_gain_map, np.rot90(gain_map, -1)) > 35


@pytest.mark.parametrize("name", ["scan.tiff", "scan.mpo", "scan.heic"])
def test_multipage_image_is_hidden_whole_and_reported_as_a_cover(job, name):
    Path("in").mkdir()
    path = Path("in", name)
    second_page = load_sample_image("coffee.png", (120, 96))
    COVER.save(path, save_all=True, append_images=[second_page])
    assert "all but the first of its 2 pages" in embed_and_get_notes(path, "out.png")
    stegacli.embed(job.clean, "in", settings=Settings(epochs=1))
    assert stegacli.reveal("model.safetensors").pictures == ["scan.png", "scan.page-2.png"]
    assert compute_psnr(read_pixels("revealed/scan.page-2.png"), second_page) > 27
    assert stegacli.verify("model.safetensors", against=path).verified


def test_all_covers_are_validated_before_embedding_starts(cli, monkeypatch):
    monkeypatch.setattr(
        "stegacli.perceptual.perturbation.PerturbationSolver.__init__",
        lambda *_: pytest.fail("embedding has started"),
    )
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        COVER.save(name)
    Path("c.jpg").write_bytes(Path("c.jpg").read_bytes()[:-300])
    assert_input_error(cli, ["image-embed", ".", "--text", "a"], "c.jpg: is a damaged image")
