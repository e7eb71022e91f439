"""Running `graftwork` in a process of its own, which saves and stops when the sweep does, even if that is killed."""

from __future__ import annotations

import collections
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import filelock

from graftwork import Interrupted

log = logging.getLogger("graftwork")

_LINES_KEPT = 500


@dataclass(frozen=True)
class Failure:
    cause: str
    messages: str


class Launcher:
    def __init__(self, folder: Path) -> None:
        self._lock = folder / ".trial.lock"
        # Whether a trial is finished can be told only once its process is gone.
        try:
            filelock.FileLock(self._lock, timeout=0).acquire().lock.release()
        except filelock.Timeout:
            log.info("Waiting for the trial of an earlier invocation to save and stop.")
            filelock.FileLock(self._lock).acquire().lock.release()

    def run(self, arguments: Sequence[str]) -> Failure | None:
        """Messages pass through to standard error. A signal raises `Interrupted`, once the trial has saved."""
        lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        with (
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._lock), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            ) as process,
            _stopping_on_signal(process),
        ):
            for line in process.stderr or ():
                lines.append(line)
                log.info("  %s", line.rstrip())
            code = process.wait()
        return Failure(_cause(code, list(lines)), "".join(lines)) if code else None


@contextmanager
def _stopping_on_signal(process: subprocess.Popen[str]) -> Iterator[None]:
    received: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        received.append(number)
        assert process.stdin is not None
        process.stdin.close()

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])


def _cause(code: int, lines: list[str]) -> str:
    if code < 0 or code in (130, 143):
        with suppress(ValueError):
            return f"stopped by {signal.Signals(-code if code < 0 else code - 128).name}"
    told = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ") and code == 2]
    return next((line.strip() for line in reversed(told or lines) if line.strip()), f"exited with {code}")


def _stop_when_told() -> None:
    """The sweep closes this pipe to ask for a stop, and the system closes it if the sweep dies."""
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_told, daemon=True).start()
    with filelock.FileLock(sys.argv.pop(1)):
        runpy.run_module("graftwork", run_name="__main__")
