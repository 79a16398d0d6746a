"""Global motion compensation, so that the feature grids need not spend capacity on camera motion.

A pan is removed by rolling each frame by whole pixels: new content takes the grid cells of the content that
leaves on the opposite side. The grids also follow a warped clock, which puts their keyframes close together
where the frames change fast.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stegacli.media.video.frame_store import FrameSequence

# One row per frame: the y shift and the x shift in pixels, and the frame's time on the grids' clock.
Motion = NDArray[np.int32]
CLOCK_COLUMN = 2

MAX_SEARCH_PIXELS = 300_000
COMPARISON_SAMPLES_PER_SIDE = 64
# Shifts are measured against an anchor frame, since errors would accumulate from frame to frame.
ANCHOR_INTERVAL_FRAMES = 10
# A new shift is accepted if it leaves less than this fraction of the difference from the anchor.
MAX_DIFFERENCE_RATIO = 0.85
# Rolling puts a seam in the frame, so the shifts must reduce the mean difference by at least this much.
SEAM_COST_LEVELS = 1.0
# A whole-pixel shift is kept until the measured one is this many pixels away, so that noise cannot toggle it.
HYSTERESIS_THRESHOLD = 0.6
# This is added to each frame's change, so that the clock advances in a still scene too.
BASE_CHANGE_LEVELS = 0.1
MAX_CLOCK_RATE = 4  # Relative to the mean rate.
TICKS_PER_MEAN_FRAME = 100


def create_static_motion(frame_count: int) -> Motion:
    """Return motion with no shifts and a uniform clock."""
    motion = np.zeros((frame_count, 3), np.int32)
    motion[:, CLOCK_COLUMN] = np.arange(frame_count)
    return motion


def roll_frame(frame: Tensor, shift: Motion) -> Tensor:
    """Roll `frame` by `shift`, which is one row of a `Motion` array."""
    shift_y, shift_x = shift[:2].tolist()
    if not shift_y and not shift_x:
        return frame
    return frame.roll((shift_y, shift_x), (0, 1))


def estimate_motion(frames: FrameSequence) -> Motion:
    """Estimate the shifts and the clock from the green channel of `frames`."""
    motion = create_static_motion(len(frames))
    shifts = motion[:, :2]
    no_shift = np.zeros(2)
    unshifted_changes = []
    shifted_changes = []
    total_gain = 0.0
    anchor = previous_plane = _RegistrationPlane(frames[0][..., 1])
    anchor_position = position = no_shift
    for index in range(1, len(frames)):
        plane = _RegistrationPlane(frames[index][..., 1])
        position = _track_position(plane, position, anchor, anchor_position)
        previous_shift = shifts[index - 1]
        is_within_hysteresis = np.abs(position - previous_shift) < HYSTERESIS_THRESHOLD
        shifts[index] = np.where(is_within_hysteresis, previous_shift, np.rint(position))

        shifted_difference = plane.measure_difference(anchor, np.rint(position - anchor_position))
        total_gain += plane.measure_difference(anchor, no_shift) - shifted_difference
        unshifted_changes.append(plane.measure_difference(previous_plane, no_shift))
        shifted_changes.append(plane.measure_difference(previous_plane, shifts[index] - previous_shift))

        previous_plane = plane
        if index % ANCHOR_INTERVAL_FRAMES == 0:
            anchor = plane
            anchor_position = position

    if total_gain > SEAM_COST_LEVELS * len(frames):
        changes = shifted_changes
        # The seam costs least at the frame's edge, so the median position gets a shift of zero.
        shifts[:] = shifts - np.median(shifts, 0)
    else:
        changes = unshifted_changes
        shifts[:] = 0
    if changes:
        rates = BASE_CHANGE_LEVELS + np.array(changes)
        relative_rates = np.minimum(rates / rates.mean(), MAX_CLOCK_RATE)
        motion[1:, CLOCK_COLUMN] = np.ceil(TICKS_PER_MEAN_FRAME * relative_rates).cumsum()
    return motion


class _RegistrationPlane:
    """One channel of a frame, with the spectrum of a downsampled and windowed copy."""

    def __init__(self, plane: NDArray[np.uint8]) -> None:
        self._plane = plane
        self._downsampling = math.ceil(min(math.sqrt(plane.size / MAX_SEARCH_PIXELS), *plane.shape))
        downsampled = functional.avg_pool2d(torch.tensor(plane)[None].float(), self._downsampling)[0]
        window_y, window_x = (torch.hann_window(length + 1)[1:].sqrt() for length in downsampled.shape)
        self._downsampled_shape = downsampled.shape
        self._spectrum = torch.fft.rfft2((downsampled - downsampled.mean()) * window_y[:, None] * window_x)

    def estimate_shift(self, reference: "_RegistrationPlane") -> NDArray[np.float64]:
        """Return the subpixel (y, x) shift from `reference`, by phase correlation."""
        cross_spectrum = self._spectrum * reference._spectrum.conj()
        whitened_spectrum = cross_spectrum / (cross_spectrum.abs() ** 0.8 + 1e-3)
        correlation = torch.fft.irfft2(whitened_spectrum, self._downsampled_shape).numpy()
        row, column = np.unravel_index(correlation.argmax(), correlation.shape)
        shift = []
        for profile, peak_index in ((correlation[:, column], row), (correlation[row], column)):
            # A parabola through the peak and its neighbours gives the fractional part.
            left, peak, right = profile.take([peak_index - 1, peak_index, peak_index + 1], mode="wrap")
            integer_shift = (peak_index + len(profile) // 2) % len(profile) - len(profile) // 2
            shift.append(integer_shift + (right - left) / (2 * (2 * peak - left - right) + 1e-9))
        return self._downsampling * np.array(shift)

    def measure_difference(
        self, reference: "_RegistrationPlane", shift: NDArray[np.floating] | Motion
    ) -> float:
        """Return the mean absolute difference from `reference` at `shift`, in levels, on a pixel sample."""
        height, width = self._plane.shape
        stride = max(1, min(height, width) // COMPARISON_SAMPLES_PER_SIDE) | 1
        rows = np.arange(0, height, stride)
        columns = np.arange(0, width, stride)
        shift_y, shift_x = map(int, shift)
        samples = self._plane[np.ix_((rows + shift_y) % height, (columns + shift_x) % width)]
        return float(np.abs(samples.astype(np.int16) - reference._plane[np.ix_(rows, columns)]).mean())


def _track_position(
    plane: _RegistrationPlane,
    previous_position: NDArray[np.float64],
    anchor: _RegistrationPlane,
    anchor_position: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return the measured position of `plane`, or `previous_position` if the measurement is not accepted.

    It is accepted if it clearly reduces the difference from `anchor`, or continues a pan by under one pixel.
    """
    shift = plane.estimate_shift(anchor)
    position = anchor_position + shift
    previous_difference = plane.measure_difference(anchor, np.rint(previous_position - anchor_position))
    is_better = plane.measure_difference(anchor, np.rint(shift)) < MAX_DIFFERENCE_RATIO * previous_difference
    is_subpixel_move = previous_position.any() and np.abs(position - previous_position).max() < 1
    return position if is_better or is_subpixel_move else previous_position
