import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN_DIRECTORY, assert_input_error, compute_psnr, load_sample_image, read_pixels

import stegacli
from stegacli import Bits, InputError, Progress, ResNetShape, Settings
from stegacli.benchmark.context import SAMPLE_IMAGE_NAMES
from stegacli.coding.payload_format import unpack_payload
from stegacli.perceptual.autoencoder import load_autoencoder
from stegacli.schemes.image.learned import framing
from stegacli.schemes.image.learned.full_size_training import find_min_gain
from stegacli.schemes.image.learned.retriever import Retriever
from stegacli.schemes.image.learned.tile_training import TileTrainer
from stegacli.schemes.image.learned.training import create_image_model
from stegacli.training.checkpoints import Checkpoint, CheckpointFile
from stegacli.training.loop import TrainingBudget, run_training

TINY_RESNET = ResNetShape(
    embedding_size=16, hidden_sizes=(16, 16, 32, 32), depths=(1, 1, 1, 1), layer_type="basic"
)
SMALL_MODEL_OPTIONS = {"side": 32, "bits": 6, "retriever": TINY_RESNET}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for name in SAMPLE_IMAGE_NAMES:
        load_sample_image(name, (96, 80)).save(directory / name)
    return directory


@pytest.fixture(scope="module")
def training_result(image_directory, tmp_path_factory):
    model_path = tmp_path_factory.mktemp("model") / "model.safetensors"
    return stegacli.train_image_model(
        image_directory, model_path, **SMALL_MODEL_OPTIONS, loss="mse", settings=Settings(epochs=45, seed=1)
    )


def test_default_retriever_has_the_parameter_count_of_resnet_50():
    with torch.device("meta"):
        retriever = Retriever(ResNetShape(), 1000)
    parameter_count = sum(parameter.numel() for parameter in retriever.parameters())
    assert parameter_count == pytest.approx(25.56e6, rel=0.003)


def test_trained_model_carries_bits_in_validation_images(training_result):
    model_path = training_result.model
    assert training_result.bit_accuracy > 0.95
    assert list(model_path.parent.iterdir()) == [model_path]
    assert stegacli.info(model_path).capacity_bits == {"model": 6}


def test_raw_bits_round_trip_with_a_warning(training_result, cli):
    load_sample_image("chelsea.png", (70, 50)).save("cover.png")
    embed_result = cli("image-embed", "cover.png", "--bits", "011010", "--model", training_result.model)
    reveal_result = cli("image-reveal", "cover.stego.png", "--model", training_result.model)
    assert embed_result.code == 0
    assert reveal_result.out == "011010\n"
    assert compute_psnr(read_pixels("cover.stego.png"), read_pixels("cover.png")) > training_result.psnr - 3
    assert "neither private nor checked" in embed_result.err
    assert "neither private nor checked" in reveal_result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text a", "exactly 6 raw bits"),
        ("--bits 01", "exactly 6 raw bits"),
        ("--bits 011010 --gaze 0,0", "Leave out --survive"),
        (f"--bits 011010 --key {GOLDEN_DIRECTORY / 'v1.key'}", "a key would have no effect"),
    ],
)
def test_raw_bit_model_rejects_unsupported_arguments(training_result, cli, arguments, message):
    load_sample_image("chelsea.png", (70, 50)).save("cover.png")
    command = ["image-embed", "cover.png", "--model", training_result.model, *arguments.split()]
    assert_input_error(cli, command, message)


def test_interrupted_training_resumes_from_its_checkpoint(image_directory, monkeypatch):
    save_if_due = Checkpoint.save_if_due

    def interrupt_at_step_7(checkpoint, step, seconds):
        if step == 7:
            save_if_due(checkpoint, step, 100)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save_if_due", interrupt_at_step_7)
        stegacli.train_image_model(image_directory, **SMALL_MODEL_OPTIONS, settings=Settings(epochs=2))
    with pytest.raises(InputError, match="other images or settings"):
        stegacli.train_image_model(image_directory, **SMALL_MODEL_OPTIONS, loss="mse")

    resumed_steps = []
    monkeypatch.setattr(Checkpoint, "save_if_due", lambda _, step, seconds: resumed_steps.append(step))
    result = stegacli.train_image_model(image_directory, **SMALL_MODEL_OPTIONS, settings=Settings(epochs=2))
    assert result.step == 10
    assert resumed_steps == [7, 8, 9]
    assert list(Path().iterdir()) == [Path("image-model.safetensors")]


