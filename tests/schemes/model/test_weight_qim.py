"""Attachments in the weights of a model, and their bundle format."""

import io
import os
import random
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency
from support import (
    GOLDEN_DIRECTORY,
    assert_input_error,
    load_sample_image,
    measure_rendered_psnr,
    read_safetensors,
    run_piped,
    write_modified_copy,
)

import stegacli
from stegacli import InputError, Key, NothingFoundError, Settings
from stegacli.coding.payload_format import pack_payload
from stegacli.crypto.keys import get_personal_key_path
from stegacli.metrics import convert_psnr_to_mse
from stegacli.schemes.attachments import bundle
from stegacli.schemes.model.weight_qim import lattice

KEY = Key(bytes(range(32)))


def write_random_file(path, size_bytes):
    Path(path).write_bytes(random.Random(size_bytes).randbytes(size_bytes))
    return path


def read_directory_tree(directory):
    """Return the contents of each file below `directory` by relative path, with None for a directory."""
    return {
        path.relative_to(directory): path.read_bytes() if path.is_file() else None
        for path in Path(directory).rglob("*")
    }


def read_weight_words(model_path):
    """Return the bit patterns of the network's weights, as unsigned integers."""
    _, tensors = read_safetensors(model_path)
    weights = np.concatenate(
        [tensors[name].ravel() for name in sorted(tensors) if name.startswith("network")]
    )
    return weights.view(f"u{weights.itemsize}")


def has_same_low_bit_distribution(first_words, second_words, bit_count):
    """Return whether a chi-square test finds no difference in the lowest `bit_count` bits."""
    bin_count = 1 << bit_count
    histograms = [
        np.bincount(words & (bin_count - 1), minlength=bin_count) for words in (first_words, second_words)
    ]
    return chi2_contingency(histograms).pvalue > 1e-6


def test_files_and_directories_are_revealed_with_key_or_decoder(job, cli):
    Path("in/notes/deep/empty").mkdir(parents=True)
    for name in ("10.30 [b]é.txt", ".hidden", os.fsdecode(b"latin-\xe9"), "deep/a b"):
        Path("in/notes", name).write_bytes(os.fsencode(name) + b"\r\n\0")
    Path("in/nothing").touch()
    write_random_file("in/contract.pdf", 5000)
    original_model_bytes = job.clean.read_bytes()
    result = cli("embed", job.clean, "--attach", "in/contract.pdf", "in/nothing", "--attach", "in/notes/")
    assert result.code == 0

    Path("model.decoder.safetensors").rename("moved")
    assert cli("reveal", "model.safetensors").out == "Revealed 7 attachments to revealed.\n"
    assert read_directory_tree("revealed") == read_directory_tree("in")
    assert job.clean.read_bytes() == original_model_bytes
    archive_bytes = run_piped(b"", "reveal", "model.safetensors", "-o", "-")
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        assert archive.getmember("notes/deep/empty").isdir()

    get_personal_key_path().unlink()
    assert cli("reveal", "model.safetensors", "-o", "without_secret").code == 1
    assert not Path("without_secret").exists()
    assert cli("reveal", "model.safetensors", "--decoder", "moved", "-o", "with_decoder").code == 0
    assert read_directory_tree("with_decoder") == read_directory_tree("in")


@pytest.mark.usefixtures("fast_key_derivation")
def test_attachments_open_only_with_correct_passphrase(job):
    stegacli.embed(job.clean, attach=write_random_file("a", 100), passphrase="some words")
    Path("model.decoder.safetensors").unlink()
    with pytest.raises(NothingFoundError):
        stegacli.reveal("model.safetensors", passphrase="other words")
    assert stegacli.reveal("model.safetensors", passphrase="some words").attachments == ["a"]


