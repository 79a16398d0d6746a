"""The shading layer: smooth luma offsets that carry a signature and a receipt's fingerprint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import SIGNATURE_GRID_SHAPE, SIGNATURE_GRID_SIZE
from stegacli.coding.splines import BoundingBox, get_full_box, project_onto_cells, synthesize_plane
from stegacli.media.image.image_io import Size
from stegacli.media.video.planes import LUMA_WEIGHTS

# The resolution at which key patterns are stored, relative to a pattern's plane.
MIN_CELLS_PER_PIXEL = 0.5
CELLS_PER_CYCLE = 2.3


class ShadingBand(Protocol):
    """The frequency band and the timing of a `ShadingPattern`."""

    @property
    def size(self) -> Size:
        """The width and height of a key pattern, in pixels."""

    @property
    def max_frequency(self) -> float:
        """The highest spatial frequency, in cycles per pixel of a key pattern."""

    def get_blend_weights(self, seconds: float, /) -> Mapping[int, float]:
        """Return the weight of each key pattern at a time in the video, by the pattern's index."""


class ShadingPattern(Protocol):
    """A band-limited luma pattern that cross-fades between key patterns, such as a fingerprint."""

    @property
    def band(self) -> ShadingBand: ...

    def get_key_pattern(self, pattern_index: int, /) -> FloatArray:
        """Return one key pattern, as (height, width)."""


@dataclass
class ShadingLayer:
    """A coarse grid of luma offsets for each frame. A segment without shading has a layer with no frames.

    Attributes:
        cells: Shape (frames, SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE), in levels.
        boxes: The region of each frame that its cells span.
        key_patterns: A receipt's key patterns, as (patterns, rows, columns) cells over the whole frame.
        pattern_weights: The weight of each key pattern in each frame, as (frames, patterns).
    """

    cells: Tensor
    boxes: list[BoundingBox]
    key_patterns: FloatArray = field(default_factory=lambda: np.zeros((0, 0, 0), np.float32))
    pattern_weights: FloatArray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    @classmethod
    def create_empty(cls, device: torch.device) -> "ShadingLayer":
        return cls(torch.zeros(0, SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE, device=device), [])

    def __bool__(self) -> bool:
        return bool(self.boxes)

    def render_plane(self, frame_index: int, size: Size) -> Tensor:
        """Return the sum of a frame's cells and pattern, as (height, width, 1) in levels."""
        box = self.boxes[frame_index]
        cell_plane = render_cell_plane(self.cells[frame_index], box, size)
        return cell_plane + self.render_pattern(frame_index, box, size)

    def render_pattern(self, frame_index: int, box: BoundingBox, size: Size) -> Tensor:
        """Return a frame's blend of the key patterns, as (height, width, 1). It is zero outside `box`."""
        width, height = size
        plane = np.zeros((height, width), np.float32)
        if len(self.key_patterns):
            left, top, right, bottom = map(int, box)
            region = np.s_[top:bottom, left:right]
            cells = np.tensordot(self.pattern_weights[frame_index], self.key_patterns, 1)
            plane[region] = synthesize_plane(cells, plane.shape, get_full_box(plane))[region]
        return torch.from_numpy(plane).to(self.cells.device)[..., None]


def sample_key_patterns(pattern: ShadingPattern, times: Sequence[float]) -> tuple[FloatArray, FloatArray]:
    """Return a layer's `key_patterns` and `pattern_weights` for frames at `times`, in seconds.

    Each key pattern has a mean square of 1, and is rounded to float16, in which it is stored.
    """
    band = pattern.band
    frame_blends = [band.get_blend_weights(seconds) for seconds in times]
    pattern_indices = sorted(set[int]().union(*frame_blends))

    # The band of a small video has higher frequencies, and coarse cells would lose most of its power.
    cells_per_pixel = max(MIN_CELLS_PER_PIXEL, CELLS_PER_CYCLE * band.max_frequency)
    width, height = band.size
    cell_shape = (int(cells_per_pixel * height), int(cells_per_pixel * width))
    planes = map(pattern.get_key_pattern, pattern_indices)
    key_patterns = np.array([project_onto_cells(plane, get_full_box(plane), cell_shape) for plane in planes])
    rms = np.sqrt(np.square(key_patterns).mean((1, 2), keepdims=True))
    key_patterns = (key_patterns / rms).astype(np.float16).astype(np.float32)

    weights = [[blend.get(index, 0) for index in pattern_indices] for blend in frame_blends]
    return key_patterns, np.array(weights, np.float32)


def render_cell_plane(cells: Tensor, box: BoundingBox, size: Size) -> Tensor:
    """Interpolate `cells` over `box` in a frame of `size`, and return (height, width, 1)."""
    width, height = size
    plane = synthesize_plane(cells.cpu().numpy(), (height, width), box)
    return torch.from_numpy(plane).to(cells.device)[..., None]


def compute_frame_luma(frame: Tensor) -> Tensor:
    """Convert an RGB `frame` of shape (height, width, 3) to luma."""
    return frame @ torch.from_numpy(LUMA_WEIGHTS).to(frame.device)


def measure_luma_cells(frame: Tensor, box: BoundingBox) -> FloatArray:
    """Project the luma of `frame` inside `box` onto the signature grid."""
    return project_onto_cells(compute_frame_luma(frame).cpu().numpy(), box, SIGNATURE_GRID_SHAPE)
