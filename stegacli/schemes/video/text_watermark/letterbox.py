"""Finding the active area of a frame: the image between its black bars. A line is a row or a column."""

import math
from itertools import product

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import MIN_SIGNATURE_SIDE_PIXELS
from stegacli.coding.splines import BoundingBox, get_full_box

MAX_BAR_LEVEL = 5.0  # The largest mean luma of a line in a bar.
TRANSITION_LINES = 3  # Resizing blurs this many lines on each side of an edge.
MIN_BAR_LINES = 4
SUBPIXEL_DIVISIONS = 8
EDGE_SHIFTS = (-0.375, 0, 0.375)  # In pixels.
# A bar is confirmed if more than MIN_BRIGHT_FRACTION of the adjacent active line exceeds BRIGHT_LEVEL.
BRIGHT_LEVEL = 16
MIN_BRIGHT_FRACTION = 0.6


def find_active_area(luma: FloatArray) -> BoundingBox:
    """Return the active area of `luma` to 1/8 pixel, because a resized bar ends inside a pixel."""
    left, right = _find_active_interval(luma.mean(0, np.float32))
    top, bottom = _find_active_interval(luma.mean(1, np.float32))
    return left, top, right, bottom


def round_box(box: BoundingBox) -> BoundingBox:
    left, top, right, bottom = box
    return round(left), round(top), round(right), round(bottom)


def list_shifted_boxes(box: BoundingBox, luma: FloatArray) -> list[BoundingBox]:
    """Return variants of `box` with slightly thinner or thicker bars. Their number is constant."""
    shifted_boxes = []
    for start_shift, end_shift in product(EDGE_SHIFTS, EDGE_SHIFTS):
        shifts = (start_shift, start_shift, end_shift, end_shift)
        left, top, right, bottom = (
            edge if edge == frame_edge else edge + shift
            for edge, frame_edge, shift in zip(box, get_full_box(luma), shifts, strict=True)
        )
        shifted_boxes.append((left, top, right, bottom))
    return shifted_boxes


class ActiveAreaTracker:
    """Chooses the area to sign in each frame.

    Bars are excluded, and so stay black, once a frame confirms that they are not part of a dark scene.
    """

    def __init__(self) -> None:
        self._box: BoundingBox | None = None

    def update_area(self, luma: FloatArray) -> BoundingBox:
        """Return the area to sign in the next frame, whose full-range luma is `luma`."""
        detected_box = round_box(find_active_area(luma))
        full_box = get_full_box(luma)
        box = self._box or full_box
        if detected_box != full_box and _has_bright_edges(luma, detected_box):
            # Following an edge that jitters by one pixel would make the mark flicker.
            max_edge_distance = max(abs(new - old) for new, old in zip(detected_box, box, strict=True))
            if max_edge_distance > 1:
                box = detected_box
        elif luma.mean() > MAX_BAR_LEVEL and _extends_beyond(detected_box, box):
            box = full_box
        self._box = box
        return box


def _extends_beyond(box: BoundingBox, bounds: BoundingBox) -> bool:
    """Return whether any edge of `box` is more than one pixel outside `bounds`."""
    left, top, right, bottom = box
    min_x, min_y, max_x, max_y = bounds
    return left < min_x - 1 or top < min_y - 1 or right > max_x + 1 or bottom > max_y + 1


def _find_active_interval(line_means: FloatArray) -> tuple[float, float]:
    """Return the start and end of the lines between the bars, or of all lines if too few would remain."""
    line_count = len(line_means)
    start = _measure_bar_thickness(line_means)
    end = line_count - _measure_bar_thickness(line_means[::-1])
    if end - start >= max(MIN_SIGNATURE_SIDE_PIXELS / 2, line_count / 5):
        return start, end
    return 0, line_count


def _measure_bar_thickness(line_means: FloatArray) -> float:
    """Return the thickness of the bar at the start of `line_means`, in lines, or 0 if there is none."""
    first_active_index = int((line_means > MAX_BAR_LEVEL).argmax())
    if first_active_index < MIN_BAR_LINES or first_active_index + 2 * TRANSITION_LINES > len(line_means):
        return 0
    # The total luma of the transition, divided by that of a full line, is the number of lines in it that
    # the active area covers.
    transition_end = first_active_index + TRANSITION_LINES - 1
    full_line_level = max(float(line_means[transition_end : transition_end + 2].mean()), MAX_BAR_LEVEL)
    covered_lines = float(line_means[first_active_index - 2 : transition_end].sum()) / full_line_level
    thickness = transition_end - min(max(covered_lines, 0), TRANSITION_LINES)
    return round(SUBPIXEL_DIVISIONS * thickness) / SUBPIXEL_DIVISIONS


def _has_bright_edges(luma: FloatArray, box: BoundingBox) -> bool:
    """Return whether `box` is large enough to sign, and is mostly bright along every bar."""
    left, top, right, bottom = map(math.floor, box)
    height, width = luma.shape
    active_luma = luma[top:bottom, left:right]
    if min(active_luma.shape) < MIN_SIGNATURE_SIDE_PIXELS:
        return False
    bars = (
        (left, active_luma[:, 1]),
        (top, active_luma[1]),
        (width - right, active_luma[:, -2]),
        (height - bottom, active_luma[-2]),
    )
    return all(
        (adjacent_line > BRIGHT_LEVEL).mean() > MIN_BRIGHT_FRACTION
        for thickness, adjacent_line in bars
        if thickness != 0
    )
