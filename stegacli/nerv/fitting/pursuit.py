"""Choosing the block codes of a fitted network, by dictionary learning and matching pursuit."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.media.video.frame_store import sample_frame_indexes
from stegacli.nerv.block_codes import ATOM_COUNT, BlockCodes, expand_atoms
from stegacli.nerv.fitting.objectives import ERROR_FLOOR
from stegacli.nerv.shape import BASIS_COUNT
from stegacli.progress import Progress

CODING_STAGE = "Coding the worst blocks"
LEARNING_ITERATIONS = 16
MAX_EXAMPLES_PER_ITERATION = 4000
LEARNING_STEP_SIZE = 1.5
# With so few candidate blocks in a segment, full learning would cost up to 16 times as much as encoding.
# Such a segment gets a short schedule. Refining its final codes, which needs no search, recovers the PSNR.
MAX_SMALL_SEGMENT_BLOCKS = 16_000
SHORT_LEARNING_ITERATIONS = 8
REFINEMENT_ITERATIONS = 4
# For each code in a frame's even part of the capacity: the blocks to search, and the codes to propose.
CANDIDATE_BLOCKS_PER_CODE = 0.5
CANDIDATE_CODES_PER_CODE = 1.05
MAX_PURSUIT_ITERATIONS = 40
SEARCH_BATCH_SIZE = 256
SEARCH_GROUP_SIZE = 32
# Blocks are compared with the atoms in this many of the atoms' principal directions.
SEARCH_DIMENSION_COUNT = 96
# Viewers notice the worst region of a frame, so a block's error weighs more among other large errors.
PATCH_SIDE_BLOCKS = 9
PATCH_WEIGHT_EXPONENT = 0.7


class CodeCandidates(NamedTuple):
    """Parallel vectors with one element per code. A gain is the reduction of the weighted squared error."""

    gains: Tensor
    block_indices: Tensor
    atom_indices: Tensor
    values: Tensor

    @classmethod
    def select_best(cls, groups: list["CodeCandidates"], count: int) -> "CodeCandidates":
        """Return the `count` codes with the largest gains in `groups`, in order of decreasing gain."""
        gains, block_indices, atom_indices, values = map(torch.cat, zip(*groups, strict=True))
        best_gains, best_indices = gains.topk(min(count, len(gains)))
        return cls(best_gains, block_indices[best_indices], atom_indices[best_indices], values[best_indices])


class _CandidateBlocks(NamedTuple):
    residuals: Tensor  # (count, samples)
    indices: Tensor  # Counted through all frames.
    weights: Tensor  # The cost of a unit of squared error in each block.


def choose_codes(
    codes: BlockCodes, frame_count: int, compute_residuals: Callable[[int], Tensor], progress: Progress
) -> None:
    """Learn the bases of `codes`, and fill it with the codes that reduce the weighted error most.

    `compute_residuals` returns a frame's target minus the network's output, as (rows, columns, samples) in
    the network's units.
    """
    codes_per_frame = len(codes.positions) / frame_count
    max_block_count = int(CANDIDATE_BLOCKS_PER_CODE * codes_per_frame) + 1

    def select_blocks(frame_index: int) -> _CandidateBlocks:
        return _select_worst_blocks(compute_residuals(frame_index), frame_index, max_block_count)

    sampled_blocks = [select_blocks(index) for index in sample_frame_indexes(frame_count)]
    examples = torch.cat([blocks.residuals * blocks.weights.sqrt()[:, None] for blocks in sampled_blocks])
    blocks_per_frame = len(sampled_blocks[0].indices)
    is_small_segment = frame_count * blocks_per_frame <= MAX_SMALL_SEGMENT_BLOCKS
    codes.bases.copy_(_learn_bases(examples, codes_per_frame / blocks_per_frame, is_small_segment).half())

    dictionary = AtomDictionary(codes.bases)
    proposal_count = int(CANDIDATE_CODES_PER_CODE * codes_per_frame) + 1
    frame_candidates = []
    retained_blocks = []
    for frame_index in progress.track(CODING_STAGE, range(frame_count), frame_count):
        blocks = select_blocks(frame_index)
        candidates = dictionary.encode_blocks(blocks.residuals, blocks.weights, proposal_count)
        candidates = candidates._replace(block_indices=blocks.indices[candidates.block_indices])
        frame_candidates.append(CodeCandidates(*(vector.cpu() for vector in candidates)))
        if is_small_segment:
            retained_blocks.append(blocks)
    best = CodeCandidates.select_best(frame_candidates, len(codes.positions))
    if is_small_segment:
        bases, values = _refine_codes(codes.bases, best, retained_blocks)
        codes.bases.copy_(bases.half())
        best = best._replace(values=values)
    codes.set_codes(best.block_indices.numpy(), best.atom_indices.numpy(), best.values)


class AtomDictionary:
    """The atoms of a set of unit-length bases, prepared for matching pursuit."""

    def __init__(self, bases: Tensor) -> None:
        self.atoms = expand_atoms(bases)
        eigenvectors = torch.linalg.eigh((self.atoms.T @ self.atoms).cpu()).eigenvectors
        self._projection = eigenvectors[:, -SEARCH_DIMENSION_COUNT:].to(bases.device)
        self._projected_atoms = (self.atoms @ self._projection).T.contiguous()

    def encode_blocks(self, blocks: Tensor, weights: Tensor, code_count: int) -> CodeCandidates:
        """Return the `code_count` codes that reduce the squared error of `blocks`, times `weights`, most.

        Each iteration adds one code to every block whose last code is among the best so far.
        """
        residuals = blocks
        block_indices = torch.arange(len(blocks), device=blocks.device)
        gains = torch.full_like(weights, torch.inf)
        candidates: list[CodeCandidates] = []
        for _ in range(MAX_PURSUIT_ITERATIONS):
            batches = (residuals @ self._projection).split(SEARCH_BATCH_SIZE)
            atom_indices = torch.cat([self._find_best_atoms(batch) for batch in batches])
            atoms = self.atoms.index_select(0, atom_indices)
            values = torch.linalg.vecdot(residuals, atoms)
            # A code depends on the earlier codes of its block, so it must rank below them.
            gains = torch.minimum(0.999 * gains, weights * values.square())
            candidates.append(CodeCandidates(gains, block_indices, atom_indices, values))

            all_gains = torch.cat([group.gains for group in candidates])
            min_gain = (
                all_gains.topk(code_count, sorted=False).values.min() if len(all_gains) > code_count else 0
            )
            active_rows = (gains > min_gain).nonzero()[:, 0]
            if not len(active_rows):
                break
            residuals = residuals.addcmul(atoms, values[:, None], value=-1).index_select(0, active_rows)
            block_indices = block_indices[active_rows]
            weights = weights[active_rows]
            gains = gains[active_rows]
        return CodeCandidates.select_best(candidates, code_count)

    def _find_best_atoms(self, projected_blocks: Tensor) -> Tensor:
        """Return the index of the atom with the largest absolute correlation with each block."""
        block_count = len(projected_blocks)
        correlations = (
            (projected_blocks @ self._projected_atoms).abs_().view(block_count, -1, SEARCH_GROUP_SIZE)
        )
        # `amax` is many times faster than `argmax`, so `argmax` searches only the groups, and then one group.
        best_groups = correlations.amax(2).argmax(1)
        return best_groups * SEARCH_GROUP_SIZE + correlations[torch.arange(block_count), best_groups].argmax(
            1
        )


def _select_worst_blocks(residuals: Tensor, frame_index: int, max_count: int) -> _CandidateBlocks:
    """Return the blocks of one frame's `residuals` that have the largest weighted errors."""
    errors = torch.linalg.vector_norm(residuals, dim=2).square()
    mean_error = errors.mean() + ERROR_FLOOR * residuals.shape[2] / 256**2
    patch_errors = functional.avg_pool2d(
        errors[None], PATCH_SIDE_BLOCKS, stride=1, padding=PATCH_SIDE_BLOCKS // 2, count_include_pad=False
    )
    weights = ((1 + patch_errors / mean_error) ** PATCH_WEIGHT_EXPONENT / mean_error).flatten()
    indices = (weights * errors.flatten()).topk(min(max_count, errors.numel())).indices
    return _CandidateBlocks(
        residuals.flatten(0, 1).index_select(0, indices),
        indices + frame_index * errors.numel(),
        weights[indices],
    )


