"""Host suppression: each coefficient of a short-time Fourier transform is divided by its local power."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.schemes.image.spread_spectrum.canvas import ComplexArray

HOP_LENGTH = 8  # half the window length
# The power that JPEG adds to a smooth area, in squared levels.
NOISE_POWER = 12.0
# The weight of a window's own power in its power estimate. The rest is the mean over 3×3 windows.
CENTER_WINDOW_WEIGHT = 0.3
# The mark's amplitude is assumed to grow as the local energy to this exponent.
DEFAULT_MASKING_EXPONENT = 0.2
# The mean over a square of this side is subtracted first, because it would leak into every frequency.
HIGH_PASS_SIDE = 9


def whiten_luma(
    luma: FloatArray, max_frequency: float, masking_exponent: float = DEFAULT_MASKING_EXPONENT
) -> FloatArray:
    """Return `luma` whitened, without the frequencies above `max_frequency` cycles per pixel."""
    height, width = luma.shape
    max_bin = round(2 * HOP_LENGTH * max_frequency) + 1
    # The plane is real, so only the non-negative x frequencies are computed.
    x_basis = _build_window_basis(np.arange(max_bin + 1))
    y_basis = _build_window_basis(np.arange(-max_bin, max_bin + 1))
    padding = [(HOP_LENGTH, HOP_LENGTH + -side % HOP_LENGTH) for side in luma.shape]
    detail = np.pad(luma - ndimage.uniform_filter(luma, HIGH_PASS_SIDE), padding)

    # The axes are (window row, y frequency, window column, x frequency).
    spectra = _analyze_columns(_analyze_rows(detail, x_basis), y_basis)
    local_power = _estimate_local_power(spectra)
    gains = 1 / local_power
    if masking_exponent:
        gains *= np.exp(masking_exponent * np.log(local_power).mean(1, keepdims=True).mean(3, keepdims=True))
    # Every x frequency except 0 also represents its negative.
    gains[..., 0] /= 2
    spectra *= gains

    plane = _synthesize_rows(_synthesize_columns(spectra, y_basis), x_basis)
    return np.ascontiguousarray(plane[HOP_LENGTH : HOP_LENGTH + height, HOP_LENGTH : HOP_LENGTH + width])


def _estimate_local_power(spectra: ComplexArray) -> FloatArray:
    """Return the weighted mean power of each coefficient over 3×3 windows, plus NOISE_POWER."""
    power = np.square(spectra.real)
    power += np.square(spectra.imag)
    local_power = _sum_neighbors(_sum_neighbors(power, 0), 2)
    local_power *= (1 - CENTER_WINDOW_WEIGHT) / 9
    local_power += CENTER_WINDOW_WEIGHT * power
    local_power += NOISE_POWER
    return local_power


def _sum_neighbors(values: FloatArray, axis: int) -> FloatArray:
    """Return the sum of each of `values` and its two neighbors along `axis`, with the ends repeated."""
    values = values.swapaxes(0, axis)
    sums = values.copy(order="K")
    sums[1:] += values[:-1]
    sums[:-1] += values[1:]
    sums[0] += values[0]
    sums[-1] += values[-1]
    return sums.swapaxes(0, axis)


def _build_window_basis(bins: NDArray[np.int64]) -> ComplexArray:
    """Return the Fourier basis of one sine window, with shape (bins, 2 * HOP_LENGTH)."""
    angles = np.pi * (np.arange(2 * HOP_LENGTH) + 0.5) / HOP_LENGTH
    waves = np.exp(-1j * bins[:, None] * angles)
    return (waves * np.sin(angles / 2) / HOP_LENGTH**0.5).astype(np.complex64)


def _split_real_basis(basis: ComplexArray) -> list[FloatArray]:
    """Return the two halves of the window, each with shape (HOP_LENGTH, interleaved real and imaginary)."""
    return np.split(np.ascontiguousarray(basis.T).view(np.float32), 2)


def _analyze_rows(plane: FloatArray, basis: ComplexArray) -> ComplexArray:
    """Map (height, width) to (height, windows, bins)."""
    first_half, second_half = _split_real_basis(basis)
    hops = plane.astype(np.float32, copy=False).reshape(len(plane), -1, HOP_LENGTH)
    spectra = hops[:, :-1] @ first_half
    spectra += hops[:, 1:] @ second_half
    return spectra.view(np.complex64)


def _synthesize_rows(spectra: ComplexArray, basis: ComplexArray) -> FloatArray:
    """Apply the adjoint of `_analyze_rows`."""
    first_half, second_half = _split_real_basis(basis)
    height, window_count, _ = spectra.shape
    hops = np.zeros((height, window_count + 1, HOP_LENGTH), np.float32)
    hops[:, :-1] = spectra.view(np.float32) @ first_half.T
    hops[:, 1:] += spectra.view(np.float32) @ second_half.T
    return hops.reshape(height, -1)


def _analyze_columns(samples: ComplexArray, basis: ComplexArray) -> ComplexArray:
    """Map (height, ...) to (windows, bins, ...)."""
    windows = sliding_window_view(samples.reshape(len(samples), -1), 2 * HOP_LENGTH, 0)[::HOP_LENGTH]
    return (basis @ windows.swapaxes(1, 2)).reshape(len(windows), len(basis), *samples.shape[1:])


def _synthesize_columns(spectra: ComplexArray, basis: ComplexArray) -> ComplexArray:
    """Apply the adjoint of `_analyze_columns`."""
    window_count, bin_count, *signal_shape = spectra.shape
    flat_spectra = spectra.reshape(window_count, bin_count, -1)
    first_half, second_half = np.split(basis.conj().T, 2)
    hops = np.zeros((window_count + 1, HOP_LENGTH, flat_spectra.shape[2]), np.complex64)
    np.matmul(first_half, flat_spectra, out=hops[:-1])
    hops[1:] += second_half @ flat_spectra
    return hops.reshape(-1, *signal_shape)
