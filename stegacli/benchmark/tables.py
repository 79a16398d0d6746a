"""The tables that suites report. Their field names are keys of results.json."""

from dataclasses import dataclass

Cell = str | int | float | None  # None means that there was nothing to measure.
Row = dict[str, Cell]

ACRONYMS = ("psnr", "ssim", "lpips", "jpeg")


@dataclass(frozen=True)
class Chart:
    """A line chart over the column `x`, or if `x` is None, a bar chart with one bar for each row."""

    series: tuple[str, ...]  # The columns that label a line or a bar.
    values: tuple[str, ...]  # Each of these columns gets a panel.
    x: str | None = None
    logarithmic: tuple[str, ...] = ()  # The columns that get a logarithmic axis.


@dataclass(frozen=True)
class Table:
    name: str  # Also the stem of the plot's filename.
    title: str
    method: str  # How the rows were measured, or the source of published figures.
    rows: list[Row]
    chart: Chart | None = None


def format_heading(column: str) -> str:
    return " ".join(word.upper() if word in ACRONYMS else word for word in column.split("_"))


def format_cell(cell: Cell) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 1000 else f"{cell:.4g}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell
