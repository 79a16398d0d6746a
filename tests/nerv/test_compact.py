"""Block codes, and the precision `compact`."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    compute_psnr,
    decode_frames,
    read_pixels,
    render_frames,
    write_modified_copy,
)

import stegacli
from stegacli import InputError, Key, Settings
from stegacli.coding import entropy
from stegacli.files.inputs import Input
from stegacli.metrics import compute_frame_and_worst_patch_mse, convert_mse_to_psnr
from stegacli.nerv.block_codes import BlockCodes, expand_atoms
from stegacli.nerv.fitting import pursuit
from stegacli.nerv.model import load_model, write_model
from stegacli.progress import NO_PROGRESS

KEY = Key(bytes(range(32)))
CPU = torch.device("cpu")
COMPACT_MODEL_PATH = GOLDEN_DIRECTORY / "v3.compact.safetensors"


def measure_golden_psnr(model_path):
    """Return the PSNR of a model's frames against the stored rendering of COMPACT_MODEL_PATH."""
    expected_frames = read_pixels(GOLDEN_DIRECTORY / "v3.compact.png")
    return compute_psnr(np.vstack(render_frames(model_path)), expected_frames)


def measure_uncoded_fraction(residuals, code_count):
    """Choose codes for `residuals`, and return the fraction of their energy that remains."""
    frame_count, row_count, column_count, sample_count = residuals.shape
    codes = BlockCodes(code_count, frame_count, row_count * column_count, sample_count)
    pursuit.choose_codes(codes, frame_count, lambda index: residuals[index], NO_PROGRESS)
    remaining = torch.stack([codes(-residuals[index], index) for index in range(frame_count)])
    return remaining.square().sum() / residuals.square().sum()


@given(arrays(np.int16, array_shapes(min_dims=3, max_dims=3, max_side=9), elements=st.integers(-2047, 2047)))
@settings(max_examples=30)
def test_entropy_coder_round_trips_and_rejects_a_wrong_count(symbols):
    data = entropy.encode_symbols(symbols)
    assert np.array_equal(entropy.decode_symbols(data, symbols.size), symbols)
    with pytest.raises(ValueError, match="another number"):
        entropy.decode_symbols(data, symbols.size + 1)


def test_entropy_coder_spends_few_bits_on_repeated_keyframes():
    keyframe = np.random.default_rng(0).integers(-2, 3, (1, 2000, 8)).astype(np.int16)
    coded_bits = 8 * len(entropy.encode_symbols(keyframe.repeat(10, 0)))
    assert coded_bits < 1.1 * np.log2(5) * keyframe.size


@given(st.lists(st.integers(0, 3 * 5000 - 1), max_size=12, unique=True))
def test_block_codes_address_their_blocks_across_any_gap(block_indices):
    codes = BlockCodes(code_count=260, frame_count=3, blocks_per_frame=5000, samples_per_block=12)
    codes.bases.normal_(generator=torch.Generator().manual_seed(0))
    atom_indices = 93 * np.arange(len(block_indices))
    values = torch.arange(1.0, len(block_indices) + 1)
    expected = torch.zeros(3 * 5000, 12)
    expected[block_indices] = values[:, None] * expand_atoms(codes.bases)[atom_indices]

    codes.set_codes(np.array(block_indices, int), atom_indices, values)

    actual = torch.cat([codes(torch.zeros(5000, 12), frame_index) for frame_index in range(3)])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("max_small_blocks", [0, pursuit.MAX_SMALL_SEGMENT_BLOCKS], ids=["full", "short"])
def test_pursuit_recovers_sparse_patterns_in_any_position_and_orientation(monkeypatch, max_small_blocks):
    monkeypatch.setattr(pursuit, "MAX_SMALL_SEGMENT_BLOCKS", max_small_blocks)
    generator = torch.Generator().manual_seed(0)
    atoms = expand_atoms(torch.randn(6, 192, generator=generator))
    residuals = torch.zeros(4, 400, 192)
    residuals[:, ::2] = atoms[torch.randint(len(atoms), (4, 200), generator=generator)]
    residuals *= torch.randn(4, 400, 1, generator=generator) / 20
    assert measure_uncoded_fraction(residuals.view(4, 20, 20, 192), code_count=4 * 400) < 0.01


