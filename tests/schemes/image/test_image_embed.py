import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageEnhance, ImageOps
from support import (
    GOLDEN_DIRECTORY,
    NoteRecorder,
    compute_psnr,
    extract_payloads,
    load_sample_image,
    read_pixels,
)

import stegacli
from stegacli import Bits, Key, NothingFoundError
from stegacli.benchmark.image.edits import DISTORTION_CHAINS
from stegacli.coding.lattice import MIN_PILOT_LLR_FRACTION, PILOT_COUNT, DitheredLattice
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.tagged_image import create_tagged_image
from stegacli.perceptual.autoencoder import RECONSTRUCTION_MODEL_PATH
from stegacli.perceptual.metameric import MetamericLoss
from stegacli.schemes.image.dct_qim import ldpc_framing
from stegacli.schemes.image.dct_qim.extractor import STRICT_MIN_LLR
from stegacli.schemes.image.dct_qim.prefix_transform import PrefixTransform
from stegacli.schemes.image.dct_qim.screening import screen_hypotheses
from stegacli.schemes.registry import get_image_codecs

KEY = Key(bytes(range(32)))
STEP_RANGE = 9, 150
Tag = ExifTags.Base


def generate_bytes(byte_count):
    return random.Random(byte_count).randbytes(byte_count)


def embed_payload(cover, payload, output="out.png", **options):
    """Embed in `cover`, which is a path, or a Pillow image that is first saved as cover.png."""
    if isinstance(cover, Image.Image):
        # Low compression is lossless too, and much faster for a large cover.
        cover.save("cover.png", compress_level=1)
        cover = "cover.png"
    return stegacli.image_embed(cover, payload, output, key=KEY, force=True, **options)


def reveal_payload(image):
    """Return the payload of `image`, which is a path or a Pillow image."""
    if isinstance(image, Image.Image):
        image.save("copy.png", compress_level=1)
        image = "copy.png"
    return stegacli.image_reveal(image, key=KEY).payload


def load_image(path="out.png"):
    with Image.open(path) as image:
        return image.copy()


def compress_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def assert_output_survives_distortions(payload):
    marked = load_image()
    downscaled = marked.resize(
        (int(0.55 * marked.width), int(0.55 * marked.height)), Image.Resampling.BILINEAR
    )
    darkened = ImageEnhance.Brightness(marked).enhance(0.9)
    for copy in (marked, compress_jpeg(marked, 50), downscaled, darkened):
        assert reveal_payload(copy) == payload


def make_screenshot():
    page = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(page).multiline_text((4, 2), "The quick brown fox jumps over the lazy dog.\n" * 12)
    return page


def make_sky_gradient():
    return Image.fromarray(np.linspace([[70, 120, 210]] * 256, [[190, 215, 240]] * 256, 256).astype(np.uint8))


@pytest.mark.parametrize(("byte_count", "min_psnr_db"), [(32, 47.5), (128, 45), (256, 43)])
def test_payload_survives_promised_distortions_at_high_psnr(byte_count, min_psnr_db):
    payload = generate_bytes(byte_count)
    result = embed_payload(load_sample_image("chelsea.png", (256, 256)), payload, margin=0)
    assert_output_survives_distortions(payload)
    assert result.psnr == pytest.approx(compute_psnr(load_image(), load_image("cover.png")), abs=0.01)
    assert result.psnr > min_psnr_db


def test_payload_survives_distortions_outside_the_trials():
    embed_payload(load_sample_image("coffee.png", (450, 300)), "hello")
    marked = load_image()
    marked.save("a.webp", quality=75)
    copies = [
        compress_jpeg(compress_jpeg(marked, 85), 65),
        compress_jpeg(marked.resize((431, 287), Image.Resampling.BICUBIC), 70),
        marked.resize((900, 600)),
        ImageEnhance.Contrast(marked).enhance(0.8),
        marked.convert("L"),
        "a.webp",
    ]
    for copy in copies:
        assert reveal_payload(copy) == "hello"


@pytest.mark.parametrize("cover_path", ["cover.png", "cover.jpg"])
def test_default_margin_survives_chains_outside_the_trials(cover_path):
    load_sample_image("coffee.png", (600, 400)).save(cover_path, quality=80)
    payload = generate_bytes(256)
    output_path = embed_payload(cover_path, payload, f"out{Path(cover_path).suffix}").images[0].output
    for chain in list(DISTORTION_CHAINS.values())[:5]:
        assert reveal_payload(Image.fromarray(stegacli.treat(output_path, *chain))) == payload, chain


