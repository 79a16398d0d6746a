"""Model and decoder files: released versions, round trips and damaged input."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    GOLDEN_DIRECTORY,
    compute_psnr,
    decode_audio,
    decode_frames,
    read_frame_times,
    read_pixels,
    read_safetensors,
    write_modified_copy,
)

import stegacli
from stegacli import InputError
from stegacli.files.inputs import Input
from stegacli.nerv.grid_nerv import GridNeRV
from stegacli.nerv.model import load_model, write_model
from stegacli.nerv.sizing import choose_grid_shape, get_default_parameter_count
from stegacli.schemes.model.analog_jscc.extractor import estimate_max_decoder_bytes
from stegacli.schemes.model.decoder_file import load_decoder, serialize_decoder
from stegacli.schemes.model.layout import TileLayout

CPU = torch.device("cpu")
MODEL_PATH = GOLDEN_DIRECTORY / "v1.safetensors"
DECODER_PATH = GOLDEN_DIRECTORY / "v1.decoder.safetensors"


def test_version_1_model_reveals_its_golden_images():
    assert stegacli.reveal(MODEL_PATH).pictures == ["rings.png", "wash.png"]
    for name in ("rings.png", "wash.png"):
        expected = read_pixels(GOLDEN_DIRECTORY / f"v1.{name}")
        assert compute_psnr(read_pixels(f"revealed/{name}"), expected) > 50


def test_version_1_locked_decoder_opens_with_its_passphrase():
    locked_decoder_path = GOLDEN_DIRECTORY / "v1.locked.safetensors"
    assert stegacli.verify(MODEL_PATH, decoder=locked_decoder_path, passphrase="golden").verified


def test_version_1_model_renders_its_golden_frames_timestamps_and_audio():
    stegacli.render(MODEL_PATH, "out.mkv")
    expected_frames = read_pixels(GOLDEN_DIRECTORY / "v1.frames.png")
    assert compute_psnr(np.vstack(decode_frames("out.mkv")), expected_frames) > 65
    assert np.diff(read_frame_times("out.mkv")) == pytest.approx([0.04, 0.08, 0.02])
    assert decode_audio("out.mkv").std() > 0.1


def test_model_and_decoder_round_trip_to_identical_bytes(job):
    model = load_model(Input(job.model), CPU)
    write_model(Path("copy"), model, [model.load_segment(0).to_tensors()])
    assert Path("copy").read_bytes() == job.model.read_bytes()

    decoder = load_decoder(Input(job.decoder), CPU)
    assert serialize_decoder(decoder) == job.decoder.read_bytes()
    (extractor,) = decoder.extractors
    layout = TileLayout(len(extractor.patterns), [], decoder.tiles, [])
    max_bytes = estimate_max_decoder_bytes(extractor.part, layout)
    assert 0 <= max_bytes - job.decoder.stat().st_size < 4096


@pytest.mark.parametrize(
    "name", ["../x.png", "/tmp/x.png", "a/../../x.png", "..\\x.png", "C:x.png", "", "a\0"]
)
def test_decoder_image_name_cannot_escape_the_output_directory(name):
    def rename_image(header, tensors):
        header["parts"][0]["pictures"][0]["name"] = name

    write_modified_copy(DECODER_PATH, "bad.safetensors", rename_image)
    with pytest.raises(InputError, match="damaged"):
        stegacli.reveal(MODEL_PATH, "deep/out", decoder="bad.safetensors")
    assert list(Path().iterdir()) == [Path("bad.safetensors")]


def test_reveal_rejects_a_symlink_out_of_the_output_directory(job):
    Path("elsewhere").mkdir()
    Path("revealed").mkdir()
    Path("revealed/more").symlink_to("../elsewhere")
    with pytest.raises(InputError, match="link"):
        stegacli.reveal(job.model, force=True)
    assert list(Path("elsewhere").iterdir()) == []


@pytest.mark.parametrize(
    ("modify", "expected_cause"),
    [
        (lambda header, _: header.update(version=4), "version 4"),
        (lambda header, _: header["network"].update(width=10**9), "width is not valid"),
        (lambda header, _: header["network"].update(width=8192, height=8192), "wrong shape"),
        (lambda header, _: header.update(time_base=[1, 0]), "time_base"),
        (lambda _, tensors: tensors.pop("audio"), "audio is missing"),
        (lambda _, tensors: tensors["detail.values"].fill(np.nan), "not numbers"),
        (lambda _, tensors: tensors["frames.ticks"].fill(0), "do not increase"),
    ],
)
def test_damaged_model_error_names_the_file_and_the_cause(modify, expected_cause):
    damaged_path = write_modified_copy(MODEL_PATH, "bad.safetensors", modify)
    with pytest.raises(InputError, match=f"bad.safetensors: .*{expected_cause}"):
        stegacli.render(damaged_path, "out.mkv")


def test_foreign_truncated_and_swapped_files_are_rejected():
    safetensors.numpy.save_file({"weight": np.zeros(3)}, "foreign.safetensors")
    Path("truncated.safetensors").write_bytes(MODEL_PATH.read_bytes()[:-100])
    for path, expected_cause in [
        ("foreign.safetensors", "not a file made"),
        ("truncated.safetensors", "cut off"),
        (DECODER_PATH, "kind is decoder"),
    ]:
        with pytest.raises(InputError, match=expected_cause):
            stegacli.reveal(path, decoder=DECODER_PATH)
    with pytest.raises(InputError, match="kind is model"):
        stegacli.reveal(MODEL_PATH, decoder=MODEL_PATH)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["0.tiles.places", "0.tiles.counts"]), st.integers(0, 99), st.integers(-5, 5000))
def test_corrupted_tile_table_is_rejected_or_read_within_bounds(tensor_name, index, value):
    def corrupt_tensor(header, tensors):
        tensors[tensor_name].put(index, value, mode="wrap")

    write_modified_copy(DECODER_PATH, "bad.safetensors", corrupt_tensor)
    with suppress(InputError):
        result = stegacli.verify(MODEL_PATH, decoder="bad.safetensors")
        assert len(result.pictures) + len(result.missing) == 2


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.sampled_from([MODEL_PATH, DECODER_PATH]), st.integers(0, 1200), st.binary(min_size=1, max_size=3))
def test_corrupted_header_is_rejected_or_parsed(path, offset, replacement):
    data = bytearray(path.read_bytes())
    data[offset : offset + len(replacement)] = replacement
    Path("bad.safetensors").write_bytes(data)
    with suppress(InputError):
        actual_kind = stegacli.info("bad.safetensors").kind
        original_header, _ = read_safetensors(path)
        assert actual_kind == original_header["kind"]


@given(st.integers(1, 2000), st.integers(1, 2000), st.integers(1, 3000), st.floats(0.3, 3))
def test_grid_network_never_exceeds_the_requested_parameter_count(width, height, frame_count, scale):
    default_count = get_default_parameter_count((width, height), frame_count)
    requested_count = min(100_000_000, round(scale * default_count))
    with torch.device("meta"):
        network = GridNeRV(choose_grid_shape((width, height), frame_count, requested_count))
    assert sum(tensor.numel() for tensor in network.state_dict().values()) <= requested_count
    assert network(frame_count - 1).shape == (height, width, 3)
