"""Estimates the scale, rotation, reflection and translation of a canvas in an image, from its pilots."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.image.resampling import warp_plane
from stegacli.schemes.image.spread_spectrum.canvas import (
    CANVAS_SIDE,
    MAX_FREQUENCY,
    MIN_FREQUENCY,
    ComplexArray,
    KeyedCanvas,
    build_separable_waves,
    measure_amplitudes,
)
from stegacli.schemes.image.spread_spectrum.whitening import whiten_luma

Float64Array = NDArray[np.float64]

# The scales that the search of one view covers, in view pixels per canvas pixel.
MIN_SCALE = 0.53
MAX_SCALE = 1.17
SPECTRUM_SIDE = 2048
# Only the columns of the spectrum that the log-polar grid reaches are computed.
SPECTRUM_COLUMN_COUNT = math.ceil(1.01 * SPECTRUM_SIDE * MAX_FREQUENCY / MIN_SCALE)
ANGLE_COUNT = 1280  # per half rotation
# The resolution of the search, both in radians and in the natural logarithm of the scale.
LOG_POLAR_STEP = math.pi / ANGLE_COUNT
SCALE_COUNT = round(math.log(MAX_SCALE / MIN_SCALE) / LOG_POLAR_STEP)
# Power is clipped at this multiple of the local mean, because a stronger peak belongs to the image itself.
MAX_RELATIVE_POWER = 9
# Thresholds in standard deviations above chance: for the pilots' summed power, and for their coherent sum.
MIN_POWER_SCORE = 4.4
MIN_CORRELATION_SCORE = 6.3
MAX_CANDIDATE_COUNT = 3
# Scores within this many steps of a peak belong to that peak.
PEAK_RADIUS = 4
# Translations are scored in batches of rows that fit in the CPU cache. This divides CANVAS_SIDE.
CORRELATION_BATCH_ROWS = 64
PATCH_SIDE = 32
REFINEMENT_STEP_COUNT = 4


@dataclass(frozen=True)
class CanvasTransform:
    """The affine map from a view's pixel (y, x) to its position `matrix @ pixel + offset` on the canvas."""

    matrix: Float64Array
    offset: Float64Array

    def warp_to_canvas(self, luma: FloatArray) -> FloatArray:
        """Return `luma` aligned with the canvas, with mid-grey outside the view."""
        corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * luma.shape
        far_corner = (corners @ self.matrix.T + self.offset).max(0)
        height, width = np.ceil(far_corner).clip(1, CANVAS_SIDE).astype(int).tolist()
        inverse_matrix = np.linalg.inv(self.matrix).astype(float)
        return warp_plane(luma, inverse_matrix, -inverse_matrix @ self.offset, (width, height), 128)

    def warp_from_canvas(self, change: FloatArray, shape: tuple[int, ...]) -> FloatArray:
        """Return `change` aligned with a view of `shape`, with zeros outside the canvas."""
        height, width = shape
        return warp_plane(change, self.matrix, self.offset, (width, height), 0)


