"""Pages of text. Ink is far stronger than any mark, so a page is read from its paper alone."""

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray

# An image is a page if more than MIN_PAPER_FRACTION of it lies within PAPER_LEVEL_COUNT consecutive levels.
PAPER_LEVEL_COUNT = 12
MIN_PAPER_FRACTION = 0.45
# A pixel counts as ink if it is more than this many levels from the paper.
INK_THRESHOLD = 16.0
MID_GREY = 128


def is_text_page(luma: FloatArray) -> bool:
    _, paper_fraction = _measure_paper(luma)
    return paper_fraction > MIN_PAPER_FRACTION


def suppress_ink(luma: FloatArray) -> FloatArray:
    """Return the deviations of the paper from its mean level, centered on MID_GREY. Ink becomes MID_GREY."""
    paper_level, _ = _measure_paper(luma)
    deviations = luma - np.float32(paper_level)
    return MID_GREY + deviations / (
        1 + np.square(np.square(np.square(deviations / np.float32(INK_THRESHOLD))))
    )


def _measure_paper(luma: FloatArray) -> tuple[float, float]:
    """Return the mean of the most common range of levels, and the fraction of `luma` within that range."""
    levels = np.rint(luma[::3, ::3]).clip(0, 255).astype(np.uint8)
    histogram = np.bincount(levels.ravel(), minlength=256)
    first_level = int(np.convolve(histogram, np.ones(PAPER_LEVEL_COUNT), "valid").argmax())
    paper_counts = histogram[first_level : first_level + PAPER_LEVEL_COUNT]
    paper_level = first_level + float(np.average(np.arange(PAPER_LEVEL_COUNT), weights=paper_counts))
    return paper_level, paper_counts.sum() / histogram.sum()
