"""The results of verify and reveal, and how a new embedding treats an existing one."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import (
    GOLDEN_DIRECTORY,
    NoteRecorder,
    assert_input_error,
    decode_frames,
    load_sample_image,
    make_panning_frames,
    make_video,
    measure_rendered_psnr,
    write_modified_copy,
)

import stegacli
from stegacli import InputError, Key, Settings

KEY = Key(bytes(range(32)))
OTHER_KEY = Key(bytes(range(1, 33)))
QUICK_SETTINGS = Settings(epochs=2)
PASSPHRASE = "some words"


def render_text_image(text, color="black"):
    image = Image.new("RGB", (200, 80), "white")
    ImageDraw.Draw(image).text((10, 30), text, color, font_size=12)
    return image


def parse_findings(cli_result):
    findings = json.loads(cli_result.out)["findings"]
    return [(finding["kind"], finding["secret"], finding["trusted"]) for finding in findings]


@pytest.fixture
def embed_attachment(job):
    """Return a function that attaches a.txt to the clean model, with further options for `embed`."""
    Path("a.txt").write_text("words")
    return partial(stegacli.embed, job.clean, attach="a.txt")


@pytest.mark.parametrize("decoder_version", [1, 2])
def test_verify_accepts_the_original_and_rejects_one_changed_digit(job, decoder_version):
    def downgrade_to_version_1(header, _):
        header.update(version=1)
        header["parts"][0]["pictures"][0].pop("digests")

    def verify_against(image):
        image.save("note.png")
        return stegacli.verify("model.safetensors", against="note.png").verified

    original = render_text_image("Pay Alice 100 EUR")
    original.save("note.png")
    decoder_path = stegacli.embed(job.clean, "note.png", settings=QUICK_SETTINGS).decoder
    if decoder_version == 1:
        write_modified_copy(decoder_path, decoder_path, downgrade_to_version_1)
    assert verify_against(original)
    assert verify_against(original.convert("L"))
    for text in ("Pay Alice 108 EUR", "Pay Bob 99999 USD", "Pay Alice 1.00 EUR", ""):
        assert not verify_against(render_text_image(text))
    assert not verify_against(render_text_image("Pay Alice 100 EUR", "red"))


def test_version_2_decoder_detects_a_one_pixel_change():
    model_path = GOLDEN_DIRECTORY / "v2.pair.safetensors"
    image = Image.open(GOLDEN_DIRECTORY / "v1.rings.png")
    image.save("v1.rings.png", compress_level=0)
    assert stegacli.verify(carrier=model_path, against="v1.rings.png").verified
    image.putpixel((0, 0), tuple(level ^ 1 for level in image.getpixel((0, 0))))
    image.save("v1.rings.png")
    assert "unlike the original" in stegacli.verify(carrier=model_path, against="v1.rings.png").reason


def test_verify_with_explicit_key_requires_a_payload_under_that_key(job, cli):
    KEY.save("mine.key")
    unsigned_result = cli("verify", job.model, "--key", "mine.key", "--json")
    assert unsigned_result.code == 1
    assert parse_findings(unsigned_result) == [("pictures", "decoder", False)]
    assert cli("verify", job.model, "--key", "mine.key", "--decoder", job.decoder).code == 1
    assert parse_findings(cli("verify", job.model, "--json")) == [("pictures", "decoder", True)]

    cli("embed", job.model, "--sign", "mine", "--key", "mine.key")
    signed_result = cli("verify", "model.safetensors", "--key", "mine.key", "--json")
    assert signed_result.code == 0
    assert parse_findings(signed_result) == [("signature", "key", True), ("pictures", "decoder", False)]


def test_public_payload_is_verified_only_with_the_public_flag(embed_attachment, cli):
    embed_attachment(key=Key.public())
    KEY.save("mine.key")
    for options in ([], ["--decoder", "model.decoder.safetensors"], ["--key", "mine.key"]):
        result = cli("verify", "model.safetensors", *options, "--json")
        assert result.code == 1
        assert parse_findings(result) == [("attachments", "public", False)]
    assert cli("verify", "model.safetensors", "--public").code == 0


def test_lost_attachments_fail_verification_with_explicit_or_discovered_decoder(embed_attachment):
    def clear_low_bits(_, tensors):
        for name, tensor in tensors.items():
            if "network" in name:
                tensor.view(np.uint16)[:] &= 0xFFF8

    embed_result = embed_attachment(sign="mine", key=KEY)
    write_modified_copy(embed_result.model, embed_result.model, clear_low_bits)
    for decoder_path in (None, embed_result.decoder):
        result = stegacli.verify(embed_result.model, key=KEY, decoder=decoder_path)
        assert result.verified is False
        assert result.signature == "mine"
        assert "lacks the attachments" in result.reason


def test_verify_and_reveal_read_an_image_payload(cli):
    load_sample_image("coffee.png", (128, 128)).save("a.png")
    cli("image-embed", "a.png", "--text", "mine")
    cli("image-embed", "a.png", "--text", "all", "--public", "-o", "public.png")
    assert "Payload: mine" in cli("verify", "a.stego.png").out
    assert parse_findings(cli("verify", "a.stego.png", "--json")) == [("payload", "personal key", True)]
    assert cli("verify", "public.png").code == 1
    assert cli("verify", "public.png", "--public").code == 0
    assert cli("reveal", "a.stego.png").code == 0
    assert Path("revealed/a.stego.txt").read_text() == "mine"


def test_reveal_commands_suggest_verify_for_a_signed_file(cli):
    source = make_video("in.mkv", make_panning_frames(192, 128, 3))
    signed_path = stegacli.sign(source, "mine", "out.mkv").output
    Image.fromarray(decode_frames(signed_path)[0]).save("still.png")
    for arguments in (("image-reveal", "still.png"), ("reveal", signed_path), ("image-reveal", signed_path)):
        result = cli(*arguments)
        assert result.code != 0
        assert "verify" in result.err
        assert "nothing found" not in result.err


@pytest.mark.usefixtures("fast_key_derivation")
def test_rendering_uses_the_models_decoder_and_locked_decoder_does_not_block_signature(job, cli):
    stegacli.embed(job.model, sign="mine", key=Key.personal(), passphrase=PASSPHRASE)
    stegacli.render("model.safetensors")
    assert stegacli.reveal("model.mkv", passphrase=PASSPHRASE).missing == []
    for carrier in ("model.safetensors", "model.mkv"):
        result = cli("verify", carrier)
        assert result.code == 0
        assert "Signed: mine" in result.out
        assert "is encrypted with a passphrase" in result.err
    assert cli("verify", "model.safetensors", "--against", job.images).code == 2


def test_replacing_a_signature_requires_discard(cli):
    source = make_video("in.mkv", make_panning_frames(320, 180, 10))
    stegacli.sign(source, "Alice", "a.mkv")
    make_video("late.mkv", make_panning_frames(320, 180, 30) + decode_frames("a.mkv"))
    OTHER_KEY.save("other.key")
    for arguments in (["a.mkv"], ["late.mkv"], ["a.mkv", "--key", "other.key"]):
        assert_input_error(cli, ["sign", *arguments, "--text", "Bob"], 'is signed "Alice" already')
    assert_input_error(cli, ["embed", "a.mkv", "--sign", "Bob"], 'lose its signature "Alice"')
    assert 'Signed over "Alice"' in cli("sign", "late.mkv", "--text", "Bob", "--discard").err
    assert [span.text for span in stegacli.verify("late.signed.mp4").spans] == ["Bob"]
    assert cli("sign", "a.mkv", "--text", "Alice").code == 0


def test_replacing_a_signature_under_an_unknown_key_requires_discard():
    signed_path = GOLDEN_DIRECTORY / "v1.signed.safetensors"
    with pytest.raises(InputError, match="signature, which is encrypted with another key"):
        stegacli.embed(signed_path, sign="mine", key=OTHER_KEY)
    stegacli.embed(signed_path, sign="mine", key=OTHER_KEY, discard=True)
    assert stegacli.verify("model.safetensors", key=OTHER_KEY).signature == "mine"


@pytest.mark.usefixtures("fast_key_derivation")
@pytest.mark.parametrize("create_old_key", [Key.public, Key.personal, Key.new])
def test_passphrase_reencrypts_existing_attachments(embed_attachment, create_old_key):
    old_key = create_old_key()
    embed_attachment(key=old_key, output="old.safetensors")
    stegacli.embed("old.safetensors", sign="mine", passphrase=PASSPHRASE).decoder.unlink()
    assert stegacli.verify("model.safetensors", key=old_key).attachments == []
    assert stegacli.reveal("model.safetensors", passphrase=PASSPHRASE).attachments == ["a.txt"]


def test_embed_reads_an_explicit_decoder_and_never_overwrites_it(job, cli):
    Path("safe").mkdir()
    shutil.copy(job.model, "m.safetensors")
    shutil.copy(job.decoder, "safe/m.dec")
    load_sample_image("rocket.jpg", (30, 20)).save("b.png")
    options = ["--decoder", "safe/m.dec", "--hide", "b.png", "--epochs", 1, "--force"]
    assert cli("embed", "m.safetensors", *options).code == 0
    assert Path("safe/m.dec").read_bytes() == job.decoder.read_bytes()
    assert stegacli.reveal("model.safetensors").pictures == ["b.png"]
    assert stegacli.verify("model.safetensors", decoder="safe/m.dec", against=job.images).verified


def test_failed_read_back_keeps_the_fit_for_the_next_run(job, monkeypatch):
    notes = NoteRecorder()
    with monkeypatch.context() as patch, pytest.raises(stegacli.ReadBackError):
        patch.setattr("stegacli.nerv.detail.solve_detail_values", lambda base, target, *_: 0 * target)
        stegacli.embed(job.video, job.images, settings=QUICK_SETTINGS, progress=notes)
    assert "The fit is kept" in notes[-1]
    monkeypatch.setattr(
        "stegacli.nerv.fitting.grid_fitter.GridFitter.finalize_network",
        lambda _: pytest.fail("the video was fitted again"),
    )
    assert stegacli.embed(job.video, job.images, settings=QUICK_SETTINGS).hidden_psnr > 36


def test_one_epoch_gives_a_usable_model(job):
    """The fixture's clean model is fitted for one epoch."""
    assert measure_rendered_psnr(job.clean, job.video) > 26


def test_insufficient_time_is_rejected_with_a_suggested_time(job, cli, monkeypatch):
    monkeypatch.setattr("stegacli.nerv.fitting.time_budget.ThroughputEstimate.seconds_per_step", 3)
    expected_message = "--time 10s is too short for a watchable video hint: Give --time"
    assert_input_error(cli, ["fit", job.video, "--time", "10s"], expected_message)


def test_low_quality_fit_is_not_written(cli):
    noise_frames = np.random.default_rng(0).integers(256, size=(9, 64, 64, 3), dtype=np.uint8)
    make_video("noise.mkv", list(noise_frames))
    result = cli("fit", "noise.mkv", "--time", "0.5s", "--size", "30k")
    assert result.code == 2
    assert "too poor to watch" in result.err
    assert not Path("model.safetensors").exists()
