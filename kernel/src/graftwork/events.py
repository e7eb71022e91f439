"""The events that callbacks and observers receive during a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

EventKind = Literal["started", "stepped", "evaluated", "saved", "finished"]


@dataclass
class Requests:
    metrics: dict[str, float] = field(default_factory=dict)
    stop: bool = False


@dataclass(frozen=True)
class Event:
    """Something that happened in a run. Every `started` event is followed by a `finished` one, even after a failure."""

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
        """Add a metric to metrics.jsonl.

        From a callback, it joins this event's line if there is one. Otherwise it joins the next line.
        """
        self._requests.metrics[name] = float(value)

    def stop(self) -> None:
        """Evaluate, save and pause after this step. The run can be resumed."""
        self._requests.stop = True


Callback = Callable[[Event], Any]
