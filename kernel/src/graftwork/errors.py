"""Errors that the user can fix. Each names the place, the cause and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class UserError(Exception):
    """The command line prints the message, without a traceback, and exits with 2.

    With a `place`, the message is `PLACE: CAUSE`. `problems` are the bad rows that it reports.
    """

    def __init__(self, *message: object, place: str = "", problems: Sequence[Problem] = ()) -> None:
        self.cause = str(message[0]) if message else ""
        self.place, self.problems = place, problems
        super().__init__(*([f"{place}: {self.cause}"] if place else message))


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
    total = f"{counted(len(problems), 'bad row')} in all."
    if skippable:
        total += " Fix the data, or pass --skip-bad to go on without them."
    return "\n".join([*map(str, problems[:10]), total])


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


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
