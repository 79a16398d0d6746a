"""The Muon optimizer for convolution kernels. torch's implementation accepts only matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stegacli.training.cuda_graph import GraphedFunction

# The Newton-Schulz quintic that drives every singular value towards 1 (Jordan et al., 2024).
LINEAR_COEFFICIENT = 3.4445
CUBIC_COEFFICIENT = -4.775
QUINTIC_COEFFICIENT = 2.0315
NEWTON_SCHULZ_ITERATIONS = 4
MOMENTUM = 0.9
# Updates are scaled to the typical RMS of Adam's, so that the same learning rates apply.
UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates, and decoupled weight decay."""

    def __init__(
        self, kernels: Iterable[Tensor], lr: float, *, decay: float = 0, graphed: bool = False
    ) -> None:
        """If `graphed`, orthogonalize in a CUDA graph. Every step must then update the same `kernels`."""
        super().__init__(kernels, {"lr": lr, "decay": decay})
        self._orthogonalize = GraphedFunction(orthogonalize_matrices) if graphed else orthogonalize_matrices

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        if not kernels:
            return
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        gradients = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        if group["decay"]:
            torch._foreach_mul_(kernels, 1 - group["lr"] * group["decay"])

        # The kernels are channels-last in memory, so this flattening needs no copy.
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        updates = self._orthogonalize(*(direction.movedim(1, -1).flatten(1) for direction in directions))
        for kernel, update in zip(kernels, updates, strict=True):
            kernel_view = kernel.movedim(1, -1)
            step_size = group["lr"] * UPDATE_RMS * max(update.shape) ** 0.5
            kernel_view.add_(update.reshape(kernel_view.shape), alpha=-step_size)


def orthogonalize_matrices(*matrices: Tensor) -> list[Tensor]:
    """Return `matrices` with their singular values near 1.

    The iteration runs on each matrix's smaller Gram matrix, and batches the Gram matrices of one size.
    """
    indices_by_size = defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_size[min(matrix.shape)].append(index)
    results = list(matrices)
    for indices in indices_by_size.values():
        gram_matrices = torch.stack([_compute_gram_matrix(matrices[index]) for index in indices])
        for index, factor in zip(indices, _compute_orthogonalizing_factors(gram_matrices), strict=True):
            matrix = matrices[index]
            results[index] = matrix @ factor.T if _is_tall(matrix) else factor @ matrix
    return results


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def _compute_gram_matrix(matrix: Tensor) -> Tensor:
    return matrix.T @ matrix if _is_tall(matrix) else matrix @ matrix.T


def _compute_orthogonalizing_factors(gram_matrices: Tensor) -> Tensor:
    """Return, for each Gram matrix W @ W.T in the batch, a factor F that makes F @ W nearly orthogonal."""
    squared_norms = gram_matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram_matrices = gram_matrices / squared_norms
    product = factors = _evaluate_polynomial(gram_matrices)
    for _ in range(NEWTON_SCHULZ_ITERATIONS - 1):
        gram_matrices = factors @ gram_matrices @ factors
        factors = _evaluate_polynomial(gram_matrices)
        product = factors @ product
    return product * squared_norms.rsqrt()


def _evaluate_polynomial(gram_matrices: Tensor) -> Tensor:
    """Return the factors of one Newton-Schulz iteration."""
    factors = torch.baddbmm(
        gram_matrices, gram_matrices, gram_matrices, beta=CUBIC_COEFFICIENT, alpha=QUINTIC_COEFFICIENT
    )
    factors.diagonal(dim1=1, dim2=2).add_(LINEAR_COEFFICIENT)
    return factors
