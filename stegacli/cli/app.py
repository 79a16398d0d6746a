"""The entry point, which converts every failure to an error line and an exit code."""

import gc
import io
import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import NoReturn

import typer

from stegacli.calls import enter_call
from stegacli.cli import benchmark, embed, extraction, image, keys, signing, train, video
from stegacli.cli.parsing import CommandRegistry, make_flag
from stegacli.cli.terminal import (
    EXIT_BAD_INPUT,
    EXIT_NOT_FOUND,
    TerminalReporter,
    print_error,
    print_lines,
)
from stegacli.errors import StegaError, format_name_list
from stegacli.files.signals import TERMINATION_SIGNALS

SIGNAL_EXIT_CODE_BASE = 128  # Shells report termination by signal N as exit code 128 + N.
STDERR_DESCRIPTOR = 2
MAX_LISTED_PATHS = 5

app = CommandRegistry(
    pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
app.add_typer(embed.commands)
app.add_typer(extraction.commands)
app.add_typer(signing.commands)
app.add_typer(video.commands)
app.add_typer(image.commands)
app.add_typer(benchmark.commands)
app.add_typer(keys.commands, name="key")
app.add_typer(train.commands, name="train")


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context, show_version: bool = make_flag("--version", "Print the version.")
) -> None:
    """Neural steganography: pictures, signatures and files in a video, and bits in a photo."""
    if show_version:
        from importlib import metadata

        print_lines(f"stegacli {metadata.version('stegacli')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    _prepare_standard_streams()
    _install_signal_handlers()
    exit_code = run_cli(sys.argv[1:])
    gc.freeze()  # otherwise the interpreter's last collection traverses all of torch, which takes 0.3 s
    sys.exit(exit_code)


def run_cli(arguments: list[str]) -> int:
    """Run the command that `arguments` name, report any failure on stderr, and return the exit code."""
    try:
        # The call starts here because commands read keys and payloads before they call an API function.
        with enter_call() as call:
            exit_code = app(arguments, prog_name="stegacli", standalone_mode=False)
        _flush_stdout()
        return exit_code or 0
    except StegaError as error:
        return TerminalReporter().report_error(error)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command_path = context.command_path if context else "stegacli"
        print_error(error.format_message(), f"See {command_path} --help.")
    except (KeyboardInterrupt, typer.Abort):
        return SIGNAL_EXIT_CODE_BASE + signal.SIGINT
    except BrokenPipeError:
        _redirect_stdout_to_null()
        return EXIT_NOT_FOUND
    except OSError as error:
        _report_system_error(error, call.written_paths)
    except Exception as error:
        if os.environ.get("STEGACLI_DEBUG"):
            raise
        cause = str(error).partition("\n")[0]
        print_error(f"unexpected {type(error).__name__}: {cause}", "STEGACLI_DEBUG=1 shows the traceback.")
    return EXIT_BAD_INPUT


def _report_system_error(error: OSError, written_paths: list[Path]) -> None:
    """Print `error`, with a hint that lists the outputs that were committed before it occurred."""
    filename = str(error.filename or "")
    if filename.startswith("/proc/self/"):
        # The path of an unnamed temporary file is of no use to the user.
        filename = ""
    try:
        _flush_stdout()
    except OSError:
        filename = "stdout"
        _redirect_stdout_to_null()
    prefix = f"{filename}: " if filename else ""
    if written_paths:
        path_list = format_name_list([str(path) for path in written_paths], MAX_LISTED_PATHS)
        outcome = f"These were written before the error: {path_list}."
    else:
        outcome = "No output file was changed."
    print_error(f"{prefix}{error.strerror or error}", f"Check free space and permissions. {outcome}")


def _flush_stdout() -> None:
    """Flush stdout. Unlike `sys.stdout.flush()`, this also works when stdout was closed at startup."""
    print(end="", flush=True)


def _redirect_stdout_to_null() -> None:
    """Discard buffered output, so that the interpreter's last flush cannot fail and change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _prepare_standard_streams() -> None:
    # A file opened later must not get the descriptor of a closed standard stream, or it would receive
    # whatever a native library prints. The null device therefore fills each closed descriptor.
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= STDERR_DESCRIPTOR:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _install_signal_handlers() -> None:
    """Convert termination signals to `SystemExit`, so that temporary files are deleted."""
    for signal_number in TERMINATION_SIGNALS:
        # A signal that the parent process ignores stays ignored, as SIGHUP does under nohup.
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, _exit_on_signal)


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
    sys.exit(SIGNAL_EXIT_CODE_BASE + signal_number)
