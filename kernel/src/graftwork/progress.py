"""Messages and progress on standard error: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import logging
import re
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
            # Looked up each time: a live bar replaces sys.stderr to keep messages above itself.
            print(f"Warning: {text}" if record.levelno == logging.WARNING else text, file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print the `graftwork` logger's messages from now on, in a process that is ours."""
    if not any(isinstance(handler, StandardError) for handler in log.handlers):
        log.addHandler(StandardError())
        log.propagate = False
    log.setLevel(log.level or logging.INFO)


def printable(text: str) -> str:
    """Control characters in users' data are spelt out, or the terminal would obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def size(count: float) -> str:
    """Bytes, for people."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


class Bar:
    """A bar where standard error is a terminal. Elsewhere it shows nothing, and `live` is false."""

    def __init__(self, description: str, total: int | None) -> None:
        self.live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        if self.live:
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}")]
            columns = (texts[0], BarColumn(bar_width=16), MofNCompleteColumn(), texts[1])
            # Redrawn only by `update`: a thread that did it would erase a debugger's prompt.
            options = {"auto_refresh": False, "transient": True, "redirect_stdout": False}
            self._bar = Progress(*columns, console=Console(stderr=True), **options)  # type: ignore[arg-type]
            self._task = self._bar.add_task(description, total=total, note="")
            self._bar.start()
            self._bar.console.show_cursor()

    def update(self, done: int, note: str = "") -> None:
        if self.live:
            self._bar.update(self._task, completed=done, note=note, refresh=True)

    def close(self) -> None:
        if self.live:
            self._bar.stop()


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
