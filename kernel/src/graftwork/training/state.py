"""All that the future of a run depends on, to a checkpoint and back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from graftwork.contracts.lazy import LazyWeight
from graftwork.errors import UserError
from graftwork.run import checkpoints
from graftwork.run.tensor_file import in_file_order
from graftwork.training.learner import Learner

# What the schedule sets, what names the parameters, and what depends on the device.
_REBUILT = ("params", "param_names", "lr", "initial_lr", "fused", "foreach", "capturable")


@dataclass
class State:
    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_value: float | None = None
    best_loss: float | None = None
    best_at_pause: float | None = None
    """The figure of this very step, where the clock has paused the run and it beats the best."""
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)
    """The sums of the steps since the last line of metrics.jsonl."""
    metrics_bytes: int = 0
    shared_epoch: int = -1
    """The epoch for which `before_epoch` has run."""


def save(run: Path, state: State, learner: Learner) -> Path | None:
    """Every process calls this. The first one writes, and none holds more than one whole tensor."""
    strategy, optimizer = learner.strategy, learner.optimizer
    tensors = {"model": learner.assembly.tensors(), "optimizer": {}}
    groups = [{k: v for k, v in group.items() if k not in _REBUILT} for group in optimizer.param_groups]
    stored = dataclasses.asdict(state) | {
        "scaler": learner.scaler.state_dict() if learner.scaler else None,
        "optimizer": {
            "state": _split(strategy.optimizer_state(optimizer, learner.parameters), "state", tensors["optimizer"]),
            "groups": _split(groups, "groups", tensors["optimizer"]),
        },
    }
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


def restore(checkpoint: checkpoints.Checkpoint, learner: Learner) -> State:
    """The weights are loaded already, before they were placed."""
    stored, files, strategy, optimizer = checkpoint.state, checkpoint.files, learner.strategy, learner.optimizer
    on_disk = files["optimizer"]
    lazily = {name: LazyWeight(on_disk.like(name), functools.partial(on_disk.__getitem__, name)) for name in on_disk}
    strategy.load_optimizer_state(optimizer, learner.parameters, _join(stored["optimizer"]["state"], lazily))
    for group, values in zip(optimizer.param_groups, _join(stored["optimizer"]["groups"], on_disk), strict=True):
        group.update(values)
    if learner.scaler and stored["scaler"]:
        learner.scaler.load_state_dict(stored["scaler"])
    if learner.average:
        learner.average.tensors = {n: strategy.part(p, files["average"][n]) for n, p in learner.parameters.items()}
    learner.dataset.shared = dict(files.get("shared", {}))
    files.clear()  # open, they would keep their space on disk when they are pruned
    kept = (f.name for f in dataclasses.fields(State) if f.name in stored and f.name != "best_at_pause")
    return State(**{name: stored[name] for name in kept})


def _split(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of a nest into `tensors`; return the rest as JSON that refers to them."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _split(held, f"{name}/{key}", tensors)] for key, held in value.items()]}
    if isinstance(value, list | tuple):
        entries = [_split(held, f"{name}/{index}", tensors) for index, held in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": entries}
    if not isinstance(value, bool | int | float | str | None):
        raise UserError(
            f"The optimizer's {name} is a {type(value).__name__}; a checkpoint holds tensors and JSON only."
        )
    return value


def _join(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, held),) = value.items()
    if kind == "tensor":
        return tensors[held]
    if kind == "dict":
        return {key: _join(entry, tensors) for key, entry in held}
    entries = [_join(entry, tensors) for entry in held]
    return tuple(entries) if kind == "tuple" else entries