def test_model_at_full_capacity_matches_clean_model_in_quality_and_statistics(job):
    clean_info = stegacli.info(job.clean)
    capacity_bytes = clean_info.attachment_bytes["float16"]
    assert capacity_bytes > clean_info.parameters * 0.45
    result = stegacli.embed(job.clean, attach=write_random_file("a", capacity_bytes - 20), key=KEY)
    assert result.precision == "float16"

    clean_error = convert_psnr_to_mse(measure_rendered_psnr(job.clean, job.video))
    stego_error = convert_psnr_to_mse(measure_rendered_psnr(result.model, job.video))
    # This much added error costs a typical fit 0.1 dB.
    max_added_error = convert_psnr_to_mse(35.9) - convert_psnr_to_mse(36)
    assert stego_error - clean_error < max_added_error

    stego_header, _ = read_safetensors(result.model)
    clean_header, _ = read_safetensors(job.clean)
    assert stego_header == clean_header
    assert result.model.stat().st_size == job.clean.stat().st_size
    stego_words = read_weight_words(result.model)
    clean_words = read_weight_words(job.clean)
    for bit_count in (1, 4, 8):
        assert has_same_low_bit_distribution(stego_words, clean_words, bit_count)


def test_chi_square_test_detects_bit_replacement_but_not_lattice():
    weight_count = 8_000_000
    rng = np.random.default_rng(0)
    clean_weights = rng.normal(0, 0.3, weight_count).astype(np.float16)
    stego_weights = rng.normal(0, 0.3, weight_count).astype(np.float16)
    replaced_words = (stego_weights.view("u2") & 0xFFE0) | rng.integers(32, size=weight_count, dtype="u2")
    payload = rng.bytes(lattice.get_capacity_bytes(weight_count, "float16"))
    lattice.embed_payload(stego_weights, bytes(16), bytes(32), payload)
    assert has_same_low_bit_distribution(clean_weights.view("u2"), stego_weights.view("u2"), 5)
    assert not has_same_low_bit_distribution(clean_weights.view("u2"), replaced_words, 5)


def test_repeated_embedding_changes_unrelated_weights(job):
    attachment = write_random_file("a", 2000)
    for model_path in ("first", "second"):
        stegacli.embed(job.clean, (), model_path, attach=attachment, key=KEY)
    clean_words = read_weight_words(job.clean)
    is_changed_in_first = read_weight_words("first") != clean_words
    is_changed_in_second = read_weight_words("second") != clean_words
    assert is_changed_in_first.sum() > 5000
    assert (is_changed_in_first & is_changed_in_second).sum() < 0.05 * is_changed_in_first.sum()


def test_oversized_attachment_selects_float32_and_is_then_rejected(job):
    capacity_bytes = stegacli.info(job.clean).attachment_bytes
    write_random_file("a", capacity_bytes["float16"] + 1)
    with pytest.raises(InputError, match="bytes in float16"):
        stegacli.embed(job.clean, attach="a", key=KEY, precision="float16")
    assert stegacli.embed(job.clean, attach="a", key=KEY).precision == "float32"
    stegacli.fit(job.video, "clean_float32", settings=Settings(epochs=2), precision="float32")
    assert has_same_low_bit_distribution(
        read_weight_words("model.safetensors"), read_weight_words("clean_float32"), 8
    )

    write_random_file("a", capacity_bytes["float32"] - 20)
    stegacli.embed(job.clean, attach="a", key=KEY, force=True)
    stegacli.reveal("model.safetensors", key=KEY)
    assert Path("revealed/a").read_bytes() == Path("a").read_bytes()

    write_random_file("a", capacity_bytes["float32"] + 1)
    with pytest.raises(InputError, match=f"has capacity for {capacity_bytes['float32']:,} bytes"):
        stegacli.embed(job.clean, attach="a", key=KEY, force=True)


def test_damaged_attachments_are_reported_and_only_images_are_written(job, cli):
    def corrupt_weights(_, tensors):
        tensors["network.stages.0.grid.values"].reshape(-1)[1:200] *= 1.5

    assert cli("embed", job.model, "--attach", write_random_file("a", 100_000)).code == 0
    write_modified_copy("model.safetensors", "bad.safetensors", corrupt_weights)
    for command in ("reveal", "verify"):
        result = cli(command, "bad.safetensors")
        assert result.code == 1
        assert "attachments are damaged" in result.err
    assert not Path("revealed").exists()
    assert cli("reveal", "bad.safetensors", "--decoder", "model.decoder.safetensors").code == 1
    assert Path("revealed/logo.png").exists()
    assert not Path("revealed/a").exists()


