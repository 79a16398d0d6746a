"""Choosing the weakest mark that carries a payload, and the layout of its bits.

A message is the set of bits in one frame. At a high frame rate, consecutive frames repeat a message.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stegacli.coding import ldpc
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES
from stegacli.schemes.video.data_qim import layout
from stegacli.schemes.video.data_qim.embedder import QimStrength
from stegacli.schemes.video.data_qim.grid import (
    LATTICE_STEPS,
    MIN_PATCH_COUNT,
    VALUES_PER_PATCH,
    PatchGrid,
    choose_grid,
)
from stegacli.schemes.video.data_qim.layout import (
    CIPHER,
    MAX_STRIPE_FRAMES,
    MAX_STRIPE_SLOTS,
    MAX_SYMBOL_BYTES,
    StripeHeader,
)
from stegacli.schemes.video.data_qim.trial_encoding import TrialEncoder

# The last byte allows for rounding a block up to the size of the LDPC code.
BLOCK_OVERHEAD_BYTES = layout.SYMBOL_INDEX_BYTES + ldpc.CRC_BYTES + 1
STRIPE_RESERVE_BYTES = 40  # Left unused in each stripe, because a short codeword needs a wider margin.
CAPACITY_HEADROOM = 2.5  # If the video allows, a mark's capacity is this multiple of the payload size.
# From this multiple of the payload size, capacity is spent on a stronger header and on a single stripe.
SPARE_CAPACITY_FACTOR = 1.5
# An encoder is not exactly repeatable, so only this fraction of the measured capacity is reported.
REPORTED_CAPACITY_FRACTION = 0.99
MAX_MESSAGE_COUNT = 1 << 20
# Subtracted from the measured mutual information: low code rates need extra margin, and the trial encode
# overestimates capacity.
RATE_MARGIN_BITS_PER_VALUE = 0.025
REPRESENTED_MESSAGE_COUNT = 256  # The excerpts of a trial are representative of this many messages.
MIN_HEADER_INFORMATION_BITS = 700
MIN_BITS_PER_VALUE = 0.09  # With less, the extractor cannot track the sequence indices of the frames.


@dataclass(frozen=True)
class VideoQimProfile:
    """The planning parameters of one --survive level. Strengths are listed in the order they are tried."""

    low_visibility_strengths: tuple[QimStrength, ...]  # These barely change flat regions.
    strengths: tuple[QimStrength, ...]
    # The fraction of the measured information to use. The code loses a tenth, and the rest is margin.
    efficiency: float
    max_code_rate: float
    max_loss_fraction: float  # The fraction of a long video that may be missing from a copy.


SMALL_UPLOAD_STEP, MEDIUM_UPLOAD_STEP, LARGE_UPLOAD_STEP = LATTICE_STEPS["upload"]
SMALL_EXACT_STEP, LARGE_EXACT_STEP = LATTICE_STEPS["none"]
LEVEL_PROFILES = {
    "upload": VideoQimProfile(
        low_visibility_strengths=(QimStrength(MEDIUM_UPLOAD_STEP, 0.7), QimStrength(LARGE_UPLOAD_STEP, 1)),
        strengths=(
            QimStrength(MEDIUM_UPLOAD_STEP, 2.5),
            QimStrength(SMALL_UPLOAD_STEP, 2),
            QimStrength(LARGE_UPLOAD_STEP, 3),
        ),
        efficiency=0.82,
        max_code_rate=0.33,  # A copy at half the frame rate has only half of the values.
        max_loss_fraction=0.1,
    ),
    "none": VideoQimProfile(
        low_visibility_strengths=(QimStrength(SMALL_EXACT_STEP, 0.7),),
        strengths=(QimStrength(LARGE_EXACT_STEP, 2.5),),
        efficiency=0.77,
        max_code_rate=ldpc.MAX_CODE_RATE,
        max_loss_fraction=0.05,
    ),
}


class _StripePlan(NamedTuple):
    stripe_count: int
    frame_count: int  # Per stripe.
    codeword_count: int  # Per stripe.
    symbol_bytes: int


@dataclass(frozen=True)
class VideoQimChannel:
    """The channel that a mark of one strength provides in one video."""

    grid: PatchGrid
    strength: QimStrength
    message_count: int
    bits_per_value: FloatArray  # The mutual information in a trial encode: (excerpts, patches).
    has_spare_capacity: bool = False  # If so, the header gets more cells than it needs.

    @cached_property
    def header_cell_count(self) -> int | None:
        """The header cells per base patch, or None if those patches are too weak to detect or to decode."""
        base_bits_per_value = float(self.bits_per_value[:, :MIN_PATCH_COUNT].mean())
        if base_bits_per_value < MIN_BITS_PER_VALUE:
            return None
        message_count = min(self.message_count, REPRESENTED_MESSAGE_COUNT)
        bits_per_cell = base_bits_per_value * MIN_PATCH_COUNT * message_count
        sufficient_counts = [
            cell_count
            for cell_count in layout.HEADER_CELL_COUNTS
            if cell_count * bits_per_cell >= MIN_HEADER_INFORMATION_BITS
        ]
        if not sufficient_counts:
            return None
        if self.has_spare_capacity:
            return max(sufficient_counts[:3])
        return sufficient_counts[0]

    @property
    def capacity_bytes(self) -> int:
        """The largest packed payload, before encryption."""
        ciphertext_bytes = self._compute_capacity(self._max_patch_count)
        return min(MAX_PAYLOAD_BYTES, max(0, ciphertext_bytes - CIPHER.overhead_bytes))

    def plan_header(self, ciphertext_bytes: int) -> StripeHeader:
        """Return the header for a ciphertext that fits. Spare capacity goes to a lower rate and repeats."""
        if not self.has_spare_capacity:
            strong_header_channel = replace(self, has_spare_capacity=True)
            if strong_header_channel.capacity_bytes >= SPARE_CAPACITY_FACTOR * ciphertext_bytes:
                return strong_header_channel.plan_header(ciphertext_bytes)

        patch_count = self._choose_patch_count(ciphertext_bytes)
        single_stripe_bytes = self._compute_single_stripe_capacity(patch_count)
        multi_stripe_bytes = self._compute_multi_stripe_capacity(patch_count)
        if (
            ciphertext_bytes > multi_stripe_bytes
            or single_stripe_bytes >= multi_stripe_bytes
            or single_stripe_bytes >= SPARE_CAPACITY_FACTOR * ciphertext_bytes
        ):
            frame_count = self._compute_max_stripe_frames(patch_count)
            codeword_count = -(-ciphertext_bytes // MAX_SYMBOL_BYTES)
            symbol_bytes = -(-ciphertext_bytes // codeword_count)
        else:
            rate_fraction = max(0.5, (ciphertext_bytes / multi_stripe_bytes) ** 0.5)
            _, frame_count, codeword_count, symbol_bytes = self._plan_stripes(patch_count, rate_fraction)
        return StripeHeader(
            version=layout.FORMAT_VERSION,
            frame_count=frame_count,
            patch_count=patch_count,
            header_cell_count=self.header_cell_count or 0,
            codeword_count=codeword_count,
            symbol_bytes=symbol_bytes,
            ciphertext_bytes=ciphertext_bytes,
        )

    @property
    def _max_patch_count(self) -> int:
        return int(self.bits_per_value.shape[1])

    def _choose_patch_count(self, ciphertext_bytes: int) -> int:
        """Return the fewest patches that give CAPACITY_HEADROOM, or all patches if they do not."""
        patch_counts = range(MIN_PATCH_COUNT, self._max_patch_count + 1)
        index = bisect_left(patch_counts, CAPACITY_HEADROOM * ciphertext_bytes, key=self._compute_capacity)
        return patch_counts[min(index, len(patch_counts) - 1)]

    def _compute_capacity(self, patch_count: int) -> int:
        """Return the capacity of the first `patch_count` patches, in ciphertext bytes."""
        return max(
            self._compute_single_stripe_capacity(patch_count),
            self._compute_multi_stripe_capacity(patch_count),
        )

    def _compute_single_stripe_capacity(self, patch_count: int) -> int:
        excerpt_means = self.bits_per_value[:, :patch_count].mean(1)
        bits_per_value = excerpt_means.mean()
        if self.message_count > REPRESENTED_MESSAGE_COUNT:
            standard_error = excerpt_means.std() / len(excerpt_means) ** 0.5
            bits_per_value -= standard_error
        frame_bytes = self._compute_frame_bytes(patch_count, float(bits_per_value))
        stripe_bytes = self._compute_max_stripe_frames(patch_count) * frame_bytes
        codeword_count, symbol_bytes = _split_into_blocks(stripe_bytes)
        return codeword_count * symbol_bytes

    def _compute_multi_stripe_capacity(self, patch_count: int) -> int:
        plan = self._plan_stripes(patch_count, rate_fraction=1)
        if plan.stripe_count <= 1:
            return 0
        loss_fraction = LEVEL_PROFILES[self.grid.level].max_loss_fraction
        if plan.stripe_count > 3:
            # Trimming the video may destroy one more stripe.
            loss_fraction += 0.6 / plan.stripe_count
        symbol_count = int(plan.stripe_count * plan.codeword_count * (1 - loss_fraction) - 1)
        return symbol_count * plan.symbol_bytes

    def _plan_stripes(self, patch_count: int, rate_fraction: float) -> _StripePlan:
        """Divide the video into equal stripes, which use `rate_fraction` of the highest safe code rate."""
        stripe_count = -(-self.message_count // self._compute_max_stripe_frames(patch_count))
        frame_count = self.message_count // stripe_count
        # A stripe covers only part of the video, where the channel may be worse than average.
        excerpt_means = self.bits_per_value[:, :patch_count].mean(1)
        bits_per_value = float(excerpt_means.mean() + np.quantile(excerpt_means, 0.15)) / 2
        stripe_bytes = rate_fraction * frame_count * self._compute_frame_bytes(patch_count, bits_per_value)
        codeword_count, symbol_bytes = _split_into_blocks(stripe_bytes)
        return _StripePlan(stripe_count, frame_count, codeword_count, symbol_bytes)

    def _compute_max_stripe_frames(self, patch_count: int) -> int:
        value_count = patch_count * VALUES_PER_PATCH
        return min(self.message_count, MAX_STRIPE_FRAMES, MAX_STRIPE_SLOTS // value_count)

    def _compute_frame_bytes(self, patch_count: int, bits_per_value: float) -> float:
        """Return the information bytes per frame at the code rate that `bits_per_value` supports."""
        if self.header_cell_count is None:
            return 0
        profile = LEVEL_PROFILES[self.grid.level]
        supported_rate = profile.efficiency * (bits_per_value - RATE_MARGIN_BITS_PER_VALUE)
        code_rate = min(max(0, supported_rate), profile.max_code_rate)
        value_count = patch_count * VALUES_PER_PATCH
        pilot_count = len(layout.get_pilot_indices(value_count))
        data_value_count = value_count - pilot_count - self.header_cell_count * MIN_PATCH_COUNT
        return code_rate * data_value_count / 8


class VideoQimPlanner:
    """Plans marks at one level. Each trial encode runs when it is first needed, and only once."""

    def __init__(self, trial_encoder: TrialEncoder, level: str) -> None:
        video = trial_encoder.video
        self.level = level
        self._trial_encoder = trial_encoder
        self._grid = choose_grid(level, video.metadata.size, float(video.probe_playback().pixel_aspect))
        self._measured_channels: dict[QimStrength, VideoQimChannel] = {}

    @property
    def capacity_bytes(self) -> int:
        """The largest packed payload that reliably fits."""
        capacities = [channel.capacity_bytes for channel in self._measure_channels(MAX_PAYLOAD_BYTES)]
        return int(REPORTED_CAPACITY_FRACTION * max(capacities, default=0))

    def choose_channel(self, payload_bytes: int) -> VideoQimChannel | None:
        """Return the first channel with CAPACITY_HEADROOM for `payload_bytes`, or None if it fits in none.

        If no channel has that headroom, prefer the smallest lattice step, and then the largest capacity.
        """
        sufficient_channels = []
        for channel in self._measure_channels(payload_bytes):
            capacity_bytes = channel.capacity_bytes
            if capacity_bytes >= CAPACITY_HEADROOM * payload_bytes:
                return channel
            if capacity_bytes >= payload_bytes:
                sufficient_channels.append(channel)
        return min(
            sufficient_channels,
            key=lambda channel: (channel.strength.step, -channel.capacity_bytes),
            default=None,
        )

    def estimate_required_frames(self, payload_bytes: int) -> int:
        """Return how many frames of similar video would hold `payload_bytes`, or 0 if no length would."""

        def is_sufficient(message_count: int) -> bool:
            return any(
                replace(channel, message_count=message_count).capacity_bytes >= payload_bytes
                for channel in self._measure_channels(MAX_PAYLOAD_BYTES)
            )

        message_counts = range(1, MAX_MESSAGE_COUNT)
        index = bisect_left(message_counts, True, key=is_sufficient)
        if index == len(message_counts):
            return 0
        return message_counts[index] * self._trial_encoder.get_frames_per_message(self.level)

    def _measure_channels(self, payload_bytes: int) -> Iterator[VideoQimChannel]:
        """Yield the channel of each strength, in order of preference.

        A low-visibility strength is skipped unless it is likely to have capacity for `payload_bytes`.
        """
        grid = self._grid
        if grid is None:
            return
        profile = LEVEL_PROFILES[self.level]
        trial_encoder = self._trial_encoder
        frames_per_message = trial_encoder.get_frames_per_message(self.level)
        message_count = -(-trial_encoder.video.metadata.frame_count // frames_per_message)
        for strength in profile.low_visibility_strengths + profile.strengths:
            patch_count = trial_encoder.estimate_max_patches(grid, strength)
            if patch_count < MIN_PATCH_COUNT:
                continue
            if strength not in profile.strengths:
                optimistic_bits = np.full((1, patch_count), profile.max_code_rate, np.float32)
                optimistic_channel = VideoQimChannel(grid, strength, message_count, optimistic_bits)
                if optimistic_channel.capacity_bytes < 2 * CAPACITY_HEADROOM * payload_bytes:
                    continue
            if strength not in self._measured_channels:
                bits_per_value = trial_encoder.measure_bits_per_value(grid, strength, patch_count)
                self._measured_channels[strength] = VideoQimChannel(
                    grid, strength, message_count, bits_per_value
                )
            yield self._measured_channels[strength]


def _split_into_blocks(stripe_bytes: float) -> tuple[int, int]:
    """Return the number of LDPC blocks that fill `stripe_bytes`, and the size of the symbol in each."""
    usable_bytes = int(stripe_bytes - STRIPE_RESERVE_BYTES)
    block_count = max(1, -(-usable_bytes // (MAX_SYMBOL_BYTES + BLOCK_OVERHEAD_BYTES)))
    symbol_bytes = max(0, usable_bytes // block_count - BLOCK_OVERHEAD_BYTES)
    return block_count, symbol_bytes
