"""Sparse codes for the blocks with the largest residuals.

A feature grid has the same capacity for a flat region as for a detailed one; the codes go where they are
needed. A code adds a multiple of one atom to one block of one frame. An atom is a learned basis block in
one of its eight rotations and reflections.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stegacli.nerv.shape import BASIS_COUNT, SYMMETRY_COUNT

ATOM_COUNT = BASIS_COUNT * SYMMETRY_COUNT
# The largest distance from one code's block to the next that a 16-bit position can express.
MAX_BLOCK_GAP = 2**16 // ATOM_COUNT - 1


class BlockCodes(nn.Module):
    """A fixed number of codes, sorted by block. Block indices run through all frames."""

    bases: Tensor
    values: Tensor

    def __init__(
        self, code_count: int, frame_count: int, blocks_per_frame: int, samples_per_block: int
    ) -> None:
        super().__init__()
        self._frame_count = frame_count
        self._blocks_per_frame = blocks_per_frame
        self.register_buffer("bases", torch.zeros(BASIS_COUNT, samples_per_block))
        self.register_buffer("values", torch.zeros(1, code_count))
        self.positions = np.zeros(code_count, np.uint16)
        self._frame_slices = [slice(0, 0)] * frame_count

    def set_positions(self, positions: NDArray[np.uint16]) -> None:
        """Set each code's position: its gap in blocks from the previous code × ATOM_COUNT + its atom."""
        self.positions = positions
        block_indices = np.cumsum(positions // ATOM_COUNT, dtype=np.int64)
        frame_starts = np.arange(self._frame_count + 1) * self._blocks_per_frame
        boundaries = np.searchsorted(block_indices, frame_starts).tolist()
        self._frame_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        indices = np.stack([block_indices % self._blocks_per_frame, positions % ATOM_COUNT], dtype=np.int32)
        self._block_and_atom_indices = torch.from_numpy(indices)

    def set_codes(
        self, block_indices: NDArray[np.int64], atom_indices: NDArray[np.int64], values: Tensor
    ) -> None:
        """Store the longest prefix of these codes that fits.

        A gap larger than MAX_BLOCK_GAP takes padding codes with a value of zero, which use capacity too.
        """
        capacity = len(self.positions)
        code_count = min(len(block_indices), capacity)
        sort_keys = block_indices[:code_count] * ATOM_COUNT + atom_indices[:code_count]
        full_order = np.argsort(sort_keys, kind="stable")
        while True:
            order = full_order[full_order < code_count]
            padding_counts, gaps = np.divmod(np.diff(block_indices[order], prepend=0), MAX_BLOCK_GAP)
            padded_count = code_count + int(padding_counts.sum())
            if padded_count <= capacity:
                break
            code_count = max(0, code_count - (padded_count - capacity))

        slots = np.arange(code_count) + padding_counts.cumsum()
        positions = np.zeros_like(self.positions)
        positions[:padded_count] = MAX_BLOCK_GAP * ATOM_COUNT
        positions[slots] = gaps * ATOM_COUNT + atom_indices[order]
        self.values.zero_()
        self.values[0, slots] = values[order].to(self.values.device)
        self.set_positions(positions)

    def forward(self, cells: Tensor, frame_index: int) -> Tensor:
        """Add a frame's codes in place to its blocks `cells`, of shape (..., samples), and return them."""
        frame_slice = self._frame_slices[frame_index]
        if frame_slice.stop > frame_slice.start:
            block_indices, atom_indices = self._block_and_atom_indices[:, frame_slice].to(cells.device).long()
            corrections = expand_atoms(self.bases).index_select(0, atom_indices)
            corrections.mul_(self.values[0, frame_slice, None])
            cells.view(-1, cells.shape[-1]).index_add_(0, block_indices, corrections.to(cells.dtype))
        return cells


def expand_atoms(bases: Tensor) -> Tensor:
    """Expand `bases` of shape (count, samples) to (SYMMETRY_COUNT × count, samples).

    The order is: unchanged, flipped vertically, flipped horizontally, flipped both ways; then the transposes
    of those four.
    """
    side = math.isqrt(bases.shape[1] // 3)
    blocks = bases.view(-1, side, side, 3)
    flipped = torch.cat([blocks.flip(axes) for axes in ((), (1,), (2,), (1, 2))])
    return torch.cat([flipped, flipped.transpose(1, 2)]).flatten(1)
