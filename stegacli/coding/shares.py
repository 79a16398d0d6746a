"""Splitting one packed payload into a share for each cover, and joining the shares again."""

import os
import secrets
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stegacli.errors import InputError, NothingFoundError, format_name_list

SHARE_TAG = b"\xc1"  # the first byte; that of a packed payload or an envelope is lower
# The tag, the payload ID, the share index, the share count, and the length of the next image's name.
SHARE_HEADER_STRUCT = struct.Struct(">c6sHHB")
PAYLOAD_ID_BYTES = 6
MAX_SHARE_NAME_BYTES = 60
MAX_SHARE_COUNT = 10_000


@dataclass(frozen=True)
class PayloadShare:
    payload_id: bytes
    share_index: int
    share_count: int
    next_image_name: str  # the image with the next share, so that a missing image can be reported by name
    data: bytes

    @classmethod
    def parse(cls, packed: bytes) -> "PayloadShare | None":
        """Return the share in `packed`, or None if `packed` is not a valid share."""
        if not packed.startswith(SHARE_TAG) or len(packed) < SHARE_HEADER_STRUCT.size:
            return None
        _, payload_id, share_index, share_count, name_length = SHARE_HEADER_STRUCT.unpack_from(packed)
        if share_index >= share_count:
            return None
        data_offset = SHARE_HEADER_STRUCT.size + name_length
        next_image_name = os.fsdecode(packed[SHARE_HEADER_STRUCT.size : data_offset])
        return cls(payload_id, share_index, share_count, next_image_name, packed[data_offset:])


def split_payload(
    packed: bytes, image_names: Sequence[str], capacities: Sequence[int], secure_capacities: Sequence[int]
) -> list[bytes]:
    """Return a serialized share of `packed` for each of `image_names`.

    Sizes are proportional to `secure_capacities`, and limited by `capacities`, which are in bytes.
    """
    next_names = [os.fsencode(name)[-MAX_SHARE_NAME_BYTES:] for name in (*image_names[1:], image_names[0])]
    data_capacities = [
        capacity - SHARE_HEADER_STRUCT.size - len(next_name)
        for capacity, next_name in zip(capacities, next_names, strict=True)
    ]
    _check_capacities(len(packed), image_names, data_capacities)
    share_sizes = _allocate_share_sizes(len(packed), data_capacities, secure_capacities)
    payload_id = secrets.token_bytes(PAYLOAD_ID_BYTES)
    shares = []
    offset = 0
    for share_index, (next_name, share_size) in enumerate(zip(next_names, share_sizes, strict=True)):
        header = SHARE_HEADER_STRUCT.pack(
            SHARE_TAG, payload_id, share_index, len(image_names), len(next_name)
        )
        shares.append(header + next_name + packed[offset : offset + share_size])
        offset += share_size
    return shares


def join_shares(shares: Iterable[PayloadShare], source_name: str) -> bytes:
    """Return the packed payload. `shares` belong to one payload, and may be in any order or repeated."""
    shares_by_index: dict[int, PayloadShare] = {}
    for share in shares:
        if shares_by_index.setdefault(share.share_index, share) != share:
            raise NothingFoundError(
                f"{source_name}: two images differ on part {share.share_index + 1} of a payload",
                "Ask for them again.",
            )
    share_count = share.share_count
    missing_parts = [
        _describe_missing_share(share_index, share_count, shares_by_index)
        for share_index in range(share_count)
        if share_index not in shares_by_index
    ]
    if missing_parts:
        raise NothingFoundError(
            f"{source_name}: has {len(shares_by_index):,} of a payload's {share_count:,} parts; "
            f"missing: {format_name_list(missing_parts)}",
            "Give all the images at once, as they were written.",
        )
    return b"".join(shares_by_index[share_index].data for share_index in range(share_count))


def _check_capacities(packed_bytes: int, image_names: Sequence[str], data_capacities: list[int]) -> None:
    if len(image_names) > MAX_SHARE_COUNT:
        raise InputError(
            f"{len(image_names):,} covers are over the limit of {MAX_SHARE_COUNT:,}", "Give fewer."
        )
    min_capacity = min(data_capacities)
    if min_capacity < 0:
        image_name = image_names[data_capacities.index(min_capacity)]
        raise InputError(f"{image_name}: its cover is too small for a share", "Leave it out.")
    total_capacity = sum(data_capacities)
    if total_capacity < packed_bytes:
        # Both figures exclude the payload's header byte.
        raise InputError(
            f"the covers hold {total_capacity - 1:,} bytes together, "
            f"and the payload takes {packed_bytes - 1:,}",
            "Add covers, or shorten it.",
        )


def _allocate_share_sizes(
    total_bytes: int, capacities: Sequence[int], secure_capacities: Sequence[int]
) -> list[int]:
    weights = [secure_capacity + 1 for secure_capacity in secure_capacities]  # no weight may be 0
    share_sizes = [0] * len(capacities)
    remaining_bytes = total_bytes
    remaining_weight = sum(weights)
    # The covers that saturate first are allocated first, so that later ones absorb their excess.
    for index in sorted(range(len(capacities)), key=lambda index: capacities[index] / weights[index]):
        proportional_size = -(-remaining_bytes * weights[index] // remaining_weight)
        share_sizes[index] = min(capacities[index], proportional_size)
        remaining_bytes -= share_sizes[index]
        remaining_weight -= weights[index]
    return share_sizes


def _describe_missing_share(
    share_index: int, share_count: int, shares_by_index: Mapping[int, PayloadShare]
) -> str:
    description = f"part {share_index + 1}"
    previous_share = shares_by_index.get((share_index - 1) % share_count)
    if previous_share and previous_share.next_image_name:
        description += f" ({previous_share.next_image_name})"
    return description
