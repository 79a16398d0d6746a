"""Corrupt inputs, killed processes, full disks, closed pipes and resource limits."""

import os
import resource
import signal
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import fuzz
import pytest
from support import (
    GOLDEN_DIRECTORY,
    build_command_line,
    load_sample_image,
    make_panning_frames,
    make_video,
    snapshot_files,
    write_modified_copy,
)

import stegacli
from stegacli import Key

KEY_PATH = GOLDEN_DIRECTORY / "v1.key"
MODEL_PATH = GOLDEN_DIRECTORY / "v1.safetensors"


@pytest.mark.parametrize(
    ("target_name", "case_count"),
    [("model", 120), ("decoder", 120), ("payload", 3000), ("attachments", 2000)],
)
def test_mutated_inputs_are_accepted_or_rejected_cleanly(target_name, case_count):
    assert {fuzz.run_case(target_name, seed) for seed in range(case_count)} == {True, False}


def test_render_rejects_timestamps_beyond_container_range():
    def set_last_timestamp(header, tensors):
        tensors["frames.ticks"].put(-1, 2**31 - 1)

    write_modified_copy(GOLDEN_DIRECTORY / "v1.int8.safetensors", "long.safetensors", set_last_timestamp)
    with pytest.raises(stegacli.InputError, match="mp4 cannot hold"):
        stegacli.render("long.safetensors", "out.mp4")


def snapshot_files_except_checkpoints():
    return {path: data for path, data in snapshot_files().items() if ".resume" not in str(path)}


def has_open_unnamed_file(process):
    """Return whether `process` has an O_TMPFILE file open in the working directory."""
    try:
        open_paths = [str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir()]
    except OSError:
        return False
    return any(path.startswith(f"{Path.cwd()}/#") for path in open_paths)


# The arguments and the output paths of each command.
WRITING_COMMANDS = {
    "embed": (
        ["embed", MODEL_PATH, "--attach", "cover.png", "--key", KEY_PATH],
        ["model.safetensors", "model.decoder.safetensors"],
    ),
    "render": (["render", MODEL_PATH, "-o", "out.mkv"], ["out.mkv"]),
    "frames": (["render", MODEL_PATH, "-o", "."], ["frame-000001.png"]),
    "sign": (["sign", "video.mkv", "--text", "a", "--key", KEY_PATH], ["video.signed.mp4"]),
    "image-embed": (["image-embed", "cover.png", "--text", "a", "--key", KEY_PATH], ["cover.stego.png"]),
}


@pytest.fixture(params=WRITING_COMMANDS)
def overwriting_command(request):
    """Return a command line whose outputs already exist."""
    arguments, output_paths = WRITING_COMMANDS[request.param]
    load_sample_image("coffee.png", (96, 96)).save("cover.png")
    if "video.mkv" in arguments:
        make_video("video.mkv", make_panning_frames(192, 128, 20))
    for path in output_paths:
        Path(path).write_bytes(b"old")
    return build_command_line(*arguments, "--force")