def test_training_accepts_a_diffusers_vq_model_and_a_pretrained_retriever(image_directory):
    from diffusers import VQModel
    from transformers import ResNetConfig, ResNetModel

    VQModel(block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False).save_pretrained("vq")
    ResNetModel(ResNetConfig(**TINY_RESNET.model_dump(mode="json"))).save_pretrained("resnet")
    options = SMALL_MODEL_OPTIONS | {
        "retriever": "resnet",
        "autoencoder": "vq",
        "settings": Settings(epochs=1),
    }
    assert stegacli.train_image_model(image_directory, **options).step == 5
    with pytest.raises(InputError, match="was trained with vq"):
        stegacli.image_embed(
            image_directory / "ihc.png", Bits("000000"), "a.png", model="image-model.safetensors"
        )


@given(bit_count=st.integers(144, 600), data=st.data())
def test_encrypted_payload_of_any_length_round_trips_and_is_authenticated(bit_count, data):
    secret = bytes(32)
    payload = data.draw(st.binary(min_size=1, max_size=framing.get_capacity_bytes(bit_count)))
    bits = framing.encrypt_to_bits(payload, bit_count, secret)
    assert len(bits) == bit_count
    assert unpack_payload(framing.decrypt_bits(bits, secret)) == payload
    bits[3] ^= 1
    assert framing.decrypt_bits(bits, secret) is None


@pytest.mark.parametrize(
    ("bit_count", "has_max_pooling", "leading_margin", "trailing_margin"),
    [(6, True, 5, 2), (300, False, 3, 0)],
)
def test_full_size_retriever_matches_the_tile_retriever_after_weight_transfer(
    bit_count, has_max_pooling, leading_margin, trailing_margin
):
    device = torch.device("cpu")
    autoencoder = load_autoencoder(None, device)
    shape = ResNetShape(embedding_size=8, hidden_sizes=(16, 16, 16, 16), depths=(2, 1, 2, 1))
    model = create_image_model(96, bit_count, autoencoder, None, shape, device)
    assert model.header.max_pooling == has_max_pooling
    image = torch.tensor(np.array(load_sample_image("coffee.png", (103, 103)))).permute(2, 0, 1)
    trainer = TileTrainer(model, autoencoder, [image], from_scratch=True)
    run_training(trainer.compute_step, [0] * 3, trainer.optimizers, TrainingBudget(3), Progress(), "")
    trainer.transfer_weights(model)

    full_size_input = image[None, :, :96, :96] / 255
    features = model.eval().retriever.resnet((full_size_input - 0.45) / 0.225).last_hidden_state
    actual_llrs = model.retriever.head(features[..., 1, 1])
    center_tile = slice(32 - leading_margin, 64 + trailing_margin)
    expected_llrs = trainer.eval().retriever(full_size_input[..., center_tile, center_tile])
    torch.testing.assert_close(actual_llrs, expected_llrs, atol=1e-3, rtol=1e-3)


def test_gain_is_proportional_to_typical_cover_noise_and_ignores_an_outlier():
    required_z_score = 4.11  # For an error rate of 2 in 100,000.
    mark_margins = torch.ones(20, 100)
    cover_llrs = torch.full((20, 100), 0.2)
    assert find_min_gain(mark_margins, cover_llrs) == pytest.approx(0.2 * required_z_score, rel=0.02)
    cover_llrs[0] = 5
    assert find_min_gain(mark_margins, 2 * cover_llrs) == pytest.approx(0.4 * required_z_score, rel=0.02)


def reveal_golden_image(version):
    image_path = GOLDEN_DIRECTORY / f"v{version}.image-model.png"
    return stegacli.image_reveal(image_path, model=image_path.with_suffix(".safetensors"))


def test_version_2_model_without_max_pooling_is_readable():
    assert reveal_golden_image(2).payload == Bits("011010")


def test_version_1_model_is_readable():
    result = reveal_golden_image(1)
    assert result.payload == Bits("0110")
    assert result.sealed is False


def test_version_1_checkpoint_is_readable():
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    shutil.copy(GOLDEN_DIRECTORY / "v1.checkpoint.safetensors", "checkpoint")
    checkpoint = Checkpoint(CheckpointFile(Path("checkpoint")), "golden", layer.state_dict, [optimizer])
    assert checkpoint.step == 7
    assert layer.weight.tolist() == [[1, 2]]
    assert optimizer.state[layer.weight]["exp_avg"][0].tolist() == pytest.approx([0.1, 0.1])
