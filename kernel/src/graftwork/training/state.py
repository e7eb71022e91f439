"""Saving and restoring everything that a resumed run needs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from graftwork.contracts.optimizer import Schedule
from graftwork.contracts.stateful import Stateful
from graftwork.errors import UserError
from graftwork.run import checkpoints
from graftwork.run.tensor_file import in_file_order
from graftwork.training.learner import Learner

# Keys of a parameter group that are not saved, because they refer to live parameters or depend on the device.
_REBUILT = ("params", "param_names", "fused", "foreach", "capturable")


@dataclass
class State:
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_value: float | None = None
    best_loss: float | None = None
    best_at_pause: float | None = None
    """This step's metric, if `train.minutes` has paused the run and it beats the best."""
    evaluated_at_pause: bool = False
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)
    """The sums of the steps since the last line of metrics.jsonl."""
    figures: dict[str, float] = field(default_factory=dict)
    """Metrics that callbacks have logged for the next line. Stored checkpoints use this name as a key."""
    metrics_bytes: int = 0
    shared_epoch: int = -1
    """The epoch for which `before_epoch` has run."""


def save(run: Path, state: State, learner: Learner, schedule: Schedule) -> Path | None:
    """Every process calls this. The first one writes, and none holds more than one whole tensor."""
    strategy = learner.strategy
    learner.before_saving()
    tensors = {"model": learner.assembly.tensors(), "optimizer": {}}
    stored = dataclasses.asdict(state) | {
        "scaler": learner.scaler.state_dict() if learner.scaler else None,
        "saved_too": [name for name in learner.assembly.saved if name not in learner.saved_at_first],
        "thawed": [name for name in learner.parameters if name not in learner.trainable_at_first],
        "frozen": [name for name, parameter in learner.parameters.items() if not parameter.requires_grad],
    }
    for phase in learner.phases:
        prefix = "" if phase.name is None else f"{phase.name}/"
        groups = [{k: v for k, v in group.items() if k not in _REBUILT} for group in phase.optimizer.param_groups]
        held = {"state": strategy.optimizer_state(phase.optimizer, phase.parameters), "groups": groups}
        stored[f"{prefix}optimizer"] = {key: _split(held[key], prefix + key, tensors["optimizer"]) for key in held}
    own = {name: holder.checkpoint_state() for name, holder in _stateful(learner, schedule).items()}
    stored["own"] = {name: _split(held, name, tensors["optimizer"]) for name, held in own.items() if held is not None}
    if learner.average:
        tensors["average"] = learner.average.tensors
    if learner.dataset.shared:
        tensors["shared"] = dict(learner.dataset.shared)

    def whole(name: str, tensor: Tensor) -> Tensor:
        values = strategy.whole(tensor).cpu()
        if tensor is learner.parameters.get(name) and not values.isfinite().all():
            raise UserError(
                f"Step {state.step}: the weight {name} is no longer finite, and is not saved. "
                "Train again with a lower optimizer.lr."
            )
        return values

    if learner.world.rank == 0:
        return checkpoints.write(run, stored, tensors, whole)
    for content in tensors.values():
        for name in in_file_order(content):
            whole(name, content[name])
    return None


def restore(checkpoint: checkpoints.Checkpoint, learner: Learner, schedule: Schedule) -> State:
    """The weights are loaded already, before they were placed."""
    stored, files, strategy = checkpoint.state, checkpoint.files, learner.strategy
    on_disk = files["optimizer"]
    for phase in learner.phases:
        held = stored["optimizer" if phase.name is None else f"{phase.name}/optimizer"]
        strategy.load_optimizer_state(phase.optimizer, phase.parameters, _OnDisk(held["state"], on_disk))
        for group, values in zip(phase.optimizer.param_groups, _join(held["groups"], on_disk), strict=True):
            group.update(values)
    for name in stored["frozen"]:
        learner.parameters[name].requires_grad_(False)
    for name, held in stored["own"].items():
        _stateful(learner, schedule)[name].restore_state(_join(held, on_disk))
    if learner.scaler and stored["scaler"]:
        learner.scaler.load_state_dict(stored["scaler"])
    if learner.average:
        learner.average.tensors = {n: strategy.part(p, files["average"][n]) for n, p in learner.parameters.items()}
    learner.dataset.shared = dict(files.get("shared", {}))
    files.clear()  # open files would keep their disk space after the checkpoint is pruned
    kept = (f.name for f in dataclasses.fields(State) if f.name in stored and not f.name.endswith("_at_pause"))
    return State(**{name: stored[name] for name in kept})


class _OnDisk(Mapping[str, Any]):
    """An optimizer's state, read one parameter at a time, so that a process with a shard never loads all of it."""

    def __init__(self, state: Any, tensors: Mapping[str, Tensor]) -> None:
        self._entries, self._tensors = dict(state["dict"]), tensors

    def __getitem__(self, name: str) -> Any:
        return _join(self._entries[name], self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _stateful(learner: Learner, schedule: Schedule) -> dict[str, Stateful]:
    optimizers = {f"optimizer-{index}": phase.plugin for index, phase in enumerate(learner.phases)}
    return {**optimizers, "schedule": schedule, "task": learner.task}


def _split(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors in a nested value into `tensors`, and return the rest as JSON that refers to them."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _split(held, f"{name}/{key}", tensors)] for key, held in value.items()]}
    if isinstance(value, list | tuple):
        entries = [_split(held, f"{name}/{index}", tensors) for index, held in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": entries}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if not isinstance(value, bool | int | float | str | None):
        raise UserError(f"The state {name} is a {type(value).__name__}; a checkpoint holds tensors and JSON only.")
    return value


def _join(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, held),) = value.items()
    if kind == "tensor":
        return tensors[held]
    if kind == "float":
        return float(held)
    if kind == "dict":
        return {key: _join(entry, tensors) for key, entry in held}
    entries = [_join(entry, tensors) for entry in held]
    return tuple(entries) if kind == "tuple" else entries
