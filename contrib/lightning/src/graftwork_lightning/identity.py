"""What a run began with, so that a call with another module or loader does not continue it."""

from __future__ import annotations

import ast
import inspect
import json
import logging
import textwrap
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, TensorDataset

from graftwork import UserError, atomic
from graftwork_lightning.attributes import hparams
from graftwork_lightning.batches import Loading
from graftwork_lightning.optimization import Optimization
from graftwork_lightning.refusals import own_functions
from graftwork_lightning.values import digest

log = logging.getLogger("graftwork")

FILE = "lightning.json"
_VERSION = 1
_PROBES = 16

Description = dict[str, dict[str, Any]]
"""Facts by name, under `fixed` (a change is refused), `optional` (if both have it) and `noted` (a warning)."""


def describe(module: Any, loaders: dict[str, Any], warn: bool = True) -> Description:
    fixed: dict[str, Any] = {f"hparams.{name}": _shown(value) for name, value in hparams(module).items()}
    for name, layer in module.named_modules(prefix="self"):
        if layer is not module:
            fixed[f"the layer {name}"] = f"{type(layer).__name__}({layer.extra_repr() if _is_torchs(layer) else ''})"
    for name, weight in module.named_parameters(remove_duplicate=False):
        fixed[f"the weight {name}"] = f"{list(weight.shape)}, {weight.dtype}, requires_grad={weight.requires_grad}"
    optional: dict[str, Any] = {}
    noted = {name: _shown(value) for name, value in vars(module).items() if _is_option(name, value)}
    noted = {f"self.{name}": value for name, value in noted.items()}
    for name, function in reversed(list(own_functions(module))):
        if source := _source(function):
            (optional if name in ("training_step", "forward") else noted)[f"the code of {name}"] = source
    for name, loader in loaders.items():
        fixed[f"the number of batches in {name}"] = loader and len(loader)
        if loader is not None:
            fixed |= _loader_facts(name, loader)
            optional |= _content(name, loader, warn)
    return {"fixed": fixed, "optional": optional, "noted": noted}


def describe_optimization(optimization: Optimization, total_steps: int) -> Description:
    fixed = {"the optimizer": type(optimization.optimizer).__name__}
    for number, (group, names) in enumerate(
        zip(optimization.optimizer.param_groups, optimization.names(), strict=True)
    ):
        values = {**group, "params": names, "lr": group.get("initial_lr", group.get("lr"))}
        fixed |= {f"{key} of the optimizer's group {number}": _shown(value) for key, value in values.items()}
    optional = {}
    for number, config in enumerate(optimization.schedulers):
        fixed[f"scheduler {number}"] = f"{type(config.scheduler).__name__}, each {config.frequency} {config.interval}"
        for key, value in config.scheduler.state_dict().items():  # these may follow from the run's length
            optional[f"{key} of scheduler {number}, over {total_steps} steps"] = _shown(value)
    return {"fixed": fixed, "optional": optional}


def without_training(now: Description, began: Description, left: Description) -> Description:
    """`now`, less the changes that training made between `began` and `left`."""
    undone = {}
    for part, facts in now.items():
        edited = {name for name in {*facts, *left[part]} if facts.get(name) != left[part].get(name)}
        undone[part] = {name: value for name, value in began[part].items() if name not in edited}
        undone[part] |= {name: value for name, value in facts.items() if name in edited}
    return undone


def write(run: Path, description: Description) -> None:
    with atomic(run / FILE) as partial:
        partial.write_text(json.dumps({"version": _VERSION, **description}, indent=1), encoding="utf-8")


def require_same(run: Path, now: Description) -> None:
    try:
        before = json.loads((run / FILE).read_text(encoding="utf-8"))
        version, fixed, optional, noted = (before[key] for key in ("version", "fixed", "optional", "noted"))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError("the file is missing or damaged. Restore it from a copy.", place=str(run / FILE)) from None
    if version != _VERSION:
        raise UserError("another release wrote this. Install the versions that run.json lists.", place=str(run / FILE))
    shared = {name: value for name, value in optional.items() if name in now["optional"]}
    changes = _changes(fixed, now["fixed"]) + _changes(shared, {name: now["optional"][name] for name in shared})
    if changes:
        raise UserError(
            f"this run began with another module or other data: {'; '.join(changes[:5])}. "
            "To continue it, give them as they were. To start anew, name another `out`.",
            place=str(run),
        )
    if changes := _changes(noted, now["noted"]):
        log.warning("The run goes on, but may not end as it would have: %s.", "; ".join(changes))


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = []
    for name in {**before, **now}:
        old, new = before.get(name, "absent"), now.get(name, "absent")
        if old != new and "#" in (str(old)[:1], str(new)[:1]):
            changes.append(f"{name} has changed")
        elif old != new:
            changes.append(f"{name} was {old} and is {new}")
    return changes


def _shown(value: Any) -> str:
    """A short value itself, else `#` and a hash."""
    return repr(value) if isinstance(value, int | float | str | None) else f"#{digest(value)}"


def _is_torchs(layer: Any) -> bool:
    """Another's `extra_repr` may hold an address, which differs in each process."""
    return type(layer).extra_repr.__module__.startswith("torch.nn.") and " at 0x" not in layer.extra_repr()


def _is_option(name: str, value: Any) -> bool:
    return not name.startswith("_") and name != "training" and isinstance(value, int | float | str)


def _source(function: Any) -> str | None:
    """Without comments and layout. Code that was typed into a prompt has none."""
    try:
        return "#" + digest(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return None


def _loader_facts(name: str, loader: DataLoader[Any]) -> dict[str, Any]:
    dataset: Any = loader.dataset
    return {
        f"the size of {name}.dataset": len(dataset) if hasattr(dataset, "__len__") else None,
        f"{name}.batch_size": getattr(loader.batch_sampler, "batch_size", None),
        f"{name}.sampler": type(loader.sampler).__name__,
        f"{name}.batch_sampler": type(loader.batch_sampler).__name__,
        f"{name}.generator": "given" if loader.generator else None,
    }


def _content(name: str, loader: DataLoader[Any], warn: bool) -> dict[str, str]:
    """A few examples, spread over the dataset, as they are collated. Tensors in memory are read whole."""
    dataset: Any = loader.dataset
    size, loading = len(dataset) if hasattr(dataset, "__len__") else 0, Loading(loader)
    places = sorted({(size - 1) * number // (_PROBES - 1) for number in range(_PROBES)}) if size else []

    def probe() -> str:
        return digest([loading[(("probe", place), [place] if loading.is_batched else place)] for place in places])

    try:
        first, second = probe(), probe()
    except Exception:  # a sampler may have keys of its own, and a collate_fn may need whole batches
        return {}
    if first != second and warn:
        log.warning(
            "%s gives other examples each time under the same seed, so a stopped run will not continue exactly. "
            "Draw from the global generators (torch, random, numpy.random), not from one that the dataset keeps.",
            name,
        )
    if first != second:
        return {}
    whole = dataset.tensors if isinstance(dataset, TensorDataset) else None
    return {f"the data of {name}": "#" + digest([first, whole])}
