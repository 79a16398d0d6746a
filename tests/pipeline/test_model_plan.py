"""A model's plan is a value, so these tests neither train nor touch a file."""

from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stegacli import InputError, Key
from stegacli.nerv.grid_nerv import GridNeRV
from stegacli.nerv.nerv import Nerv, choose_nerv_shape
from stegacli.nerv.sizing import choose_grid_shape
from stegacli.schemes.attachments import bundle
from stegacli.schemes.model.plan import ModelChanges, ModelContents, plan_model
from stegacli.schemes.model.weight_qim.attachments import ModelAttachments
from stegacli.schemes.model.weight_qim.capacity import get_attachment_capacity_bytes

SHAPES = [choose_grid_shape((64, 48), 5, 60_000)] * 3
KEY = Key.new()
OTHER_KEY = Key.new()
EXISTING = ModelContents(
    signature=("Alice", KEY),
    attachments=ModelAttachments.from_key(KEY, {"a.txt": b"a"}, bytes(16)),
    has_shading=True,
)
UNET_EXTRACTOR = SimpleNamespace(part=SimpleNamespace(unet=True, pictures=[SimpleNamespace(name="cat.png")]))
CODE_EXTRACTOR = SimpleNamespace(part=SimpleNamespace(unet=None, pictures=[SimpleNamespace(name="dog.png")]))


def create_plan(existing=EXISTING, key=KEY, **changes):
    return plan_model("model", SHAPES, "float16", existing, ModelChanges(key=key, **changes))


def list_losses(plan):
    return plan.attachment_losses + plan.signature_losses + plan.image_losses


def create_random_file(size):
    return {"noise.bin": Random(0).randbytes(size)}


def test_unchanged_content_is_kept_and_no_weight_is_rewritten():
    plan = create_plan(text="Alice")
    assert (plan.text, plan.files, plan.rewritten_segment_count) == (None, {}, 0)
    assert list_losses(plan) == plan.notes == []
    assert plan.kept.signature == EXISTING.signature
    assert plan.kept.attachments == EXISTING.attachments


def test_new_files_join_those_under_the_same_key():
    plan = create_plan(files={"b.txt": b"b"})
    assert plan.files == {"a.txt": b"a", "b.txt": b"b"}
    assert list_losses(plan) == []
    assert plan.rewritten_segment_count == 1


@pytest.mark.parametrize(
    ("arguments", "expected_loss"),
    [
        ({"text": "Bob"}, 'signature "Alice"'),
        ({"text": "Alice", "key": OTHER_KEY}, 'signature "Alice"'),
        (
            {"text": "Bob", "existing": ModelContents(has_shading=True)},
            "signature, which is encrypted with another key",
        ),
        ({"files": {"a.txt": b"new"}}, "same name (a.txt)"),
        ({"files": {"b.txt": b"b"}, "key": OTHER_KEY}, "(a.txt), which are encrypted with another key"),
        ({"precision": "int8"}, "int8 has no capacity"),
        ({"existing": ModelContents(has_damaged_attachments=True)}, "damaged attachments"),
        (
            {"existing": ModelContents([UNET_EXTRACTOR, CODE_EXTRACTOR]), "text": "Bob"},
            "its hidden images (cat.png)",
        ),
    ],
)
def test_each_loss_is_named(arguments, expected_loss):
    plan = create_plan(**arguments)
    (loss,) = list_losses(plan)
    assert expected_loss in loss
    assert UNET_EXTRACTOR not in plan.kept.extractors


def test_a_passphrase_encrypts_the_existing_attachments_again():
    plan = create_plan(key=OTHER_KEY, has_passphrase=True)
    assert plan.files == {"a.txt": b"a"}
    assert plan.kept.attachments is None
    assert list_losses(plan) == []


def test_the_precision_widens_only_as_needed_and_never_against_the_option():
    float16_bytes = get_attachment_capacity_bytes(SHAPES, "float16")
    float32_bytes = get_attachment_capacity_bytes(SHAPES, "float32")
    small = create_plan(ModelContents(), files=create_random_file(float16_bytes // 2))
    large = create_plan(ModelContents(), files=create_random_file(float16_bytes + 1))
    assert (small.precision, len(small.chunks), small.rewritten_segment_count) == ("float16", 2, 2)
    assert (large.precision, large.rewritten_segment_count) == ("float32", 3)
    assert b"".join(large.chunks).endswith(bundle.pack_files(large.files))
    with pytest.raises(InputError, match="in float16"):
        create_plan(files=create_random_file(float16_bytes + 1), precision="float16")
    with pytest.raises(InputError, match="has capacity for"):
        create_plan(files=create_random_file(float32_bytes + 1))


def test_names_that_differ_only_in_case_conflict():
    with pytest.raises(InputError, match="conflicts with the name of an attachment"):
        create_plan(files={"A.TXT": b"b"})


@given(
    st.integers(17, 200),
    st.integers(17, 200),
    st.integers(1, 40),
    st.integers(150_000, 400_000),
    st.booleans(),
)
def test_a_shape_counts_the_parameters_of_its_network(width, height, frame_count, parameter_count, is_gated):
    grid_shape = choose_grid_shape((width, height), frame_count, parameter_count)
    if not is_gated:  # as version 1 stored them
        levels = tuple(level.model_copy(update={"gated": 0}) for level in grid_shape.levels)
        grid_shape = grid_shape.model_copy(update={"levels": levels})
    nerv_shape = choose_nerv_shape((width, height), frame_count, parameter_count)
    for shape, network in ((grid_shape, GridNeRV(grid_shape)), (nerv_shape, Nerv(nerv_shape))):
        weights = network.state_dict()
        code_count = getattr(shape, "codes", 0)
        assert shape.parameter_count == sum(weight.numel() for weight in weights.values()) + code_count
        sensitive_count = sum(
            weights[name].numel() for name in weights if name in network.noise_sensitive_parameters
        )
        assert shape.noise_sensitive_parameter_count == sensitive_count + code_count
