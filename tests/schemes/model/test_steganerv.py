"""Hidden images with the preset paper, and its network, loss, mask, U-Net and attention module."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity
from support import (
    GOLDEN_DIRECTORY,
    compute_psnr,
    load_sample_image,
    make_panning_frames,
    make_video,
    measure_rendered_psnr,
    read_pixels,
    write_modified_copy,
)

import stegacli
from stegacli import InputError, NothingFoundError, PaperOptions, Plan, Progress, Settings
from stegacli.cli.terminal import TerminalReporter
from stegacli.nerv.nerv import Nerv, choose_nerv_shape
from stegacli.progress import EmbeddingLoad
from stegacli.schemes.model.steganerv.attention import (
    DEFAULT_ATTENTION_PATH,
    TextureAttention,
    compute_attention_loss,
    load_attention,
)
from stegacli.schemes.model.steganerv.mask import compute_masks, register_mask_hooks
from stegacli.schemes.model.steganerv.objectives import compute_l1_ssim_loss, convert_to_batch
from stegacli.schemes.model.steganerv.unet import SteganervUnet, UnetShape
from stegacli.training.loop import TrainingBudget, create_network_optimizers, run_training


@pytest.fixture(scope="module")
def paper_job(tmp_path_factory):
    """A clean NeRV of three frames, and a copy of it with one hidden image in each frame."""
    directory = tmp_path_factory.mktemp("paper")
    video = make_video(directory / "video.mkv", make_panning_frames(48, 36, 9)[::4])
    image_directory = directory / "images"
    image_directory.mkdir()
    for name in ("astronaut.png", "chelsea.png", "ihc.png"):
        load_sample_image(name, (16, 12)).save(image_directory / name)
    clean_model = directory / "clean.safetensors"
    stegacli.fit(video, clean_model, settings=Settings(size=60_000, epochs=200, preset="paper"))
    stego_model = directory / "model.safetensors"
    settings = Settings(epochs=250, paper=PaperOptions(widths=(48, 48)))
    result = stegacli.embed(clean_model, image_directory, stego_model, source=video, settings=settings)
    return SimpleNamespace(
        video=video,
        image_directory=image_directory,
        clean_model=clean_model,
        stego_model=stego_model,
        result=result,
    )


def load_sample_batch(name, size):
    return convert_to_batch(torch.tensor(np.array(load_sample_image(name, size))))


def flatten_parameters(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


@pytest.mark.parametrize(
    ("size", "expected_count", "relative_tolerance"),
    [("S", 3_201_905, 0), ("M", 6.3e6, 0.01), ("L", 12.5e6, 0.01)],
)
def test_nerv_has_published_parameter_count(size, expected_count, relative_tolerance):
    network = Nerv(choose_nerv_shape((1280, 720), 132, size))
    parameter_count = sum(weight.numel() for weight in network.parameters())
    assert parameter_count == pytest.approx(expected_count, rel=relative_tolerance)


def test_model_and_rendering_yield_same_images(paper_job):
    embedding = paper_job.result
    stegacli.render(paper_job.stego_model, "out.mkv")
    verification = stegacli.verify("out.mkv", decoder=embedding.decoder, against=paper_job.image_directory)
    assert verification.verified
    assert verification.hidden_psnr == pytest.approx(embedding.hidden_psnr, abs=0.01)
    assert verification.hidden_psnr > 28
    rendered_psnr_db = measure_rendered_psnr(paper_job.stego_model, paper_job.video)
    assert embedding.video_psnr == pytest.approx(rendered_psnr_db, abs=0.01)
    assert stegacli.info(paper_job.stego_model).frames == 3


def test_decoder_extracts_nothing_from_unpaired_frames(paper_job):
    assert paper_job.result.unpaired_psnr < 17
    for carrier in (paper_job.clean_model, paper_job.video):
        with pytest.raises(NothingFoundError):
            stegacli.reveal(carrier, decoder=paper_job.result.decoder)


def test_decoder_that_memorized_images_fails_and_reports_metrics(paper_job, monkeypatch, cli):
    def decode_memorized_image(extractor, frame, frame_index):
        return read_pixels(paper_job.image_directory / extractor.part.pictures[frame_index].name)

    monkeypatch.setattr(
        "stegacli.schemes.model.steganerv.extractor.SteganervExtractor.decode_image", decode_memorized_image
    )
    arguments = ["embed", paper_job.clean_model, "--hide", paper_job.image_directory]
    arguments += ["--source", paper_job.video, "--epochs", 1]
    text_result = cli(*arguments)
    assert text_result.code == 2
    assert "the decoder reaches 100.0 dB" in text_result.out
    assert "The video is at" in text_result.out

    json_result = json.loads(cli(*arguments, "--json").out)
    assert json_result["model"] is None
    assert json_result["unpaired_psnr"] == 100
    assert json_result["video_psnr"] > 10

    with pytest.raises(stegacli.ReadBackError, match="from frames that hide nothing"):
        stegacli.embed(
            paper_job.clean_model,
            paper_job.image_directory,
            source=paper_job.video,
            settings=Settings(epochs=1),
        )
    assert not Path("model.safetensors").exists()


def test_precision_change_is_rejected_if_it_would_lose_images(paper_job):
    with pytest.raises(InputError, match="would lose its hidden images"):
        stegacli.embed(paper_job.stego_model, precision="int8")


def test_loss_matches_published_formula():
    first_image = np.array(load_sample_image("astronaut.png", (40, 30)))
    second_image = np.array(load_sample_image("chelsea.png", (40, 30)))
    ssim = structural_similarity(
        first_image, second_image, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    expected_loss = 0.7 * np.abs(first_image / 255 - second_image / 255).mean() + 0.3 * (1 - ssim)
    step = compute_l1_ssim_loss(
        convert_to_batch(torch.tensor(first_image)), convert_to_batch(torch.tensor(second_image))
    )
    assert step.loss.item() == pytest.approx(expected_loss, abs=1e-4)


@pytest.mark.parametrize("rising_alpha", [False, True])
def test_mask_matches_formula_without_overflow(rising_alpha):
    stages = [[torch.tensor([1e-7, -2e-7]), torch.tensor([0.5])] for _ in range(7)]
    masks = compute_masks(stages, PaperOptions(rising_alpha=rising_alpha))
    for stage_number, stage in enumerate(stages, 1):
        alpha = 3 * stage_number / 7 if rising_alpha else 3
        powers = np.array([1e-7, 2e-7, 0.5]) ** -alpha
        stage_mask = np.concatenate([masks[weight] for weight in stage])
        assert stage_mask == pytest.approx(powers / powers.sum(), rel=1e-3)


def test_mask_restricts_updates_to_small_weights():
    torch.manual_seed(0)
    initial_network = Nerv(choose_nerv_shape((48, 36), 3, 60_000))
    initial_weights = flatten_parameters(initial_network)
    is_updated = {}
    for mask_mode in ("none", "gradient", "update"):
        network = copy.deepcopy(initial_network)
        optimizer = torch.optim.Adam(network.parameters(), 1e-2)
        register_mask_hooks(optimizer, network.stage_parameters, PaperOptions(mask=mask_mode))
        network(1).sum().backward()
        optimizer.step()
        is_updated[mask_mode] = (flatten_parameters(network) - initial_weights).abs() > 1e-3
    assert is_updated["none"].sum() > 5 * is_updated["gradient"].sum()
    assert is_updated["gradient"].sum() > is_updated["update"].sum()
    assert is_updated["update"].sum() > 0
    assert initial_weights[is_updated["gradient"]].abs().median() < 0.2 * initial_weights.abs().median()


@pytest.mark.parametrize("image_size", [(1, 1), (16, 16), (9, 80)])
def test_unet_learns_images_of_any_size(image_size):
    torch.manual_seed(0)
    unet = SteganervUnet(UnetShape(widths=(32, 32), planes=3, attention=False))
    inputs = unet.preprocess_frames(torch.rand(2, 3, 54, 66))
    optimizers = create_network_optimizers(unet.parameters(), 5e-3)
    targets = torch.cat([load_sample_batch(name, image_size) for name in ("coffee.png", "rocket.jpg")])

    def compute_step(_):
        return compute_l1_ssim_loss(unet(inputs, image_size), targets)

    run_training(compute_step, range(80), optimizers, TrainingBudget(80), Progress(), "")
    # The mean of the targets has the lowest error of any output that ignores the input.
    baseline_error = (targets - targets.mean(0)).square().mean()
    assert (unet(inputs, image_size) - targets).square().mean() < baseline_error / 4


def test_trained_and_default_attention_modules_reduce_loss(paper_job):
    result = stegacli.train_attention(paper_job.video, settings=Settings(epochs=20))
    assert result.loss < result.first_loss / 4
    frame = load_sample_batch("coffee.png", (96, 64))
    untrained_loss = compute_attention_loss(frame, TextureAttention()(frame))
    for path in (DEFAULT_ATTENTION_PATH, Path("attention.safetensors")):
        attention = load_attention(path)
        assert compute_attention_loss(frame, attention(frame)) < untrained_loss / 4


def test_attention_option_rejects_model_file(paper_job, cli):
    arguments = [
        "embed",
        paper_job.clean_model,
        "--source",
        paper_job.video,
        "--hide",
        paper_job.image_directory,
    ]
    result = cli(*arguments, "--attention", GOLDEN_DIRECTORY / "v1.safetensors")
    assert "its kind is model, not attention" in result.err


def test_plan_of_several_days_suggests_time_limit(capsys):
    TerminalReporter().plan(Plan(132, (1280, 720), 3_201_905, "cpu", 2 * 86_400, EmbeddingLoad()))
    stderr = capsys.readouterr().err
    assert "2.0 days" in stderr
    assert "--time" in stderr


def test_version_1_model_reveals_golden_image():
    stegacli.reveal(GOLDEN_DIRECTORY / "v1.paper.safetensors")
    expected_image = read_pixels(GOLDEN_DIRECTORY / "v1.paper.png")
    assert compute_psnr(read_pixels("revealed/v1.wash.png"), expected_image) > 35


def test_original_nerv_rejects_motion_tensor():
    def add_motion_tensor(header, tensors):
        tensors["frames.motion"] = np.zeros((header["network"]["frames"], 3), np.int32)

    model_path = write_modified_copy(
        GOLDEN_DIRECTORY / "v1.paper.safetensors", "odd.safetensors", add_motion_tensor
    )
    with pytest.raises(InputError, match=r"frames\.motion is missing or unknown"):
        stegacli.info(model_path)