def test_successive_embeddings_preserve_earlier_payloads(job):
    load_sample_image("rocket.jpg", (40, 30)).save("rocket.png")
    shutil.copy(job.images / "logo.png", "logo.png")
    stegacli.embed(job.model, (), "1.safetensors", sign="mine", key=KEY)
    min_psnr_db = stegacli.verify("1.safetensors", against=job.images).hidden_psnr - 2.5
    assert min_psnr_db > 37
    stegacli.embed(
        "1.safetensors", (), "2.safetensors", attach=["logo.png", write_random_file("a", 99_000)], key=KEY
    )
    assert stegacli.verify("2.safetensors", against=job.images).hidden_psnr > min_psnr_db
    stegacli.embed(
        "2.safetensors", "rocket.png", "3.safetensors", source=job.video, settings=Settings(epochs=4)
    )
    stegacli.embed("3.safetensors", attach=write_random_file("b", 10), key=KEY)

    verification = stegacli.verify("model.safetensors", key=KEY, decoder=job.decoder, against=job.images)
    assert verification.verified is True
    assert verification.signature == "mine"
    assert verification.attachments == ["logo.png", "a", "b"]
    assert stegacli.reveal("model.safetensors", "second", key=KEY).pictures == ["rocket.png"]
    assert "logo-2.png" in stegacli.reveal("model.safetensors", key=KEY, decoder=job.decoder).pictures
    assert Path("revealed/logo.png").read_bytes() == Path("logo.png").read_bytes()


def test_decoder_opens_only_payloads_of_one_command(job):
    load_sample_image("rocket.jpg", (40, 30)).save("rocket.png")
    stegacli.embed(job.clean, (), "1.safetensors", attach=write_random_file("first", 10), key=KEY)
    assert stegacli.reveal("1.safetensors", "1").attachments == ["first"]
    stegacli.embed("1.safetensors", "rocket.png", "2.safetensors", key=KEY, settings=Settings(epochs=1))
    stegacli.embed("2.safetensors", (), "3.safetensors", attach=write_random_file("second", 10), key=KEY)
    for model_stem in ("2", "3"):
        result = stegacli.reveal(f"{model_stem}.safetensors", model_stem)
        assert result.pictures == ["rocket.png"]
        assert result.attachments == []
    assert stegacli.reveal("3.safetensors", "all", key=KEY).attachments == ["first", "second"]


@pytest.mark.parametrize(
    ("options", "expected_cause", "expected_attachment_count"),
    [
        ({"precision": "int8"}, "int8 has no capacity", 0),
        ({"attach": "new/a", "key": KEY}, "same name", 1),
        ({"attach": "new", "key": Key.public()}, "encrypted with another key", 1),
    ],
)
def test_embed_that_would_lose_attachments_requires_discard(
    job, options, expected_cause, expected_attachment_count
):
    Path("new").mkdir()
    write_random_file("new/a", 20)
    stegacli.embed(job.clean, (), "old.safetensors", attach=write_random_file("a", 10), key=KEY)
    with pytest.raises(InputError, match=f"would lose its attachments.*{expected_cause}"):
        stegacli.embed("old.safetensors", **options)
    assert not Path("model.safetensors").exists()
    result = stegacli.embed("old.safetensors", **options, discard=True)
    assert len(result.attachments) == expected_attachment_count


def test_int8_reduces_file_size_and_preserves_images_and_signature(job):
    signed_model = Path("signed.safetensors")
    stegacli.embed(job.model, (), signed_model, sign="mine", key=KEY)
    int8_model = stegacli.embed(signed_model, precision="int8", key=KEY).model
    assert stegacli.info(int8_model).precision == "int8"
    verification = stegacli.verify(int8_model, key=KEY, against=job.images)
    assert verification.signature == "mine"
    assert min(image.psnr for image in verification.pictures) > 36
    assert measure_rendered_psnr(signed_model, job.video) - measure_rendered_psnr(int8_model, job.video) < 0.3
    assert int8_model.stat().st_size < 0.6 * signed_model.stat().st_size


def test_symlink_in_attached_directory_is_rejected(job):
    Path("notes").mkdir()
    Path("notes/link").symlink_to(job.video)
    with pytest.raises(InputError, match="notes/link: is a link"):
        stegacli.embed(job.clean, attach="notes")


@pytest.mark.parametrize(
    "secret_options",
    [
        {"key": Key.load(GOLDEN_DIRECTORY / "v1.key")},
        {"decoder": GOLDEN_DIRECTORY / "v1.attachments.safetensors"},
    ],
)
def test_version_1_attachments_are_revealed(secret_options):
    stegacli.reveal(GOLDEN_DIRECTORY / "v1.signed.safetensors", **secret_options)
    assert read_directory_tree("revealed") == {Path("note é.txt"): b"golden\r\n\x00\xff"}


