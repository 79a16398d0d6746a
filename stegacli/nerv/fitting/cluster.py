"""Fitting segments on the workers of a Dask cluster.

A worker receives a segment's frames once. Each task then trains from one checkpoint to the next and returns
it to the client, so that another worker or a later run can resume from it.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from stegacli.errors import InputError
from stegacli.extras import import_optional
from stegacli.files import container
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.frame_store import FrameSequence
from stegacli.nerv.fitting.segment_fitting import FITTING_STAGE, SegmentJob, fit_segment
from stegacli.progress import Progress
from stegacli.training.checkpoints import CheckpointFile
from stegacli.training.devices import select_device

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.2
# The limit on consecutive worker losses with no checkpoint between them.
MAX_WORKER_LOSSES = 3
RETRY_HINT = "Check the cluster, and run the same command again to resume."


def fit_on_cluster(
    client: Any,
    worker_address: str,
    device_name: str | None,
    job: SegmentJob,
    frames: FrameSequence,
    checkpoint_file: CheckpointFile,
    progress: Progress,
) -> container.Tensors:
    """Fit one segment through the Dask `client`, and return its tensors.

    `worker_address` is a preference, which keeps one segment on each GPU. If that worker is gone, Dask
    chooses another.
    """
    deadline = time.monotonic() + (job.seconds or 0)
    # Dask reruns a task by itself, but cannot recreate scattered data, so a lost worker cancels the task.
    comm_closed_error = import_optional("distributed.comm", "cluster").CommClosedError
    worker_loss_errors = (CancelledError, comm_closed_error, TimeoutError, KeyError)

    def scatter_data(data: Pixels | bytes | None) -> Any:
        progress.update(FITTING_STAGE, None)
        is_worker_available = worker_address in client.nthreads()
        if data is None:
            return None
        if is_worker_available:
            return client.scatter(data, [worker_address], hash=False, timeout=1)
        return client.scatter(data, None, hash=False, timeout=WORKER_TIMEOUT_SECONDS + 1)

    loss_count = 0
    while loss_count < MAX_WORKER_LOSSES and client.status == "running":
        with suppress(*worker_loss_errors):
            remote_frames = [scatter_data(frames[index]) for index in range(len(frames))]
            while True:
                if job.seconds:
                    job = replace(job, seconds=deadline - time.monotonic())
                task = client.submit(
                    _fit_until_checkpoint,
                    job,
                    remote_frames,
                    scatter_data(checkpoint_file.read_bytes()),
                    device_name,
                    workers=[worker_address],
                    allow_other_workers=True,
                    pure=False,
                )
                state = _wait_for_task(task, progress)
                progress.update(FITTING_STAGE, state.completed_fraction, state.psnr)
                if state.tensors:
                    return state.tensors
                checkpoint_file.write_bytes(state.checkpoint_bytes)
                loss_count = 0
        loss_count += 1
        progress.note("Lost a worker. Its segment resumes from its last checkpoint.")
    raise InputError(
        "the cluster is unreachable, or keeps losing its workers, perhaps for lack of memory", RETRY_HINT
    )


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at `address`, whose workers must have this stegacli version."""
    distributed = import_optional("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{address}: no Dask scheduler answers there", "Give an address such as tcp://127.0.0.1:8786."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"{address}: has no workers", f"Start one with: dask worker {address}"
            ) from error
        _check_worker_versions(client)
        yield client


def _check_worker_versions(client: Any) -> None:
    local_version = metadata.version("stegacli")
    worker_versions = client.run(metadata.version, "stegacli", on_error="return")
    for worker_address, worker_version in worker_versions.items():
        if worker_version != local_version:
            raise InputError(
                f"worker {worker_address}: lacks stegacli {local_version}",
                "Install it there, and on the scheduler.",
            )


def _wait_for_task(task: Any, progress: Progress) -> Any:
    # This polls, since a timeout on `result` would also abort the transfer of the result.
    while not task.done():
        progress.update(FITTING_STAGE, None)
        time.sleep(POLL_INTERVAL_SECONDS)
    return task.result()


class _CheckpointReadyError(Exception):
    """Ends a worker's task when it has a checkpoint to return."""


@dataclass
class _RemoteFitState(CheckpointFile, Progress):
    """The result of a task. On the worker, it also acts as the checkpoint file and the progress receiver."""

    checkpoint_bytes: bytes | None
    completed_fraction: float = 0
    psnr: float | None = None
    tensors: container.Tensors | None = None

    def read_bytes(self) -> bytes | None:
        return self.checkpoint_bytes

    def write_bytes(self, data: bytes) -> None:
        self.checkpoint_bytes = data
        raise _CheckpointReadyError

    def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
        if stage == FITTING_STAGE:
            self.completed_fraction = done or self.completed_fraction
            self.psnr = psnr or self.psnr


def _fit_until_checkpoint(
    job: SegmentJob, frames: Sequence[Pixels], checkpoint_bytes: bytes | None, device_name: str | None
) -> _RemoteFitState:
    """Train on a worker until the next checkpoint is due, or the segment is finished."""
    # Dask limits torch to one thread by default.
    torch.set_num_threads(import_optional("distributed", "cluster").get_worker().state.nthreads)
    state = _RemoteFitState(Path("checkpoint"), checkpoint_bytes)
    try:
        state.tensors = fit_segment(job, frames, state, state, select_device(device_name))
        state.checkpoint_bytes = None
    except _CheckpointReadyError:
        pass
    except Exception as error:
        # Not every exception can be pickled, but its text always reaches the client.
        raise InputError(f"a worker failed: {error}", getattr(error, "hint", RETRY_HINT)) from None
    return state
