"""The benchmark command."""

import sys
from itertools import takewhile
from typing import TYPE_CHECKING

import typer

import stegacli
from stegacli.cli import options
from stegacli.cli.formatting import escape_unprintable, format_duration
from stegacli.cli.parsing import CommandRegistry, make_flag, make_option, make_output_option

if TYPE_CHECKING:
    from stegacli.benchmark.tables import Table

PIPED_CONSOLE_WIDTH = 130

commands = CommandRegistry()


@commands.command("benchmark")
def run_benchmark(
    reporter: options.Reporter,
    arguments: list[str] | None = typer.Argument(
        None,
        metavar="[SUITE]... [FILE]...",
        help="video, image, paper, speed (default: these), upload, receipts, covert or device. Then files.",
    ),
    output: str = make_output_option("For the JSON and the plots.", "DIRECTORY", default="benchmark"),
    full: bool = make_flag("--full", "The whole video, every image, and default training. Takes hours."),
    validation_directory: str | None = make_option(
        "--validation", "Images on which to measure the paper's image model.", "DIRECTORY"
    ),
    seconds: float | None = make_option(
        "--time", "How long to take, such as 20m.", "TIME", parser=options.parse_time
    ),
    device: str | None = options.DEVICE,
    force: bool = options.FORCE,
) -> None:
    """Measure quality, capacity and speed, beside the papers and the peers. Takes up to five minutes."""
    from stegacli.benchmark.suites import SUITES

    arguments = arguments or []
    suite_names = list(takewhile(lambda argument: argument in SUITES, arguments))
    input_paths = arguments[len(suite_names) :]
    result = stegacli.run_benchmark(
        suite_names,
        input_paths,
        output,
        full=full,
        validation=validation_directory,
        seconds=seconds,
        device=device,
        force=force,
        progress=reporter,
    )
    if not reporter.as_json:
        for table in result.measured:
            _print_table(table, "Measured")
        for table in result.published:
            _print_table(table, "Published, not measured here")
    machine_description = "; ".join(f"{name} {value}" for name, value in result.machine.items())
    summary = f"Took {format_duration(result.seconds)}. JSON and plots are in {result.folder}."
    reporter.report_result(result, machine_description, summary)


def _print_table(table: "Table", label: str) -> None:
    import rich.box
    import rich.console
    import rich.table

    from stegacli.benchmark.tables import format_cell, format_heading

    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        is_text = isinstance(table.rows[0].get(column), str)
        heading = format_heading(column).replace(" ", "\n")
        rich_table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(format_cell(row.get(column)) for column in columns))

    width = None if sys.stdout and sys.stdout.isatty() else PIPED_CONSOLE_WIDTH
    console = rich.console.Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(f"{label}: {table.title}", style="bold")
    console.print(escape_unprintable(table.method), style="dim")
    console.print(rich_table, "")
