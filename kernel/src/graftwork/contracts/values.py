"""The small records that a task and the kernel exchange."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from graftwork.contracts.storage import Defer


@dataclass(frozen=True)
class Monitor:
    """The validation metric that says which checkpoint is best."""

    name: str = "loss"
    mode: Literal["min", "max"] = "min"


@dataclass(frozen=True)
class Base:
    """The pretrained model that `build` loads: a hub name at a revision, or a folder."""

    name: str
    revision: str | None = None
    with_weights: bool = field(default=True, compare=False)
    """False if only the model's shapes are needed."""
    defer: Defer | None = field(default=None, compare=False, repr=False)
    """If given, a loader may leave a matrix on disk, and put `defer(like, read)` in its place."""


@dataclass(frozen=True)
class Imported:
    """Another trainer's checkpoint, converted for this task."""

    weights: Mapping[str, Tensor]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The `task.*` settings that the weights imply."""
    base: str | None = None
    """The hub name or folder of the pretrained model that the weights belong to."""


@dataclass(frozen=True)
class Sum:
    """A loss term, summed over what `Task.counts` counts. With weight 0 it is logged and not trained on."""

    value: Tensor
    weight: float = 1.0


Losses = Tensor | Mapping[str, Tensor | Sum]
"""A vector with one loss per example; or named terms, each such a vector or a `Sum`."""


@dataclass(frozen=True)
class Group:
    """Parameters with a learning rate or weight decay of their own. Biases and norms never decay."""

    parameters: Iterable[nn.Parameter]
    lr: float | None = None
    weight_decay: float | None = None


@dataclass(frozen=True)
class Evaluation:
    """Metrics beyond the losses, and files (`mel-0.png`, `rows.jsonl`) for RUN/media or `evaluate --out`."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    media: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    """The prediction for one row: JSON values, and files by suffix (`.wav`)."""

    values: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """A small job that shows a task at work: what `graftwork demo` trains."""

    data: Path
    base: str | None = None
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    rows: Sequence[Mapping[str, Any]] = ()
    """Inputs to predict."""
