"""State that lasts for one call of a public function: the files it has read and written, and its device."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import IO, TYPE_CHECKING, ParamSpec, TypeVar, cast

from stegacli.errors import DeviceError, StegaError
from stegacli.progress import NO_PROGRESS, Progress

if TYPE_CHECKING:
    from stegacli.crypto.keys import Key

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
FileId = tuple[int, int, int]  # device, inode and modification time in nanoseconds


@dataclass
class CallContext:
    input_file_ids: set[FileId] = field(default_factory=set)
    # A pipe can be read only once, so its content is cached under its path or the `id` of its file object.
    pipe_spools: dict[str | int, IO[bytes] | bytes] = field(default_factory=dict)
    written_paths: list[Path] = field(default_factory=list)  # committed outputs only
    stretched_keys: "dict[str, Key]" = field(default_factory=dict, repr=False)  # by passphrase
    auto_selected_gpu: str = ""  # empty if the user specified the device
    is_cpu_only: bool = False


_CURRENT_CALL: ContextVar[CallContext] = ContextVar("call")


def get_current_call() -> CallContext:
    """Return the context of the enclosing call, or an empty one outside any call."""
    return _CURRENT_CALL.get(CallContext())


def get_file_id(status: os.stat_result) -> FileId:
    """Return an identifier that is equal for every path and link to one file.

    The modification time distinguishes a new file from a deleted one whose inode it reuses.
    """
    return status.st_dev, status.st_ino, status.st_mtime_ns


@contextmanager
def enter_call() -> Iterator[CallContext]:
    """Start a call that shares its files and stretched keys with the enclosing call."""
    outer_call = get_current_call()
    call = CallContext(
        outer_call.input_file_ids, outer_call.pipe_spools, outer_call.written_paths, outer_call.stretched_keys
    )
    token = _CURRENT_CALL.set(call)
    try:
        yield call
    finally:
        _CURRENT_CALL.reset(token)


def wrap_api_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` in its own call context. Retry on the CPU if an automatically selected GPU fails."""

    @wraps(function)
    def run_call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with enter_call() as call:
            try:
                return function(*arguments, **options)
            except Exception as error:
                if not call.auto_selected_gpu or not _is_possible_device_error(error):
                    raise
                failure_reason = str(error).partition("\n")[0] or type(error).__name__
            # The retry is outside the handler, so that the traceback and its tensors are released first.
            progress = cast(Progress, options.get("progress", NO_PROGRESS))
            progress.note(f"Going on with the CPU, as {call.auto_selected_gpu} failed: {failure_reason}")
            call.is_cpu_only = True
            return function(*arguments, **options)

    return run_call


def _is_possible_device_error(error: Exception) -> bool:
    # torch reports device failures as RuntimeError, TypeError, AssertionError and other types.
    return isinstance(error, DeviceError) or not isinstance(error, StegaError | OSError)
