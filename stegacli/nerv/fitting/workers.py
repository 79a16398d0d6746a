"""Fitting segments in parallel, on local devices or on the workers of a cluster."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from stegacli.files.container import Tensors
from stegacli.media.video.frame_store import FrameSequence
from stegacli.nerv.fitting.cluster import connect_to_cluster, fit_on_cluster
from stegacli.nerv.fitting.segment_fitting import FITTING_STAGE, SegmentJob, fit_segment
from stegacli.progress import Progress
from stegacli.settings import Settings
from stegacli.training.checkpoints import CheckpointFile

SegmentWorker = Callable[[SegmentJob, FrameSequence, CheckpointFile, Progress], Tensors]

# The combined progress stays below 1 until every segment has been finalized.
MAX_UNFINISHED_FRACTION = 0.999


@contextmanager
def open_workers(settings: Settings, device: torch.device) -> Iterator[dict[str, SegmentWorker]]:
    """Yield the workers by name: those of `settings.cluster`, or else one for each local device."""
    if settings.cluster:
        with connect_to_cluster(settings.cluster) as client:
            yield {
                address: partial(fit_on_cluster, client, address, settings.device)
                for address in client.nthreads()
            }
        return
    devices = [device]
    if device == torch.device("cuda") and torch.cuda.device_count() > 1:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    yield {str(worker_device): partial(fit_segment, device=worker_device) for worker_device in devices}


def distribute_segments(
    workers: Sequence[SegmentWorker],
    segment_lengths: Sequence[int],
    process_segment: Callable[[SegmentWorker, int, Progress], None],
    progress: Progress,
) -> None:
    """Call `process_segment` with each index into `segment_lengths`, in order, as `workers` become idle."""
    if len(segment_lengths) == 1:
        process_segment(workers[0], 0, progress)
        return
    completed_frames = [0.0] * len(segment_lengths)
    progress_lock = threading.Lock()
    stop_event = threading.Event()
    pending_indices = iter(range(len(segment_lengths)))

    @dataclass
    class SegmentProgress(Progress):
        """Adds one segment's progress to the total. An update also cancels the worker after `stop_event`."""

        segment_index: int

        def note(self, text: str) -> None:
            with progress_lock:
                progress.note(text)

        def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
            if stop_event.is_set():
                raise CancelledError
            if stage == FITTING_STAGE and done is not None:
                with progress_lock:
                    completed_frames[self.segment_index] = done * segment_lengths[self.segment_index]
                    total_fraction = sum(completed_frames) / sum(segment_lengths)
                    progress.update(FITTING_STAGE, min(MAX_UNFINISHED_FRACTION, total_fraction), psnr)

    def run_worker(worker: SegmentWorker) -> None:
        for index in pending_indices:
            process_segment(worker, index, SegmentProgress(index))

    if len(workers) == 1:
        run_worker(workers[0])
    else:
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                for future in as_completed([pool.submit(run_worker, worker) for worker in workers]):
                    future.result()
            finally:
                stop_event.set()
    progress.update(FITTING_STAGE, 1)
