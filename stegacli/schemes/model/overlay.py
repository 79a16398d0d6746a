"""The detail and shading layers that are added to a network's frames.

When the network's weights change, the layers are solved again so that their existing payloads are preserved.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import SIGNATURE_GRID_SIZE
from stegacli.coding.splines import BoundingBox
from stegacli.media.image.image_io import Size
from stegacli.media.video.frame_store import FrameSequence, sample_frame_indexes
from stegacli.metrics import compute_frame_and_worst_patch_mse
from stegacli.nerv import detail
from stegacli.nerv.segment import ModelSegment
from stegacli.nerv.shading import compute_frame_luma, measure_luma_cells, render_cell_plane
from stegacli.training.precision import round_to_precision


class CellEmbedder(Protocol):
    """What the shading layer needs of a signature's embedder."""

    def embed_cells(
        self, cells: FloatArray, apply_mark: Callable[[FloatArray], FloatArray], /
    ) -> FloatArray: ...

    def get_pattern_strength(self, quantization_step: float, /) -> float: ...


class AreaTracker(Protocol):
    def update_area(self, luma: FloatArray, /) -> BoundingBox: ...


CELL_GRID_SHAPE = (SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE)


class SegmentOverlay:
    """Collects changes to the layers of `segment`, which `write_layers` then applies in place.

    Create it before the segment's network is modified. All frame indices are relative to the segment.
    """

    def __init__(self, segment: ModelSegment) -> None:
        self.segment = segment
        self.original_segment = copy.deepcopy(segment)
        self.patterns = segment.detail_patterns
        self._get_added_projections: Callable[[int], Tensor] | None = None
        self._render_original_base = lru_cache(1)(self.original_segment.render_base_frame)
        # The cache is one tensor, as small allocations between frames would prevent reuse of frame buffers.
        self._original_projections = segment.detail_values.float()
        self._is_projection_cached = [len(segment.detail_patterns) == 0] * len(segment)
        self._signature_embedder: CellEmbedder | None = None
        # Holds the fingerprint pattern of the new shading layer. `write_layers` supplies the cells and boxes.
        self._shading_template = self.original_segment.shading

    def add_patterns(self, patterns: Tensor, get_projections: Callable[[int], Tensor]) -> None:
        """Append detail `patterns`. `get_projections` maps a frame index to its targets along them."""
        self.patterns = torch.cat([self.patterns, patterns])
        self._get_added_projections = get_projections

    def set_watermark(
        self,
        signature_embedder: CellEmbedder,
        area_tracker: AreaTracker,
        key_patterns: FloatArray,
        pattern_weights: FloatArray,
    ) -> None:
        """Replace any existing signature and fingerprint pattern. Call this after `add_patterns`."""
        self._signature_embedder = signature_embedder
        self._area_tracker = area_tracker
        self._shading_template = replace(
            self._shading_template, key_patterns=key_patterns, pattern_weights=pattern_weights
        )
        self._is_smooth_pattern = detail.find_smooth_patterns(self.patterns)

    def get_target_projections(self, frame_index: int) -> Tensor:
        """Return the required projection of each block of the frame on each pattern: (blocks, depth)."""
        original_projections = self._get_original_projections(frame_index)
        if self._get_added_projections is None:
            return original_projections
        return torch.cat([original_projections, self._get_added_projections(frame_index)], 1)

    @torch.no_grad()
    def write_layers(self, source_frames: FrameSequence | None, frame_indices: Iterable[int]) -> None:
        """Solve the layers of the segment, and update its recorded errors.

        `frame_indices` must yield every frame in order. Without `source_frames`, the errors are estimated:
        the mean squared change of a frame is added to its previous error.
        """
        segment = self.segment
        patterns = self.patterns
        has_shading = bool(self._signature_embedder or segment.shading)
        has_detail = len(patterns) > 0
        if source_frames is None and not has_shading and not has_detail:
            self._add_sampled_network_error()
            return

        if source_frames is not None:
            segment.patch_errors = [0.0] * len(segment)
        detail_values = segment.detail_values.new_empty((*segment.detail_values.shape[:2], len(patterns)))
        shaded_frame_count = len(segment) if has_shading else 0
        shading = replace(
            self._shading_template, cells=patterns.new_zeros(shaded_frame_count, *CELL_GRID_SHAPE), boxes=[]
        )
        for frame_index in frame_indices:
            frame = segment.render_base_frame(frame_index)
            target_projections = self.get_target_projections(frame_index)
            if has_shading:
                cells, box, target_projections = self._solve_shading(frame_index, frame, target_projections)
                shading.cells[frame_index] = round_to_precision(cells[None], segment.layer_precision)[0]
                shading.boxes.append(box)
                frame.add_(shading.render_plane(frame_index, segment.size)).clamp_(0, 255)
            if has_detail:
                detail_values[frame_index] = detail.solve_detail_values(
                    frame, target_projections, patterns, segment.layer_precision
                )
            stego_frame = detail.add_detail(frame, detail_values[frame_index].float(), patterns).clamp_(
                0, 255
            )
            self._update_frame_errors(frame_index, stego_frame, source_frames)
        segment.detail_patterns = patterns
        segment.detail_values = detail_values
        segment.shading = shading

    def _add_sampled_network_error(self) -> None:
        """Add the mean squared change of the network's output, on sampled frames, to every recorded error."""
        segment = self.segment
        added_error = fmean(
            _compute_tensor_mse(
                segment.render_base_frame(index), self.original_segment.render_base_frame(index)
            )
            for index in sample_frame_indexes(len(segment))
        )
        segment.frame_errors = [error + added_error for error in segment.frame_errors]
        segment.patch_errors = [error + added_error for error in segment.patch_errors]

    def _update_frame_errors(
        self, frame_index: int, stego_frame: Tensor, source_frames: FrameSequence | None
    ) -> None:
        """Measure or estimate the errors of one frame. Measuring rounds `stego_frame` in place."""
        segment = self.segment
        if source_frames is None:
            added_error = _compute_tensor_mse(stego_frame, self._render_original_frame(frame_index))
            segment.frame_errors[frame_index] += added_error
            if segment.patch_errors:
                segment.patch_errors[frame_index] += added_error
            return
        stego_pixels = stego_frame.round_().byte().cpu().numpy()
        frame_error, patch_error = compute_frame_and_worst_patch_mse(stego_pixels, source_frames[frame_index])
        segment.frame_errors[frame_index] = frame_error
        segment.patch_errors[frame_index] = patch_error

    def _solve_shading(
        self, frame_index: int, base_frame: Tensor, target_projections: Tensor
    ) -> tuple[Tensor, BoundingBox, Tensor]:
        """Return the frame's shading cells, their box, and the `target_projections` that go with them."""
        original_shading = self.original_segment.shading
        frame_size = self.segment.size
        patterns = self.patterns
        preserved_cells, box = self._compute_preserved_cells(frame_index, base_frame)
        if self._signature_embedder is None:
            return preserved_cells, box, target_projections

        # The frame is rounded both with and without the watermark, which doubles the rounding variance.
        pattern_strength = self._signature_embedder.get_pattern_strength(2**0.5)
        self._shading_template.pattern_weights[frame_index] *= pattern_strength
        fingerprint_plane = self._shading_template.render_pattern(frame_index, box, frame_size)
        host_frame = base_frame + render_cell_plane(preserved_cells, box, frame_size) + fingerprint_plane
        if len(patterns) > 0:
            detail.add_detail(
                host_frame, target_projections - detail.project_blocks(host_frame, patterns), patterns
            )
        if original_shading:
            removal_cells = -original_shading.cells[frame_index]
        else:
            removal_cells = torch.zeros_like(preserved_cells)
        cell_change = _embed_signature(self._signature_embedder, host_frame, removal_cells, box, frame_size)

        # A detail layer that holds the video's residual has smooth patterns, and would cancel the watermark.
        if self._is_smooth_pattern.any():
            fingerprint_change = fingerprint_plane - original_shading.render_pattern(
                frame_index, box, frame_size
            )
            plane_change = render_cell_plane(cell_change, box, frame_size) + fingerprint_change
            projection_change = detail.project_blocks(plane_change.expand(base_frame.shape), patterns)
            target_projections = target_projections + self._is_smooth_pattern * projection_change
        return preserved_cells + cell_change, box, target_projections

    def _compute_preserved_cells(self, frame_index: int, base_frame: Tensor) -> tuple[Tensor, BoundingBox]:
        """Return the existing shading cells, corrected for the change of the network, and their box."""
        original_shading = self.original_segment.shading
        if not original_shading:
            box = self._area_tracker.update_area(compute_frame_luma(base_frame).cpu().numpy())
            return base_frame.new_zeros(CELL_GRID_SHAPE), box
        box = original_shading.boxes[frame_index]
        drift = measure_luma_cells(self._render_original_base(frame_index) - base_frame, box)
        return original_shading.cells[frame_index] + torch.from_numpy(drift).to(base_frame.device), box

    def _render_original_frame(self, frame_index: int) -> Tensor:
        """Return the original frame with its layers, in levels before rounding."""
        return self.original_segment.apply_layers(
            self._render_original_base(frame_index).clone(), frame_index
        )

    def _get_original_projections(self, frame_index: int) -> Tensor:
        """Return the projections of the original 8-bit frame on the original patterns."""
        if not self._is_projection_cached[frame_index]:
            original_frame = detail.round_to_8_bits(self._render_original_frame(frame_index))
            self._original_projections[frame_index] = detail.project_blocks(
                original_frame, self.original_segment.detail_patterns
            )
            self._is_projection_cached[frame_index] = True
        return self._original_projections[frame_index]


def _embed_signature(
    embedder: CellEmbedder, host_frame: Tensor, removal_cells: Tensor, box: BoundingBox, frame_size: Size
) -> Tensor:
    """Return the change of the cells that signs `host_frame`.

    The change includes `removal_cells`, which cancel the previous signature.
    """

    def get_cell_change(signature_cells: FloatArray) -> Tensor:
        return removal_cells + torch.from_numpy(signature_cells).to(removal_cells.device)

    def measure_signed_cells(signature_cells: FloatArray) -> FloatArray:
        signed_frame = host_frame + render_cell_plane(get_cell_change(signature_cells), box, frame_size)
        return measure_luma_cells(detail.round_to_8_bits(signed_frame), box)

    unsigned_cells = measure_signed_cells(np.zeros(CELL_GRID_SHAPE, np.float32))
    return get_cell_change(embedder.embed_cells(unsigned_cells, measure_signed_cells))


def _compute_tensor_mse(actual: Tensor, expected: Tensor) -> float:
    return (actual - expected.to(actual.device)).square_().mean().item()
