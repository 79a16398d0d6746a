"""Training of the attention module on frames from one or more videos."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files import container
from stegacli.files.inputs import Input, PathLike, to_path_list
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.transaction import write_outputs
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import read_checked_frames
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.model.steganerv.attention import (
    VARIANCE_WINDOW_SIDE,
    AttentionHeader,
    TextureAttention,
    compute_attention_loss,
)
from stegacli.settings import Settings
from stegacli.training.crops import sample_random_crops
from stegacli.training.devices import select_device, use_fast_precision, use_full_precision, use_seed
from stegacli.training.loop import StepResult, TrainingBudget, generate_shuffled_indices, run_training
from stegacli.training.weights import round_weights, serialize_weights

FRAMES_PER_VIDEO = 10
DEFAULT_EPOCHS = 50
LEARNING_RATE = 1e-3
# The loss is local, so training on crops is equivalent to training on whole frames.
CROP_SIDE = 144


@dataclass(frozen=True)
class AttentionResult:
    # None if the module was written to stdout.
    model: Path | None
    first_loss: float
    loss: float
    parameters: int
    seconds: float


@wrap_api_call
def train_attention(
    videos: PathLike | Sequence[PathLike],
    output: OutputDestination = "attention.safetensors",
    *,
    settings: Settings | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> AttentionResult:
    """Train an attention module for the paper preset on `videos`, and write it to `output`."""
    start_time = time.monotonic()
    settings = settings or Settings()
    sources = [Input.from_source(video) for video in to_path_list(videos)]
    if not sources:
        raise InputError("no videos are given", "Name at least one.")
    device = select_device(settings.device)
    model_output = Output.for_model(output, force)
    frames = []
    for source in sources:
        frames += _read_sample_frames(source, progress)

    with use_seed(settings.seed):
        attention = TextureAttention().to(device)
        initial_loss = _compute_mean_loss(attention, frames, device)
        budget = TrainingBudget((settings.epochs or DEFAULT_EPOCHS) * len(frames), settings.seconds)
        optimizer = torch.optim.Adam(attention.parameters(), LEARNING_RATE)
        run_training(
            lambda frame_index: StepResult(_compute_crop_loss(attention, frames, frame_index, device)),
            generate_shuffled_indices(len(frames)),
            [optimizer],
            budget,
            progress,
            "Training",
        )
    round_weights(attention)
    data = container.serialize_tensors(AttentionHeader(), serialize_weights(attention))
    write_outputs({model_output: data})
    return AttentionResult(
        model=model_output.path,
        first_loss=initial_loss,
        loss=_compute_mean_loss(attention, frames, device),
        parameters=sum(weight.numel() for weight in attention.parameters()),
        seconds=time.monotonic() - start_time,
    )


def _compute_crop_loss(
    attention: TextureAttention, frames: list[Tensor], frame_index: int, device: torch.device
) -> Tensor:
    """Return the loss on one random crop of the frame at `frame_index`."""
    crop_side = min(CROP_SIDE, *frames[frame_index].shape[1:])
    crop = sample_random_crops(frames, frame_index, 1, crop_side).to(device)
    with use_fast_precision(device):
        attention_maps = attention(crop)
    return compute_attention_loss(crop, attention_maps)


def _compute_mean_loss(attention: TextureAttention, frames: list[Tensor], device: torch.device) -> float:
    """Return the mean loss over `frames`. A fixed seed selects the same crops on every call."""
    with use_seed(0), use_full_precision():
        return fmean(
            _compute_crop_loss(attention, frames, index, device).item() for index in range(len(frames))
        )


def _read_sample_frames(source: Input, progress: Progress) -> list[Tensor]:
    """Return up to `FRAMES_PER_VIDEO` evenly spaced frames, each as (3, height, width)."""
    video = open_video(source, progress)
    width, height = video.metadata.size
    if min(width, height) < VARIANCE_WINDOW_SIDE:
        raise InputError(
            f"{source}: is {width}×{height}; expected at least {VARIANCE_WINDOW_SIDE} pixels on each side",
            "Use a larger video.",
        )
    frame_count = video.metadata.frame_count
    sample_indices = set(np.linspace(0, frame_count - 1, FRAMES_PER_VIDEO).round().tolist())
    frames = progress.track("Reading videos", read_checked_frames(video), frame_count)
    return [
        torch.tensor(frame).permute(2, 0, 1) for index, frame in enumerate(frames) if index in sample_indices
    ]
