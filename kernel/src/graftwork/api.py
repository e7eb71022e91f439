"""graftwork from Python. The command line is a thin layer over these.

Each does its imports inside `as_guest`, because some libraries set environment variables when they are imported.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.data.in_memory import Data, Given, as_data, as_training_data
from graftwork.host import as_guest
from graftwork.run.folder import RunFolder
from graftwork.settings.layers import ConfigFiles, Overrides, to_layer, user_layers
from graftwork.unpackaged import register

if TYPE_CHECKING:
    import torch

    from graftwork.contracts.task import Task
    from graftwork.events import Callback
    from graftwork.trained import Run
    from graftwork.training.request import Request

PathLike = str | os.PathLike[str]


@as_guest()
def train(
    task: str | type[Task],
    data: Given,
    *,
    val: Given | None = None,
    out: PathLike | None = None,
    base: PathLike | None = None,
    preset: str | None = None,
    config: ConfigFiles | None = None,
    settings: Overrides | None = None,
    skip_bad: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train, and return the run at its best checkpoint.

    `data` and `val` are paths, or lists of dicts, DataFrames, `datasets.Dataset`s or indexable torch Datasets.
    `data` may also be a list of paths, whose datasets are mixed according to `train.data_weights`.
    `settings` is `{"adapter": "lora", "train.epochs": 3}`, the same nested or as Hydra's config, or
    `["train.epochs=3"]`. What the user can fix raises `UserError`. SIGTERM and Ctrl-C save, then raise `Interrupted`.
    Each of `callbacks` is called with every `Event`.
    """
    request = _request(task, data, val, base, preset, config, settings, skip_bad)
    from graftwork.training import start

    return _trained(start.train(request, _path(out), callbacks))


@as_guest()
def resume(
    run: PathLike,
    *,
    data: Given | None = None,
    val: Given | None = None,
    base: PathLike | None = None,
    settings: Overrides | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Continue a run from its last intact checkpoint.

    `data`, `val` and `base` give the new paths of files that have moved. In-memory data must be passed again.
    """
    from graftwork.training import resume as resuming

    moved = None if data is None else as_training_data(data)
    return _trained(resuming.resume(Path(run), moved, _data(val, "val"), _path(base), to_layer(settings), callbacks))


@as_guest()
def check(
    task: str | type[Task],
    data: Given,
    *,
    val: Given | None = None,
    base: PathLike | None = None,
    preset: str | None = None,
    config: ConfigFiles | None = None,
    settings: Overrides | None = None,
    skip_bad: bool = False,
    data_only: bool = False,
) -> dict[str, Any]:
    """Read all data and take a real step, writing no run. Returns what `graftwork check --json` prints."""
    from graftwork.training.check import check

    return check(_request(task, data, val, base, preset, config, settings, skip_bad), data_only)


@as_guest()
def load(
    run: PathLike,
    *,
    checkpoint: str | int = "best",
    device: str | torch.device = "auto",
    precision: str = "auto",
    base: PathLike | None = None,
) -> Run:
    """Open a run at its `best` checkpoint, its `last`, or a step. Nothing in it is executed.

    Precision `auto` is fp32 on a CPU, and elsewhere the training precision. `base` locates a moved base model.
    """
    from graftwork.model.job import choose_device
    from graftwork.trained import Run

    return Run(Path(run), checkpoint, choose_device(device), precision, _path(base))


def _trained(run: Path) -> Run:
    from graftwork.model.job import make_device
    from graftwork.settings.compose import restore
    from graftwork.trained import Run

    return Run(run, "best", make_device(restore(RunFolder(run).manifest()["settings"])))


def _request(
    task: str | type[Task],
    data: Given,
    val: Given | None,
    base: PathLike | None,
    preset: str | None,
    config: ConfigFiles | None,
    settings: Overrides | None,
    skip_bad: bool,
) -> Request:
    from graftwork.training.request import Request

    name, layers = task if isinstance(task, str) else register(task), user_layers(config, settings)
    base = None if base is None else str(base)
    return Request(name, as_training_data(data), _data(val, "val"), base, preset, layers, skip_bad)


def _data(given: Given | None, name: str) -> Data | None:
    return None if given is None else as_data(given, name)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
