"""The detail layer: a few values per block and frame, which weight a dictionary of block patterns."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stegacli.nerv.shape import DETAIL_BLOCK_SIDE
from stegacli.training.precision import round_to_precision

SAMPLES_PER_BLOCK = DETAIL_BLOCK_SIDE * DETAIL_BLOCK_SIDE * 3
# The noise that rounding to 8 bits adds along any unit-length pattern, and the minimum to which
# `solve_detail_values` reduces it.
ROUNDING_NOISE_LEVELS = 0.3
MIN_NOISE_LEVELS = 0.12
LOW_ENERGY_DIRECTION_COUNT = 128
SAMPLED_BLOCKS_PER_FRAME = 2000
MAX_SOLVER_ITERATIONS = 60
MAX_SOLVER_STEP_SIZE = 8
SMOOTHNESS_THRESHOLD = 0.1


def split_into_blocks(frame: Tensor) -> Tensor:
    """Convert `frame` from (height, width, 3) to (blocks, SAMPLES_PER_BLOCK), without partial blocks."""
    return _view_as_blocks(frame).reshape(-1, SAMPLES_PER_BLOCK)


def project_blocks(frame: Tensor, patterns: Tensor) -> Tensor:
    """Return the inner product of each block of `frame` with each of `patterns`, as (blocks, depth)."""
    return split_into_blocks(frame).float() @ patterns.T


def add_detail(frame: Tensor, values: Tensor, patterns: Tensor) -> Tensor:
    """Add `values @ patterns` to the blocks of `frame` in place, and return `frame`."""
    if len(patterns):
        blocks = _view_as_blocks(frame)
        blocks += (values @ patterns).view(blocks.shape)
    return frame


def round_to_8_bits(levels: Tensor) -> Tensor:
    return levels.round().clamp_(0, 255)


def compute_principal_directions(frames: Iterable[Tensor], avoid: Tensor | None = None) -> Tensor:
    """Return the principal directions of the blocks of `frames` as rows, in order of increasing energy.

    The directions that the rows of `avoid` span are ranked last.
    """
    # A little noise breaks ties, which would otherwise resolve to patterns of a single sample.
    second_moment = torch.cov(
        1e-3 * torch.randn(SAMPLES_PER_BLOCK, 2 * SAMPLES_PER_BLOCK, dtype=torch.float64)
    )
    for frame in frames:
        blocks = split_into_blocks(frame).cpu()
        blocks = blocks[:: 1 + len(blocks) // SAMPLED_BLOCKS_PER_FRAME].double()
        second_moment.addmm_(blocks.T, blocks)
    if avoid is not None:
        avoided_patterns = avoid.cpu().double()
        second_moment += (second_moment.trace() + 1) * avoided_patterns.T @ avoided_patterns
    return torch.linalg.eigh(second_moment).eigenvectors.T.float()


def create_low_energy_patterns(frames: Iterable[Tensor], depth: int, existing_patterns: Tensor) -> Tensor:
    """Return `depth` orthonormal patterns in which `frames` have almost no energy.

    They are orthogonal to `existing_patterns`, and to the smooth patterns that a signature uses.
    """
    avoided_patterns = torch.cat([existing_patterns.cpu(), _create_smooth_basis()])
    directions = compute_principal_directions(frames, avoid=avoided_patterns)[:LOW_ENERGY_DIRECTION_COUNT]
    # Random mixing spreads every pattern over all samples of its block, so that no sample stands out.
    mixing_matrix = torch.linalg.qr(torch.randn(LOW_ENERGY_DIRECTION_COUNT, depth)).Q
    return (mixing_matrix.T @ directions).half().float().to(existing_patterns.device)


def find_smooth_patterns(patterns: Tensor) -> Tensor:
    """Return a mask of the `patterns` that change a block's mean luma or slope. Low-energy ones never do."""
    smooth_components = patterns @ _create_smooth_basis().to(patterns.device).T
    return smooth_components.norm(dim=1) > SMOOTHNESS_THRESHOLD


def estimate_solver_noise(depth: int) -> float:
    """Return the RMS error, in levels, that `solve_detail_values` leaves with `depth` patterns.

    With fewer patterns, each correction changes the rounding of fewer samples.
    """
    return min(ROUNDING_NOISE_LEVELS, max(MIN_NOISE_LEVELS, 1.1 * (depth / SAMPLES_PER_BLOCK) ** 0.5))


def solve_detail_values(
    base_frame: Tensor, targets: Tensor, patterns: Tensor, precision: str = "float16"
) -> Tensor:
    """Return the detail values in `precision` with which the 8-bit frame projects onto `targets`.

    Each iteration adds a block's remaining residual to its values. That compensates for most of the rounding,
    and for clipping where the frame is black or white. `targets` and the result are (blocks, depth).
    """
    blocks = split_into_blocks(base_frame)
    depth = len(patterns)
    tolerance = estimate_solver_noise(depth) ** 2 * (depth + 2 * depth**0.5)
    values = targets - blocks @ patterns.T
    best_values = values.clone()
    best_errors = torch.full_like(values[:, 0], torch.inf)
    active_indices = torch.arange(len(blocks), device=base_frame.device)
    step_sizes = torch.ones_like(values[:, :1])
    previous_residuals = torch.zeros_like(values)
    for _ in range(MAX_SOLVER_ITERATIONS):
        values = round_to_precision(values, precision)
        residuals = targets - round_to_8_bits(torch.addmm(blocks, values, patterns)) @ patterns.T
        errors = residuals.square().sum(1)
        is_improved = errors < best_errors[active_indices]
        best_values[active_indices[is_improved]] = values[is_improved]
        best_errors[active_indices[is_improved]] = errors[is_improved]
        is_active = best_errors[active_indices] > tolerance
        if not is_active.any():
            break

        # A block's step grows while its residual keeps its direction, and halves once it overshoots.
        agreement = (residuals * previous_residuals).sum(1, keepdim=True)
        step_factors = torch.where(agreement < 0, 0.5, 1.0 + 0.3 * (agreement > 0))
        step_sizes = (step_sizes * step_factors).clamp_(max=MAX_SOLVER_STEP_SIZE)
        values = (values + step_sizes * residuals)[is_active]
        active_indices = active_indices[is_active]
        blocks = blocks[is_active]
        targets = targets[is_active]
        step_sizes = step_sizes[is_active]
        previous_residuals = residuals[is_active]
    return best_values


def _create_smooth_basis() -> Tensor:
    """Return the four unit-length bilinear patterns: constant, two slopes and their product."""
    ramps = torch.stack([torch.ones(DETAIL_BLOCK_SIDE), torch.linspace(-1, 1, DETAIL_BLOCK_SIDE)])
    basis = torch.kron(ramps, ramps).repeat_interleave(3, 1)
    return basis / basis.norm(dim=1, keepdim=True)


def _view_as_blocks(frame: Tensor) -> Tensor:
    """Return a view of the whole blocks of `frame`, as (rows, columns, side, side, 3)."""
    side = DETAIL_BLOCK_SIDE
    row_count = frame.shape[0] // side
    column_count = frame.shape[1] // side
    cropped = frame[: row_count * side, : column_count * side]
    return cropped.unflatten(0, (row_count, side)).unflatten(2, (column_count, side)).transpose(1, 2)
