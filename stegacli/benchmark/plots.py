"""Renders the chart of a table with matplotlib."""

import io
import math
import textwrap
from collections import defaultdict

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stegacli.benchmark.tables import Chart, Row, Table, format_cell, format_heading

PANEL_WIDTH_INCHES = 4.2
LINE_PANEL_HEIGHT_INCHES = 3.2
BAR_HEIGHT_INCHES = 0.26
MAX_PANELS_PER_ROW = 3


def render_chart(table: Table, chart: Chart) -> bytes:
    """Return a PNG with one panel for each column of `chart.values` that has data in `table`."""
    value_columns = [
        column for column in chart.values if any(row.get(column) is not None for row in table.rows)
    ]
    grid_width = min(MAX_PANELS_PER_ROW, max(1, len(value_columns)))
    grid_height = max(1, math.ceil(len(value_columns) / grid_width))
    panel_height = LINE_PANEL_HEIGHT_INCHES if chart.x else 0.8 + BAR_HEIGHT_INCHES * len(table.rows)
    figure_size = (2.5 + PANEL_WIDTH_INCHES * grid_width, 1 + panel_height * grid_height)
    figure = Figure(figure_size, layout="constrained")
    # `method` contains the user's filenames, in which a dollar sign must not start mathtext.
    figure.suptitle(table.title, parse_math=False)
    figure.supxlabel(textwrap.fill(table.method, 40 + 60 * grid_width), fontsize=8, parse_math=False)

    for index, column in enumerate(value_columns):
        axes = figure.add_subplot(grid_height, grid_width, index + 1)
        if chart.x:
            _draw_lines(axes, table.rows, chart, chart.x, column)
        else:
            _draw_bars(axes, table.rows, chart, column, has_labels=index % grid_width == 0)
    if chart.x and chart.series and value_columns:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)

    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _draw_lines(axes: Axes, rows: list[Row], chart: Chart, x_column: str, y_column: str) -> None:
    rows_by_label = defaultdict(list)
    for row in rows:
        rows_by_label[_format_series_label(row, chart)].append(row)
    for label, series_rows in rows_by_label.items():
        points = [row for row in series_rows if row.get(y_column) is not None]
        axes.plot(_get_column(points, x_column), _get_column(points, y_column), "o-", label=label)
    axes.set(xlabel=format_heading(x_column), ylabel=format_heading(y_column))
    axes.grid(alpha=0.3)
    if x_column in chart.logarithmic:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    if y_column in chart.logarithmic:
        axes.set_yscale("log")


def _draw_bars(axes: Axes, rows: list[Row], chart: Chart, column: str, has_labels: bool) -> None:
    positions = range(len(rows))
    bars = axes.barh(positions, np.nan_to_num(_get_column(rows, column)), log=column in chart.logarithmic)
    axes.bar_label(bars, [format_cell(row.get(column)) for row in rows], padding=3, fontsize=8)
    labels = [_format_series_label(row, chart) if has_labels else "" for row in rows]
    axes.set_yticks(positions, labels, fontsize=9)
    axes.set(xlabel=format_heading(column), xmargin=0.2)
    axes.invert_yaxis()


def _format_series_label(row: Row, chart: Chart) -> str:
    return ", ".join(format_cell(row[column]) for column in chart.series)


def _get_column(rows: list[Row], column: str) -> np.ndarray:
    """Return the values of `column` as floats, with NaN for an empty cell."""
    return np.array([row.get(column) for row in rows], float)
