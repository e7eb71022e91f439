"""Checks that find what `fit` does not support before step 1."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from graftwork import UserError
from graftwork_lightning.fingerprints import names_in, nested_code
from graftwork_lightning.logger import Experiment, Logger, StandIn

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

NO_SHORT_EPOCH = "returning -1 cannot end an epoch early. Give a loader with fewer batches."

_HOOKS = {
    "configure_sharded_model": "Rename it to configure_model",
    # Lightning 1 had these.
    "training_epoch_end": "Use on_train_epoch_end",
    "validation_epoch_end": "Use on_validation_epoch_end",
    "training_step_end": "Use on_train_batch_end",
    "validation_step_end": "Use on_validation_batch_end",
    "on_epoch_start": "Use on_train_epoch_start",
    "on_epoch_end": "Use on_train_epoch_end",
}

_LOOPS = ("fit", "validate", "test", "predict")
_STAND_INS: dict[str, type[StandIn]] = {"logger": Logger, "logger.experiment": Experiment}


_ONE_BATCH = "the loader makes the batches. Set the DataLoader's batch_size, or task.accumulate_grad_batches"
_ONE_PROCESS = "the module trains in this one process. For several, write a graftwork task"
_SETTINGS = {
    "optimizer": "the module's configure_optimizers chooses the optimizer. Change it there",
    "schedule": "the module's configure_optimizers chooses the schedule. Change it there",
    "train.batch_size": _ONE_BATCH,
    "train.micro_batch_size": _ONE_BATCH,
    "train.processes": _ONE_PROCESS,
    "train.nodes": _ONE_PROCESS,
    "train.strategy": _ONE_PROCESS,
    "train.zero_stage": _ONE_PROCESS,
    "train.holdout": "validation has a loader of its own. Give val_loader",
    "train.max_examples": "the loader chooses the examples. Give it a torch.utils.data.Subset",
    "train.average": "the module is left with its last weights. Keep an average in on_train_batch_end",
    "train.keep_base": "the module is left with its last weights. Average them with the first ones yourself",
    "train.data_weights": "the loader chooses the examples. Give it a WeightedRandomSampler",
    "train.frozen": "that would permanently round the module's own weights. Leave it out",
    "train.compile": "the module's layers are left as they are. Call layer.compile() yourself",
    "train.recompute": "the module's layers are left as they are. Use torch.utils.checkpoint",
}


def package_of(module: Any) -> Any:
    """The package that `module` was written for. Lightning has two, whose classes cannot be mixed."""
    for name in PACKAGES:
        if name in sys.modules and isinstance(module, sys.modules[name].LightningModule):
            return sys.modules[name]
    kind = f"the class {module.__name__}" if isinstance(module, type) else f"of the type {type(module).__name__}"
    raise UserError(f"this is {kind}. Give an instance of a LightningModule, not compiled as a whole.", place="module")


def overrides(module: Any, hook: str) -> bool:
    own = getattr(module, hook, None)
    return callable(own) and getattr(own, "__func__", own) is not getattr(
        package_of(module).LightningModule, hook, None
    )


def own_functions(module: Any) -> Iterator[tuple[str, Any]]:
    """The name and function of each method and property that the user wrote, from subclass to base class."""
    for cls in type(module).__mro__:
        if not cls.__module__.startswith(("lightning.", "lightning_fabric.", "pytorch_lightning.", "torch.")):
            for name, member in vars(cls).items():
                function = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
                if inspect.isfunction(function):
                    yield name, function


def check_settings(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for group in ("optimizer", "schedule", "train"):
        for key, value in settings[group].items():
            name = group if key == "name" else f"{group}.{key}"
            if (cause := _SETTINGS.get(group) or _SETTINGS.get(name)) and value != defaults[group].get(key):
                raise UserError(f"{cause}.", place=name)


def check_module(module: Any, trainer: Any, settings: Mapping[str, Any]) -> None:
    """Raise one error that lists every unsupported thing in the module."""
    name, problems = type(module).__name__, []
    if not module.automatic_optimization and settings["train"]["clip_norm"]:
        problems.append(f"train.clip_norm: {name} uses manual optimization. Call self.clip_gradients in training_step.")
    if not module.automatic_optimization and settings["task"]["accumulate_grad_batches"] > 1:
        problems.append(f"task.accumulate_grad_batches: {name} uses manual optimization. Accumulate in training_step.")
    for hook in ("training_step", "configure_optimizers"):
        if not overrides(module, hook):
            problems.append(f"{name}.{hook}: it is missing. Write it.")
    for hook, fix in _HOOKS.items():
        if overrides(module, hook):
            problems.append(f"{name}.{hook}: graftwork does not call this hook. {fix}.")
    for hook in ("training_step", "validation_step"):
        for argument in ("dataloader_iter", "optimizer_idx", "hiddens"):
            if argument in inspect.signature(getattr(module, hook)).parameters:
                problems.append(f"{name}.{hook}: the argument {argument} is not supported. Take (batch, batch_idx).")
    if overrides(module, "on_train_batch_start") and _may_return_minus_one(module.on_train_batch_start):
        problems.append(f"{name}.on_train_batch_start: {NO_SHORT_EPOCH}")
    if settings["train"]["clip_norm"] and overrides(module, "configure_gradient_clipping"):
        problems.append(f"train.clip_norm: {name}.configure_gradient_clipping clips already. Keep one of them.")
    problems += dict.fromkeys(_unsupported_uses(module, trainer))
    if problems:
        raise UserError("\n".join(problems))


def check_weights(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise UserError("sparse gradients are not supported. Set sparse=False.", place=name)
    for name, weight in module.named_parameters():
        if isinstance(weight, nn.UninitializedParameter):
            raise UserError("this lazy layer has no shape yet. Call the module on one batch first.", place=name)


def check_datamodule(datamodule: Any, package: Any, has_loaders: bool) -> None:
    if has_loaders:
        raise UserError("it is given together with a loader. Give one or the other.", place="datamodule")
    if not isinstance(datamodule, package.LightningDataModule):
        fix = f"Give an instance of {package.__name__}.LightningDataModule."
        raise UserError(f"this is of the type {type(datamodule).__name__}. {fix}", place="datamodule")


def check_loader(name: str, loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        cause = f"this is a {type(loader).__name__}. Give one DataLoader"
    elif isinstance(loader.dataset, IterableDataset):
        cause = "an IterableDataset cannot be continued at a given batch. Give a Dataset with __len__ and __getitem__"
    elif type(loader).__iter__ is not DataLoader.__iter__:
        cause = f"{type(loader).__name__}.__iter__ would not be called. Give a plain DataLoader, with a collate_fn"
    elif not hasattr(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, "__len__"):
        cause = "its sampler has no length. Write its __len__"
    elif len(loader) == 0:
        cause = "it has no batch. Give it more data, or turn drop_last off"
    else:
        return
    raise UserError(f"{cause}.", place=name)


def _may_return_minus_one(hook: Any) -> bool:
    return any(
        after.opname.startswith("RETURN_") and -1 in (before.argval, after.argval)
        for before, after in itertools.pairwise(dis.get_instructions(hook))
    )


def _unsupported_uses(module: Any, trainer: Any) -> Iterator[str]:
    """Search the bytecode for unsupported uses of `self.trainer` and `self.logger`, which may only run after hours.

    A use through an alias (`logger = self.logger`) is not found here, and fails when it runs.
    """
    for function in _functions_used_by_fit(module):
        for owner, name, is_assigned in _attributes_of_self(function.__code__):
            place = function.__qualname__
            stand_in = _STAND_INS.get(owner.removeprefix("trainer."))
            if stand_in and name not in stand_in.offered():
                yield f"{place}: {stand_in.refusal(name)}"
            elif owner == "trainer" and name not in dir(trainer):
                yield f"{place}: the Trainer has no attribute {name}. Correct or remove it."
            elif owner == "trainer" and name in _LOOPS:
                yield f"{place}: self.trainer.{name} cannot run during training. Move it after the call of fit."
            elif (stand_in or owner == "trainer") and is_assigned and name != "should_stop":
                yield f"{place}: setting self.{owner}.{name} is not supported. Use fit's settings."


def _attributes_of_self(function: CodeType) -> Iterator[tuple[str, str, bool]]:
    """The owner and name of each attribute reached from `self`, and whether it is assigned.

    `self.trainer.x = 1` gives `("", "trainer", False)` and then `("trainer", "x", True)`.
    """
    for code in nested_code(function):
        chain: list[str] | None = None
        for instruction in dis.get_instructions(code):
            operation, argument = instruction.opname, instruction.argval
            if chain is not None and operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                yield ".".join(chain), argument, operation == "STORE_ATTR"
                chain.append(argument)
            elif operation != "EXTENDED_ARG":
                # From Python 3.13 on, one instruction may load two variables. The attribute is then of the second.
                loaded = argument[-1:] if isinstance(argument, tuple) else [argument]
                chain = [] if operation.startswith("LOAD_") and "self" in loaded else None


def _functions_used_by_fit(module: Any) -> Iterator[Any]:
    """The user's hooks that run during `fit`, and the methods that those mention, directly or indirectly."""
    functions = list(own_functions(module))
    base = package_of(module).LightningModule
    wanted = [name for name, _ in functions if hasattr(base, name) and not re.search("test|predict|__init__", name)]
    for name in wanted:  # the list grows as more names are found
        for function in (function for own, function in functions if own == name):
            yield function
            wanted += sorted(names_in(function.__code__).difference(wanted))
            if "super" not in function.__code__.co_names:
                break  # the base class's version never runs
