"""Inspection, for any carrier: what each scheme could embed in it."""

from dataclasses import dataclass, field

from threadpoolctl import threadpool_limits

from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.registry import get_schemes


@dataclass
class Capacities:
    payload_bytes: dict[str, int] = field(default_factory=dict)  # by level
    secure_bytes: int | None = None
    image_pixels: int | None = None
    attachment_bytes: dict[str, int] | None = None  # by precision


def inspect_carrier(carrier: Carrier, progress: Progress) -> Capacities:
    capacities = Capacities()
    for scheme in get_schemes(carrier.type):
        with threadpool_limits(1, "blas"):  # idle BLAS threads would spin against a trial encode
            capacity = scheme.estimate_capacity(carrier, None, progress)
        if capacity is None:
            continue
        if capacity.payload_bytes is not None:
            capacities.payload_bytes[scheme.level or scheme.name] = capacity.payload_bytes
            if capacity.secure_bytes is not None:
                capacities.secure_bytes = min(capacity.secure_bytes, capacity.payload_bytes)
        if capacity.image_pixels is not None:
            capacities.image_pixels = capacity.image_pixels
        if capacity.attachment_bytes is not None:
            capacities.attachment_bytes = capacity.attachment_bytes
    return capacities