@pytest.mark.skipif(sys.platform != "linux", reason="O_TMPFILE is specific to Linux")
def test_sigkill_during_write_keeps_old_files_and_leaves_no_temporary_file(overwriting_command):
    files_before = snapshot_files_except_checkpoints()
    process = subprocess.Popen(overwriting_command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not has_open_unnamed_file(process):
        assert process.poll() is None
        time.sleep(0.0005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert snapshot_files_except_checkpoints() == files_before


def test_full_disk_reports_one_error_and_keeps_old_files(overwriting_command):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    files_before = snapshot_files_except_checkpoints()
    process = subprocess.run(overwriting_command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert process.returncode == 2, process.stderr
    assert process.stderr.count("error: ") == 1, process.stderr
    assert "File too large" in process.stderr
    assert "unexpected" not in process.stderr
    assert snapshot_files_except_checkpoints() == files_before


@pytest.mark.parametrize(
    "arguments",
    [
        ["render", MODEL_PATH, "-o", "-"],
        ["image-reveal", GOLDEN_DIRECTORY / "v1.crop-level.jpg", "--key", KEY_PATH],
    ],
)
def test_closed_stdout_pipe_prints_no_error(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(build_command_line(*arguments), stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert process.stderr == b""


def make_truncated_png(width, height):
    """Return a PNG of a few bytes whose header declares `width` × `height` pixels."""
    data = b"\x89PNG\r\n\x1a\n"
    for chunk_type, body in (
        (b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(b"\0")),
    ):
        data += len(body).to_bytes(4) + chunk_type + body + zlib.crc32(chunk_type + body).to_bytes(4)
    return data


def write_model_with_network_fields(golden_name, output_path, **fields):
    source_path = GOLDEN_DIRECTORY / f"{golden_name}.safetensors"
    write_modified_copy(source_path, output_path, lambda header, _: header["network"].update(fields))


OVERSIZED_INPUT_SCRIPT = """
import resource, zlib
from stegacli import InputError, fit, image_embed, image_reveal, render
from stegacli.coding import payload_format

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
max_bytes = used_bytes + (600 << 20)
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))

compressor = zlib.compressobj(1, wbits=payload_format.RAW_DEFLATE_WBITS)
compressed_megabyte = compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)
for call in (
    lambda: image_embed("huge.png", "a"),
    lambda: image_reveal("huge.png"),
    lambda: image_embed("small.png", bytes(65 << 20)),
    lambda: payload_format.unpack_payload(bytes([0b01001000]) + compressed_megabyte * 4096),
    lambda: fit("long.y4m"),
    lambda: fit("wide.y4m"),
    lambda: render("wide.safetensors"),
    lambda: render("long.safetensors"),
    lambda: render("deep.safetensors"),
    lambda: render("nerv.safetensors"),
):
    try:
        call()
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the script reads /proc")
def test_oversized_inputs_are_rejected_within_memory_limit():
    Path("huge.png").write_bytes(make_truncated_png(12_000, 12_000))
    load_sample_image("coffee.png", (96, 96)).save("small.png")
    y4m_header = b"YUV4MPEG2 W%d H2 F25:1 Cmono\n"
    Path("long.y4m").write_bytes(y4m_header % 2 + b"FRAME\n\0\0\0\0" * 250_001)
    Path("wide.y4m").write_bytes(y4m_header % 9000 + b"FRAME\n" + bytes(18_000))
    levels = [{"stride": 4, "instants": 1, "channels": 1, "width": 256}]
    write_model_with_network_fields("v1", "wide.safetensors", width=8192, height=8192)
    write_model_with_network_fields("v1", "long.safetensors", frames=250_001)
    write_model_with_network_fields("v1", "deep.safetensors", width=8192, height=8192, levels=levels)
    write_model_with_network_fields("v1.paper", "nerv.safetensors", scales=[5] * 5)

    messages = subprocess.check_output([sys.executable, "-c", OVERSIZED_INPUT_SCRIPT], text=True).splitlines()
    expected_fragments = [
        "megapixels",
        "megapixels",
        "limit of 64 MB",
        "not valid",
        "limit is 250,000",
        "side over 8192",
        "wrong shape",
        "frames is not valid",
        "grid is not valid",
        "nerv is not valid",
    ]
    for fragment, message in zip(expected_fragments, messages, strict=True):
        assert fragment in message, messages


def test_secrets_do_not_leak_into_messages_or_temporary_files(cli, monkeypatch, tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    monkeypatch.setenv("STEGACLI_PASSPHRASE", "hidden words")
    load_sample_image("coffee.png", (96, 96)).save("cover.png")
    key = Key.new()
    Path("bad.key").write_text(key.text().replace(":all:", ":images:"))

    def set_unsafe_image_name(header, tensors):
        header["parts"][0]["pictures"][0]["name"] = "../hidden"

    write_modified_copy(GOLDEN_DIRECTORY / "v1.decoder.safetensors", "bad.safetensors", set_unsafe_image_name)
    results = [
        cli("image-embed", "cover.png", "--text", "hidden " + os.urandom(400).hex()),
        cli("image-embed", "cover.png", "--text", "hidden"),
        cli("image-reveal", "cover.png", "--key", "bad.key"),
        cli("reveal", MODEL_PATH, "--decoder", "bad.safetensors"),
        cli("reveal", MODEL_PATH, "--decoder", GOLDEN_DIRECTORY / "v1.locked.safetensors"),
    ]
    assert [result.code for result in results] == [2, 0, 2, 2, 1]
    output = "".join(result.out + result.err for result in results)
    assert "hidden" not in output
    assert key.secret.hex() not in output
    assert list(temporary_directory.iterdir()) == []


NUMPY_READER_SCRIPT = """
import json, sys, safetensors
for path in sys.argv[1:]:
    with safetensors.safe_open(path, "numpy") as file:
        print(json.loads(file.metadata()["stegacli"])["kind"])
        assert all(file.get_tensor(name).dtype.kind in "fiu" for name in file.keys())
assert "torch" not in sys.modules
"""


def test_written_files_are_numeric_arrays_and_json_readable_without_torch(job):
    settings = stegacli.Settings(epochs=1)
    autoencoder_path = stegacli.train_autoencoder(job.images, settings=settings).model
    attention_path = stegacli.train_attention(job.video, settings=settings).model
    paths = [job.model, job.decoder, autoencoder_path, attention_path]
    kinds = subprocess.check_output([sys.executable, "-c", NUMPY_READER_SCRIPT, *paths], text=True).split()
    assert kinds == ["model", "decoder", "autoencoder", "attention"]
