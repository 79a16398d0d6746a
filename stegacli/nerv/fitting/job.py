"""The context that all training stages of one `fit` or `embed` call share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch.optim import Optimizer

from stegacli.errors import InputError
from stegacli.files.outputs import Output
from stegacli.media.video.segmentation import SegmentFrameSource
from stegacli.media.video.video import Video
from stegacli.nerv.fitting.method import FitMethod
from stegacli.nerv.fitting.time_budget import TimeBudget
from stegacli.nerv.fitting.workers import SegmentWorker, open_workers
from stegacli.nerv.model import NervModel
from stegacli.progress import EmbeddingLoad, Plan, Progress
from stegacli.settings import Settings
from stegacli.training.checkpoints import Checkpoint
from stegacli.training.loop import (
    Objective,
    Schedule,
    compute_trapezoid_rate,
    generate_shuffled_indices,
    run_training,
)
from stegacli.training.resume import ResumeDirectory, open_resume_directory

# The minimum duration of a job may exceed --time by this factor, plus these seconds.
MAX_OVERRUN_FACTOR = 1.1
MAX_OVERRUN_SECONDS = 2
# When --time is refused, the hint suggests this multiple of the minimum duration.
SUGGESTED_TIME_FACTOR = 1.5


@dataclass(frozen=True)
class TrainingJob:
    frame_source: SegmentFrameSource | None  # None if the source video is not available.
    method: FitMethod
    settings: Settings
    device: torch.device
    workers: dict[str, SegmentWorker]
    time_budget: TimeBudget
    resume_directory: ResumeDirectory
    progress: Progress

    def derive_job(self, *inputs: object) -> "TrainingJob":
        """Return a job for work that also depends on `inputs`, and resumes only if their `repr` is equal."""
        return replace(self, resume_directory=self.resume_directory.derive_scope(*inputs))

    def report_plan(self, model: NervModel, load: EmbeddingLoad) -> None:
        """Report the plan, or raise InputError if --time cannot be met.

        Call this after every stage has been added to `time_budget`.
        """
        self._check_time_limit(model)
        segment_count = len(model.segment_ranges)
        worker_names = ", ".join(list(self.workers)[:segment_count])
        plan = Plan(
            len(model),
            model.size,
            model.parameter_count,
            worker_names,
            self.time_budget.remaining_seconds,
            load,
            segments=segment_count,
        )
        self.progress.plan(plan)

    def train_stage(
        self,
        stage: str,
        objective: Objective[int],
        example_count: int,
        optimizers: Sequence[Optimizer],
        schedule: Schedule = compute_trapezoid_rate,
    ) -> None:
        """Train on shuffled example indices within the budget of `stage`, or load an earlier run's result."""
        budget = self.time_budget.start_stage(stage)

        def train_from_checkpoint(checkpoint: Checkpoint) -> None:
            indices = generate_shuffled_indices(example_count)
            run_training(objective, indices, optimizers, budget, self.progress, stage, schedule, checkpoint)

        self.resume_directory.load_or_train(stage, optimizers, train_from_checkpoint)

    def _check_time_limit(self, model: NervModel) -> None:
        time_limit = self.settings.seconds
        if not time_limit or self.settings.keep_poor or self.resume_directory.previous_run_seconds:
            return
        min_seconds = self.time_budget.min_total_seconds
        if min_seconds > MAX_OVERRUN_FACTOR * time_limit + MAX_OVERRUN_SECONDS:
            raise InputError(
                f"{model.source}: --time {time_limit:g}s is too short for a watchable video",
                self.time_budget.format_time_hint(SUGGESTED_TIME_FACTOR * min_seconds),
            )


@contextmanager
def open_training_job(
    source_video: Video | None,
    fitted_video: Video | None,
    output: Output,
    method: FitMethod,
    settings: Settings,
    device: torch.device,
    time_budget: TimeBudget,
    progress: Progress,
) -> Iterator[TrainingJob]:
    """Open the resume directory beside `output` and the workers, and yield a job that uses them.

    The job resumes an earlier run only if that had the same videos and `settings.fit_outcome`.
    """
    digests = [video.compute_digest() for video in (source_video, fitted_video) if video]
    with (
        open_resume_directory(output, [*digests, settings.fit_outcome], progress) as resume_directory,
        open_workers(settings, device) as workers,
    ):
        time_budget.subtract_seconds(resume_directory.previous_run_seconds)
        frame_source = SegmentFrameSource(source_video, progress) if source_video else None
        yield TrainingJob(
            frame_source, method, settings, device, workers, time_budget, resume_directory, progress
        )
