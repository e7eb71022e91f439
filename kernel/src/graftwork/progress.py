"""Messages and progress on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("graftwork")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a live bar replaces sys.stderr to keep messages above itself.
        text = f"{'Warning: ' if record.levelno == logging.WARNING else ''}{record.getMessage()}"
        try:
            print(text, file=sys.stderr, flush=True)
        except OSError:  # a closed terminal must not end a run
            return


def show_messages() -> None:
    """Print the `graftwork` logger's messages, unless the program has given it a handler of its own."""
    if not log.handlers:
        log.addHandler(_StandardError())
        log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def size(count: float) -> str:
    """Bytes, for people."""
    unit, scale = next(
        (unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= scale
    )
    return f"{count / scale:.1f} {unit}" if scale else f"{count:.0f} B"


class Bar:
    """A bar where standard error is a terminal. Elsewhere it shows nothing, and `live` is false."""

    def __init__(self, description: str, total: int | None) -> None:
        self.live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        if self.live:
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}")]
            columns = (texts[0], BarColumn(bar_width=16), MofNCompleteColumn(), texts[1])
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(description, total=total, note="")
            self._bar.start()

    def update(self, done: int, note: str = "") -> None:
        if self.live:
            self._bar.update(self._task, completed=done, note=note)

    def close(self) -> None:
        if self.live:
            self._bar.stop()


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, showing progress if they take long."""
    bar, started = None, time.monotonic()
    said = started
    try:
        for done, item in enumerate(items, start=1):
            yield item
            now = time.monotonic()
            if now - started < 1:
                continue
            bar = bar or Bar(description, total)
            left = f"{duration((now - started) / done * (total - done))} left" if total else ""
            bar.update(done, left)
            if not bar.live and now - said > 15:
                said = now
                log.info("%s: %s", description, f"{done:,} of {total:,}, {left}" if total else f"{done:,}")
    finally:
        if bar:
            bar.close()
