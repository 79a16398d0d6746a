"""Hidden images with the preset fast, through the public API and the CLI."""

import json
import random
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import structural_similarity
from support import (
    compute_psnr,
    decode_frames,
    load_sample_image,
    make_panning_frames,
    make_video,
    measure_rendered_psnr,
    read_pixels,
    read_safetensors,
)

import stegacli
from stegacli import InputError, NothingFoundError, Settings

FAST_SETTINGS = Settings(epochs=4, device="cpu")
# The indices of two images in the decoder of the `job` fixture.
CAT_IMAGE_INDEX = 1
LOGO_IMAGE_INDEX = 2


@pytest.fixture(scope="module")
def small_video(job, tmp_path_factory):
    """A crop of the job's video, which is much faster to fit."""
    frames = [np.ascontiguousarray(frame[32:96, 48:112]) for frame in decode_frames(job.video)]
    return make_video(tmp_path_factory.mktemp("small_video") / "video.mkv", frames)


def read_file_structure(path):
    """Return the header of a safetensors file, and the shape and dtype of each tensor."""
    header, tensors = read_safetensors(path)
    return header, {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def list_carrier_frames(decoder_path, image_index):
    """Return the frame index of each tile of an image."""
    _, tensors = read_safetensors(decoder_path)
    return [frame_index for index, frame_index, *_ in tensors["0.tiles.places"] if index == image_index]


def test_reveal_restores_names_sizes_and_alpha(job):
    result = stegacli.reveal(job.model)
    assert result.pictures == list(job.originals)
    assert result.missing == []
    psnrs_db = [
        compute_psnr(read_pixels(Path("revealed", name)), original)
        for name, original in job.originals.items()
    ]
    assert min(psnrs_db) > 36
    assert job.result.hidden_psnr == pytest.approx(np.mean(psnrs_db), abs=0.05)
    revealed_alpha = read_pixels("revealed/logo.png")[..., 3]
    assert (revealed_alpha == job.originals["logo.png"][..., 3]).mean() > 0.9


def test_reported_video_psnr_matches_rendering(job):
    assert job.result.video_psnr == pytest.approx(measure_rendered_psnr(job.model, job.video), abs=0.01)
    assert job.result.video_psnr > 40


def test_payload_of_two_percent_of_each_frame_costs_under_a_tenth_db(job):
    scene = load_sample_image("chelsea.png", (451, 300))
    for index in range(12):
        scene.crop((30 * index, 100, 30 * index + 23, 123)).save(f"{index}.png")
    result = stegacli.embed(job.clean, sorted(Path().iterdir()), settings=FAST_SETTINGS)
    assert result.hidden_psnr > 42
    clean_psnr_db = measure_rendered_psnr(job.clean, job.video)
    stego_psnr_db = measure_rendered_psnr("model.safetensors", job.video)
    assert clean_psnr_db - stego_psnr_db < 0.1


def test_decoder_file_is_small_and_owner_only(job):
    assert job.decoder.stat().st_size < 300_000
    assert stat.S_IMODE(job.decoder.stat().st_mode) == 0o600


def test_stego_model_has_structure_of_clean_model_with_detail_layer(job):
    detail_depth = stegacli.info(job.model).detail_depth
    fit_result = stegacli.fit(job.video, settings=FAST_SETTINGS, detail_depth=detail_depth)
    expected_structure = read_file_structure(fit_result.model)
    assert read_file_structure(job.model) == expected_structure
    assert read_file_structure(job.clean) != expected_structure
    assert b"astronaut" not in job.model.read_bytes()


@pytest.mark.parametrize("carrier_name", ["clean", "video"])
def test_reveal_finds_nothing_in_clean_model_or_source(job, cli, carrier_name):
    result = cli("reveal", getattr(job, carrier_name), "--decoder", job.decoder)
    assert result.code == 1
    assert result.out == ""
    assert "nothing found" in result.err
    assert list(Path().iterdir()) == []


def test_decoder_of_different_model_with_same_seed_finds_nothing(job, cli):
    for model_path in ("a.safetensors", "b.safetensors"):
        stegacli.embed(job.clean, job.images, model_path, settings=FAST_SETTINGS)
    result = cli("reveal", "a.safetensors", "--decoder", "b.decoder.safetensors")
    assert result.code == 1
    assert result.out == ""
    assert "nothing found" in result.err
    assert not Path("revealed").exists()
    assert cli("verify", "a.safetensors", "--decoder", "b.decoder.safetensors").code == 1
    assert cli("verify", "a.safetensors").code == 0


@pytest.mark.usefixtures("fast_key_derivation")
def test_passphrase_encrypts_decoder(job, cli, monkeypatch):
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "six long and quite random words")
    assert cli("embed", job.clean, "--hide", job.images, "--epochs", 1).code == 0
    assert b"astronaut" not in Path("model.decoder.safetensors").read_bytes()
    assert cli("verify", "model.safetensors").code == 0
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "other words")
    assert cli("reveal", "model.safetensors").code == 1
    monkeypatch.delenv("STEGACLI_PASSPHRASE")
    assert "encrypted with a passphrase" in cli("reveal", "model.safetensors").err
    assert stegacli.info("model.decoder.safetensors").kind == "locked decoder"
    assert not Path("revealed").exists()