def test_refinement_reduces_the_error_of_a_small_segment(monkeypatch):
    residuals = torch.randn(2, 10, 12, 192, generator=torch.Generator().manual_seed(0)) / 20
    refined_fraction = measure_uncoded_fraction(residuals, code_count=1000)
    monkeypatch.setattr(pursuit, "REFINEMENT_ITERATIONS", 0)
    assert refined_fraction < measure_uncoded_fraction(residuals, code_count=1000)


def test_worst_patch_error_is_found_at_any_position():
    black = np.zeros((200, 300, 3), np.uint8)
    patched = black.copy()
    patched[96:160, 32:96] = 10
    assert compute_frame_and_worst_patch_mse(black, patched) == pytest.approx((100 * 64 * 64 / 60_000, 100))
    small_frame_errors = compute_frame_and_worst_patch_mse(black[:5, :9], patched[96:101, 32:41])
    assert small_frame_errors == pytest.approx((100, 100))


def test_block_codes_improve_the_worst_patch_more_than_the_mean(job):
    model = load_model(Input(job.clean), CPU)
    segment = model.load_segment(0)
    segment.network.codes.values.zero_()
    frame_psnrs = []
    patch_psnrs = []
    for index, source_frame in enumerate(decode_frames(job.video)):
        frame_error, patch_error = compute_frame_and_worst_patch_mse(
            segment.render_frame(index), source_frame
        )
        frame_psnrs.append(convert_mse_to_psnr(frame_error))
        patch_psnrs.append(convert_mse_to_psnr(patch_error))
    mean_gain_db = model.psnr - np.mean(frame_psnrs)
    patch_gain_db = model.patch_psnr - np.mean(patch_psnrs)
    assert patch_gain_db > mean_gain_db > 1


def test_compact_model_holds_images_and_a_signature(job, cli):
    result = stegacli.embed(
        job.video, job.images, precision="compact", sign="mine", key=KEY, settings=Settings(epochs=25)
    )
    assert result.hidden_psnr > 42
    assert result.video_psnr > 33
    rendered_psnr = compute_psnr(render_frames(result.model), decode_frames(job.video))
    assert rendered_psnr == pytest.approx(result.video_psnr, abs=0.2)
    assert result.model.stat().st_size < job.model.stat().st_size / 3

    verification = stegacli.verify(result.model, key=KEY, against=job.images)
    assert verification.verified is True
    assert verification.signature == "mine"

    model = load_model(Input(result.model), CPU)
    write_model(Path("copy"), model, [model.load_segment(0).to_tensors()])
    assert Path("copy").read_bytes() == result.model.read_bytes()

    arguments = ["embed", result.model, "--attach", job.video, "--precision", "compact", "--public"]
    assert_input_error(cli, [*arguments, "-o", "a.safetensors"], "capacity for 0 bytes in compact")


def test_float16_model_converts_to_compact(job):
    result = stegacli.embed(job.model, precision="compact")
    assert result.model.stat().st_size < job.model.stat().st_size / 2.5
    assert compute_psnr(render_frames(result.model), render_frames(job.model)) > 36
    assert stegacli.verify(result.model, against=job.images).hidden_psnr > job.result.hidden_psnr - 4.5


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"attach": GOLDEN_DIRECTORY / "v1.address"}])
def test_compact_model_converts_to_float16(options):
    result = stegacli.embed(COMPACT_MODEL_PATH, **options)
    assert result.precision == "float16"
    assert measure_golden_psnr(result.model) > 45


def test_golden_compact_model_renders_its_stored_frames():
    assert measure_golden_psnr(COMPACT_MODEL_PATH) > 65


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    st.sampled_from(["codes.places", "network.stages.1.grid.values", "shading.cells"]),
    st.integers(0, 120),
    st.integers(0, 255),
)
def test_corrupted_coded_tensor_is_rejected_or_decoded(tensor_name, byte_index, byte_value):
    def corrupt_tensor(header, tensors):
        tensors[f"{tensor_name}.coded"].put(byte_index, byte_value)

    write_modified_copy(COMPACT_MODEL_PATH, "bad.safetensors", corrupt_tensor)
    with suppress(InputError):
        assert load_model(Input(Path("bad.safetensors")), CPU).render_frame(1).shape == (96, 128, 3)
