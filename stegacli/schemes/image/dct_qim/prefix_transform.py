"""The leading outputs of a long keyed transform, which are all that a search needs."""

import math
import sys
from functools import lru_cache
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.orthogonal_transform import SCIPY_FFT_THRESHOLD, FloatArray, KeyedOrthogonalTransform

_Signals = NDArray[np.complex64]

# A Kaiser window of this many decimated samples, at twofold oversampling, keeps the relative error
# below 1e-3. These are the usual parameters of a non-uniform FFT.
OVERSAMPLING = 2
FILTER_BLOCK_COUNT = 7
KAISER_BETA = 2.34 * FILTER_BLOCK_COUNT
# Below this decimation factor, a full FFT is as fast.
MIN_DECIMATION = 2


class PrefixTransform(KeyedOrthogonalTransform):
    """The same transform, with a last round that computes only the requested outputs."""

    def apply_forward_to_pair(self, first: FloatArray, second: FloatArray, output_count: int) -> FloatArray:
        fft = _import_fft_module(2 * first.size)
        signals = np.empty(first.shape, np.complex64)
        signals.real = first
        signals.imag = second
        *full_rounds, (last_signs, last_permutation) = self._rounds
        for signs, permutation in full_rounds:
            signals *= signs
            spectra = fft.fft(signals.take(permutation, -1), norm="ortho")
            signals = _convert_to_hartley(spectra, np.roll(spectra[..., ::-1], 1, -1))
        signals *= last_signs
        output_count = min(output_count, len(last_permutation))
        spectra = _compute_low_bins(signals.take(last_permutation, -1), output_count - 1, fft)
        signals = _convert_to_hartley(spectra[..., output_count - 1 :], spectra[..., output_count - 1 :: -1])
        return np.stack([signals.real, signals.imag], -2)


class _PartialDft:
    """The bins from −`max_bin` to `max_bin` of the orthonormal DFT of `length` samples.

    The signal is low-pass filtered and decimated. A chirp z-transform evaluates the result at the bins, and
    the filter's frequency response is divided out.
    """

    def __init__(self, length: int, max_bin: int, decimation: int) -> None:
        self._decimation = decimation
        self._block_count = math.ceil(length / decimation)
        self._sample_count = self._block_count + FILTER_BLOCK_COUNT - 1
        self._bin_count = 2 * max_bin + 1
        self._fft_length = 1024 * math.ceil((self._sample_count + self._bin_count - 1) / 1024)

        # Decimated sample m is the convolution with `taps` at index (m + 1) * decimation − 1.
        taps = np.kaiser(FILTER_BLOCK_COUNT * decimation, KAISER_BETA)
        self._polyphase_taps = taps.reshape(FILTER_BLOCK_COUNT, decimation)[:, ::-1].astype(np.complex64)
        bins = np.arange(-max_bin, max_bin + 1)
        frequencies = 2 * np.pi * bins / length
        center = (len(taps) - 1) / 2
        gains = np.cos(np.outer(frequencies, np.arange(len(taps)) - center)) @ taps
        corrections = (
            np.exp(1j * frequencies * (center - decimation + 1)) * decimation / (gains * length**0.5)
        )

        def build_chirp(indexes: NDArray[np.int64]) -> NDArray[np.complex128]:
            return np.exp(-1j * np.pi * decimation / length * indexes**2)

        # With km = (k² + m² − (k − m)²) / 2, the sum over samples m for bin k is a convolution (Bluestein).
        lags = np.arange(-max_bin - self._sample_count + 1, max_bin + 1)
        self._input_chirp = build_chirp(np.arange(self._sample_count)).astype(np.complex64)
        self._kernel_spectrum = np.fft.fft(build_chirp(lags).conj(), self._fft_length).astype(np.complex64)
        self._output_chirp = (build_chirp(bins) * corrections).astype(np.complex64)

    def transform_signals(self, signals: _Signals, fft: ModuleType) -> _Signals:
        """Transform `signals` along their last axis, with the `fft` module of numpy or scipy."""
        *batch_shape, length = signals.shape
        padded = np.zeros((*batch_shape, self._block_count * self._decimation), np.complex64)
        padded[..., :length] = signals
        blocks = padded.reshape(*batch_shape, self._block_count, self._decimation)
        block_sums = self._polyphase_taps @ blocks.swapaxes(-1, -2)
        samples = np.zeros((*batch_shape, self._fft_length), np.complex64)
        for delay in range(FILTER_BLOCK_COUNT):
            samples[..., delay : delay + self._block_count] += block_sums[..., delay, :]
        samples[..., : self._sample_count] *= self._input_chirp
        convolution = fft.ifft(fft.fft(samples) * self._kernel_spectrum)
        return convolution[..., self._sample_count - 1 :][..., : self._bin_count] * self._output_chirp


def _import_fft_module(value_count: int) -> ModuleType:
    """Prefer scipy, which caches its plans, unless importing it would cost more than it saves."""
    use_scipy = value_count > SCIPY_FFT_THRESHOLD or "scipy.fft" in sys.modules
    return import_module("scipy.fft" if use_scipy else "numpy.fft")


def _compute_low_bins(signals: _Signals, max_bin: int, fft: ModuleType) -> _Signals:
    """Return the bins from −`max_bin` to `max_bin` of the orthonormal DFT along the last axis."""
    length = signals.shape[-1]
    decimation = length // (2 * OVERSAMPLING * (max_bin + 1))
    if decimation < MIN_DECIMATION:
        return fft.fft(signals, norm="ortho").take(np.arange(-max_bin, max_bin + 1), -1)
    return _get_partial_dft(length, max_bin, decimation).transform_signals(signals, fft)


@lru_cache(16)
def _get_partial_dft(length: int, max_bin: int, decimation: int) -> _PartialDft:
    return _PartialDft(length, max_bin, decimation)


def _convert_to_hartley(bins: _Signals, negative_bins: _Signals) -> _Signals:
    """Return the Hartley coefficients H[k], given the DFT `bins` F[k] and `negative_bins` F[−k]."""
    coefficients = bins * np.complex64(0.5 + 0.5j)
    coefficients += negative_bins * np.complex64(0.5 - 0.5j)
    return coefficients