def _learn_bases(examples: Tensor, codes_per_block: float, use_short_schedule: bool) -> Tensor:
    """Learn unit-length bases, by alternately encoding a sample of `examples` and updating the bases.

    The short schedule starts from the strongest examples, and raises the codes per block linearly to
    `codes_per_block`, since the first codes of a block have the most influence on the bases.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_examples(count: int) -> Tensor:
        return examples[torch.randperm(len(examples), generator=generator)[:count]]

    # The noise keeps a basis nonzero if there are too few examples.
    bases = 1e-6 * torch.randn(BASIS_COUNT, examples.shape[1], generator=generator).to(examples.device)
    if use_short_schedule:
        iteration_count = SHORT_LEARNING_ITERATIONS
        bases[: len(examples)] += _select_strong_examples(examples)
    else:
        iteration_count = LEARNING_ITERATIONS
        bases[: len(examples)] += sample_examples(BASIS_COUNT)

    for iteration in range(iteration_count):
        bases = functional.normalize(bases)
        dictionary = AtomDictionary(bases)
        residuals = sample_examples(MAX_EXAMPLES_PER_ITERATION)
        code_fraction = (iteration + 1) / iteration_count if use_short_schedule else 1
        code_count = int(code_fraction * codes_per_block * len(residuals)) + 1
        codes = dictionary.encode_blocks(residuals, residuals.new_ones(len(residuals)), code_count)
        residuals.index_add_(
            0, codes.block_indices, dictionary.atoms[codes.atom_indices] * -codes.values[:, None]
        )
        # The step size falls to zero in the second half.
        step_size = LEARNING_STEP_SIZE * min(1, 2 - 2 * iteration / iteration_count)
        bases += _compute_basis_update(residuals, codes, step_size)
    return functional.normalize(bases)


def _select_strong_examples(examples: Tensor) -> Tensor:
    """Return up to BASIS_COUNT of the `examples` with the most energy, taking every other one for variety."""
    order = torch.linalg.vector_norm(examples, dim=1).argsort(descending=True)
    stride = 2 if len(examples) >= 2 * BASIS_COUNT else 1
    return examples[order[::stride][:BASIS_COUNT]]


def _refine_codes(
    bases: Tensor, codes: CodeCandidates, frame_blocks: list[_CandidateBlocks]
) -> tuple[Tensor, Tensor]:
    """Return improved `bases` and values for `codes`, whose blocks and atoms stay fixed.

    This alternates steps on the bases and on the values. An exact line search sets the length of each, so
    the squared error of `frame_blocks` never increases. It runs on the CPU, which holds `codes`.
    """
    block_indices, order = torch.cat([blocks.indices for blocks in frame_blocks]).cpu().sort()
    targets = torch.cat([blocks.residuals for blocks in frame_blocks]).cpu()[order]
    rows = torch.searchsorted(block_indices, codes.block_indices)
    bases = bases.cpu()
    values = codes.values

    def synthesize_blocks(code_atoms: Tensor, code_values: Tensor) -> Tensor:
        return torch.zeros_like(targets).index_add_(0, rows, code_atoms * code_values[:, None])

    def gather_atoms(source_bases: Tensor) -> Tensor:
        return expand_atoms(source_bases).index_select(0, codes.atom_indices)

    residuals = targets - synthesize_blocks(gather_atoms(bases), values)
    for _ in range(REFINEMENT_ITERATIONS):
        basis_direction = _compute_basis_update(residuals, codes._replace(block_indices=rows, values=values))
        changes = synthesize_blocks(gather_atoms(basis_direction), values)
        step_size = _solve_step_sizes(changes.flatten(), residuals.flatten())
        bases = bases + step_size * basis_direction
        residuals -= step_size * changes

        atoms = gather_atoms(bases)
        value_direction = torch.linalg.vecdot(residuals.index_select(0, rows), atoms)
        changes = synthesize_blocks(atoms, value_direction)
        block_step_sizes = _solve_step_sizes(changes, residuals)
        values = values + block_step_sizes[rows] * value_direction
        residuals -= block_step_sizes[:, None] * changes
    return bases, values


def _solve_step_sizes(changes: Tensor, residuals: Tensor) -> Tensor:
    """Return the multiples of `changes` that are nearest to `residuals`, along their last axis."""
    return torch.linalg.vecdot(changes, residuals) / (changes.square().sum(-1) + 1e-30)


def _compute_basis_update(residuals: Tensor, codes: CodeCandidates, step_size: float = 1) -> Tensor:
    """Return the change that moves each basis towards the `residuals` of the blocks whose `codes` use it.

    With a `step_size` of 1, this is the least-squares update of one basis while the others are fixed.
    """
    samples_per_block = residuals.shape[1]
    atom_updates = residuals.new_zeros(ATOM_COUNT, samples_per_block)
    code_residuals = residuals.index_select(0, codes.block_indices)
    atom_updates.index_add_(0, codes.atom_indices, code_residuals.mul_(codes.values[:, None]))

    # For each sample of each atom, `source_indices` has the index of the basis sample that it copies.
    sample_indices = torch.arange(BASIS_COUNT * samples_per_block, device=residuals.device)
    source_indices = expand_atoms(sample_indices.view(BASIS_COUNT, -1)).flatten()
    basis_updates = residuals.new_zeros(len(sample_indices))
    basis_updates.index_add_(0, source_indices, atom_updates.flatten())

    energies = residuals.new_zeros(BASIS_COUNT)
    energies.index_add_(0, codes.atom_indices % BASIS_COUNT, codes.values.square())
    return step_size * basis_updates.view(BASIS_COUNT, -1) / (energies[:, None] + 1e-12)
