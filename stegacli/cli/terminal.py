"""All terminal output. Text from users and files is never interpreted as markup or control codes."""

import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import typer

from stegacli.cli.formatting import (
    SECONDS_PER_HOUR,
    escape_unprintable,
    format_count,
    format_duration,
    format_millions,
    format_size,
    format_table,
)
from stegacli.errors import NothingFoundError, StegaError, convert_os_error
from stegacli.progress import Plan, Progress

if TYPE_CHECKING:
    import rich.progress

EXIT_NOT_FOUND = 1
EXIT_BAD_INPUT = 2
LONG_RUN_SECONDS = 3 * SECONDS_PER_HOUR


def print_lines(*lines: str, stream: TextIO | None = None) -> None:
    """Print each non-empty line, escaped, to `stream` or else to stdout."""
    for line in lines:
        if line:
            print(escape_unprintable(line), file=stream or sys.stdout)


def print_error(message: str, hint: str = "", prefix: str = "error: ") -> None:
    print_lines(f"{prefix}{message}", stream=sys.stderr)
    if hint:
        print_lines(f"hint: {hint}", stream=sys.stderr)


class TerminalReporter(Progress):
    """Prints results to stdout, and the plan and notes to stderr. Progress bars need a terminal on stderr.

    If `is_stdout_reserved`, an output file is written to stdout, so results go to stderr too.
    """

    def __init__(self, as_json: bool = False, is_stdout_reserved: bool = False) -> None:
        self.as_json = as_json
        self._is_stdout_reserved = is_stdout_reserved
        self._progress_bar: rich.progress.Progress | None = None
        self._stage = ""

    def report_result(self, result: Any, *lines: str, **fields: object) -> None:
        """Print `lines`, or with --json, one object with `fields` and those of the dataclass `result`."""
        self.close()
        if not self.as_json:
            print_lines(*lines, stream=sys.stderr if self._is_stdout_reserved else sys.stdout)
            return
        if result:
            fields |= dataclasses.asdict(result)
        print(json.dumps(fields, default=str), flush=True)

    def report_error(self, error: StegaError) -> int:
        """Print `error` with its hint, and return its exit code."""
        self.close()
        if isinstance(error, NothingFoundError):
            print_error(str(error), error.hint, prefix="")
            return EXIT_NOT_FOUND
        print_error(str(error), error.hint)
        return EXIT_BAD_INPUT

    def process_inputs(self, paths: Sequence[str], process_input: Callable[[str], None]) -> None:
        """Call `process_input` on each of `paths`, even after a failure. Exit with the highest exit code."""
        max_exit_code = 0
        for path in paths:
            try:
                process_input(path)
            except (StegaError, OSError) as error:
                is_output_error = isinstance(error, OSError) and not error.filename
                if len(paths) == 1 or is_output_error:
                    raise
                failure = error if isinstance(error, StegaError) else convert_os_error(error.filename, error)
                max_exit_code = max(max_exit_code, self.report_error(failure))
                # `process_input` prints a result before it raises NothingFoundError.
                if not isinstance(failure, NothingFoundError):
                    self.report_result(None, file=path, error=str(failure))
        if max_exit_code:
            raise typer.Exit(max_exit_code)

    def note(self, text: str) -> None:
        self.close()
        print_lines(text, stream=sys.stderr)

    def plan(self, plan: Plan) -> None:
        rows = [
            ("Video", f"{format_count(plan.frames, 'frame')} of {format_size(plan.size)}"),
            ("Model", _describe_planned_model(plan)),
            *_describe_planned_images(plan),
            ("Time", f"about {format_duration(plan.seconds)} on {plan.device}"),
        ]
        for line in format_table(rows):
            self.note(line)
        if plan.seconds > LONG_RUN_SECONDS:
            self.note(
                "That is a long run. Stop it with Ctrl-C, and set a limit with --time, such as --time 1h."
            )

    def update(self, stage: str, done: float | None, psnr: float | None = None) -> None:
        if not sys.stderr.isatty():
            return
        if done == 1:
            self.close()
            return
        if stage != self._stage:
            self.close()
        if self._progress_bar is None:
            self._progress_bar = _start_progress_bar(stage)
        self._stage = stage
        psnr_label = "" if psnr is None else f"{psnr:.1f} dB"
        self._progress_bar.update(self._progress_bar.task_ids[0], completed=done, psnr=psnr_label)

    def close(self) -> None:
        """Remove the progress bar, if one is shown."""
        if self._progress_bar is not None:
            self._progress_bar.stop()
        self._progress_bar = None


def _describe_planned_model(plan: Plan) -> str:
    description = f"{format_millions(plan.parameters)} parameters"
    if plan.segments > 1:
        description += f" in {plan.segments:,} segments"
    if plan.load.detail_parameters:
        description += f" + {format_millions(plan.load.detail_parameters)} in the detail layer"
    return description


def _describe_planned_images(plan: Plan) -> list[tuple[str, str]]:
    """Return the table rows about the images that `plan` hides."""
    images = plan.load.pictures
    if not images:
        return []
    megapixels = sum(image.size[0] * image.size[1] for image in images) / 1e6
    summary = f"{len(images):,}, {megapixels:.2f} megapixels, {plan.load.room_used:.0%} of the capacity"
    tiled_count = sum(image.frames > 1 for image in images)
    if tiled_count:
        summary += f"; {tiled_count:,} tiled over several frames"
    rows = [("Images", summary)]

    downscaled_images = [image for image in images if image.size != image.original_size]
    if downscaled_images:
        image = downscaled_images[0]
        example = f"{image.name} from {format_size(image.original_size)} to {format_size(image.size)}"
        rows.append(("Shrunk", f"{len(downscaled_images):,} to fit, such as {example}"))
    return rows


def _start_progress_bar(stage: str) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    progress_bar = progress.Progress(
        *progress.Progress.get_default_columns(),
        "{task.fields[psnr]}",
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    progress_bar.add_task(stage, total=1, psnr="")
    progress_bar.start()
    return progress_bar
