"""The training loop, the Muon optimizer and the time budget."""

import pytest
import torch

from stegacli import Progress
from stegacli.nerv.fitting.time_budget import TimeBudget
from stegacli.training.loop import (
    StepResult,
    TrainingBudget,
    create_adam_optimizer,
    generate_shuffled_indices,
    run_training,
)
from stegacli.training.muon import orthogonalize_matrices


def test_training_visits_every_example_in_each_epoch_and_converges():
    weight = torch.zeros(1, requires_grad=True)
    visited_examples = []

    def compute_loss(example):
        visited_examples.append(example)
        error = (weight - 3).square().sum()
        return StepResult(error, error)

    optimizers = [create_adam_optimizer([weight], 0.1)]
    run_training(compute_loss, generate_shuffled_indices(5), optimizers, TrainingBudget(200), Progress(), "")

    assert len(visited_examples) == 200
    for epoch_start in range(0, 200, 5):
        assert sorted(visited_examples[epoch_start : epoch_start + 5]) == list(range(5))
    assert weight.item() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("shape", [(16, 80), (80, 16)])
def test_orthogonalization_moves_singular_values_near_one(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.logspace(0, 1, shape[0])[:, None]
    (orthogonalized,) = orthogonalize_matrices(matrix)
    singular_values = torch.linalg.svdvals(orthogonalized)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3


def test_time_budget_divides_the_limit_among_stages_and_absorbs_delays(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    time_budget = TimeBudget(110)
    time_budget.add_stage("first", 30, 1)
    time_budget.add_stage("second", 10, 1)
    time_budget.finalization_seconds = 10
    assert time_budget.start_stage("first").seconds == pytest.approx(75)

    monkeypatch.setattr("time.monotonic", lambda: 80)
    second_budget = time_budget.start_stage("second")
    assert second_budget.seconds == pytest.approx(20)
    assert second_budget.get_completed_fraction(1000, 10) == 0.5
    assert second_budget.get_completed_fraction(1, 20) == 1
