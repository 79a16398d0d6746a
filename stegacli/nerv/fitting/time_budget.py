"""Estimates of how long training takes, and the division of --time among its stages."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from stegacli.nerv.fitting.method import FitMethod, NetworkFitter
from stegacli.nerv.segment import ModelSegment
from stegacli.nerv.shape import GridShape, NetworkShape
from stegacli.training.devices import translate_memory_errors, use_seed
from stegacli.training.loop import TrainingBudget, measure_step_seconds

# The cost of each frame, in frame renderings: initializing from it before the fit, and measuring it twice
# afterwards.
INITIALIZATION_COST = 1.3
MEASUREMENT_COST = 2.2
# Choosing one block code takes as long as rendering this many pixels.
PIXELS_PER_CODE = 256
# Learning the atoms takes as long as choosing this many block codes, or, in a small segment, as long as
# choosing all its codes this many times.
ATOM_LEARNING_COST_CODES = 130_000
ATOM_LEARNING_COST_FACTOR = 5
# Rendering is timed repeatedly, until it has taken `MAX_TIMING_SECONDS`.
MIN_TIMING_RUNS = 2
MAX_TIMING_RUNS = 5
MAX_TIMING_SECONDS = 0.2


class _StageEstimate(NamedTuple):
    step_count: int
    seconds: float


class TimeBudget:
    """Divides a time limit among named training stages, and reserves time to verify and save the output.

    Attributes:
        finalization_seconds: The time to reserve after the last stage.
        min_training_seconds: The time that the stages take when they are cut as short as possible.
        full_training_seconds: The time that the stages take without a limit.
    """

    def __init__(self, seconds: float | None) -> None:
        """Start the clock. `seconds` is the limit for the whole call, or None for no limit."""
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._pending_stages: dict[str, _StageEstimate] = {}
        self.finalization_seconds = 0.0
        self.min_training_seconds = 0.0
        self.full_training_seconds = 0.0
        self._start_time = time.monotonic()

    @property
    def remaining_seconds(self) -> float:
        """The estimated time of the stages that have not started, and of finalization."""
        return self._allocate_training_seconds() + self.finalization_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def min_total_seconds(self) -> float:
        return self.elapsed_seconds + self.min_training_seconds + self.finalization_seconds

    def add_stage(self, stage: str, step_count: int, seconds_per_step: float) -> None:
        seconds = step_count * seconds_per_step
        self._pending_stages[stage] = _StageEstimate(step_count, seconds)
        self.full_training_seconds += seconds

    def start_stage(self, stage: str) -> TrainingBudget:
        """Return the budget of `stage`. Under a limit, it gets a proportional part of the remaining time."""
        time_scale = self._allocate_training_seconds() / max(1e-9, self._sum_pending_seconds())
        estimate = self._pending_stages.pop(stage)
        seconds = None if self._deadline is None else estimate.seconds * time_scale
        return TrainingBudget(max(1, estimate.step_count), seconds)

    def subtract_seconds(self, seconds: float) -> None:
        """Move the deadline forward by the `seconds` that an interrupted run has already spent."""
        if self._deadline is not None:
            self._deadline -= seconds

    def format_time_hint(self, suggested_seconds: float) -> str:
        """Return a hint that suggests --time `suggested_seconds`, or no limit if full training is faster."""
        full_training_note = f"Full training takes about {self.full_training_seconds:,.0f} s."
        if suggested_seconds > self.full_training_seconds:
            return f"Leave out --time. {full_training_note}"
        return f"Give --time {suggested_seconds:.0f}s for a rough video. {full_training_note}"

    def _sum_pending_seconds(self) -> float:
        return sum(estimate.seconds for estimate in self._pending_stages.values())

    def _allocate_training_seconds(self) -> float:
        """Return the time for all pending stages. Under a limit, it is at least a third of what remains."""
        if self._deadline is None or not self._pending_stages:
            return self._sum_pending_seconds()
        seconds_to_deadline = self._deadline - time.monotonic()
        return max(seconds_to_deadline - self.finalization_seconds, seconds_to_deadline / 3, 0)


@dataclass
class ThroughputEstimate:
    """The speed of training and rendering on `device`, measured on first use with an untrained network."""

    method: FitMethod
    shape: NetworkShape
    device: torch.device
    precision: str = "float16"

    @cached_property
    def seconds_per_step(self) -> float:
        with translate_memory_errors(self.device):
            fitter = self._create_fitter()
            return measure_step_seconds(lambda: fitter.compute_step([0]), fitter.optimizers)

    @cached_property
    def seconds_per_frame(self) -> float:
        segment = ModelSegment.from_network(self._create_fitter().network, self.device)
        durations: list[float] = []
        while len(durations) < MAX_TIMING_RUNS:
            start_time = time.monotonic()
            segment.render_frame(0)
            durations.append(time.monotonic() - start_time)
            if len(durations) >= MIN_TIMING_RUNS and sum(durations) >= MAX_TIMING_SECONDS:
                break
        return min(durations)

    def estimate_initialization_seconds(self, shape: NetworkShape) -> float:
        """Return the time that a segment of `shape` takes before its first training step."""
        return INITIALIZATION_COST * shape.frames * self.seconds_per_frame

    def estimate_finalization_seconds(self, shape: NetworkShape) -> float:
        """Return the time that a segment of `shape` takes after its last training step."""
        cost_in_frames = MEASUREMENT_COST * shape.frames
        if isinstance(shape, GridShape) and shape.codes:
            learning_cost = min(ATOM_LEARNING_COST_CODES, ATOM_LEARNING_COST_FACTOR * shape.codes)
            cost_in_codes = shape.codes + learning_cost
            cost_in_frames += PIXELS_PER_CODE * cost_in_codes / (shape.width * shape.height)
        return cost_in_frames * self.seconds_per_frame

    def _create_fitter(self) -> NetworkFitter:
        black_frame = np.zeros((self.shape.height, self.shape.width, 3), np.uint8)
        cache_frames = False
        with use_seed(0):
            return self.method.create_fitter(
                self.shape, [black_frame], self.device, cache_frames, self.precision
            )