def test_lossless_rendering_reveals_same_images_as_model(job):
    stegacli.render(job.model, "out.mkv")
    stegacli.reveal("out.mkv", "from video", decoder=job.decoder)
    stegacli.reveal(job.model, "from model")
    for name in job.originals:
        assert Path("from video", name).read_bytes() == Path("from model", name).read_bytes()


def test_lossy_rendering_reports_cause_and_refers_to_model(job):
    stegacli.render(job.model, "out.mp4")
    with pytest.raises(NothingFoundError, match="lossy") as error_info:
        stegacli.reveal("out.mp4", decoder=job.decoder)
    assert "still in the model" in error_info.value.hint


def test_reveal_accepts_shuffled_frames_and_lists_missing_images(job, cli):
    stegacli.render(job.model, "frames")
    rendered_paths = sorted(Path("frames").iterdir())
    file_numbers = random.Random(0).sample(range(100), len(rendered_paths))
    frame_paths = [
        path.rename(f"frames/{number}.png") for path, number in zip(rendered_paths, file_numbers, strict=True)
    ]
    assert stegacli.reveal("frames", "all", decoder=job.decoder).missing == []

    cat_frame_indices = list_carrier_frames(job.decoder, CAT_IMAGE_INDEX)
    assert len(set(cat_frame_indices)) > 1
    frame_paths[cat_frame_indices[0]].write_bytes(b"")
    result = cli("reveal", "frames", "--decoder", job.decoder)
    assert result.code == 0
    assert "Missing, as frames are absent, left out or damaged: cat [bold]é.png" in result.err
    assert not Path("revealed/cat [bold]é.png").exists()
    verification = stegacli.verify("frames", decoder=job.decoder)
    assert verification.verified is False
    assert verification.paired is True
    assert verification.missing == ["cat [bold]é.png"]

    logo_frame_path = frame_paths[list_carrier_frames(job.decoder, LOGO_IMAGE_INDEX)[0]]
    assert "logo.png" in stegacli.reveal(logo_frame_path, "single", decoder=job.decoder).pictures


def test_partly_overwritten_frames_reveal_nothing(job):
    stegacli.render(job.model, "frames")
    for path in Path("frames").iterdir():
        frame = read_pixels(path)
        frame[:100] = 30
        Image.fromarray(frame).save(path)
    with pytest.raises(NothingFoundError):
        stegacli.reveal("frames", decoder=job.decoder)


