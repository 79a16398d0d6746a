import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, JpegImagePlugin
from support import (
    GOLDEN_DIRECTORY,
    NoteRecorder,
    assert_input_error,
    load_sample_image,
    make_panning_frames,
    make_video,
    read_pixels,
)

import stegacli
from stegacli import InputError, Key, NothingFoundError
from stegacli.coding.shares import PayloadShare, join_shares, split_payload
from stegacli.crypto import envelopes
from stegacli.files.inputs import Input
from stegacli.media.image.jpeg.jpeg_file import read_jpeg
from stegacli.schemes.image.syndrome_trellis.embedder import embed_in_pixels
from stegacli.schemes.image.syndrome_trellis.layout import EncryptedMessage, MessageLayout, PixelElements
from stegacli.schemes.registry import get_image_codecs

KEY, BOB, EVE, DAN = (Key(bytes([key_index] * 32)) for key_index in range(1, 5))
COVER = load_sample_image("astronaut.png", (320, 256))
HUFFMAN_TABLE_MARKER = 0xC4
Tag = ExifTags.Base


def generate_bytes(byte_count):
    return random.Random(byte_count).randbytes(byte_count)


def load_jpeg(path):
    return read_jpeg(Input.from_source(path))


def embed_payload(cover, payload, output=None, key=KEY, survive="none", **options):
    return stegacli.image_embed(cover, payload, output, key=key, survive=survive, force=True, **options)


def create_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif


def list_segments_without_huffman_tables(jpeg):
    return [segment for segment in jpeg.segments if segment[0] != HUFFMAN_TABLE_MARKER]


@pytest.mark.parametrize(
    "save_options",
    [
        {"subsampling": 2, "restart_marker_rows": 1},
        {"subsampling": 0, "progressive": True},
        {"optimize": True},
    ],
)
def test_jpeg_at_full_capacity_keeps_its_structure_and_size(save_options):
    COVER.save("a.jpg", quality=88, exif=create_exif({Tag.Orientation: 6, Tag.Artist: "Ann"}), **save_options)
    capacity_bytes = stegacli.info("a.jpg").capacity_bits["none"] // 8
    file_bytes = Path("a.jpg").stat().st_size
    notes = NoteRecorder()
    embed_payload("a.jpg", generate_bytes(capacity_bytes), progress=notes)
    assert stegacli.image_reveal("a.stego.jpg", key=KEY).payload == generate_bytes(capacity_bytes)
    assert 0.1 * file_bytes < capacity_bytes <= 0.12 * file_bytes
    assert Path("a.stego.jpg").stat().st_size == pytest.approx(file_bytes, rel=0.02)

    cover = load_jpeg("a.jpg")
    marked = load_jpeg("a.stego.jpg")
    assert np.abs(marked.planes[0] - cover.planes[0]).max() == 1
    assert all(map(np.array_equal, cover.planes[1:], marked.planes[1:]))
    assert all(map(np.array_equal, cover.quantization_tables, marked.quantization_tables))
    assert list_segments_without_huffman_tables(cover) == list_segments_without_huffman_tables(marked)
    assert [marker for marker, _ in cover.segments] == [marker for marker, _ in marked.segments]
    assert "Past the secure capacity" in notes[0]
    with pytest.raises(InputError, match=f"{capacity_bytes:,} bytes"):
        embed_payload("a.jpg", generate_bytes(capacity_bytes + 1))


