"""What observers are told about a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

EventKind = Literal["started", "stepped", "evaluated", "saved", "finished"]


@dataclass
class Requests:
    figures: dict[str, float] = field(default_factory=dict)
    stop: bool = False


@dataclass(frozen=True)
class Event:
    """One moment of a run. `finished` ends every invocation that started, whatever its `status`."""

    kind: EventKind
    run: Path
    step: int
    total_steps: int
    values: Mapping[str, float] = field(default_factory=dict)
    """`stepped` and `evaluated`: the numbers that a line of metrics.jsonl holds."""
    logged: bool = False
    """Whether `values` went into metrics.jsonl. Other steps carry `loss`, `examples` and `seconds`."""
    files: tuple[Path, ...] = ()
    """`evaluated`: the pictures and audio written. `saved`: the checkpoint's folder."""
    status: str = "running"
    """`finished`: one of finished, paused, failed."""
    model: Any = field(default=None, compare=False, repr=False)
    """The model in training, to look at."""
    _requests: Requests = field(default_factory=Requests, compare=False, repr=False)

    def log(self, name: str, value: float) -> None:
        """Add a figure to metrics.jsonl: a callback's joins this event's line if it has one, any other the next."""
        self._requests.figures[name] = float(value)

    def stop(self) -> None:
        """Evaluate, save and pause after this step. The run can be resumed."""
        self._requests.stop = True


Callback = Callable[[Event], Any]