class PilotSynchronizer:
    """Searches one view of an image. The work that depends on no key is done once."""

    def __init__(self, luma: FloatArray) -> None:
        self._luma = luma

    def find_transforms(self, canvas: KeyedCanvas) -> Iterator[CanvasTransform]:
        """Yield the transforms under which the pilots of `canvas` are present, the likeliest first."""
        for matrix in self._find_candidate_matrices(canvas):
            amplitudes = measure_amplitudes(self._whitened_plane, canvas.pilot_cycles @ matrix / CANVAS_SIDE)
            magnitudes = np.abs(amplitudes)
            amplitudes /= np.maximum(magnitudes, np.median(magnitudes)) ** 0.5 + 1e-20
            # A half rotation conjugates the amplitudes, so the power spectrum cannot detect it.
            for sign, rotated_amplitudes in ((1, amplitudes), (-1, amplitudes.conj())):
                offset = _find_offset(canvas, rotated_amplitudes / canvas.pilot_phasors)
                if offset is not None:
                    yield self._refine_transform(canvas, CanvasTransform(sign * matrix, offset))

    @cached_property
    def _whitened_plane(self) -> FloatArray:
        # Text has high energy and holds no mark, so textured areas get no extra weight here.
        return whiten_luma(self._luma, 0.9 * MAX_FREQUENCY / MIN_SCALE, masking_exponent=0)

    @cached_property
    def _log_polar_power(self) -> NDArray[np.int16]:
        """The power relative to its local mean, in sixteenths, by log radius and by angle over 360°."""
        power = np.square(np.abs(_compute_spectrum(self._whitened_plane).take(_get_log_polar_indexes())))
        local_power = ndimage.uniform_filter(power, (41, 81), mode=("nearest", "wrap"))
        relative_power = np.minimum(power / (local_power + 1e-6), MAX_RELATIVE_POWER)
        return np.tile((16 * relative_power).astype(np.int16), 2)

    def _find_candidate_matrices(self, canvas: KeyedCanvas) -> list[Float64Array]:
        """Return the similarity matrices under which the pilots have the most power, the strongest first.

        In log-polar coordinates, scaling and rotation only translate the constellation of the pilots.
        """
        frequencies = np.hypot(*canvas.pilot_cycles.T) / CANVAS_SIDE
        radius_indexes = np.rint(np.log(frequencies / MIN_FREQUENCY) / LOG_POLAR_STEP).astype(int).clip(0)
        angle_indexes = np.rint(np.arctan2(*canvas.pilot_cycles.T) / LOG_POLAR_STEP).astype(int)
        peaks = []
        for reflection_sign in (1, -1):
            scores = self._correlate_constellation(
                radius_indexes, reflection_sign * angle_indexes % ANGLE_COUNT
            )
            for score, scale_index, angle_index in _find_peaks(scores):
                inverse_scale = math.exp(scale_index * LOG_POLAR_STEP) / MAX_SCALE
                peaks.append((score, inverse_scale, angle_index * LOG_POLAR_STEP, reflection_sign))
        peaks.sort(reverse=True)
        return [
            _build_similarity_matrix(inverse_scale, angle, reflection_sign)
            for _, inverse_scale, angle, reflection_sign in peaks[:MAX_CANDIDATE_COUNT]
        ]

    def _correlate_constellation(
        self, radius_indexes: NDArray[np.int64], angle_indexes: NDArray[np.int64]
    ) -> FloatArray:
        """Return the standard score of the pilots' summed power, with shape (scales, angles)."""
        sums = np.zeros((SCALE_COUNT, ANGLE_COUNT), np.int16)
        for row, column in zip(radius_indexes, angle_indexes, strict=True):
            sums += self._log_polar_power[row : row + SCALE_COUNT, column : column + ANGLE_COUNT]
        return (sums - sums.mean(1, keepdims=True, dtype=np.float32)) / (sums[::8].std(1).mean() + 1)

    def _refine_transform(self, canvas: KeyedCanvas, estimate: CanvasTransform) -> CanvasTransform:
        """Fit all six affine parameters to the pilots' phases in each patch, starting from `estimate`."""
        angular_frequencies = 2 * np.pi * canvas.pilot_cycles / CANVAS_SIDE
        amplitudes = self._measure_patch_amplitudes(canvas.pilot_cycles @ estimate.matrix / CANVAS_SIDE)
        row_count, column_count = amplitudes.shape[:2]
        expected_phasors = canvas.pilot_phasors * np.exp(1j * angular_frequencies @ estimate.offset)
        phasors = amplitudes.reshape(row_count * column_count, -1) / expected_phasors
        phasors *= np.sign(phasors.real.sum())
        correlations = phasors.real.sum(1)
        centers = (np.mgrid[:row_count, :column_count].reshape(2, -1).T + 0.5) * PATCH_SIDE - 0.5

        # The pilots are periodic with the canvas, but the marked image lies within a single period.
        periods, period_indexes = np.unique(
            (centers @ estimate.matrix.T + estimate.offset) // CANVAS_SIDE, axis=0, return_inverse=True
        )
        best_period_index = np.bincount(period_indexes, correlations).argmax()
        weights = ndimage.uniform_filter(correlations.reshape(row_count, column_count), 5).ravel()
        is_used = (period_indexes == best_period_index) & (weights >= 0.2 * np.quantile(weights, 0.98))

        update = _fit_affine_update(phasors[is_used], centers[is_used], weights[is_used], angular_frequencies)
        offset = estimate.offset + update[:, 2] - CANVAS_SIDE * periods[best_period_index]
        return CanvasTransform(estimate.matrix + update[:, :2], offset)

    def _measure_patch_amplitudes(self, frequencies: Float64Array) -> ComplexArray:
        """Return the Fourier coefficients of each patch at `frequencies`: (rows, columns, frequencies)."""
        plane = np.pad(self._whitened_plane, [(0, -side % PATCH_SIDE) for side in self._whitened_plane.shape])
        row_count, column_count = (side // PATCH_SIDE for side in plane.shape)
        y_waves, x_waves = (waves.conj() for waves in build_separable_waves(frequencies, plane.shape))
        strips = plane.reshape(row_count, PATCH_SIDE, -1)
        strip_waves = y_waves.reshape(row_count, PATCH_SIDE, -1)
        return np.stack(
            [
                ((strip.T @ waves) * x_waves).reshape(column_count, PATCH_SIDE, -1).sum(1)
                for strip, waves in zip(strips, strip_waves, strict=True)
            ]
        )


def _compute_spectrum(plane: FloatArray) -> ComplexArray:
    """Return the first SPECTRUM_COLUMN_COUNT columns of the DFT of `plane`, sampled at SPECTRUM_SIDE²."""
    row_spectra = fft.rfft(_fold_axis(plane, 1), SPECTRUM_SIDE)[:, :SPECTRUM_COLUMN_COUNT]
    return fft.fft(_fold_axis(row_spectra, 0), SPECTRUM_SIDE, axis=0)


def _fold_axis(samples: np.ndarray, axis: int) -> np.ndarray:
    """Sum the segments of SPECTRUM_SIDE samples along `axis`, which samples their spectrum at that size."""
    if samples.shape[axis] <= SPECTRUM_SIDE:
        return samples
    samples = samples.swapaxes(0, axis)
    folded = samples[:SPECTRUM_SIDE].copy(order="K")
    for start in range(SPECTRUM_SIDE, len(samples), SPECTRUM_SIDE):
        segment = samples[start : start + SPECTRUM_SIDE]
        folded[: len(segment)] += segment
    return folded.swapaxes(0, axis)


def _find_peaks(scores: FloatArray) -> Iterator[tuple[float, int, int]]:
    """Yield the score, row and column of the highest peaks above MIN_POWER_SCORE. Overwrites `scores`."""
    for _ in range(MAX_CANDIDATE_COUNT):
        row, column = divmod(int(scores.argmax()), ANGLE_COUNT)
        if not scores[row, column] > MIN_POWER_SCORE:
            return
        yield scores[row, column], row, column
        peak_columns = np.arange(column - PEAK_RADIUS, column + PEAK_RADIUS + 1) % ANGLE_COUNT
        scores[max(0, row - PEAK_RADIUS) : row + PEAK_RADIUS + 1, peak_columns] = 0


def _build_similarity_matrix(scale: float, angle: float, reflection_sign: int) -> Float64Array:
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return scale * np.diag([reflection_sign, 1]) @ rotation


def _find_offset(canvas: KeyedCanvas, amplitudes: ComplexArray) -> Float64Array | None:
    """Return the translation (y, x) at which the pilots' `amplitudes` add coherently, or None."""
    # Few columns of the spectrum hold a pilot, so only those take the vertical transform.
    pilot_columns, column_indexes = np.unique(canvas.pilot_cycles[:, 1], return_inverse=True)
    sparse_spectrum = np.zeros((CANVAS_SIDE, len(pilot_columns)), np.complex64)
    sparse_spectrum[canvas.pilot_cycles[:, 0], column_indexes] = amplitudes.conj()
    column_signals = fft.ifft(sparse_spectrum, axis=0, norm="forward")

    best_correlation = MIN_CORRELATION_SCORE * 2**0.5 * np.linalg.norm(amplitudes)
    best_offset = None
    row_spectra = np.zeros((CORRELATION_BATCH_ROWS, CANVAS_SIDE // 2 + 1), np.complex64)
    for first_row in range(0, CANVAS_SIDE, CORRELATION_BATCH_ROWS):
        row_spectra[:, pilot_columns] = column_signals[first_row : first_row + CORRELATION_BATCH_ROWS]
        correlations = fft.irfft(row_spectra, norm="forward")
        # A removal attack may have overshot and negated the mark, so the sign is ignored.
        np.abs(correlations, out=correlations)
        row, column = divmod(int(correlations.argmax()), CANVAS_SIDE)
        if correlations[row, column] > best_correlation:
            best_correlation = correlations[row, column]
            best_offset = np.array([first_row + row, column], float)
    return best_offset


def _fit_affine_update(
    phasors: NDArray[np.complexfloating],
    centers: Float64Array,
    weights: Float64Array,
    angular_frequencies: Float64Array,
) -> Float64Array:
    """Return the (2, 3) change to [matrix | offset] that cancels the phases of `phasors`, by Gauss-Newton.

    `phasors` has shape (patches, pilots). `centers` and `weights` describe the patches.
    """
    positions = np.c_[centers, np.ones(len(centers))]
    frequency_moments = angular_frequencies.T @ angular_frequencies / len(angular_frequencies)
    inverse_position_moments = np.linalg.pinv(positions.T * weights @ positions)
    update = np.zeros((2, 3))
    for _ in range(REFINEMENT_STEP_COUNT):
        residuals = phasors * np.exp(-1j * positions @ update.T @ angular_frequencies.T)
        step_size = weights.sum() / max(residuals.real.sum(), 1e-9)
        gradient = (residuals.imag @ angular_frequencies).T @ positions
        update += step_size * np.linalg.solve(frequency_moments, gradient @ inverse_position_moments)
    return update


@cache
def _get_log_polar_indexes() -> NDArray[np.int64]:
    """Return the flat indexes into `_compute_spectrum` of the log-polar grid, with shape (radii, angles)."""
    radius_count = round(math.log(MAX_FREQUENCY / MIN_FREQUENCY * MAX_SCALE / MIN_SCALE) / LOG_POLAR_STEP) + 3
    min_radius = SPECTRUM_SIDE * MIN_FREQUENCY / MAX_SCALE
    radii = min_radius * np.exp(LOG_POLAR_STEP * np.arange(radius_count))[:, None]
    angles = LOG_POLAR_STEP * np.arange(ANGLE_COUNT)
    # The power spectrum of a real image is point-symmetric, so a negative x frequency maps to its opposite.
    y_directions = np.sin(angles) * np.where(np.cos(angles) < 0, -1, 1)
    x_directions = np.abs(np.cos(angles))
    rows = np.rint(radii * y_directions).astype(np.int64) % SPECTRUM_SIDE
    columns = np.rint(radii * x_directions).astype(np.int64)
    return rows * SPECTRUM_COLUMN_COUNT + columns
