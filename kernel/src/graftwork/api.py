"""graftwork from Python. The command line is a thin layer over these."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from graftwork.compose import Overrides, to_layer, user_layers
from graftwork.engine import checking, parent
from graftwork.progress import show_messages
from graftwork.registry import register
from graftwork.run.folder import RunFolder
from graftwork.task import Task
from graftwork.trained import PathLike, Run


def train(
    task: str | type[Task],
    data: PathLike,
    *,
    val: PathLike | None = None,
    out: PathLike | None = None,
    base: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    skip_bad: bool = False,
) -> Run:
    """Train, and return the run at its best checkpoint.

    `settings` is `{"adapter": "lora", "train.epochs": 3}`, the same nested, or `["train.epochs=3"]`.
    What the user can mend raises `UserError`. SIGTERM and Ctrl-C save, then raise `Interrupted`.
    """
    return _trained(parent.train(_request(task, data, val, base, preset, config, settings, skip_bad), _path(out)))


def resume(
    run: PathLike, *, data: PathLike | None = None, val: PathLike | None = None, settings: Overrides | None = None
) -> Run:
    """Go on from the last whole checkpoint. `data` and `val` say where moved data is now."""
    show_messages()
    return _trained(parent.resume(Path(run), _path(data), _path(val), to_layer(settings)))


def check(
    task: str | type[Task],
    data: PathLike,
    *,
    val: PathLike | None = None,
    base: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Overrides | None = None,
    skip_bad: bool = False,
    data_only: bool = False,
) -> dict[str, Any]:
    """Read all data and take a real step, writing no run. Returns what `graftwork check --json` prints."""
    return checking.check(_request(task, data, val, base, preset, config, settings, skip_bad), data_only)


def load(run: PathLike, *, checkpoint: str | int = "best", device: str = "auto", precision: str = "fp32") -> Run:
    """Open a run at its `best` checkpoint, its `last`, or a step. Nothing in it is executed."""
    show_messages()
    return Run(run, checkpoint=checkpoint, device=device, precision=precision)


def _trained(run: Path) -> Run:
    return Run(run, device=RunFolder(run).manifest()["settings"]["device"]["name"])


def _request(
    task: str | type[Task],
    data: PathLike,
    val: PathLike | None,
    base: PathLike | None,
    preset: str | None,
    config: PathLike | None,
    settings: Overrides | None,
    skip_bad: bool,
) -> parent.Request:
    show_messages()
    name = task if isinstance(task, str) else register(task)
    layers = user_layers(config, settings)
    return parent.Request(name, Path(data), _path(val), None if base is None else str(base), preset, layers, skip_bad)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
