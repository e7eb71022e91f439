"""All that the future of a run depends on, to a checkpoint and back."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graftwork.engine.step import Learner
from graftwork.errors import UserError
from graftwork.run import checkpoints
from graftwork.run.folder import read_state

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
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)
    """The sums of the steps since the last line of metrics.jsonl."""
    metrics_bytes: int = 0
    shared_epoch: int = -1
    """The epoch for which `before_epoch` has run."""


def save(run: Path, state: State, learner: Learner) -> Path | None:
    """Every process calls this; the first one writes."""
    strategy, average = learner.strategy, learner.average
    tensors = {"model": {name: strategy.full(tensor) for name, tensor in learner.assembly.tensors().items()}}
    tensors["optimizer"] = {}
    groups = [{k: v for k, v in group.items() if k not in _REBUILT} for group in strategy.optimizer.param_groups]
    optimizer = {
        "state": _split(strategy.optimizer_state(), "state", tensors["optimizer"]),
        "groups": _split(groups, "groups", tensors["optimizer"]),
    }
    if average:
        tensors["average"] = {name: strategy.full(tensor) for name, tensor in average.tensors.items()}
    if learner.dataset.shared:
        tensors["shared"] = dict(learner.dataset.shared)
    if learner.world.rank:
        return None
    for name in strategy.parameters:
        if not tensors["model"][name].isfinite().all():
            raise UserError(
                f"Step {state.step}: the weight {name} is no longer finite, and is not saved. "
                "Train again with a lower optimizer.lr."
            )
    scaler = strategy.scaler.state_dict() if strategy.scaler else None
    stored = dataclasses.asdict(state) | {"scaler": scaler, "optimizer": optimizer}
    return checkpoints.write(run, stored, {name: _separate(content) for name, content in tensors.items()})


def restore(checkpoint: Path, learner: Learner) -> State:
    """The weights are loaded already, before sharding."""
    stored, strategy = read_state(checkpoint), learner.strategy
    assert stored is not None
    tensors = checkpoints.read(checkpoint, "optimizer")
    strategy.load_optimizer_state(_join(stored["optimizer"]["state"], tensors))
    for group, values in zip(
        strategy.optimizer.param_groups, _join(stored["optimizer"]["groups"], tensors), strict=True
    ):
        group.update(values)
    if strategy.scaler and stored["scaler"]:
        strategy.scaler.load_state_dict(stored["scaler"])
    if learner.average:
        average = checkpoints.read(checkpoint, "average")
        learner.average.tensors = {n: strategy.like(p, average[n].clone()) for n, p in strategy.parameters.items()}
    learner.dataset.shared = {name: tensor.clone() for name, tensor in checkpoints.read(checkpoint, "shared").items()}
    return State(**{f.name: stored[f.name] for f in dataclasses.fields(State) if f.name in stored})


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, separate = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return separate


def _split(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of a nest into `tensors`; return the rest as JSON that refers to them."""
    if isinstance(value, Tensor):
        tensors[name] = value.detach()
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


def _join(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, held),) = value.items()
    if kind == "tensor":
        return torch.clone(tensors[held])  # off the mapped file, which pruning deletes
    if kind == "dict":
        return {key: _join(entry, tensors) for key, entry in held}
    entries = [_join(entry, tensors) for entry in held]
    return tuple(entries) if kind == "tuple" else entries
