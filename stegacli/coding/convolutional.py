"""The rate-1/2, 256-state convolutional code of 3GPP, with a soft-decision Viterbi decoder."""

import numpy as np
from numpy.typing import NDArray

BitArray = NDArray[np.uint8]

MEMORY_BITS = 8
GENERATOR_POLYNOMIALS = (0o561, 0o753)  # the highest bit taps the newest input
STATE_COUNT = 1 << MEMORY_BITS
# A long message is decoded as a batch of overlapping windows, so that numpy calls stay few and large.
WINDOW_STEPS = 384
OVERLAP_STEPS = 64


def _compute_taps(polynomial: int) -> list[int]:
    """Return the coefficients of `polynomial`, indexed by delay."""
    return [polynomial >> (MEMORY_BITS - delay) & 1 for delay in range(MEMORY_BITS + 1)]


def _compute_output_signs(taps: NDArray[np.int_]) -> NDArray[np.float32]:
    """Return the outputs for each register value (newest input in the lowest bit): +1 for 0, −1 for 1."""
    register_bits = np.arange(2 * STATE_COUNT)[:, None] >> np.arange(MEMORY_BITS + 1) & 1
    output_bits = register_bits @ taps.T & 1
    return 1 - 2 * output_bits.astype(np.float32)


_TAPS = np.array([_compute_taps(polynomial) for polynomial in GENERATOR_POLYNOMIALS])
_OUTPUT_SIGNS = _compute_output_signs(_TAPS)


def count_coded_bits(message_bit_count: int) -> int:
    return len(GENERATOR_POLYNOMIALS) * (message_bit_count + MEMORY_BITS)


def encode_bits(bits: BitArray) -> BitArray:
    """Return the zero-terminated codeword of `bits`."""
    outputs = np.stack([np.convolve(bits, taps) for taps in _TAPS], 1)
    return (outputs.ravel() & 1).astype(np.uint8)


def decode_bits(soft_bits: NDArray[np.float32], *, is_terminated: bool = True) -> BitArray:
    """Return the most likely message. Positive `soft_bits` favor 0.

    If `is_terminated` is false, `soft_bits` is only a prefix of the codeword.
    """
    soft_pairs = soft_bits.reshape(-1, len(GENERATOR_POLYNOMIALS))
    window_steps = min(WINDOW_STEPS, len(soft_pairs))
    window_count = -(-len(soft_pairs) // window_steps)
    # A single window needs only enough padding to force the register to zero.
    overlap_steps = OVERLAP_STEPS if window_count > 1 else 2 * MEMORY_BITS

    # The register is known to hold zeros before a message, and after a terminated one.
    known_zero = 100 * float(np.abs(soft_bits).max())
    end_value = known_zero if is_terminated else 0.0
    end_padding = window_count * window_steps - len(soft_pairs) + overlap_steps
    padded_pairs = np.pad(
        soft_pairs, ((overlap_steps, end_padding), (0, 0)), constant_values=((known_zero, end_value), (0, 0))
    )
    step_indices = np.arange(window_steps + 2 * overlap_steps)[:, None]
    window_bits = _run_viterbi(padded_pairs[step_indices + window_steps * np.arange(window_count)])

    bit_count = len(soft_pairs) - MEMORY_BITS if is_terminated else len(soft_pairs)
    return window_bits[overlap_steps:-overlap_steps].T.ravel()[:bit_count]


def _run_viterbi(windows: NDArray[np.float32]) -> BitArray:
    """Decode soft values of shape (steps, windows, 2) to input bits of shape (steps, windows)."""
    step_count, window_count, _ = windows.shape
    path_metrics = np.zeros((window_count, STATE_COUNT), np.float32)
    # For each state, the bit that left the register on its surviving path.
    decisions = np.empty((step_count, window_count, STATE_COUNT), bool)
    for step, soft_pairs in enumerate(windows):
        candidates = soft_pairs @ _OUTPUT_SIGNS.T + path_metrics.repeat(2, 1)
        candidates = candidates.reshape(window_count, 2, STATE_COUNT)
        np.greater(candidates[:, 1], candidates[:, 0], out=decisions[step])
        path_metrics = np.maximum(candidates[:, 0], candidates[:, 1])

    states = path_metrics.argmax(1)
    window_indices = np.arange(window_count)
    bits = np.empty((step_count, window_count), np.uint8)
    for step in reversed(range(step_count)):
        bits[step] = states & 1
        states = states >> 1 | decisions[step, window_indices, states] * (STATE_COUNT // 2)
    return bits
