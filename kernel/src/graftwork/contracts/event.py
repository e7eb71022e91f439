"""What observers are told about a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

EventKind = Literal["started", "stepped", "evaluated", "saved", "finished"]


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
