"""Fitting one segment to its frames. A cluster worker receives only these inputs, and runs only this code."""

import gc
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch

from stegacli.errors import DeviceError
from stegacli.files.container import Tensors
from stegacli.media.video.frame_store import FrameSequence, sample_frame_indexes
from stegacli.metrics import compute_frame_and_worst_patch_mse
from stegacli.nerv import detail
from stegacli.nerv.fitting.method import FitMethod
from stegacli.nerv.segment import ModelSegment
from stegacli.nerv.shape import NetworkShape
from stegacli.progress import Progress
from stegacli.training.checkpoints import Checkpoint, CheckpointFile
from stegacli.training.devices import translate_memory_errors, use_seed
from stegacli.training.loop import TrainingBudget, generate_shuffled_indices, run_training
from stegacli.training.precision import round_to_precision
from stegacli.training.weights import round_weights

FITTING_STAGE = "Fitting the video"
# All threads share torch's default generator.
_RANDOM_STATE_LOCK = threading.Lock()


@dataclass(frozen=True)
class SegmentJob:
    method: FitMethod
    shape: NetworkShape
    seed: int
    epochs: int | None
    precision: str
    detail_depth: int
    seconds: float | None = None  # The remaining training time, or None for no limit.


def fit_segment(
    job: SegmentJob,
    frames: FrameSequence,
    checkpoint_file: CheckpointFile,
    progress: Progress,
    device: torch.device,
) -> Tensors:
    """Fit a segment to `frames`, and return its stored tensors.

    If `device` runs out of memory, retry with smaller batches, and then without caching the frames on it.
    """
    # With a fixed number of epochs, batches would mean fewer steps and a worse fit.
    batch_size = 1 if job.epochs else job.method.get_batch_size(job.shape.size, device)
    cache_frames = device.type != "cpu"
    start_time = time.monotonic()

    def train_segment() -> ModelSegment:
        progress.update(FITTING_STAGE, 0)
        with _RANDOM_STATE_LOCK, use_seed(job.seed):
            fitter = job.method.create_fitter(job.shape, frames, device, cache_frames, job.precision)
            checkpoint = Checkpoint(checkpoint_file, "fit", fitter.get_state, fitter.optimizers)
            if not checkpoint.step:
                fitter.initialize_network()
        remaining_seconds = job.seconds
        if remaining_seconds:
            remaining_seconds -= time.monotonic() - start_time
        run_training(
            fitter.compute_step,
            _generate_batches(len(frames), batch_size, job.seed),
            fitter.optimizers,
            TrainingBudget(job.method.count_fit_steps(len(frames), job.epochs), remaining_seconds),
            progress,
            FITTING_STAGE,
            fitter.update_schedule,
            checkpoint,
        )
        fitter.finalize_network(progress)
        round_weights(fitter.network, job.precision)
        return replace(ModelSegment.from_network(fitter.network, device), precision=job.precision)

    while True:
        try:
            with translate_memory_errors(device):
                return _finalize_segment(train_segment(), frames, job, progress)
        except DeviceError:
            if batch_size == 1 and not cache_frames:
                raise
        finally:
            # A fitter has reference cycles, so its frames would otherwise accumulate across segments.
            gc.collect()
        cache_frames = batch_size > 1
        batch_size = max(1, batch_size // 2)
        torch.cuda.empty_cache()


def _generate_batches(frame_count: int, batch_size: int, seed: int) -> Iterator[tuple[int, ...]]:
    frame_indices = generate_shuffled_indices(frame_count, torch.Generator().manual_seed(seed))
    while True:
        yield tuple(islice(frame_indices, batch_size))


def _finalize_segment(
    segment: ModelSegment, frames: FrameSequence, job: SegmentJob, progress: Progress
) -> Tensors:
    """Add the job's detail layer to `segment`, measure its errors, and return its stored tensors."""
    if job.detail_depth:
        _fit_detail_layer(segment, frames, job.detail_depth, job.seed)
    for index in progress.track("Measuring", range(len(frames)), len(frames)):
        frame_error, patch_error = compute_frame_and_worst_patch_mse(
            segment.render_frame(index), frames[index]
        )
        segment.frame_errors.append(frame_error)
        segment.patch_errors.append(patch_error)
    return segment.to_tensors()


def _fit_detail_layer(segment: ModelSegment, frames: FrameSequence, depth: int, seed: int) -> None:
    """Store the `depth` strongest principal components of the network's residual in the detail layer."""

    def compute_residual(frame_index: int) -> torch.Tensor:
        return torch.from_numpy(frames[frame_index]).to(segment.device) - segment.render_base_frame(
            frame_index
        )

    with _RANDOM_STATE_LOCK, use_seed(seed):
        sampled_residuals = map(compute_residual, sample_frame_indexes(len(segment)))
        directions = detail.compute_principal_directions(sampled_residuals)
    patterns = directions[-depth:].half().float().to(segment.device)
    frame_values = []
    for index in range(len(frames)):
        values = detail.project_blocks(compute_residual(index), patterns)
        frame_values.append(round_to_precision(values, segment.layer_precision).half())
    segment.detail_values = torch.stack(frame_values)
    segment.detail_patterns = patterns