def test_margin_lowers_psnr_and_warns_when_it_is_limited():
    cover = load_sample_image("chelsea.png", (256, 256))
    notes = NoteRecorder()
    psnr_by_margin = {
        margin_db: embed_payload(cover, generate_bytes(80), margin=margin_db, progress=notes).psnr
        for margin_db in (0, 1, 4)
    }
    assert psnr_by_margin[1] < psnr_by_margin[0] - 1
    assert psnr_by_margin[4] < psnr_by_margin[1] - 2
    assert not notes
    embed_payload(cover, generate_bytes(320), margin=6, progress=notes)
    assert "too near its capacity for the whole margin" in notes[0]
    assert_output_survives_distortions(generate_bytes(320))


@given(st.binary(min_size=50, max_size=1500), st.sampled_from(list(ldpc_framing.MAX_RMS_ERROR_BY_RATE)))
@settings(max_examples=12)
def test_ldpc_frame_decodes_with_unknown_size_rate_and_step(ciphertext, rate_twelfths):
    frame_format = ldpc_framing.LdpcFrameFormat.from_ciphertext_length(len(ciphertext), rate_twelfths)
    value_count = frame_format.value_count
    generator = np.random.default_rng(len(ciphertext))
    lattice = DitheredLattice(KeyedStream(KEY.secret, "a"), value_count)
    step = np.float32(generator.uniform(12, 130))
    filtered_values = generator.normal(0, [[60], [20]], (2, value_count)).astype(np.float32)
    points = lattice.quantize_to_bits(filtered_values[0] / step, frame_format.encode_bits(ciphertext))
    filtered_values[0] = step * (points + generator.normal(0, 0.8 * frame_format.max_rms_error, value_count))

    gain_candidates = lattice.search_gain_candidates(*filtered_values, STEP_RANGE)
    gains, detected_format = ldpc_framing.find_candidates(
        lattice, filtered_values, gain_candidates, value_count
    )[0]
    assert detected_format == frame_format
    decoded, _ = ldpc_framing.decode_frame(lattice, filtered_values, gains @ filtered_values, detected_format)
    assert decoded == ciphertext


@pytest.mark.parametrize("host_std", [0, 2, 30, 300])
def test_screening_keeps_every_hypothesis_that_reaches_a_pilot_threshold(host_std):
    generator = np.random.default_rng(host_std)
    lattice = DitheredLattice(KeyedStream(KEY.secret, "a"), 800)
    prefixes = generator.normal(0, [[host_std], [host_std / 6]], (150, 2, 800)).astype(np.float32)
    prefixes[:, 1] += 0.1 * prefixes[:, 0]
    is_kept = screen_hypotheses(lattice, prefixes, STEP_RANGE, STRICT_MIN_LLR)
    assert is_kept.mean() < 0.5
    pilots = slice(PILOT_COUNT, ldpc_framing.TOTAL_PILOT_COUNT)
    for rejected_prefixes in prefixes[~is_kept]:
        gains, llrs = lattice.search_gain_candidates(*rejected_prefixes, STEP_RANGE)
        assert llrs.max() < MIN_PILOT_LLR_FRACTION * STRICT_MIN_LLR
        cosines = np.cos(lattice.compute_angles(gains @ rejected_prefixes[:, pilots], PILOT_COUNT))
        ldpc_llrs = llrs + (ldpc_framing.LLR_SLOPE * cosines - ldpc_framing.LLR_OFFSET).sum(1)
        assert ldpc_llrs.max() < ldpc_framing.MIN_PILOT_LLR


@pytest.mark.parametrize("length", [847, 8860, 11_200, 13_877, 55_855])
def test_prefix_transform_matches_full_transform(length):
    transform = PrefixTransform(KeyedStream(KEY.secret, "a"), length)
    values = np.random.default_rng(length).normal(size=(3, 2, length)).astype(np.float32)
    prefixes = transform.apply_forward_to_pair(values[:, 0], values[:, 1], 1400)
    np.testing.assert_allclose(prefixes, transform.apply_forward(values)[..., :1400], atol=1e-3)


@pytest.mark.parametrize("cover_source", ["white", "black", "red", make_screenshot, make_sky_gradient])
def test_flat_or_saturated_cover_holds_robust_mark(cover_source):
    cover = cover_source() if callable(cover_source) else Image.new("RGB", (256, 256), cover_source)
    assert embed_payload(cover, generate_bytes(32)).psnr > 36
    assert_output_survives_distortions(generate_bytes(32))


def test_smooth_area_receives_weaker_perturbation():
    cover = load_sample_image("chelsea.png", (256, 256))
    cover.paste(make_sky_gradient().crop((0, 0, 256, 100)))
    embed_payload(cover, generate_bytes(32))
    change = read_pixels("out.png") - np.array(cover, float)
    assert change[:92].std() < 0.25
    assert change[100:].std() > 0.8


