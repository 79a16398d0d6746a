"""Suppression of the warnings that C libraries print to stderr, where Python cannot set a handler."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STDERR_DESCRIPTOR = 2
_REDIRECTION_LOCK = threading.RLock()


@contextmanager
def discard_native_stderr() -> Iterator[None]:
    """Redirect the stderr file descriptor to the null device.

    The redirection affects the whole process, so the block should contain one short call.
    """
    with _REDIRECTION_LOCK, open(os.devnull, "wb") as null_device:  # noqa: PTH123
        saved_descriptor = os.dup(STDERR_DESCRIPTOR)
        try:
            os.dup2(null_device.fileno(), STDERR_DESCRIPTOR)
            yield
        finally:
            os.dup2(saved_descriptor, STDERR_DESCRIPTOR)
            os.close(saved_descriptor)
