"""Runs each trial in its own process, which saves and stops when the sweep does, even if the sweep is killed."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import graftwork

log = logging.getLogger("graftwork")

_LINES_KEPT = 500


@dataclass(frozen=True)
class Failure:
    cause: str
    messages: str


class Launcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A trial of an earlier sweep may still be saving. Its status can be read only once it has released the lock.
        try:
            _run_with_lock(folder, lambda: None, wait=False)
        except graftwork.UserError:
            log.info("Waiting for the trial of an earlier invocation to save and stop.")
            _run_with_lock(folder, lambda: None)

    def run(self, trial: Callable[[], object]) -> Failure | None:
        """Messages pass through to standard error. A signal raises `Interrupted`, once the trial has saved."""
        lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)

        def show(line: str) -> None:
            lines.append(f"{line}\n")
            log.info("  %s", line)

        try:
            graftwork.spawn(functools.partial(_run_with_lock, self._folder, trial), on_line=show, graceful=True)
        except (graftwork.UserError, RuntimeError) as error:
            show(f"Error: {error}")
            told = str(error).strip().splitlines()
            return Failure(told[0] if isinstance(error, graftwork.UserError) else told[-1], "".join(lines))
        return None


def _run_with_lock(folder: Path, trial: Callable[[], object], wait: bool = True) -> None:
    with graftwork.OutputFolder(folder, "sweep trial", shared=True, wait=wait):
        trial()
