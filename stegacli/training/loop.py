"""The training loop, its learning-rate schedules and its optimizers. The caller supplies the objective."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_high
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from stegacli.metrics import convert_mse_to_psnr
from stegacli.progress import Progress
from stegacli.training.checkpoints import Checkpoint
from stegacli.training.muon import Muon

# The trapezoid schedule's warm-up ends after this many steps or this fraction, whichever is sooner.
WARM_UP_STEPS = 30
WARM_UP_FRACTION = 0.05
DECAY_FRACTION = 0.7
COSINE_WARM_UP_FRACTION = 0.2
REPORT_INTERVAL_SECONDS = 0.25
# The reported PSNR is the mean over this many steps.
REPORT_WINDOW_STEPS = 64
# After one warm-up step, steps are timed until either limit is reached.
MAX_TIMED_STEPS = 7
MAX_STEP_TIMING_SECONDS = 0.5


class StepResult(NamedTuple):
    loss: Tensor  # It has no autograd graph if the objective has set the gradients itself.
    error: Tensor | None = None  # The mean squared error to report, in 8-bit levels.


Example = TypeVar("Example")
Objective = Callable[[Example], StepResult]
# Maps the step index and the completed fraction of training to a fraction of the peak learning rate.
Schedule = Callable[[int, float], float]


def compute_trapezoid_rate(step: int, completed_fraction: float) -> float:
    """Return the rate of a schedule with a linear warm-up, a plateau and a linear decay to zero."""
    warm_up_rate = max((step + 1) / WARM_UP_STEPS, completed_fraction / WARM_UP_FRACTION)
    decay_rate = (1 - completed_fraction) / DECAY_FRACTION
    return min(1, warm_up_rate, decay_rate)


def compute_cosine_rate(step: int, completed_fraction: float) -> float:
    """Return the rate of NeRV's schedule: a linear warm-up from 0.1, and then a cosine decay."""
    if completed_fraction < COSINE_WARM_UP_FRACTION:
        return 0.1 + 0.9 * completed_fraction / COSINE_WARM_UP_FRACTION
    angle = math.pi * (completed_fraction - COSINE_WARM_UP_FRACTION) / (1 - COSINE_WARM_UP_FRACTION)
    return (1 + math.cos(angle)) / 2


@dataclass(frozen=True)
class TrainingBudget:
    """The length of a training run: `seconds` if that is set, or else `steps`."""

    steps: int
    seconds: float | None = None

    def get_completed_fraction(self, step: int, elapsed_seconds: float) -> float:
        if self.seconds is None:
            return step / self.steps
        # The first step always runs, even if the time is already spent.
        if step == 0:
            return 0
        return elapsed_seconds / max(self.seconds, 1e-6)


def create_network_optimizers(
    weights: Iterable[Tensor], learning_rate: float, *, decay: float = 0, graphed: bool = False
) -> list[Optimizer]:
    """Return Muon for the kernels among `weights`, and Adam for the biases. The options are Muon's."""
    weights = list(weights)
    kernels = [weight for weight in weights if weight.ndim > 1]
    biases = [weight for weight in weights if weight.ndim == 1]
    return [
        Muon(kernels, learning_rate, decay=decay, graphed=graphed),
        create_adam_optimizer(biases, learning_rate),
    ]


def create_adam_optimizer(weights: Sequence[Tensor], learning_rate: float, decay: float = 0) -> Optimizer:
    """Return AdamW with the weight `decay`. It skips weights with no gradient, so sparse steps are cheap."""
    return torch.optim.AdamW(
        weights, learning_rate, betas=(0.7, 0.99), eps=1e-12, weight_decay=decay, fused=True
    )


def run_training(
    objective: Objective[Example],
    examples: Iterable[Example],
    optimizers: Sequence[Optimizer],
    budget: TrainingBudget,
    progress: Progress,
    stage: str,
    schedule: Schedule = compute_trapezoid_rate,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Take one step for each of `examples`, until `budget` is spent.

    Training resumes at `checkpoint.step`. `budget.seconds` excludes the time that the checkpoint records.
    """
    groups = list_parameter_groups(optimizers)
    peak_rates = [group["lr"] for group in groups]
    first_step = checkpoint.step if checkpoint else 0
    previous_seconds = checkpoint.seconds if checkpoint else 0.0
    if budget.seconds is not None:
        budget = TrainingBudget(budget.steps, previous_seconds + budget.seconds)
    start_time = time.monotonic() - previous_seconds
    last_report_seconds = -math.inf
    recent_errors: deque[Tensor] = deque(maxlen=REPORT_WINDOW_STEPS)

    for step, example in enumerate(islice(examples, first_step, None), first_step):
        elapsed_seconds = time.monotonic() - start_time
        completed_fraction = budget.get_completed_fraction(step, elapsed_seconds)
        if completed_fraction >= 1:
            break
        if checkpoint:
            checkpoint.save_if_due(step, elapsed_seconds)

        loss, error = objective(example)
        rate_factor = schedule(step, completed_fraction)
        for group, peak_rate in zip(groups, peak_rates, strict=True):
            group["lr"] = peak_rate * rate_factor
        _update_weights(loss, optimizers)

        if error is not None:
            recent_errors.append(error.detach())
        if elapsed_seconds >= last_report_seconds + REPORT_INTERVAL_SECONDS:
            last_report_seconds = elapsed_seconds
            progress.update(stage, completed_fraction, _compute_mean_psnr(recent_errors))
    progress.update(stage, 1)


def measure_step_seconds(objective: Callable[[], StepResult], optimizers: Sequence[Optimizer]) -> float:
    """Return the median duration of a step. This updates the weights, so pass a disposable network."""

    def time_step() -> float:
        start_time = time.monotonic()
        _update_weights(objective().loss, optimizers)
        # Reading a value waits for the device to finish the step.
        optimizers[-1].param_groups[0]["params"][0].sum().item()
        return time.monotonic() - start_time

    # The first step includes one-time setup, so its duration is discarded.
    time_step()
    durations: list[float] = []
    while len(durations) < MAX_TIMED_STEPS and sum(durations) < MAX_STEP_TIMING_SECONDS:
        durations.append(time_step())
    return median_high(durations)


def generate_shuffled_indices(example_count: int, generator: torch.Generator | None = None) -> Iterator[int]:
    """Yield an endless series of epochs, each a random permutation of `range(example_count)`."""
    while True:
        yield from torch.randperm(example_count, generator=generator).tolist()


def list_parameter_groups(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return list(chain.from_iterable(optimizer.param_groups for optimizer in optimizers))


def _update_weights(loss: Tensor, optimizers: Sequence[Optimizer]) -> None:
    if loss.requires_grad:
        loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _compute_mean_psnr(errors: Sequence[Tensor]) -> float | None:
    if not errors:
        return None
    geometric_mean = torch.stack(list(errors)).log().mean().exp().item()
    return convert_mse_to_psnr(geometric_mean)
