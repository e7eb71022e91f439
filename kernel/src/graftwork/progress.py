"""Messages and progress on standard error: a bar on a terminal or in a notebook, plain lines elsewhere."""

from __future__ import annotations

import logging
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("graftwork")


class StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        with suppress(OSError):  # a closed terminal must not end a run
            print(f"Warning: {text}" if record.levelno == logging.WARNING else text, file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print the `graftwork` logger's messages from now on, in a process that is ours."""
    if not any(isinstance(handler, StandardError) for handler in log.handlers):
        log.addHandler(StandardError())
        log.propagate = False
    log.setLevel(log.level or logging.INFO)


def printable(text: str) -> str:
    """Escape control characters, so that a terminal does not execute any that come from users' data."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def readable_size(count: float) -> str:
    """Format a number of bytes for a message."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


class Bar:
    """One line that rewrites itself, on a terminal or in a notebook. Elsewhere it shows nothing, and `live` is false.

    It uses no thread, escape codes or stream redirection, which would erase a debugger's prompt and garble a notebook.
    """

    def __init__(self, description: str, total: int | None) -> None:
        self._description, self._total, self._drawn = description, total, 0
        self._in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self.live = (self._in_notebook or sys.stderr.isatty()) and log.isEnabledFor(logging.INFO)
        if self.live:
            log.addFilter(self._erase)

    def update(self, done: int, note: str = "") -> None:
        if not self.live:
            return
        progress = f"{done:,}"
        if self._total:
            progress = f"[{'#' * (16 * done // self._total):-<16}] {done:,}/{self._total:,}"
        line = f"{self._description} {progress}  {note}"
        self._draw(line if self._in_notebook else line[: shutil.get_terminal_size().columns - 1])

    def close(self) -> None:
        log.removeFilter(self._erase)
        self._erase()

    def _erase(self, message: logging.LogRecord | None = None) -> bool:
        if self._drawn:
            self._draw("")
            self._draw("")  # the first blanks the line, the second returns to its start
        return True

    def _draw(self, line: str) -> None:
        with suppress(OSError):
            print(f"\r{line:<{self._drawn}}", end="", file=sys.stderr, flush=True)
        self._drawn = len(line)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, showing progress if they take long."""
    bar, started = None, time.monotonic()
    said = shown = started
    try:
        for done, item in enumerate(items, start=1):
            yield item
            now = time.monotonic()
            if now - started < 1 or now - shown < 0.1:
                continue
            bar, shown = bar or Bar(description, total), now
            left = f"{duration((now - started) / done * (total - done))} left" if total else ""
            bar.update(done, left)
            if not bar.live and now - said > 15:
                said = now
                log.info("%s: %s", description, f"{done:,} of {total:,}, {left}" if total else f"{done:,}")
    finally:
        if bar:
            bar.close()