def test_foveation_halves_metameric_loss_at_the_given_gaze():
    cover = load_sample_image("chelsea.png", (256, 256))
    center = 0.5, 0.5
    top_left = 0.2, 0.3
    bottom_right = 0.8, 0.8

    def measure_output_loss(gaze):
        cover_batch, marked_batch = (
            torch.tensor(read_pixels(path)).permute(2, 0, 1)[None] / 255 for path in ("cover.png", "out.png")
        )
        return MetamericLoss(cover_batch, [gaze])(marked_batch).item()

    embed_payload(cover, generate_bytes(32), foveation=0)
    baseline_losses = {gaze: measure_output_loss(gaze) for gaze in (center, top_left, bottom_right)}
    embed_payload(cover, generate_bytes(32))
    assert measure_output_loss(center) < 0.5 * baseline_losses[center]
    embed_payload(cover, generate_bytes(32), gaze=[top_left])
    assert measure_output_loss(top_left) < 0.5 * baseline_losses[top_left]
    assert measure_output_loss(bottom_right) > 0.8 * baseline_losses[bottom_right]


def test_large_image_survives_messenger():
    payload = generate_bytes(10_000)
    assert embed_payload(load_sample_image("coffee.png", (2400, 1800)), payload).psnr > 35
    transmitted = compress_jpeg(compress_jpeg(load_image().resize((1280, 960)), 70), 70)
    assert reveal_payload(transmitted) == payload


@pytest.mark.parametrize("size", [(80, 80), (131, 97), (100, 700), (362, 256)])
@pytest.mark.parametrize("survive", ["jpeg", "none"])
def test_cover_holds_exactly_its_stated_capacity(size, survive):
    capacity_bytes = get_image_codecs()[survive].get_payload_capacity(size)
    embed_payload(load_sample_image("astronaut.png", size), generate_bytes(capacity_bytes), survive=survive)
    assert reveal_payload("out.png") == generate_bytes(capacity_bytes)
    with pytest.raises(stegacli.InputError, match=f"{capacity_bytes:,} bytes"):
        embed_payload("cover.png", generate_bytes(capacity_bytes + 1), survive=survive)


def test_exact_codec_changes_few_samples_by_one():
    cover = load_sample_image("astronaut.png", (256, 256))
    result = embed_payload(cover, generate_bytes(8192), survive="none")
    change = read_pixels("out.png").astype(int) - np.array(cover)
    assert reveal_payload("out.png") == generate_bytes(8192)
    assert change.min() == -1
    assert change.max() == 1
    # Synchronized changes are more numerous than the minimum, but harder to detect.
    assert result.psnr >= 57
    with pytest.raises(NothingFoundError):
        reveal_payload(compress_jpeg(load_image(), 100))


@pytest.mark.parametrize("sample_value", [0, 255])
def test_exact_codec_does_not_overflow_saturated_samples(sample_value):
    embed_payload(Image.new("L", (64, 64), sample_value), generate_bytes(100), survive="none")
    assert np.abs(read_pixels("out.png").astype(int) - sample_value).max() == 1
    assert reveal_payload(load_image().convert("RGB")) == generate_bytes(100)


