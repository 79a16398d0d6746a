"""A keyed orthogonal transform, which spreads each input value over all output values."""

from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from stegacli.crypto.stream import KeyedStream

FloatArray = NDArray[np.float32]

ROUND_COUNT = 2
# scipy's FFT is twice as fast as numpy's, but slow to import, so it is used only above this many values.
SCIPY_FFT_THRESHOLD = 100_000


class KeyedOrthogonalTransform:
    """Rounds of keyed sign flips, a keyed permutation and a Hartley transform, along the last axis."""

    def __init__(self, stream: KeyedStream, length: int) -> None:
        self._rounds = [
            (stream.draw_signs(length), stream.draw_permutation(length)) for _ in range(ROUND_COUNT)
        ]

    def apply_forward(self, values: FloatArray) -> FloatArray:
        for signs, permutation in self._rounds:
            values = _apply_hartley_transform((values * signs)[..., permutation])
        return values

    def apply_forward_to_pair(self, first: FloatArray, second: FloatArray, output_count: int) -> FloatArray:
        """Return the first `output_count` values of both transforms, stacked along axis −2.

        The inputs are combined into one complex signal, so the two transforms cost as much as one.
        """
        fft_module = _import_fft_module(2 * first.size)
        values = np.empty(first.shape, np.complex64)
        values.real = first
        values.imag = second
        for round_number, (signs, permutation) in enumerate(self._rounds, 1):
            values *= signs
            spectrum = fft_module.fft(values.take(permutation, -1), norm="ortho")
            length = len(permutation)
            if round_number == ROUND_COUNT:
                length = min(output_count, length)
            # The Hartley transform in terms of the DFT: H[k] = ((1 + i) F[k] + (1 − i) F[−k]) / 2.
            values = spectrum[..., :length] * np.complex64(0.5 + 0.5j)
            values += spectrum.take(-np.arange(length), -1) * np.complex64(0.5 - 0.5j)
        return np.stack([values.real, values.imag], -2)

    def apply_inverse(self, values: FloatArray) -> FloatArray:
        for signs, permutation in reversed(self._rounds):
            permuted_values = _apply_hartley_transform(values)
            values = np.empty_like(values)
            values[..., permutation] = permuted_values
            values *= signs
        return values


def _import_fft_module(value_count: int) -> ModuleType:
    return import_module("scipy.fft" if value_count > SCIPY_FFT_THRESHOLD else "numpy.fft")


def _apply_hartley_transform(values: FloatArray) -> FloatArray:
    """Apply the Hartley transform, which is real, orthonormal, its own inverse, and fast at any length."""
    spectrum = _import_fft_module(values.size).rfft(values, norm="ortho")
    upper_half = (spectrum.real + spectrum.imag)[..., (values.shape[-1] - 1) // 2 : 0 : -1]
    return np.concatenate([spectrum.real - spectrum.imag, upper_half], axis=-1, dtype=np.float32)
