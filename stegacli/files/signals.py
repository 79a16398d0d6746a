"""Deferring the signals that terminate a process, so that they cannot interrupt a commit or a rollback."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

TERMINATION_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
    if hasattr(signal, name)
)


class SignalDeferral:
    """A context manager that records termination signals, and raises them again when its block ends.

    It replaces the handlers, because a signal mask would protect only the calling thread. Python runs
    handlers in the main thread alone, so in any other thread this has no effect.
    """

    def __init__(self) -> None:
        self._original_handlers: dict[int, Any] = {}
        self._pending_signals: list[int] = []

    def __enter__(self) -> Self:
        self._install_handlers()
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_handlers()

    @contextmanager
    def allow_signals(self) -> Iterator[None]:
        """Deliver signals normally during a step that may block, such as a write to a pipe."""
        try:
            self._restore_handlers()
            yield
        finally:
            self._install_handlers()

    def _install_handlers(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for signal_number in TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None, self._record_signal):
                self._original_handlers[signal_number] = signal.signal(signal_number, self._record_signal)

    def _restore_handlers(self) -> None:
        for signal_number, handler in self._original_handlers.items():
            signal.signal(signal_number, handler)
        self._original_handlers.clear()
        while self._pending_signals:
            signal.raise_signal(self._pending_signals.pop(0))

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        self._pending_signals.append(signal_number)
