"""Fitting a whole video segment by segment, with finished segments kept in the resume directory."""

import math
import time
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean

import numpy as np

from stegacli.errors import InputError, ReadBackError
from stegacli.files.container import Tensors
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.segmentation import SegmentStatistics
from stegacli.metrics import convert_mse_to_psnr
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.fitting.segment_fitting import FITTING_STAGE, SegmentJob
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.nerv.fitting.workers import SegmentWorker, distribute_segments
from stegacli.nerv.model import NervModel
from stegacli.progress import Progress
from stegacli.training.checkpoints import CheckpointFile

MIN_WATCHABLE_PSNR_DB = 20
# When --time gives too low a PSNR, the hint suggests this multiple of the elapsed time.
SUGGESTED_RETRY_TIME_FACTOR = 4


class VideoFitter:
    """Fits a model to the job's source video.

    The constructor reads the video, plans the segments and adds the fit to the job's time budget. `model`
    has no weights until `fit_segments` returns.
    """

    def __init__(self, job: TrainingJob, precision: str = "float16", detail_depth: int = 0) -> None:
        assert job.frame_source
        self._job = job
        self._frame_source = job.frame_source
        self._detail_depth = detail_depth
        self._resume_directory = job.resume_directory.derive_scope(precision, detail_depth, is_fit=True)

        method = job.method
        if precision == "compact":
            factor = method.compact_step_factor
            method = replace(method, epochs=factor * method.epochs, min_steps=factor * method.min_steps)

        video = job.frame_source.video
        video.report_omitted_content()
        self._segment_statistics, playback = self._load_or_scan_outline()
        shapes = method.plan_shapes(
            video.metadata.size, self._segment_statistics, job.settings.size, precision
        )
        self.model = NervModel(video.source, shapes, playback, precision, job.device, self._load_segment)
        self.throughput = ThroughputEstimate(method, shapes[0], job.device, precision)

        self._errors_by_segment: dict[int, list[float]] = {}
        self._pending_indices: list[int] = []
        for segment_index in range(len(shapes)):
            if frame_errors := self._load_finished_errors(segment_index):
                self._errors_by_segment[segment_index] = frame_errors
            else:
                self._pending_indices.append(segment_index)
        self._pending_lengths = [shapes[index].frames for index in self._pending_indices]
        self._add_to_time_budget()

    def fit_segments(self) -> None:
        """Fit every segment that an earlier run has not finished, and set `model.frame_errors`."""
        job = self._job
        if len(self.model.segment_ranges) > 1:
            self._save_outline()
        budget = job.time_budget.start_stage(FITTING_STAGE)
        deadline = None if budget.seconds is None else time.monotonic() + budget.seconds
        fit_pending_segment = partial(self._fit_pending_segment, deadline=deadline)
        distribute_segments(
            list(job.workers.values()), self._pending_lengths, fit_pending_segment, job.progress
        )

        self.model.frame_errors = []
        for segment_index in sorted(self._errors_by_segment):
            self.model.frame_errors += self._errors_by_segment[segment_index]
        if self.model.psnr < MIN_WATCHABLE_PSNR_DB:
            job.progress.note(
                f"At {self.model.psnr:.1f} dB, the video is too poor to watch. Raise --epochs or --size."
            )

    def _load_or_scan_outline(self) -> tuple[list[SegmentStatistics], PlaybackMetadata]:
        """Return the segmentation and the playback metadata. A saved outline avoids decoding the video."""
        video = self._frame_source.video
        if outline := self._resume_directory.load_tensors("outline"):
            rows = outline["pieces"].tolist()
            statistics = [SegmentStatistics(int(frame_count), change) for frame_count, change in rows]
            return statistics, video.get_playback(tuple(outline["ticks"].tolist()))
        method = self._job.method
        statistics = self._frame_source.split_into_segments(
            method.get_max_segment_length(video.metadata.size, self._job.settings),
            single_segment=not method.get_default_segment_length,
        )
        return statistics, video.get_playback(())

    def _save_outline(self) -> None:
        outline: Tensors = {
            "pieces": np.array(self._segment_statistics),
            "ticks": np.array(self.model.playback.timestamps),
        }
        self._resume_directory.save_tensors("outline", outline)

    def _add_to_time_budget(self) -> None:
        """Add the fit as a stage whose steps are rounds, in which each worker fits one segment."""
        throughput = self.throughput
        method = throughput.method
        overheads = []
        step_counts = []
        for segment_index in self._pending_indices:
            shape = self.model.shapes[segment_index]
            initialization_seconds = throughput.estimate_initialization_seconds(shape)
            overheads.append(initialization_seconds + throughput.estimate_finalization_seconds(shape))
            step_counts.append(method.count_fit_steps(shape.frames, self._job.settings.epochs))
        mean_overhead = fmean(overheads) if overheads else 0.0
        mean_step_count = fmean(step_counts) if step_counts else 0.0

        round_count = self._count_remaining_rounds(0)
        full_round_seconds = mean_overhead + mean_step_count * throughput.seconds_per_step
        min_round_seconds = mean_overhead + method.min_watchable_steps * throughput.seconds_per_step
        self._job.time_budget.add_stage(FITTING_STAGE, round_count, full_round_seconds)
        self._job.time_budget.min_training_seconds += round_count * min_round_seconds

    def _fit_pending_segment(
        self, worker: SegmentWorker, queue_index: int, progress: Progress, deadline: float | None
    ) -> None:
        """Fit the segment `_pending_indices[queue_index]`. `deadline` is the monotonic end of the stage."""
        settings = self._job.settings
        segment_index = self._pending_indices[queue_index]
        frames = self._frame_source.load_frames(self.model.segment_ranges[segment_index])
        segment_job = SegmentJob(
            method=self.throughput.method,
            shape=self.model.shapes[segment_index],
            seed=(settings.seed + segment_index) % 2**63,
            epochs=settings.epochs,
            precision=self.throughput.precision,
            detail_depth=self._detail_depth,
            seconds=None if deadline is None else self._allocate_segment_seconds(queue_index, deadline),
        )
        checkpoint_file = self._resume_directory.get_file(f"segment {segment_index}, unfinished")
        tensors = worker(segment_job, frames, checkpoint_file, progress)
        self._errors_by_segment[segment_index] = tensors["frames.errors"].tolist()
        self._check_time_limited_quality()
        self._save_segment(segment_index, tensors)
        checkpoint_file.path.unlink(missing_ok=True)

    def _allocate_segment_seconds(self, queue_index: int, deadline: float) -> float:
        """Return the training time of a pending segment: at least a third of its part of the stage."""
        if len(self._job.workers) == 1:
            fraction = self._pending_lengths[queue_index] / sum(self._pending_lengths[queue_index:])
        else:
            fraction = 1 / self._count_remaining_rounds(queue_index)
        seconds = fraction * (deadline - time.monotonic())
        shape = self.model.shapes[self._pending_indices[queue_index]]
        return max(seconds - self.throughput.estimate_finalization_seconds(shape), seconds / 3)

    def _count_remaining_rounds(self, queue_index: int) -> int:
        """Return the number of segments that each worker has left when `queue_index` starts."""
        worker_count = len(self._job.workers)
        return math.ceil(len(self._pending_indices) / worker_count) - queue_index // worker_count

    def _check_time_limited_quality(self) -> None:
        """Raise ReadBackError as soon as a fit that --time has shortened has too low a mean PSNR."""
        settings = self._job.settings
        time_budget = self._job.time_budget
        # The list is a snapshot, since other workers may add segments meanwhile.
        frame_errors = chain.from_iterable(list(self._errors_by_segment.values()))
        psnr_db = fmean(map(convert_mse_to_psnr, frame_errors))
        is_shortened = (settings.seconds or math.inf) < time_budget.full_training_seconds
        if psnr_db < MIN_WATCHABLE_PSNR_DB and is_shortened and not settings.keep_poor:
            raise ReadBackError(
                f"{self.model.source}: reached {psnr_db:.1f} dB within --time, too poor to watch",
                time_budget.format_time_hint(SUGGESTED_RETRY_TIME_FACTOR * time_budget.elapsed_seconds),
            )

    def _save_segment(self, segment_index: int, tensors: Tensors) -> None:
        self._resume_directory.save_tensors(f"segment {segment_index}", tensors)
        summary = {"errors": tensors["frames.errors"], "size": np.array(self._get_file_size(segment_index))}
        self._resume_directory.save_tensors(f"summary {segment_index}", summary)

    def _load_segment(self, segment_index: int) -> Tensors:
        tensors = self._resume_directory.load_tensors(f"segment {segment_index}")
        if tensors is None:
            self._get_segment_file(segment_index).path.unlink(missing_ok=True)
            raise InputError(
                f"{self._resume_directory.path}: the saved segment {segment_index + 1} is damaged",
                "Run the same command again to refit that segment.",
            )
        return tensors

    def _load_finished_errors(self, segment_index: int) -> list[float]:
        """Return the frame errors of a segment that is saved completely, or else an empty list.

        The summary records the size of the segment's file, so that the file need not be decrypted.
        """
        summary = self._resume_directory.load_tensors(f"summary {segment_index}")
        if not summary or summary["size"] != self._get_file_size(segment_index):
            return []
        return summary["errors"].tolist()

    def _get_segment_file(self, segment_index: int) -> CheckpointFile:
        return self._resume_directory.get_file(f"segment {segment_index}")

    def _get_file_size(self, segment_index: int) -> int:
        path = self._get_segment_file(segment_index).path
        return path.stat().st_size if path.exists() else 0
