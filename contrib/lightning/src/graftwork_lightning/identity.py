"""Records the module and data that a run began with, so that it is not resumed with different ones."""

from __future__ import annotations

import ast
import inspect
import json
import logging
import textwrap
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

from graftwork import UserError, atomic
from graftwork_lightning.attributes import LIGHTNING_ATTRIBUTES, hparams
from graftwork_lightning.batches import Loading
from graftwork_lightning.fingerprints import fingerprint, outside_values
from graftwork_lightning.optimization import Optimization
from graftwork_lightning.privacy import hashed, is_secret
from graftwork_lightning.refusals import own_functions
from graftwork_lightning.values import digest

log = logging.getLogger("graftwork")

FILE = "lightning.json"
_VERSION = 2
_MAX_LISTED = 5
_KEEPS_ITS_WEIGHTS = (
    "The module gets the run's weights, which were trained before this change. "
    "To train from the start, name another `out`."
)
_PROBES = 16
_MAX_PROBES = 1024
_MAX_PROBED_BYTES = 2**24
_FRAMEWORK_ATTRIBUTES = {*vars(nn.Module()), *LIGHTNING_ATTRIBUTES, "_hparams", "_hparams_initial", "_device"}

Description = dict[str, dict[str, Any]]
"""Named facts, in five parts. A change in `fixed` or `optional` is an error. One in `noted`, `watched` or `weights`
only gives a message. A fact that appears or disappears counts as a change only in `fixed` and `noted`."""


def describe(module: Any, loaders: dict[str, Any], warn: bool = True) -> Description:
    fixed: dict[str, Any] = {f"hparams.{name}": _shown(value) for name, value in hparams(module).items()}
    for name, layer in module.named_modules(prefix="self"):
        if layer is not module:
            arguments = layer.extra_repr() if _has_stable_repr(layer) else ""
            fixed[f"the layer {name}"] = f"{type(layer).__name__}({arguments})"
    for name, weight in module.named_parameters(remove_duplicate=False):
        fixed[f"the weight {name}"] = f"{list(weight.shape)}, {weight.dtype}, requires_grad={weight.requires_grad}"
    optional: dict[str, Any] = {}
    noted = {f"self.{name}": _shown(value) for name, value in vars(module).items() if _is_option(name, value)}
    for name, function in reversed(list(own_functions(module))):
        if source := _source(function):
            (optional if name in ("training_step", "forward") else noted)[f"the code of {name}"] = source
    for name, loader in loaders.items():
        fixed[f"the number of batches in {name}"] = loader and len(loader)
        if loader is not None:
            fixed |= _loader_facts(name, loader)
            optional |= _content(name, loader, warn)
    weights = {name: hashed(weight) for name, weight in module.named_parameters(prefix="self")}
    watched = _dependencies(module, loaders)
    parts = {"fixed": fixed, "optional": optional, "noted": noted, "watched": watched, "weights": weights}
    return _without_secrets(parts)


def describe_optimization(optimization: Optimization, total_steps: int) -> Description:
    fixed = {}
    for position, optimizer in enumerate(optimization.optimizers):
        label = f"optimizer {position}" if position else "the optimizer"
        fixed[label] = type(optimizer).__name__
        for number, names in enumerate(optimization.names(optimizer)):
            group = optimizer.param_groups[number]
            values = {**group, "params": names, "lr": group.get("initial_lr", group.get("lr"))}
            fixed |= {f"{key} of {label}'s group {number}": _shown(value) for key, value in values.items()}
    optional = {}
    for number, config in enumerate(optimization.schedulers):
        fixed[f"scheduler {number}"] = f"{type(config.scheduler).__name__}, each {config.frequency} {config.interval}"
        for key, value in config.scheduler.state_dict().items():  # these may depend on the run's length
            optional[f"{key} of scheduler {number}, over {total_steps} steps"] = _shown(value)
    for name, cycle in optimization.one_cycles().items():
        optional[f"total_steps of {name}, over {total_steps} steps"] = _shown(cycle.total_steps)
    return _without_secrets({"fixed": fixed, "optional": optional})


def without_training(now: Description, began: Description, left: Description) -> Description:
    """Undo in `now` the changes that an earlier `fit` made, which turned `began` into `left`."""
    undone = {}
    for part, facts in now.items():
        edited = {name for name in {*facts, *left[part]} if facts.get(name) != left[part].get(name)}
        undone[part] = {name: value for name, value in began[part].items() if name not in edited}
        undone[part] |= {name: value for name, value in facts.items() if name in edited}
    return undone


def write(run: Path, description: Description) -> None:
    with atomic(run / FILE) as partial:
        partial.write_text(json.dumps({"version": _VERSION, **description}, indent=1), encoding="utf-8")


def read(run: Path) -> Description:
    """Read the stored description. A file of version 1 may hold secrets, so it is rewritten without them."""
    try:
        stored = json.loads((run / FILE).read_text(encoding="utf-8"))
        version = stored["version"]
        description = _without_secrets({part: stored[part] for part in ("fixed", "optional", "noted")})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError("the file is missing or damaged. Restore it from a copy.", place=str(run / FILE)) from None
    if version not in (1, _VERSION):
        raise UserError("another release wrote this. Install the versions that run.json lists.", place=str(run / FILE))
    description |= {part: stored.get(part, {}) for part in ("watched", "weights")}
    if version == 1:
        try:
            write(run, description)
        except UserError:  # a read-only run can still give its weights
            log.warning("%s may hold the module's secrets, and cannot be rewritten. Do not share it.", run / FILE)
    return description


