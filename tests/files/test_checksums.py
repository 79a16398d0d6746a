import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN_DIRECTORY, assert_input_error

import stegacli
from stegacli import InputError
from stegacli.files import container
from stegacli.files.inputs import Input

GOLDEN_PATH = GOLDEN_DIRECTORY / "v1.checksums.safetensors"
TENSORS = {
    "b": np.arange(6, dtype=np.float16).reshape(2, 3),
    "a": np.arange(5, dtype=np.uint8),
    "é": np.zeros(0),
}


class ExampleHeader(container.ContainerHeader, frozen=True):
    kind: str = "example"
    version: int = 1
    size: int = 640


def flip_bit(data, bit_index):
    flipped = bytearray(data)
    flipped[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(flipped)


def flip_tensor_bit(source_path, output_path, name_suffix):
    """Flip the first bit of the largest tensor whose name ends in `name_suffix`.

    In a compact tensor, that bit is in the exponent of the quantization step.
    """
    data = Path(source_path).read_bytes()
    table_end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:table_end])
    names = [name for name in table if name.endswith(name_suffix)]
    largest_name = max(names, key=lambda name: np.prod(table[name]["shape"]))
    tensor_offset = table_end + table[largest_name]["data_offsets"][0]
    Path(output_path).write_bytes(flip_bit(data, 8 * tensor_offset))


def test_serialized_container_matches_the_golden_file():
    assert container.serialize_tensors(ExampleHeader(), TENSORS) == GOLDEN_PATH.read_bytes()


def test_flipped_bit_is_rejected_or_leaves_the_content_unchanged():
    data = GOLDEN_PATH.read_bytes()
    accepted_count = 0
    for bit_index in range(8 * len(data)):
        source = Input(Path("file"), flip_bit(data, bit_index))
        try:
            header, tensors = container.load_file(source, ExampleHeader)
        except InputError:
            continue
        accepted_count += 1
        assert header == ExampleHeader()
        np.testing.assert_equal(tensors, TENSORS)
    # Only damage to the metadata key of the checksums goes undetected.
    assert accepted_count < 8 * len(container.CHECKSUMS_KEY)


@given(st.dictionaries(st.text("ab.é", min_size=1), st.lists(st.integers(0, 255)), min_size=1))
def test_arbitrary_tensors_round_trip_with_valid_checksums(values_by_name):
    # Reversing makes the arrays non-contiguous.
    expected_tensors = {name: np.array(values, np.int32)[::-1] for name, values in values_by_name.items()}
    source = Input(Path("file"), container.serialize_tensors(ExampleHeader(), expected_tensors))
    _, tensors = container.load_file(source, ExampleHeader)
    np.testing.assert_equal(tensors, expected_tensors)


@pytest.mark.parametrize(("precision", "name_suffix"), [("compact", ".coded"), ("float32", ".weight")])
def test_damaged_model_is_not_rendered_but_can_be_salvaged(precision, name_suffix, cli):
    stegacli.embed(GOLDEN_DIRECTORY / "v3.safetensors", precision=precision, discard=True)
    flip_tensor_bit("model.safetensors", "bad.safetensors", name_suffix)
    assert_input_error(cli, ["render", "bad.safetensors"], "does not match its checksum")
    salvage_arguments = ["embed", "bad.safetensors", "--precision", "float16", "-o", "rest.safetensors"]
    assert_input_error(cli, salvage_arguments, "--discard")
    assert cli(*salvage_arguments, "--discard").code == 0
    assert cli("render", "rest.safetensors").code == 0


def test_reveal_rejects_a_damaged_decoder(job, cli):
    flip_tensor_bit(job.decoder, "bad.decoder.safetensors", ".weight")
    assert_input_error(cli, ["reveal", job.model, "--decoder", "bad.decoder.safetensors"], "checksum")


def test_reveal_extracts_from_a_damaged_model_with_a_warning(job, cli):
    flip_tensor_bit(job.model, "model.safetensors", ".weight")
    shutil.copy(job.decoder, "model.decoder.safetensors")
    assert "checksum. Reading what is left" in cli("reveal", "model.safetensors").err
    assert Path("revealed/logo.png").exists()
