"""A run of frames of a model, with its own network and layers. Frame indices are relative to the segment."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stegacli.coding.signature_grid import SIGNATURE_GRID_SIZE
from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size
from stegacli.nerv import detail
from stegacli.nerv.grid_nerv import GridNeRV
from stegacli.nerv.motion import CLOCK_COLUMN
from stegacli.nerv.nerv import Nerv
from stegacli.nerv.shading import ShadingLayer
from stegacli.nerv.shape import MAX_DETAIL_DEPTH, GridShape, NervShape, NetworkShape, count_detail_blocks
from stegacli.training.compact import CODED_SUFFIX, encode_tensor
from stegacli.training.devices import use_full_precision
from stegacli.training.precision import deserialize_tensors, serialize_tensor
from stegacli.training.weights import load_network, serialize_weights

SegmentNetwork = GridNeRV | Nerv

PATCH_ERRORS_TENSOR = "frames.patch_errors"
# The allowed height and width of a stored key pattern.
MIN_PATTERN_SIDE_CELLS = 2
MAX_PATTERN_SIDE_CELLS = 512
# Stored motion is clipped to this magnitude, so that it fits in int32.
MAX_MOTION_VALUE = 2**30


@dataclass
class ModelSegment:
    """A network, with the shading and detail layers that are added to its output.

    Attributes:
        detail_patterns: Shape (depth, SAMPLES_PER_BLOCK).
        detail_values: Shape (frames, blocks, depth), in float16.
        frame_errors: The mean squared error of each frame against the source.
        precision: The precision in which `to_tensors` stores the segment.
        patch_errors: The mean squared error of each frame's worst patch. Empty if it was not measured.
    """

    network: SegmentNetwork
    detail_patterns: Tensor
    detail_values: Tensor
    frame_errors: list[float]
    shading: ShadingLayer
    precision: str = "float16"
    patch_errors: list[float] = field(default_factory=list)

    @classmethod
    def from_network(cls, network: SegmentNetwork, device: torch.device) -> "ModelSegment":
        """Return a segment whose detail and shading layers are empty."""
        shape = network.dimensions
        detail_values = torch.zeros(shape.frames, count_detail_blocks(shape.size), 0)
        return cls(
            network=network.to(device),
            detail_patterns=torch.zeros(0, detail.SAMPLES_PER_BLOCK, device=device),
            detail_values=detail_values.half().to(device),
            frame_errors=[],
            shading=ShadingLayer.create_empty(device),
        )

    def __len__(self) -> int:
        return self.network.dimensions.frames

    @property
    def size(self) -> Size:
        return self.network.dimensions.size

    @property
    def device(self) -> torch.device:
        return self.detail_patterns.device

    @property
    def layer_precision(self) -> str:
        """The precision of the detail and shading layers. Only the network benefits from float32."""
        return "float16" if self.precision == "float32" else self.precision

    def render_base_frame(self, frame_index: int) -> Tensor:
        """Return the frame before the shading and detail layers, as (height, width, 3) in levels."""
        with use_full_precision():
            return self.network(frame_index).mul_(256).add_(128).clamp_(0, 255)

    def apply_layers(self, base_frame: Tensor, frame_index: int) -> Tensor:
        """Add the shading and detail layers to `base_frame` in place, and return it without rounding."""
        if self.shading:
            base_frame.add_(self.shading.render_plane(frame_index, self.size)).clamp_(0, 255)
        if len(self.detail_patterns):
            values = self.detail_values[frame_index].float()
            detail.add_detail(base_frame, values, self.detail_patterns).clamp_(0, 255)
        return base_frame

    def render_frame(self, frame_index: int) -> Pixels:
        frame = self.apply_layers(self.render_base_frame(frame_index), frame_index)
        return frame.round_().byte().cpu().numpy()

    def to_tensors(self) -> container.Tensors:
        """Return the tensors that a model file stores for this segment."""
        tensors = serialize_weights(self.network, self.precision)
        if isinstance(self.network, GridNeRV):
            tensors["frames.motion"] = self.network.motion
            if self.network.codes:
                tensors |= _serialize_code_positions(self.network.codes.positions, self.precision)
        if len(self.shading.key_patterns):
            tensors["shading.draws"] = self.shading.key_patterns.astype(np.float16)
            tensors["shading.weights"] = self.shading.pattern_weights
        tensors["detail.patterns"] = self.detail_patterns.half().cpu().numpy()
        tensors |= serialize_tensor("detail.values", self.detail_values.flatten(0, 1), self.layer_precision)
        tensors |= serialize_tensor("shading.cells", self.shading.cells, self.layer_precision)
        tensors["shading.boxes"] = np.array(self.shading.boxes, np.int32).reshape(-1, 4)
        tensors["frames.errors"] = np.array(self.frame_errors, np.float32)
        if self.patch_errors:
            tensors[PATCH_ERRORS_TENSOR] = np.array(self.patch_errors, np.float32)
        return tensors


def parse_segment(
    source: Input, shape: NetworkShape, tensors: container.Tensors, precision: str, device: torch.device
) -> ModelSegment:
    """Validate the stored `tensors` of the file `source`, and build a segment from them.

    `precision` is the one in which the segment will be stored next. `tensors` may have a different one.
    """
    tensors = deserialize_tensors(tensors, _get_max_value_count(shape, tensors))
    network = load_network(
        source, lambda: _create_network(shape), tensors, _get_expected_shapes(shape, tensors), device
    )
    if isinstance(network, GridNeRV):
        if "frames.motion" in tensors:
            _restore_motion(source, network, tensors)
        if network.codes:
            position_bytes = tensors["codes.places"].astype(np.uint8)
            network.codes.set_positions(position_bytes.view("<u2").ravel().astype(np.uint16))
    shading = _parse_shading(source, shape.size, tensors, device)
    detail_values = torch.tensor(tensors["detail.values"]).half().to(device)
    return ModelSegment(
        network=network,
        detail_patterns=torch.tensor(tensors["detail.patterns"]).float().to(device),
        detail_values=detail_values.unflatten(0, (shape.frames, count_detail_blocks(shape.size))),
        frame_errors=tensors["frames.errors"].tolist(),
        shading=shading,
        precision=precision,
        patch_errors=tensors.get(PATCH_ERRORS_TENSOR, np.empty(0)).tolist(),
    )


def _serialize_code_positions(positions: NDArray[np.uint16], precision: str) -> container.Tensors:
    position_bytes = positions.astype("<u2").view(np.uint8).reshape(-1, 2)
    if precision != "compact":
        return {"codes.places": position_bytes[None]}
    # The low and high bytes have different statistics, so each gets its own entropy-coding class.
    byte_classes = np.arange(2, dtype=np.uint8)
    encoded = encode_tensor(torch.tensor(position_bytes)[None], step=1, is_grid=True, classes=byte_classes)
    return {"codes.places" + CODED_SUFFIX: encoded}


def _create_network(shape: NetworkShape) -> SegmentNetwork:
    return Nerv(shape) if isinstance(shape, NervShape) else GridNeRV(shape)


def _get_max_value_count(shape: NetworkShape, tensors: container.Tensors) -> int:
    """Return the limit on entropy-decoded values, which bounds the memory that a damaged file can claim."""
    stored_depth = len(np.atleast_1d(tensors.get("detail.patterns", [])))
    detail_values_per_frame = count_detail_blocks(shape.size) * min(MAX_DETAIL_DEPTH, stored_depth)
    layer_value_count = shape.frames * (SIGNATURE_GRID_SIZE**2 + detail_values_per_frame)
    return min(2 * shape.parameter_count + layer_value_count, container.MAX_READ_BYTES // 2)


def _get_expected_shapes(shape: NetworkShape, tensors: container.Tensors) -> container.TensorShapes:
    """Return the shapes that the tensors other than the network's weights must have."""
    detail_depth = tensors.get("detail.patterns", np.empty(0)).size // detail.SAMPLES_PER_BLOCK
    shaded_frame_count = shape.frames if tensors.get("shading.boxes", np.empty(0)).size else 0
    shapes: dict[str, tuple[int | None, ...]] = {}

    # Key patterns of an invalid size are left out, so that the check rejects them as unexpected tensors.
    key_patterns = tensors.get("shading.draws", np.empty(0))
    pattern_sides = key_patterns.shape[1:]
    has_valid_sides = all(MIN_PATTERN_SIDE_CELLS <= side <= MAX_PATTERN_SIDE_CELLS for side in pattern_sides)
    if key_patterns.size and has_valid_sides:
        shapes["shading.draws"] = (None, None, None)
        shapes["shading.weights"] = (shaded_frame_count, len(np.atleast_1d(key_patterns)))

    shapes["detail.patterns"] = (min(detail_depth, MAX_DETAIL_DEPTH), detail.SAMPLES_PER_BLOCK)
    shapes["detail.values"] = (shape.frames * count_detail_blocks(shape.size), detail_depth)
    shapes["shading.cells"] = (shaded_frame_count, SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE)
    shapes["shading.boxes"] = (shaded_frame_count, 4)
    shapes["frames.errors"] = (shape.frames,)
    if PATCH_ERRORS_TENSOR in tensors:
        shapes[PATCH_ERRORS_TENSOR] = (shape.frames,)
    if isinstance(shape, GridShape):
        if "frames.motion" in tensors:
            shapes["frames.motion"] = (shape.frames, 3)
        if shape.codes:
            shapes["codes.places"] = (1, shape.codes, 2)
    return shapes


