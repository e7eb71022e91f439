"""Handling signals. During training, a signal stops the run after the current step, and a second Ctrl-C at once."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from graftwork import host
from graftwork.errors import Interrupted


class Stopper:
    def __init__(self, quiet: bool = False) -> None:
        self._is_quiet = quiet
        self.signal = 0
        """The signal that asked for a stop, or 0."""
        self.deferring = False
        """False while there is no work to lose, and a signal may raise `Interrupted` straight away."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self.deferring:
            raise Interrupted(number)
        if self.signal and number == signal.SIGINT:
            if host.is_ours:
                os._exit(130)  # checkpoints are atomic, and workers end when their parent does
            raise KeyboardInterrupt
        if not self.signal:
            self.signal = number
            if number == signal.SIGINT and not self._is_quiet:
                os.write(2, b"\nStopping after this step. Ctrl-C again leaves at once.\n")