def test_wrong_keys_yield_no_false_positives():
    cover = load_sample_image("chelsea.png", (96, 96))
    embed_payload(cover, "secret")
    marked = create_tagged_image(load_image())
    assert extract_payloads(marked, [KEY]) == ["secret"]
    generator = random.Random(0)
    for image in (create_tagged_image(cover), marked):
        for codec in (get_image_codecs()["none"], get_image_codecs()["jpeg"]):
            search = codec.create_searches(image).fast
            assert search([generator.randbytes(32) for _ in range(150)]) is None
        assert extract_payloads(image, [Key(generator.randbytes(32)) for _ in range(10)]) == []


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "avif"])
@pytest.mark.parametrize("keep_private", [False, True])
def test_output_keeps_display_metadata_and_drops_private_metadata(suffix, keep_private):
    upright = load_sample_image("chelsea.png", (160, 120))
    exif = Image.Exif()
    exif.update({Tag.Orientation: 6, Tag.Artist: "The Studio", Tag.XMLPacket: b"identifier"})
    exif[ExifTags.IFD.Exif] = {
        Tag.ISOSpeedRatings: 200,
        Tag.BodySerialNumber: "SN123",
        Tag.MakerNote: b"notes",
    }
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    thumbnail = b"\xff\xd8 an unmarked copy"
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    upright.transpose(Image.Transpose.ROTATE_90).save(
        "cover.jpg",
        quality=95,
        exif=exif.tobytes() + thumbnail,
        icc_profile=icc_profile,
        xmp=b"identifier",
        comment="identifier",
    )
    output_path = Path(f"out.{suffix}")
    embed_payload("cover.jpg", "hello", output_path, keep_private=keep_private)

    with Image.open(output_path) as output:
        output_exif = output.getexif()
        assert output.format == {"jpg": "JPEG"}.get(suffix, suffix.upper())
        assert compute_psnr(ImageOps.exif_transpose(output), upright) > 33
        assert output.info["icc_profile"] == icc_profile
        assert output_exif[Tag.Artist] == "The Studio"
        assert output_exif.get_ifd(ExifTags.IFD.Exif)[Tag.ISOSpeedRatings] == 200
        assert bool(output_exif.get_ifd(ExifTags.IFD.GPSInfo)) == keep_private
    output_bytes = output_path.read_bytes()
    assert (b"SN123" in output_bytes) == keep_private
    assert (b"notes" in output_bytes) == keep_private
    assert thumbnail not in output_bytes
    assert b"identifier" not in output_bytes
    assert reveal_payload(output_path) == "hello"


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA"])
@pytest.mark.parametrize("survive", ["jpeg", "none"])
def test_output_keeps_grey_mode_and_alpha(mode, survive):
    cover = load_sample_image("chelsea.png", (160, 160)).convert(mode)
    if "A" in mode:
        cover.putalpha(Image.radial_gradient("L").resize(cover.size).point(lambda radius: 1000 - 5 * radius))
    embed_payload(cover, "hello", survive=survive)
    assert load_image().mode == mode
    assert reveal_payload("out.png") == "hello"
    if "A" in mode:
        assert np.array_equal(load_image().getchannel("A"), cover.getchannel("A"))
    embed_payload(cover, "hello", "out.webp", survive=survive)
    assert reveal_payload("out.webp") == "hello"


def test_failed_read_back_writes_no_output():
    with pytest.raises(stegacli.StegaError, match="did not read back"):
        embed_payload(Image.new("RGBA", (128, 128)), "hello")
    assert list(Path().iterdir()) == [Path("cover.png")]


@pytest.mark.parametrize(
    ("name", "get_key", "payload"),
    [
        ("v1.jpeg-level.jpg", lambda: Key.load(GOLDEN_DIRECTORY / "v1.key"), Bits("0010110")),
        ("v1.none-level.png", lambda: Key.from_passphrase("golden"), "golden é " * 40),
        ("v2.jpeg-level.jpg", lambda: Key.load(GOLDEN_DIRECTORY / "v1.key"), bytes(range(100, 200))),
        ("v1.public.png", lambda: None, b"\x00\xff"),
    ],
    ids=["jpeg-v1", "none-v1", "jpeg-v2", "public"],
)
def test_golden_files_decode(name, get_key, payload):
    assert stegacli.image_reveal(GOLDEN_DIRECTORY / name, key=get_key()).payload == payload


def test_trained_autoencoders_can_embed():
    Path("images").mkdir()
    for name in ("astronaut.png", "coffee.png"):
        load_sample_image(name, (128, 128)).save(f"images/{name}")
    cover = load_sample_image("chelsea.png", (128, 128))

    assert stegacli.train_autoencoder("images", settings=stegacli.Settings(epochs=100)).psnr > 26
    assert embed_payload(cover, "hi", autoencoder="autoencoder.safetensors").psnr > 36
    assert reveal_payload("out.png") == "hi"

    stegacli.train_autoencoder(
        "images", "joint.safetensors", joint=True, settings=stegacli.Settings(epochs=5)
    )
    assert Path("joint.safetensors").read_bytes() != RECONSTRUCTION_MODEL_PATH.read_bytes()
    assert embed_payload(cover, "hi", autoencoder="joint.safetensors").psnr > 38


@pytest.mark.parametrize("class_name", ["AutoencoderKL", "VQModel"])
def test_diffusers_autoencoder_can_embed(class_name):
    import diffusers

    torch.manual_seed(0)
    model_class = getattr(diffusers, class_name)
    model = model_class(block_out_channels=(8,), norm_num_groups=2, mid_block_add_attention=False)
    model.save_pretrained("vae")
    embed_payload(load_sample_image("chelsea.png", (96, 96)), "hi", autoencoder="vae")
    assert reveal_payload("out.png") == "hi"


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="no GPU")
def test_gpu_embedding_matches_cpu_psnr():
    cover = load_sample_image("chelsea.png", (256, 256))
    cpu_psnr_db = embed_payload(cover, generate_bytes(32), device="cpu").psnr
    assert embed_payload(cover, generate_bytes(32)).psnr == pytest.approx(cpu_psnr_db, abs=1)
