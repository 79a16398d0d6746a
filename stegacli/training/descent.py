"""Gradient descent with Barzilai-Borwein step sizes, for a few steps on a nearly quadratic function.

torch's L-BFGS converges as well, but importing any of its optimizers takes longer than marking a small image.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_STEP_SIZE_FACTOR = 20  # Relative to the initial step size.


def minimize_function(
    evaluate: Callable[[Tensor], tuple[float, Tensor]], start: Tensor, step_size: float, iteration_count: int
) -> Tensor:
    """Return the visited point with the lowest score. `evaluate` returns a point's score and gradient."""
    min_curvature = 1 / (MAX_STEP_SIZE_FACTOR * step_size)
    best_point = point = start
    best_score, gradient = evaluate(point)
    for _ in range(iteration_count):
        step = -step_size * gradient
        previous_gradient = gradient
        point = point + step
        score, gradient = evaluate(point)
        if score < best_score:
            best_score = score
            best_point = point
        # The next step size is the inverse of the curvature along the last step.
        gradient_change = gradient - previous_gradient
        curvature = gradient_change.square().sum() / torch.sum(step * gradient_change).abs().clamp_min(1e-20)
        step_size = 1 / max(curvature.item(), min_curvature)
    return best_point