def test_private_tags_are_removed_and_secure_payload_gets_no_warning():
    exif = create_exif({Tag.Orientation: 3, Tag.GPSInfo: {1: "N"}, Tag.HostComputer: "identifier"})
    COVER.save("a.jpg", exif=exif, comment="identifier")
    notes = NoteRecorder()
    embed_payload("a.jpg", generate_bytes(stegacli.info("a.jpg").discreet_bits // 8), progress=notes)
    assert dict(Image.open("a.stego.jpg").getexif()) == {Tag.Orientation: 3}
    assert b"identifier" not in Path("a.stego.jpg").read_bytes()
    assert len(notes) == 1
    assert "its location" in notes[0]
    embed_payload("a.jpg", "hi", "a.png", progress=notes)
    assert any("can be detected at any size" in note for note in notes)


def test_precover_side_information_reduces_distortion():
    COVER.convert("L").save("a.png")
    COVER.convert("L").save("unmarked.jpg", quality=95)
    embed_payload("a.png", generate_bytes(2000), "informed.jpg")
    embed_payload("unmarked.jpg", generate_bytes(2000), "blind.jpg")
    unmarked_mse, informed_mse, blind_mse = (
        np.square(read_pixels(path) - read_pixels("a.png").astype(float)).mean()
        for path in ("unmarked.jpg", "informed.jpg", "blind.jpg")
    )
    assert stegacli.image_reveal("informed.jpg", key=KEY).payload == generate_bytes(2000)
    assert informed_mse - unmarked_mse < 0.7 * (blind_mse - unmarked_mse)


def test_changes_stay_in_texture_and_are_synchronized():
    cover = np.array(load_sample_image("grass.png", (256, 256)))
    cover[:100] = np.linspace(90, 160, 100).astype(np.uint8)[:, None, None]
    embed_payload(cover, generate_bytes(3000), "out.png")
    change = read_pixels("out.png").astype(int) - cover
    assert not change[:90].any()
    for neighbor_products in (change[1:] * change[:-1], change[..., 0] * change[..., 1]):
        assert (neighbor_products > 0).sum() > 3 * (neighbor_products < 0).sum()


def test_gaze_affects_changes_only_when_given():
    cover = np.array(load_sample_image("grass.png", (256, 256)))

    def measure_center_change_rate(**options):
        embed_payload(cover, generate_bytes(2000), "out.png", **options)
        return (read_pixels("out.png") != cover)[108:148, 108:148].mean()

    assert measure_center_change_rate(gaze=[(0.5, 0.5)]) < 0.3 * measure_center_change_rate()


@pytest.mark.parametrize("second_codec", ["none", "jpeg"])
def test_mark_in_jpeg_is_detected_and_erased(second_codec):
    COVER.save("a.jpg", quality=92)
    embed_payload("a.jpg", "first", key=Key.public())
    with pytest.raises(InputError, match='already carries the text "first"'):
        embed_payload("a.stego.jpg", "second", "b.jpg", survive=second_codec)
    embed_payload("a.stego.jpg", "second", "b.jpg", survive=second_codec, discard=True)
    assert stegacli.image_reveal("b.jpg", key=KEY).payload == "second"
    with pytest.raises(NothingFoundError):
        stegacli.image_reveal("b.jpg", key=Key.public())


def test_version_1_mark_is_erased():
    key = Key.from_passphrase("golden")
    embed_payload(GOLDEN_DIRECTORY / "v1.none-level.png", "new", "out.png", key=key, discard=True)
    assert [finding.payload for finding in stegacli.verify("out.png", key=key).findings] == ["new"]


def test_robust_mark_keeps_cover_format_and_subsampling():
    COVER.save("a.JPG", quality=92, subsampling=2)
    (image,) = embed_payload("a.JPG", "hello", survive="jpeg").images
    assert image.output.name == "a.stego.JPG"
    assert JpegImagePlugin.get_sampling(Image.open(image.output)) == 2
    assert image.output.stat().st_size < 1.5 * Path("a.JPG").stat().st_size


@pytest.mark.parametrize(("path", "survive"), [("a.jpg", "none"), ("a.png", "none"), ("a.png", "jpeg")])
@pytest.mark.parametrize("recipient_keys", [[BOB], [BOB, DAN]], ids=len)
def test_only_recipients_can_reveal_addressed_payload(path, survive, recipient_keys):
    COVER.save(path, quality=92)
    addresses = [key.address for key in recipient_keys]
    (image,) = embed_payload(path, "for you", key=None, survive=survive, to=addresses).images
    for key in recipient_keys:
        result = stegacli.image_reveal(image.output, key=key)
        assert result.payload == "for you"
        assert result.addressed is True
        assert result.public is True
    for wrong_key in (EVE, Key.public()):
        with pytest.raises(NothingFoundError):
            stegacli.image_reveal(image.output, key=wrong_key)
    # Anyone who knows the address could have written the payload.
    assert not stegacli.verify(image.output, key=BOB).verified


def test_address_does_not_allow_impersonating_its_key():
    embed_payload(COVER, "forged", "out.png", key=envelopes.RecipientKeys.parse(BOB.address).embedding_key)
    with pytest.raises(NothingFoundError):
        stegacli.image_reveal("out.png", key=BOB)


def test_addressed_attachment_round_trips_in_model_and_video(job, cli):
    Path("note.txt").write_text("for Bob")
    BOB.save("bob.key")
    video_path = make_video("in.mp4", make_panning_frames(320, 180, 12), "libx264", "yuv420p")
    payload_arguments = ["--attach", "note.txt", "--to", BOB.address]
    cases = (job.clean, "m.safetensors", []), (video_path, "v.mp4", ["--survive", "none"])
    for cover_path, output_path, extra_arguments in cases:
        assert cli("embed", cover_path, *payload_arguments, "-o", output_path, *extra_arguments).code == 0
        result = cli("reveal", output_path, "--key", "bob.key", "-o", f"{output_path}.out/")
        assert "sent to your address" in result.err
        assert Path(f"{output_path}.out/note.txt").read_text() == "for Bob"
        with pytest.raises(NothingFoundError):
            stegacli.reveal(output_path, "eve", key=EVE)
        assert_input_error(cli, ["embed", output_path, *payload_arguments, "-o", f"2{output_path}"], "lose")
    assert not list(Path().glob("*decoder*"))


@given(st.binary(max_size=99), st.integers(1, 4), st.integers(0, 10**6))
def test_envelope_decrypts_intact_or_not_at_all(suffix, recipient_count, corruption_offset):
    plaintext = b"x" + suffix
    keys = [BOB, DAN, KEY, EVE][:recipient_count]
    recipients = envelopes.RecipientKeys.parse([key.address for key in keys])
    envelope = bytearray(recipients.encrypt(plaintext))
    assert len(envelope) == len(plaintext) + recipients.overhead_bytes
    for key in keys:
        assert envelopes.decrypt_envelope(bytes(envelope), [key]) == (plaintext, key)
    envelope[1 + corruption_offset % (len(envelope) - 1)] ^= 1
    results = [envelopes.decrypt_envelope(bytes(envelope), [key]) for key in keys]
    assert None in results
    assert all(result is None or result[0] == plaintext for result in results)


@given(st.lists(st.tuples(st.integers(14, 300), st.integers(0, 50)), min_size=1, max_size=9), st.floats(0, 1))
def test_shares_fit_their_capacities_and_join(capacity_pairs, fill_fraction):
    capacities, secure_capacities = zip(*capacity_pairs, strict=True)
    payload = generate_bytes(int(fill_fraction * (sum(capacities) - 14 * len(capacities))))
    names = [f"n{index}" for index in range(len(capacities))]
    shares = split_payload(payload, names, capacities, secure_capacities)
    assert all(len(share) <= capacity for share, capacity in zip(shares, capacities, strict=True))
    assert join_shares(map(PayloadShare.parse, shares[::-1]), "") == payload


@pytest.mark.parametrize(
    "embed_key_arguments", [["--key", "bob.key"], ["--to", BOB.address]], ids=["key", "address"]
)
def test_spread_payload_joins_in_any_order_and_reports_missing_share(cli, embed_key_arguments):
    Path("album").mkdir()
    COVER.save("album/a.jpg", quality=92)
    load_sample_image("grass.png", (400, 300)).save("album/b.jpg", quality=92)
    load_sample_image("coffee.png", (160, 120)).save("album/c.png")
    payload = generate_bytes(9000)
    Path("big.bin").write_bytes(payload)
    BOB.save("bob.key")
    key_arguments = ["--key", "bob.key"]
    embed_arguments = ["image-embed", "album", "--file", "big.bin", "--survive", "none", "--spread"]
    embed_arguments += ["-o", "out/", *embed_key_arguments]
    assert cli(*embed_arguments).code == 0

    COVER.save("out/unrelated.png")
    assert cli("image-reveal", "out", *key_arguments, "-o", "revealed.bin").code == 0
    assert Path("revealed.bin").read_bytes() == payload
    paths = ["out/c.stego.png", "out/a.stego.jpg", "out/b.stego.jpg"]
    assert json.loads(cli("image-reveal", *paths, paths[0], *key_arguments, "--json").out)["kind"] == "file"
    assert stegacli.image_reveal(paths, key=BOB).payload == payload

    incomplete_result = cli("image-reveal", *paths[:2], *key_arguments)
    assert incomplete_result.code == 1
    assert incomplete_result.out == ""
    assert "missing: part 2 (b.stego.jpg)" in incomplete_result.err

    Path("big.bin").write_bytes(generate_bytes(99_000))
    assert_input_error(cli, [*embed_arguments, "--force"], "bytes together")


def test_piped_jpeg_embedding_does_not_import_torch():
    buffer = io.BytesIO()
    COVER.save(buffer, "JPEG")
    script = (
        "import sys, stegacli;"
        "stegacli.image_embed('-', 'hi', '-', survive='none', key=stegacli.Key.public());"
        "sys.exit('torch' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], input=buffer.getvalue(), capture_output=True, check=True
    )
    assert process.stdout[:2] == b"\xff\xd8"
    assert stegacli.image_reveal(process.stdout).payload == "hi"


@pytest.mark.parametrize(
    "names",
    [
        ["v2.none-level.png"],
        ["v2.none-level.jpg"],
        ["v1.addressed.png"],
        ["v1.share-1.jpg", "v1.share-2.png"],
    ],
)
def test_golden_files_decode(names):
    paths = [GOLDEN_DIRECTORY / name for name in names]
    assert stegacli.image_reveal(paths, key=Key.load(GOLDEN_DIRECTORY / "v1.key")).payload == "golden é"


def test_full_capacity_embedding_in_saturated_cover_always_decodes():
    """One in 25 of these messages forces the body to change an element that the header depends on."""
    cover = np.array(load_sample_image("astronaut.png", (96, 96)).convert("L"))[..., None]
    cover[:, :36] = 255
    generator = np.random.default_rng(0)
    for _ in range(150):
        secret = generator.bytes(32)
        ciphertext = generator.bytes(get_image_codecs()["none"].get_ciphertext_capacity((96, 96), 1))
        marked = embed_in_pixels(cover, [EncryptedMessage(secret, ciphertext)])
        assert MessageLayout(PixelElements(marked), secret).extract_ciphertext() == ciphertext
        assert np.abs(marked.astype(int) - cover).max() <= 2