def require_same(run: Path, before: Description, now: Description) -> None:
    if changes := _changes(before, now, "fixed", "optional"):
        raise UserError(
            f"this run began with another module or other data: {_first_few(changes, '; ')}. "
            "To continue it, give them as they were. To start a new run, name another `out`.",
            place=str(run),
        )
    if changes := _changes(before, now, "noted", "watched"):
        log.warning("%s began differently: %s. %s", run, _first_few(changes, "; "), _KEEPS_ITS_WEIGHTS)


def report_other_weights(run: Path, before: Description, now: Description, module: nn.Module, notes: list[str]) -> None:
    """Warn if other pretrained weights were loaded. Random weights that differ for lack of a seed only get a note."""
    weights = dict(module.named_parameters(prefix="self"))
    changed = [name for name, value in now["weights"].items() if before["weights"].get(name, value) != value]
    # torch counts the writes to a tensor. A layer's own initialisation makes one, and loading weights makes another.
    loaded = [name for name in changed if weights[name]._version != 1 or not weights[name].requires_grad]
    if loaded:
        log.warning(
            "%s began with other pretrained or initial weights in %s. %s",
            run,
            _first_few(loaded, ", "),
            _KEEPS_ITS_WEIGHTS,
        )
    elif changed:
        notes.append(f"The run's weights replace the newly initialised ones in {_first_few(changed, ', ')}.")


def _first_few(entries: list[str], separator: str) -> str:
    more = f" and {len(entries) - _MAX_LISTED:,} more" if len(entries) > _MAX_LISTED else ""
    return separator.join(entries[:_MAX_LISTED]) + more


def _changes(before: Description, now: Description, *parts: str) -> list[str]:
    changes = []
    for part in parts:
        for name in before[part] | now[part]:
            old, new = before[part].get(name, "absent"), now[part].get(name, "absent")
            if old == new or (part in ("optional", "watched") and "absent" in (old, new)):
                continue
            is_hash = "#" in (str(old)[:1], str(new)[:1])
            changes.append(f"{name} has changed" if is_hash else f"{name} was {old} and is {new}")
    return changes


def _without_secrets(description: Description) -> Description:
    """Hash the module's attributes and all text. Numbers in hyperparameters, optimizers and loaders stay readable."""

    def stored(name: str, value: Any) -> Any:
        if not isinstance(value, str) or value.startswith("#"):
            return value
        is_text = ("'" in value or '"' in value) and not name.startswith("the layer ")
        is_private = name.startswith("self.") or (name.startswith("hparams.") and is_secret(name))
        return hashed(value) if is_text or is_private else value

    return {part: {name: stored(name, value) for name, value in facts.items()} for part, facts in description.items()}


def _shown(value: Any) -> str:
    """A scalar's `repr`. For anything else, `#` and a hash."""
    return repr(value) if isinstance(value, int | float | str | None) else hashed(value)


def _has_stable_repr(layer: Any) -> bool:
    """Trust only torch's own `extra_repr`. Another may contain a memory address, which differs in each process."""
    return type(layer).extra_repr.__module__.startswith("torch.nn.") and " at 0x" not in layer.extra_repr()


def _is_option(name: str, value: Any) -> bool:
    return not name.startswith("_") and name != "training" and isinstance(value, int | float | str)


def _source(function: Any) -> str | None:
    """A hash of the function's source, ignoring comments and layout. `None` if it was typed at a prompt."""
    try:
        return hashed(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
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
    """Hashes of evenly spaced examples, after collating. A `TensorDataset` is hashed in full."""
    dataset: Any = loader.dataset
    size, loading = len(dataset) if hasattr(dataset, "__len__") else 0, Loading(loader)

    def probe(count: int) -> list[Any]:
        places = sorted({(size - 1) * number // (count - 1) for number in range(count)}) if size else []
        return [loading[(("probe", place), [place] if loading.is_batched else place)] for place in places]

    try:
        few = probe(_PROBES)
        tensors = dataset.tensors if isinstance(dataset, TensorDataset) else None
        facts = {f"the data of {name}": hashed([digest(few), tensors])}
        is_repeatable = digest(few) == digest(probe(_PROBES))
        bytes_each = sum(getattr(leaf, "nbytes", 8) for leaf in tree_leaves(few)) // max(len(few), 1)
        count = min(_MAX_PROBES, _MAX_PROBED_BYTES // max(bytes_each, 1))
        if is_repeatable and min(count, size) > _PROBES and tensors is None:
            facts[f"an example or a label of {name}"] = more = hashed(probe(count))
            is_repeatable = not warn or more == hashed(probe(count))
    except Exception:  # a sampler may have keys of its own, and a collate_fn may need whole batches
        return {}
    if not is_repeatable and warn:
        log.warning(
            "%s gives other examples each time under the same seed, so a stopped run will not continue exactly. "
            "Draw from the global generators (torch, random, numpy.random), not from one that the dataset keeps.",
            name,
        )
    return facts if is_repeatable else {}


def _dependencies(module: Any, loaders: dict[str, Any]) -> dict[str, str]:
    """Fingerprints of everything else that affects training. These may change harmlessly, as when data is moved."""
    own = {name: value for name, value in vars(module).items() if name not in _FRAMEWORK_ATTRIBUTES}
    own |= module._modules | module._buffers
    values = {f"self.{name}": value for name, value in own.items() if not _is_option(name, value)}
    values |= {f"hparams.{name}": value for name, value in hparams(module).items()}
    for name, function in own_functions(module):
        if name != "__init__":
            values |= {f"{used}, which {name} uses,": value for used, value in outside_values(function).items()}
            if not _source(function):
                values.setdefault(f"the code of {name}", function.__code__)
    values |= {f"the content of {name}.dataset": loader.dataset for name, loader in loaders.items() if loader}
    return {name: fingerprint(value, module) for name, value in values.items()}