@pytest.mark.parametrize("names", [["../a"], ["/a"], ["a/../../b"], ["a", "a/b"], ["a", "A"], ["./a"]])
def test_bundle_rejects_unsafe_or_conflicting_names(names):
    payload = bundle.pack_files(dict.fromkeys(names, b"x"))
    with pytest.raises(InputError, match="not valid"):
        bundle.unpack_files(payload)


@given(st.dictionaries(st.text("ab é\n\\", min_size=1), st.binary(), min_size=1))
def test_bundle_round_trips_any_files(files):
    assert bundle.unpack_files(bundle.pack_files(files)) == files


@given(st.lists(st.sampled_from([b"\0", b"a", b"/", b"..", b"1", b"0"]), min_size=1).map(b"".join))
def test_arbitrary_bundle_is_rejected_or_has_safe_names(content):
    output_directory = Path("out").resolve()
    with suppress(InputError):
        for name in bundle.unpack_files(pack_payload(content)):
            assert (output_directory / name).resolve().is_relative_to(output_directory)


@given(st.sampled_from(["float16", "float32"]), st.floats(0, 1), st.integers(-9, 3), st.integers(0, 99))
def test_lattice_round_trips_any_payload_size_and_weight_scale(
    precision, fill_fraction, scale_exponent, seed
):
    weight_count = 3000
    rng = np.random.default_rng(seed)
    dense_weights = rng.normal(0, 10.0**scale_exponent, weight_count)
    is_nonzero = rng.random(weight_count) > 0.1
    clean_weights = (dense_weights * is_nonzero).astype(precision)
    nonce = rng.bytes(16)
    capacity_bytes = lattice.get_capacity_bytes(weight_count, precision)
    payload = rng.bytes(1 + int(fill_fraction * (capacity_bytes - 1)))
    secret = bytes(32)

    stego_weights = clean_weights.copy()
    lattice.embed_payload(stego_weights, nonce, secret, payload)
    assert lattice.read_nonce(stego_weights) == nonce
    assert lattice.extract_payload(stego_weights, secret) == payload
    assert lattice.extract_payload(clean_weights, secret) is None
    assert np.allclose(stego_weights, clean_weights, rtol=0.018, atol=2e-6)


def test_names_unsafe_on_windows_are_replaced_and_reported(job, cli):
    expected_names = {
        "..\\..\\x.txt": ".._.._x.txt",
        "C:\\x.txt": "C__x.txt",
        "CON": "_CON",
        "a:b": "a_b-2",
        "a_b": "a_b",
    }
    for name in expected_names:
        Path(name).write_text(name)
    stegacli.embed(job.clean, attach=list(expected_names))
    assert "a:b as a_b-2" in cli("reveal", "model.safetensors").err
    assert {path.read_text(): path.name for path in Path("revealed").iterdir()} == expected_names

    archive_file = io.BytesIO()
    stegacli.reveal("model.safetensors", archive_file)
    with tarfile.open(fileobj=io.BytesIO(archive_file.getvalue())) as archive:
        assert archive.getnames() == list(expected_names.values())


@pytest.mark.parametrize("secret_name", ["v1.key", "v1.decoder.safetensors", "v1.receipt"])
@pytest.mark.parametrize("flags", [["--public"], []])
def test_secret_in_attached_directory_is_rejected(job, cli, secret_name, flags):
    Path("documents").mkdir()
    shutil.copy(GOLDEN_DIRECTORY / secret_name, "documents/renamed")
    for cover, output_path in ((job.clean, "out.safetensors"), (job.video, "out.mp4")):
        arguments = ["embed", cover, "--attach", "documents", "-o", output_path, *flags]
        assert_input_error(cli, arguments, "would go to")


def test_explicitly_named_key_is_attached_unless_public(job, cli):
    KEY.save("own.key")
    assert_input_error(cli, ["embed", job.clean, "--attach", "own.key", "--public"], "anyone could read it")
    assert_input_error(
        cli, ["image-embed", job.images / "logo.png", "--file", "own.key", "--public"], "is a key"
    )
    assert stegacli.embed(job.clean, attach="own.key").attachments == ["own.key"]
