"""Errors that the user can mend. Each names the place, the cause and the mend."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class UserError(Exception):
    """The command line prints the message, without a traceback, and exits with 2."""


class WorkerError(RuntimeError):
    """A worker process crashed or was killed. The message holds its cause."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which is saved. The command line exits with 128 + `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Problem:
    """Why one row of the data cannot be used. `place` is `FILE:LINE`."""

    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def report(problems: Sequence[Problem], skippable: bool = False) -> str:
    """The first ten problems and their total; empty if there are none."""
    if not problems:
        return ""
    total = f"{len(problems):,} bad row{'s' * (len(problems) > 1)} in all."
    mend = " Mend the data, or pass --skip-bad to go on without them." if skippable else ""
    return "\n".join([*map(str, problems[:10]), total + mend])


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(set(known))
    if nearest := difflib.get_close_matches(wrong, names, n=1):
        return f'Did you mean "{nearest[0]}"?'
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
