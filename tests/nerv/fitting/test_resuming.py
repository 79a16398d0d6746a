"""Resuming `fit` and `embed` after an interruption."""

import errno
from pathlib import Path

import numpy as np
import pytest
from support import (
    compute_psnr,
    load_sample_image,
    make_panning_frames,
    make_video,
    read_pixels,
    read_safetensors,
)

import stegacli
from stegacli import Key, Progress, Settings
from stegacli.training.checkpoints import Checkpoint
from stegacli.training.resume import EncryptedCheckpointFile

SETTINGS = Settings(size=120_000, epochs=10, segment=4, device="cpu")
RESUME_DIRECTORY = Path("model.safetensors.resume")


class InterruptingProgress(Progress):
    """Records events, and raises KeyboardInterrupt when a stage with `stage_prefix` reaches `fraction`."""

    def __init__(self, stage_prefix=None, fraction=0):
        self.stage_prefix = stage_prefix
        self.fraction = fraction
        self.updated_stages = []
        self.notes = []

    def note(self, text):
        self.notes.append(text)

    def update(self, stage, done, psnr=None):
        self.updated_stages.append(stage)
        if self.stage_prefix and stage.startswith(self.stage_prefix) and (done or 0) >= self.fraction:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def prepare_resumable_fit(monkeypatch):
    """Write video.mkv, and make every training step save a checkpoint and report its progress."""
    monkeypatch.setattr(Checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("stegacli.training.loop.REPORT_INTERVAL_SECONDS", 0)
    make_video("video.mkv", make_panning_frames(96, 64, 8))


def interrupt_fit(fraction):
    with pytest.raises(KeyboardInterrupt):
        stegacli.fit("video.mkv", settings=SETTINGS, progress=InterruptingProgress("Fitting", fraction))


def fit_reference_model(monkeypatch):
    """Fit reference.safetensors with no interruption or checkpoints, and return the recorded progress."""
    progress = InterruptingProgress()
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "SAVE_INTERVAL_SECONDS", 100)
        stegacli.fit("video.mkv", "reference.safetensors", settings=SETTINGS, progress=progress)
    return progress


def test_resumed_fit_equals_an_uninterrupted_fit_and_takes_fewer_steps(monkeypatch):
    reference_progress = fit_reference_model(monkeypatch)
    interrupt_fit(0.9)
    assert not Path("model.safetensors").exists()

    resumed_progress = InterruptingProgress()
    stegacli.fit("video.mkv", settings=SETTINGS, progress=resumed_progress)

    assert len(resumed_progress.updated_stages) < 0.45 * len(reference_progress.updated_stages)
    assert resumed_progress.notes == [
        f"Resuming from the work in {RESUME_DIRECTORY}.",
        *reference_progress.notes,
    ]
    assert Path("model.safetensors").read_bytes() == Path("reference.safetensors").read_bytes()
    assert not RESUME_DIRECTORY.exists()


def test_damaged_checkpoints_and_those_of_another_video_are_ignored(monkeypatch):
    interrupt_fit(0.7)
    largest_path = max(RESUME_DIRECTORY.iterdir(), key=lambda path: path.stat().st_size)
    largest_path.write_bytes(largest_path.read_bytes()[:-1])
    interrupt_fit(0.9)

    # The remaining fits are not interrupted, so they need no checkpoints of their own.
    monkeypatch.setattr(Checkpoint, "SAVE_INTERVAL_SECONDS", 100)
    make_video("video.mkv", [255 - frame for frame in make_panning_frames(96, 64, 8)])
    stegacli.fit("video.mkv", settings=SETTINGS)
    fit_reference_model(monkeypatch)
    assert Path("model.safetensors").read_bytes() == Path("reference.safetensors").read_bytes()


def test_embed_resumes_in_every_stage_and_saves_no_plaintext_secret():
    image_name = "private picture.png"
    load_sample_image("astronaut.png", (70, 60)).save(image_name)
    Path("file.txt").write_text("The private text.")
    key = Key.new()

    def run_embed(progress):
        return stegacli.embed(
            "video.mkv", image_name, attach="file.txt", key=key, settings=SETTINGS, progress=progress
        )

    saved_bytes = b""
    for stage_prefix, fraction in [("Fitting the pictures", 0.8), ("Writing the frames, part 2", 0)]:
        with pytest.raises(KeyboardInterrupt):
            run_embed(InterruptingProgress(stage_prefix, fraction))
        saved_bytes += b"".join(path.read_bytes() for path in RESUME_DIRECTORY.iterdir())
    final_progress = InterruptingProgress()
    result = run_embed(final_progress)

    assert "Fitting the pictures" not in final_progress.updated_stages
    assert "Writing the frames, part 1 of 2" not in final_progress.updated_stages
    assert stegacli.reveal(result.model).attachments == ["file.txt"]
    assert compute_psnr(read_pixels(f"revealed/{image_name}"), read_pixels(image_name)) > 36
    assert not RESUME_DIRECTORY.exists()

    _, decoder_tensors = read_safetensors(result.decoder)
    decoder_secrets = [decoder_tensors[name].tobytes() for name in ("0.secret", "attachments")]
    for secret in (*decoder_secrets, key.secret, b"private"):
        assert secret not in saved_bytes
    byte_histogram = np.bincount(np.frombuffer(saved_bytes, np.uint8))
    assert byte_histogram.max() < 1.1 * len(saved_bytes) / 256


def test_fit_resumes_after_a_full_disk(cli, monkeypatch):
    arguments = ["fit", "video.mkv", "--epochs", 2, "--segment", 4, "--size", "120k"]
    write_bytes = EncryptedCheckpointFile.write_bytes

    def write_until_full(file, data):
        used_bytes = sum(path.stat().st_size for path in RESUME_DIRECTORY.glob("*"))
        if used_bytes > 100_000 and len(data) > 100:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "SAVE_INTERVAL_SECONDS", 100)
        patch.setattr(EncryptedCheckpointFile, "write_bytes", write_until_full)
        failed_run = cli(*arguments)
    assert failed_run.code == 2
    assert "No space left" in failed_run.err
    assert "The same command resumes" in failed_run.err
    assert "Resuming from" in cli(*arguments).err
    assert {path.name for path in Path().iterdir()} == {"video.mkv", "model.safetensors"}
