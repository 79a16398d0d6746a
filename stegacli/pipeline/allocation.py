"""Fitting one payload into a batch of image covers: all of it in each, or a share in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES
from stegacli.coding.shares import split_payload
from stegacli.errors import InputError, format_name_list
from stegacli.media.image.image_io import Size, limit_size
from stegacli.media.image.tagged_image import JPEG_FORMAT, TaggedImage
from stegacli.pipeline.embedding import EmbedTask
from stegacli.schemes.carriers import CarrierType, ImageCarrier
from stegacli.schemes.image.codec import ImageCodec
from stegacli.schemes.image.dct_qim.band_allocation import MESSENGER_MAX_SIDE
from stegacli.schemes.registry import get_image_codecs, get_level_scheme

EXACT_LEVEL = "none"
MAX_EXACT_COVER_SIDE = 2**14


@dataclass(frozen=True)
class CoverCapacity:
    task: EmbedTask
    payload_bytes: int
    secure_bytes: int | None


def measure_capacity(task: EmbedTask, required_bytes: int | None) -> CoverCapacity:
    """Return what the cover of `task` holds. Raise InputError if that is less than `required_bytes`."""
    request = task.request
    assert request.level is not None
    scheme = get_level_scheme(CarrierType.IMAGE, request.level)
    estimate = scheme.estimate_capacity(task.cover, request, request.progress)
    assert estimate is not None and estimate.payload_bytes is not None
    capacity = CoverCapacity(task, estimate.payload_bytes, estimate.secure_bytes)
    if required_bytes is not None and required_bytes > capacity.payload_bytes:
        remedies = "; or ".join(_list_remedies(capacity, request.level, required_bytes))
        raise InputError(
            f"{task.cover.source}: holds {8 * capacity.payload_bytes:,} bits ({capacity.payload_bytes:,} "
            "bytes) "
            f"with --survive {request.level}, and the payload takes {required_bytes:,} bytes",
            f"To make it fit: {remedies or 'use a larger, squarer cover'}.",
        )
    return capacity


def allocate_shares(packed: bytes, capacities: Sequence[CoverCapacity]) -> list[bytes]:
    """Return one share of `packed` for each cover, in proportion to what it hides securely."""
    names = [Path(str(capacity.task.outputs[0])).name for capacity in capacities]
    limits = [capacity.payload_bytes + PAYLOAD_HEADER_BYTES for capacity in capacities]
    weights = [
        capacity.payload_bytes if capacity.secure_bytes is None else capacity.secure_bytes
        for capacity in capacities
    ]
    return split_payload(packed, names, limits, weights)


def describe_detection_risk(messages: Sequence[bytes], capacities: Sequence[CoverCapacity]) -> str | None:
    """Return a warning if any of `messages` exceeds the secure capacity of its cover."""
    covers = [
        f"{capacity.task.cover.source} ({capacity.secure_bytes:,} bytes)"
        for message, capacity in zip(messages, capacities, strict=True)
        if capacity.secure_bytes is not None and len(message) - PAYLOAD_HEADER_BYTES > capacity.secure_bytes
    ]
    if not covers:
        return None
    return (
        f"Past the secure capacity of {format_name_list(covers, 3)}, so a trained detector may notice it. "
        "More covers, with --spread, hide it better."
    )


def _list_remedies(capacity: CoverCapacity, level: str, required_bytes: int) -> list[str]:
    remedies = [f"shorten it to {capacity.payload_bytes:,} bytes"] if capacity.payload_bytes else []
    codecs = get_image_codecs()
    is_jpeg = capacity.task.request.get_image_format().name == JPEG_FORMAT.name
    if level not in codecs or (level == EXACT_LEVEL and is_jpeg):
        return [*remedies, "share it among more covers, with --spread"]
    image = cast(ImageCarrier, capacity.task.cover).image
    channel_count = image.color.shape[2]
    codec = codecs.pop(level)
    if level != EXACT_LEVEL:  # the difference is the overhead of an envelope
        required_bytes += codec.get_payload_capacity(image.size, channel_count) - capacity.payload_bytes
    for other_codec in reversed(codecs.values()):  # the most robust first
        if required_bytes <= other_codec.get_payload_capacity(image.size, channel_count):
            remedies.append(f"use --survive {other_codec.name}, for {other_codec.use_case}")
            break
    if size := _find_sufficient_size(codec, image, required_bytes):
        remedies.append(f"use a cover of {size[0]}×{size[1]} or more")
    return remedies


def _find_sufficient_size(codec: ImageCodec, image: TaggedImage, required_bytes: int) -> Size | None:
    """Return the smallest size, with the aspect ratio of `image`, at which `codec` holds `required_bytes`."""
    max_side = MAX_EXACT_COVER_SIDE if codec.name == EXACT_LEVEL else MESSENGER_MAX_SIDE
    width, height = image.size
    for side in range(64, max_side + 1, 32):
        size = limit_size((width << 16, height << 16), side)
        if required_bytes <= codec.get_payload_capacity(size, image.color.shape[2]):
            return size
    return None
