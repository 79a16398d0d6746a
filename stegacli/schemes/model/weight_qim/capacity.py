"""The attachment capacity of a model, and the division of a payload among its segments."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from stegacli.nerv.shape import NetworkShape
from stegacli.schemes.model.weight_qim import lattice

MIN_WEIGHT_COUNT = 1024
# In a model with several segments, the payload starts with its length.
LENGTH_PREFIX_BYTES = 4


def get_attachment_capacity_bytes(shapes: Sequence[NetworkShape], precision: str) -> int:
    """Return the maximum size of the compressed attachments, which is 0 if any segment has no capacity."""
    segment_capacities = [_get_segment_capacity_bytes(shape, precision) for shape in shapes]
    if not all(segment_capacities):
        return 0
    prefix_bytes = LENGTH_PREFIX_BYTES if len(shapes) > 1 else 0
    return max(0, sum(segment_capacities) - prefix_bytes)


def split_into_chunks(payload: bytes, shapes: Sequence[NetworkShape], precision: str) -> list[bytes]:
    """Return the chunk of `payload` for each leading segment. A segment is filled before the next is used."""
    if len(shapes) > 1:
        payload = len(payload).to_bytes(LENGTH_PREFIX_BYTES) + payload
    offsets = accumulate((_get_segment_capacity_bytes(shape, precision) for shape in shapes), initial=0)
    return [payload[start:end] for start, end in pairwise(offsets) if start < len(payload)]


def _get_segment_capacity_bytes(shape: NetworkShape, precision: str) -> int:
    weight_count = shape.parameter_count - shape.noise_sensitive_parameter_count
    if weight_count < MIN_WEIGHT_COUNT:
        return 0
    return lattice.get_capacity_bytes(weight_count, precision)
