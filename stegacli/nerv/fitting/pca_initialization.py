"""Initializing the grids from the frames by PCA, which gains about 1 dB in a short fit.

The finest grid takes the principal components of its cells, averaged around each keyframe. Each coarser
grid, which has more keyframes, does the same with the residual.
"""

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.media.video.frame_store import FrameSequence, sample_frame_indexes
from stegacli.nerv.grid_nerv import GridNeRV, cells_to_pixels, pixels_to_cells
from stegacli.nerv.motion import estimate_motion

INITIAL_AMPLITUDE = 0.6  # About the RMS of trained grids.
# At least this many frames are averaged for a keyframe, if the clip has them. More do not improve the fit.
MIN_FRAMES_PER_KEYFRAME = 3
CELLS_PER_SAMPLED_FRAME = 600
SVD_OVERSAMPLING = 8


@torch.no_grad()
def initialize_grids(network: GridNeRV, frames: FrameSequence) -> None:
    """Set the motion and the grids of `network` from `frames`. The grids' random values remain as noise."""
    network.motion[:] = estimate_motion(frames)
    grids = network.grids[::-1]
    strides = [level.stride for level in reversed(network.dimensions.levels)]
    bases: list[Tensor] = []

    def compute_residual_cells(frame_index: int, stride: int) -> Tensor:
        """Return the cells of a frame, minus their approximation by the grids initialized so far."""
        residual = network.stabilize_frame(frames[frame_index], frame_index).float().sub_(128)
        height, width, _ = residual.shape
        for finer_grid, basis, finer_stride in zip(grids, bases, strides, strict=False):
            residual -= cells_to_pixels(finer_grid(frame_index) @ basis, finer_stride)[:height, :width]
        return pixels_to_cells(residual, stride)

    initial_noise = [grid.values.clone() for grid in grids]
    for grid, stride in zip(grids, strides, strict=True):
        keyframe_count, _, _, channel_count = grid.values.shape
        samples = [
            _sample_cells(compute_residual_cells(index, stride))
            for index in sample_frame_indexes(len(frames))
        ]
        basis = _compute_principal_components(torch.cat(samples), channel_count)
        del samples

        weight_sums = torch.zeros(keyframe_count)
        grid.values.zero_()
        frame_step = max(1, len(frames) // keyframe_count // MIN_FRAMES_PER_KEYFRAME)
        for frame_index in range(0, len(frames), frame_step):
            features = compute_residual_cells(frame_index, stride) @ basis.T
            for keyframe_index, weight in grid.get_keyframe_weights(frame_index):
                grid.values[keyframe_index].add_(features, alpha=weight)
                weight_sums[keyframe_index] += weight
        grid.values /= weight_sums.clamp_min(1e-6).to(basis.device).view(-1, 1, 1, 1)
        bases.append(basis)

    for grid, noise in zip(grids, initial_noise, strict=True):
        # Training is best when the channels are scaled halfway to equal variances.
        channel_rms = grid.values.square().mean((0, 1, 2)).sqrt() + 1
        grid.values.mul_(INITIAL_AMPLITUDE / (channel_rms * channel_rms.mean()).sqrt()).add_(noise)


def _sample_cells(cells: Tensor) -> Tensor:
    """Return a random sample of `cells`, which are (rows, columns, samples), as (count, samples)."""
    cells = cells.flatten(0, 1)
    return cells[torch.randperm(len(cells))[:CELLS_PER_SAMPLED_FRAME]]


def _compute_principal_components(cells: Tensor, component_count: int) -> Tensor:
    """Return `component_count` rows. The last ones are zero if there are too few `cells`."""
    rank = min(component_count + SVD_OVERSAMPLING, *cells.shape)
    _, _, right_vectors = torch.svd_lowrank(cells.cpu(), rank, niter=3)
    components = right_vectors.T[:component_count]
    return functional.pad(components, (0, 0, 0, component_count - len(components))).to(cells.device)