def test_truncated_rendering_reveals_remaining_images(job):
    stegacli.render(job.model, "out.mkv")
    data = Path("out.mkv").read_bytes()
    Path("out.mkv").write_bytes(data[: len(data) // 2])
    result = stegacli.reveal("out.mkv", decoder=job.decoder)
    assert result.pictures
    assert result.missing


def test_verify_measures_each_image_and_writes_sheet(job):
    result = stegacli.verify(job.model, against=job.images, source=job.video, sheet="sheet.png")
    assert result.verified is True
    assert result.paired is True
    assert len(result.pictures) == 4

    stegacli.reveal(job.model)
    revealed = read_pixels("revealed/astronaut.png")
    original = job.originals["astronaut.png"]
    expected_ssim = structural_similarity(
        revealed, original, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert result.pictures[0].psnr == pytest.approx(compute_psnr(revealed, original), abs=0.01)
    assert result.pictures[0].ssim == pytest.approx(expected_ssim, abs=1e-4)
    assert read_pixels("sheet.png").shape[1] > 3 * 290 + 2 * 240


@pytest.mark.parametrize(
    ("name", "expected_reason"), [("astronaut.png", "unlike"), ("other.png", "never hidden")]
)
def test_verify_fails_against_different_image(job, name, expected_reason):
    load_sample_image("coffee.png", (32, 30)).save(name)
    result = stegacli.verify(job.model, against=name)
    assert result.verified is False
    assert result.paired is True
    assert expected_reason in result.reason


def test_embed_in_fitted_model_estimates_video_psnr(job):
    original_model_bytes = job.clean.read_bytes()
    result = stegacli.embed(job.clean, job.images, settings=FAST_SETTINGS)
    assert result.video_psnr_estimated
    assert result.video_psnr == pytest.approx(measure_rendered_psnr("model.safetensors", job.video), abs=0.03)
    assert result.clean_psnr == pytest.approx(measure_rendered_psnr(job.clean, job.video), abs=0.01)
    assert job.clean.read_bytes() == original_model_bytes


@pytest.mark.parametrize("has_source", [False, True])
def test_second_embedding_preserves_first_for_first_decoder_only(job, has_source):
    load_sample_image("rocket.jpg", (40, 30)).save("rocket.png")
    source = job.video if has_source else None
    assert stegacli.embed(job.model, "rocket.png", source=source, settings=FAST_SETTINGS).hidden_psnr > 38
    verification = stegacli.verify("model.safetensors", decoder=job.decoder, against=job.images)
    # The first images are rounded twice, the second time in a deeper layer.
    assert verification.hidden_psnr > job.result.hidden_psnr - 4.5
    assert stegacli.reveal("model.safetensors").pictures == ["rocket.png"]
    assert stegacli.info("model.decoder.safetensors").pictures == ["rocket.png"]


def test_embed_rejects_unrelated_source_video(job):
    unrelated_video = make_video("other.mkv", make_panning_frames(176, 144, 12))
    with pytest.raises(InputError, match="not the video"):
        stegacli.embed(job.clean, job.images, source=unrelated_video)


def test_detail_layer_improves_psnr_of_clean_model(small_video):
    plain_result = stegacli.fit(small_video, "plain.safetensors", settings=FAST_SETTINGS)
    detail_result = stegacli.fit(small_video, settings=FAST_SETTINGS, detail_depth=6)
    assert detail_result.video_psnr > plain_result.video_psnr + 0.2
    assert stegacli.info("model.safetensors").detail_depth == 6


@pytest.mark.parametrize(("width", "height", "frame_count"), [(37, 91, 5), (130, 50, 1), (16, 32, 9)])
def test_embed_supports_any_frame_size_and_count(width, height, frame_count):
    video = make_video("video.mkv", make_panning_frames(width, height, frame_count))
    load_sample_image("chelsea.png", (19, 13)).save("cat.png")
    result = stegacli.embed(video, "cat.png", settings=Settings(epochs=150 // frame_count))
    assert result.hidden_psnr > 36
    assert measure_rendered_psnr("model.safetensors", video) > 26
    stegacli.render("model.safetensors", "out.mp4")
    assert [frame.shape for frame in decode_frames("out.mp4")] == [(height, width, 3)] * frame_count


@pytest.mark.parametrize("level", [0, 255])
def test_black_or_white_video_carries_uniform_and_natural_images(level):
    video = make_video("video.mkv", [np.full((96, 128, 3), level, np.uint8)] * 4)
    load_sample_image("chelsea.png", (24, 16)).save("cat.png")
    Image.new("RGB", (20, 20), (128, 128, 128)).save("flat.png")
    result = stegacli.embed(video, ["cat.png", "flat.png"], settings=Settings(epochs=30))
    assert result.worst_psnr > 36


def test_large_image_is_downscaled_and_reported(job, cli):
    load_sample_image("astronaut.png", (4000, 3000)).save("phone.jpg")
    result = cli("embed", job.clean, "--hide", "phone.jpg", "--epochs", 2, "--json")
    assert result.code == 0
    assert "phone.jpg from 4000×3000 to " in result.err
    verification = stegacli.verify("model.safetensors", against="phone.jpg")
    stegacli.reveal("model.safetensors")
    with Image.open("phone.jpg") as original, Image.open("revealed/phone.png") as revealed:
        assert compute_psnr(original.resize(revealed.size, Image.Resampling.LANCZOS), revealed) > 33
        expected_psnr_db = compute_psnr(original, revealed.resize(original.size, Image.Resampling.LANCZOS))
    assert verification.pictures[0].shrunk
    assert verification.hidden_psnr == pytest.approx(expected_psnr_db, abs=0.01)
    assert json.loads(result.out)["hidden_psnr"] == pytest.approx(expected_psnr_db, abs=0.01)


def test_verify_fails_for_image_degraded_by_downscaling(job):
    binary_noise = np.random.default_rng(0).integers(96, 160, (900, 1200), np.uint8) // 32 * 60
    Image.fromarray(binary_noise).save("fine.png")
    stegacli.embed(job.clean, "fine.png", settings=Settings(epochs=1))
    result = stegacli.verify("model.safetensors", against="fine.png")
    assert result.hidden_psnr < 22
    assert result.pictures[0].matches is False
    assert not result.verified
    assert "smaller than the original" in result.reason


def test_seed_determines_fit_and_preserves_global_rng_state(small_video):
    initial_rng_state = torch.get_rng_state()
    for name, seed in (("first", 1), ("same_seed", 1), ("different_seed", 2)):
        stegacli.fit(small_video, name, settings=Settings(epochs=1, seed=seed, device="cpu"))
    assert Path("same_seed").read_bytes() == Path("first").read_bytes()
    assert Path("different_seed").read_bytes() != Path("first").read_bytes()
    assert torch.equal(initial_rng_state, torch.get_rng_state())


def test_failed_read_back_writes_no_files(job, monkeypatch):
    def solve_to_zeros(base_frame, target_projections, *_):
        return torch.zeros_like(target_projections)

    monkeypatch.setattr("stegacli.nerv.detail.solve_detail_values", solve_to_zeros)
    with pytest.raises(stegacli.StegaError, match="did not read back from the model"):
        stegacli.embed(job.clean, job.images, settings=FAST_SETTINGS)
    assert list(Path().iterdir()) == []


def test_training_succeeds_without_bfloat16(job, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    result = stegacli.embed(job.video, job.images, settings=Settings(epochs=10, device="cpu"))
    assert result.video_psnr > 27
    assert result.hidden_psnr > 40


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="no GPU")
def test_extraction_agrees_between_gpu_and_cpu(job):
    gpu_embedding = stegacli.embed(job.video, job.images, settings=Settings(epochs=30))
    cpu_verification = stegacli.verify("model.safetensors", against=job.images, device="cpu")
    assert cpu_verification.hidden_psnr == pytest.approx(gpu_embedding.hidden_psnr, abs=0.1)
    gpu_verification = stegacli.verify(job.model, against=job.images)
    assert gpu_verification.hidden_psnr == pytest.approx(job.result.hidden_psnr, abs=0.1)
