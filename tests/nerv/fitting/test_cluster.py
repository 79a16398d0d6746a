"""Fitting on a Dask cluster."""

import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, Future
from support import NoteRecorder, assert_input_error, load_sample_image, make_panning_frames, make_video

import stegacli
from stegacli import Settings
from stegacli.nerv.fitting.segment_fitting import SegmentJob

SETTINGS = Settings(size=240_000, epochs=25, segment=4, device="cpu")
# Workers save a checkpoint every 40 steps, whatever the time. The first worker to reach step 60 exits there.
PRELOAD_SCRIPT = """
import os
from stegacli.training.checkpoints import Checkpoint

# Dask imports this script twice, so the original method is kept on the class.
if not hasattr(Checkpoint, "original_save"):
    Checkpoint.original_save = Checkpoint.save_if_due

def save_by_step_count(checkpoint, step, seconds):
    if step == 60:
        try:
            os.remove("crash_trigger")
            os._exit(1)
        except FileNotFoundError:
            pass
    if step % 40 == 0:
        checkpoint.original_save(step, checkpoint.seconds + 100)

Checkpoint.save_if_due = save_by_step_count
"""


@pytest.fixture
def cluster_address():
    """Start a real scheduler and two worker processes on loopback, and yield the scheduler's address."""
    Path("preload.py").write_text(PRELOAD_SCRIPT)
    common_options = ["--host", "127.0.0.1", "--scheduler-file", "scheduler.json", "--no-dashboard"]
    common_options += ["--dashboard-address", "127.0.0.1:0"]
    scheduler_arguments = ["scheduler", "--port", "0"]
    worker_arguments = ["worker", "--no-nanny", "--nthreads", "1", "--preload", "preload.py"]
    worker_arguments += ["--local-directory", "."]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *common_options], stderr=subprocess.DEVNULL
        )
        for arguments in (scheduler_arguments, worker_arguments, worker_arguments)
    ]
    try:
        with Client(scheduler_file="scheduler.json", set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(Path("scheduler.json").read_text())["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def record_client_calls(monkeypatch, method_name):
    """Return a list that receives the positional arguments of each call to a `Client` method."""
    calls = []
    original_method = getattr(Client, method_name)

    def record_call(client, *arguments, **options):
        calls.append(arguments)
        return original_method(client, *arguments, **options)

    monkeypatch.setattr(Client, method_name, record_call)
    return calls


def test_cluster_fit_survives_a_lost_worker_and_sends_only_the_cover(cluster_address, monkeypatch):
    frames = make_panning_frames(96, 64, 12)
    make_video("video.mkv", frames)
    load_sample_image("astronaut.png", (30, 30)).save("image.png")
    Path("file.txt").write_text("The private text.")
    Path("crash_trigger").touch()
    notes = NoteRecorder()
    scatter_calls = record_client_calls(monkeypatch, "scatter")
    submit_calls = record_client_calls(monkeypatch, "submit")

    cluster_settings = replace(SETTINGS, cluster=cluster_address)
    result = stegacli.embed(
        "video.mkv", "image.png", attach="file.txt", settings=cluster_settings, progress=notes
    )
    local_result = stegacli.fit("video.mkv", "local.safetensors", settings=SETTINGS)

    assert sum(note.startswith("Lost a worker") for note in notes) == 1
    assert result.clean_psnr == pytest.approx(local_result.video_psnr, abs=0.3)
    assert stegacli.verify(result.model, against="image.png").attachments == ["file.txt"]

    sent_checkpoints = [data for data, _ in scatter_calls if isinstance(data, bytes)]
    assert sent_checkpoints
    for checkpoint in sent_checkpoints:
        assert b'\\"kind\\":\\"checkpoint\\"' in checkpoint
    sent_arrays = [data for data, _ in scatter_calls if not isinstance(data, bytes)]
    assert len(sent_arrays) > len(frames)
    for array in sent_arrays:
        assert any(np.array_equal(array, frame) for frame in frames)
    for _, segment_job, remote_frames, remote_checkpoint, device_name in submit_calls:
        assert type(segment_job) is SegmentJob
        assert device_name == "cpu"
        assert all(isinstance(frame, Future) for frame in remote_frames)
        assert isinstance(remote_checkpoint, Future | None)


def test_address_without_a_scheduler_is_rejected(cli, monkeypatch):
    monkeypatch.setattr("stegacli.nerv.fitting.cluster.CONNECT_TIMEOUT_SECONDS", 0.3)
    make_video("video.mkv", make_panning_frames(32, 32, 2))
    # The socket is bound, so that no other process has the port, but it does not listen.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        host, port = reserved_socket.getsockname()
        assert_input_error(
            cli, ["fit", "video.mkv", "--cluster", f"tcp://{host}:{port}"], "no Dask scheduler"
        )
