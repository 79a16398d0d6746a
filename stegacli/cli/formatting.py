"""Text formatting for the terminal."""

import re
from collections.abc import Sequence

# Control characters, line separators, bidirectional overrides, and surrogates (bytes that are not UTF-8).
UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400


def escape_unprintable(text: object) -> str:
    """Return `text` with a backslash escape in place of each character that could control a terminal."""
    return UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Return one line for each of `rows`, with the columns aligned by display width."""
    from rich.cells import cell_len, set_cell_size

    escaped_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    column_widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, column_widths)).rstrip() for row in escaped_rows]


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1,200 frames"."""
    plural_suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_millions(count: int) -> str:
    return f"{count / 1e6:.2f}M"


def format_size(size: tuple[int, int]) -> str:
    width, height = size
    return f"{width}×{height}"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * SECONDS_PER_MINUTE:
        return f"{seconds / SECONDS_PER_MINUTE:.1f} min"
    if seconds < 36 * SECONDS_PER_HOUR:
        return f"{seconds / SECONDS_PER_HOUR:.1f} hours"
    return f"{seconds / SECONDS_PER_DAY:.1f} days"


def format_timestamp(seconds: float) -> str:
    """Return a position in a video as minutes and seconds, such as "1:05.20"."""
    minutes, centiseconds = divmod(round(100 * seconds), 100 * SECONDS_PER_MINUTE)
    return f"{minutes}:{centiseconds / 100:05.2f}"


def format_date(iso_timestamp: str) -> str:
    """Return the date part of an ISO 8601 timestamp."""
    return iso_timestamp[: len("YYYY-MM-DD")]