def _restore_motion(source: Input, network: GridNeRV, tensors: container.Tensors) -> None:
    network.motion[:] = tensors["frames.motion"].astype(np.float64).clip(-MAX_MOTION_VALUE, MAX_MOTION_VALUE)
    grid_times = network.motion[:, CLOCK_COLUMN].astype(np.int64)
    if (np.diff(grid_times, prepend=0) < 0).any():
        raise container.create_damage_error(
            source, "the grid times in frames.motion are negative or decrease"
        )


def _parse_shading(
    source: Input, size: Size, tensors: container.Tensors, device: torch.device
) -> ShadingLayer:
    boxes = tensors["shading.boxes"].astype(np.int64)
    top_left = boxes[:, :2]
    bottom_right = boxes[:, 2:]
    if (boxes < 0).any() or (bottom_right > size).any() or (bottom_right <= top_left).any():
        raise container.create_damage_error(
            source, f"a box in shading.boxes is empty or outside the {size[0]}×{size[1]} frame"
        )
    cells = torch.tensor(tensors["shading.cells"]).float().to(device)
    shading = ShadingLayer(cells, [tuple(box) for box in boxes.tolist()])
    if tensors.get("shading.draws", np.empty(0)).size:
        shading.key_patterns = tensors["shading.draws"].astype(np.float32)
        shading.pattern_weights = tensors["shading.weights"].astype(np.float32)
    return shading
