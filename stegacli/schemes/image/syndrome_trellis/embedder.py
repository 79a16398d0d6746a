"""Embeds messages with the changes that a steganalysis detector is least likely to detect."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import decode_blocks, encode_blocks
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.image_io import Pixels
from stegacli.media.image.jpeg.jpeg_file import MAX_COEFFICIENT_MAGNITUDE, JpegFile
from stegacli.schemes.image.syndrome_trellis import costs
from stegacli.schemes.image.syndrome_trellis.layout import (
    CoverElements,
    EncryptedMessage,
    IndexArray,
    JpegElements,
    MessageLayout,
    PixelElements,
)

MAX_ROUND_COUNT = 16

# A change in the same direction as its neighbors' changes costs this many times less (Li et al., 2015).
SYNCHRONIZATION_DISCOUNT = 6
NEIGHBOR_KERNEL = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32)
# Pixel costs are raised to this exponent, because synchronized changes would spread into smooth areas.
COST_EXPONENT = 1.4

# Without the precover, a smoothed image gives the sign of each rounding error (Li et al., 2020), and this is
# its assumed magnitude in quantization steps.
ESTIMATED_ROUNDING_ERROR = 0.15
# A change keeps this fraction of its cost, even if the rounding error is half a step.
MIN_COST_FRACTION = 0.02
# The bits that a JPEG file gains when a coefficient becomes non-zero, and when its magnitude gains a bit.
BITS_FROM_ZERO = 5.0
BITS_FROM_POWER = 1.6
MAX_FILE_GROWTH = 0.01  # as a fraction of the file size
# Costs are multiplied by exp(penalty × growth in bits), with the first of these penalties that suffices.
SIZE_PENALTIES = (0.01, 0.02, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.3)
# The syndrome-trellis code needs this factor more entropy than the bits that it embeds.
CODING_LOSS = 1.15
BISECTION_STEP_COUNT = 12


class _TrellisEmbedder(ABC):
    """Embeds messages in place in `elements`, whose values must stay within `value_range`."""

    elements: CoverElements
    value_range: tuple[int, int]

    @abstractmethod
    def compute_costs(self, indexes: IndexArray) -> tuple[FloatArray, FloatArray]:
        """Return the costs of adding 1 to the elements at `indexes`, and of subtracting 1."""

    def embed_messages(self, messages: Sequence[EncryptedMessage]) -> None:
        """Embed all `messages`.

        Near capacity, a part may have to change an element that an earlier part depends on. That element is
        then pinned, and the next round repairs the earlier part with other elements.
        """
        is_pinned = np.zeros(len(self.elements.values), bool)
        for _ in range(MAX_ROUND_COUNT):
            overwritten_indexes = self._embed_parts(messages, is_pinned)
            if not overwritten_indexes:
                break
            is_pinned[overwritten_indexes] = True

    def _embed_parts(self, messages: Sequence[EncryptedMessage], is_pinned: NDArray[np.bool_]) -> list[int]:
        """Return the indexes of the elements that were changed although another part depends on them."""
        values = self.elements.values
        min_value, max_value = self.value_range
        is_repair = is_pinned.any()
        is_used = is_pinned.copy()
        overwritten_indexes = []
        for message in messages:
            layout = MessageLayout(self.elements, message.secret)
            for code, indexes, trits in layout.iterate_parts(message.ciphertext, message.is_narrow):
                old_values = values.take(indexes)
                is_reserved = is_used.take(indexes)
                is_used[indexes] = True
                if is_repair and np.array_equal(code.compute_syndrome(old_values), trits):
                    continue
                increment_costs, decrement_costs = self.compute_costs(indexes)
                increment_costs[is_reserved | (old_values >= max_value)] = np.inf
                decrement_costs[is_reserved | (old_values <= min_value)] = np.inf
                changes = code.find_min_cost_changes(old_values, increment_costs, decrement_costs, trits)
                is_changed = changes != 0
                new_values = old_values[is_changed].astype(np.int16) + changes[is_changed]
                # A step of 3 back into the range preserves the value modulo 3.
                values[indexes[is_changed]] = (
                    new_values + 3 * (new_values < min_value) - 3 * (new_values > max_value)
                )
                overwritten_indexes += indexes[is_changed & is_reserved].tolist()
        return overwritten_indexes


class _PixelEmbedder(_TrellisEmbedder):
    value_range = 0, 255

    def __init__(self, pixels: Pixels, weights: FloatArray | None) -> None:
        elements = PixelElements(pixels.copy())
        self.elements = elements
        base_costs = np.atleast_3d(costs.compute_pixel_costs(pixels))
        base_costs **= COST_EXPONENT
        if weights is not None:
            base_costs = base_costs * weights[..., None]
        self._base_costs = base_costs.ravel()
        sample_count = math.prod(elements.shape)
        self._cover_pixels = pixels.ravel()[:sample_count].reshape(elements.shape)
        # This is a view, so it includes the changes of earlier passes.
        self._marked_pixels = elements.values[:sample_count].reshape(elements.shape)

    def compute_costs(self, indexes: IndexArray) -> tuple[FloatArray, FloatArray]:
        changes = (self._marked_pixels - self._cover_pixels).view(np.int8)
        neighbor_changes = np.atleast_3d(cv2.filter2D(changes.astype(np.int16), -1, NEIGHBOR_KERNEL))
        if changes.shape[2] > 1:
            neighbor_changes += (changes[..., 0] + changes[..., 1] + changes[..., 2])[..., None]
        directions = neighbor_changes.take(indexes)
        base_costs = self._base_costs.take(indexes)
        increment_costs = np.where(directions > 0, base_costs / SYNCHRONIZATION_DISCOUNT, base_costs)
        decrement_costs = np.where(directions < 0, base_costs / SYNCHRONIZATION_DISCOUNT, base_costs)
        return increment_costs, decrement_costs


class _CoefficientEmbedder(_TrellisEmbedder):
    value_range = -MAX_COEFFICIENT_MAGNITUDE, MAX_COEFFICIENT_MAGNITUDE

    def __init__(
        self, jpeg: JpegFile, precover_luma: FloatArray | None, weights: FloatArray | None, bit_count: int
    ) -> None:
        blocks = jpeg.planes[0]
        quantization_table = jpeg.quantization_tables[0]
        self.elements = JpegElements(blocks.copy())
        luma = decode_blocks(blocks, quantization_table)
        base_costs = costs.compute_coefficient_costs(luma, quantization_table)
        if weights is not None:
            row_count, column_count = base_costs.shape[:2]
            block_weights = cv2.resize(
                np.ascontiguousarray(jpeg.undo_orientation(weights)), (column_count, row_count)
            )
            base_costs *= block_weights[..., None]
        self._base_costs = base_costs.ravel()
        self._size_penalty = 0.0
        if precover_luma is None:
            smoothed_luma = np.asarray(cv2.blur(luma, (3, 3)), np.float32)
            self._rounding_errors = (
                np.sign(encode_blocks(smoothed_luma, quantization_table) - blocks).ravel()
                * ESTIMATED_ROUNDING_ERROR
            )
            self._tune_size_penalty(bit_count)
        else:
            self._rounding_errors = (encode_blocks(precover_luma - 128, quantization_table) - blocks).ravel()

    def compute_costs(self, indexes: IndexArray) -> tuple[FloatArray, FloatArray]:
        # A change in the direction of the rounding error adds little to the existing error.
        base_costs = self._base_costs.take(indexes)
        discounts = 2 * self._rounding_errors.take(indexes)
        increment_costs = base_costs * (1 - discounts).clip(MIN_COST_FRACTION, 1)
        decrement_costs = base_costs * (1 + discounts).clip(MIN_COST_FRACTION, 1)
        if self._size_penalty:
            table_indexes = self._get_growth_table_indexes(indexes)
            increment_factors, decrement_factors = np.exp(self._size_penalty * _GROWTH_TABLE)
            increment_costs *= increment_factors.take(table_indexes, mode="clip")
            decrement_costs *= decrement_factors.take(table_indexes, mode="clip")
        return increment_costs, decrement_costs

    def _tune_size_penalty(self, bit_count: int) -> None:
        """If embedding `bit_count` bits would change the file size too much, favor the opposite changes."""
        values = self.elements.values
        # The stride is coprime to 64, so the subset of a large image covers every frequency.
        sample_indexes = np.arange(0, values.size, 64 * (values.size // 4_000_000) + 1)
        sample_bit_count = bit_count * len(sample_indexes) / values.size
        max_growth_bits = MAX_FILE_GROWTH * (BITS_FROM_ZERO + 0.5) * np.count_nonzero(values[sample_indexes])
        growth_bits = self._estimate_growth_bits(sample_indexes, sample_bit_count)
        if abs(growth_bits) > max_growth_bits:
            sign = math.copysign(1, growth_bits)
            for penalty in SIZE_PENALTIES:
                self._size_penalty = sign * penalty
                if sign * self._estimate_growth_bits(sample_indexes, sample_bit_count) < max_growth_bits:
                    break

    def _estimate_growth_bits(self, indexes: IndexArray, bit_count: float) -> float:
        """Return the expected file growth if the elements at `indexes` carry `bit_count` bits optimally.

        Optimal changes follow a Gibbs distribution, whose multiplier is found by bisection on its entropy.
        """
        change_costs = np.stack(self.compute_costs(indexes))
        low, high = np.log(np.array([1e-2, 1e4]) / np.median(change_costs))
        for _ in range(BISECTION_STEP_COUNT):
            log_multiplier = (low + high) / 2
            gibbs_weights = np.exp(-np.minimum(change_costs * np.exp(log_multiplier, dtype=np.float32), 30))
            normalizers = 1 + gibbs_weights.sum(0)
            probabilities = gibbs_weights / normalizers
            entropy_bits = np.log2(normalizers).sum() - (probabilities * np.log2(gibbs_weights)).sum()
            if entropy_bits / CODING_LOSS > bit_count:
                low = log_multiplier
            else:
                high = log_multiplier
        growth_bits = _GROWTH_TABLE.take(self._get_growth_table_indexes(indexes), 1, mode="clip")
        return float((probabilities * growth_bits).sum())

    def _get_growth_table_indexes(self, indexes: IndexArray) -> NDArray[np.integer]:
        return self.elements.values.take(indexes) + MAX_COEFFICIENT_MAGNITUDE + 1


def _build_growth_table() -> FloatArray:
    """Return the file growth in bits for +1 (row 0) and for −1 (row 1), by coefficient value.

    The first column is for the value −MAX_COEFFICIENT_MAGNITUDE − 1.
    """
    values = np.arange(-MAX_COEFFICIENT_MAGNITUDE - 2, MAX_COEFFICIENT_MAGNITUDE + 3)
    _, magnitude_bits = np.frexp(values)
    code_lengths = (BITS_FROM_ZERO - BITS_FROM_POWER) * (values != 0) + BITS_FROM_POWER * magnitude_bits
    current_lengths = code_lengths[1:-1]
    return np.array([code_lengths[2:] - current_lengths, code_lengths[:-2] - current_lengths], np.float32)


_GROWTH_TABLE = _build_growth_table()


def embed_in_pixels(
    pixels: Pixels, messages: Sequence[EncryptedMessage], weights: FloatArray | None = None
) -> Pixels:
    """Return a copy of `pixels` that carries `messages`. `weights` multiplies the cost of each pixel."""
    embedder = _PixelEmbedder(pixels, weights)
    embedder.embed_messages(messages)
    return np.asarray(embedder.elements.values, np.uint8).reshape(pixels.shape)


def embed_in_jpeg(
    jpeg: JpegFile,
    messages: Sequence[EncryptedMessage],
    precover_luma: FloatArray | None = None,
    weights: FloatArray | None = None,
) -> JpegFile:
    """Return a copy of `jpeg` whose luma coefficients carry `messages`.

    `precover_luma` is the luma before compression, if available. `weights` multiplies the cost of each pixel.
    """
    bit_count = 8 * sum(len(message.ciphertext) for message in messages)
    embedder = _CoefficientEmbedder(jpeg, precover_luma, weights, bit_count)
    embedder.embed_messages(messages)
    return jpeg.replace_luma(np.asarray(embedder.elements.values, np.int16).reshape(jpeg.planes[0].shape))
