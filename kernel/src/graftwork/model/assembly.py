"""Assembling the model: build it, load the base model, adapt it, unfreeze new weights, and load the checkpoint.

All of that happens on the CPU, so the first weights are the same on every device and with every strategy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from graftwork.contracts.adapter import Adapter
from graftwork.contracts.device import Device
from graftwork.contracts.task import Task
from graftwork.contracts.weights import load_into, persistent_buffers
from graftwork.errors import UserError, suggest
from graftwork.model import new_rows
from graftwork.run.checkpoints import Checkpoint
from graftwork.run.tensor_file import TensorFile
from graftwork.seeds import derive_seed
from graftwork.settings.schema import TrainSettings

BASE_WEIGHTS = "base"
"""The asset that holds the weights of a base model that was a run or a file."""


@dataclass
class Assembly:
    model: nn.Module
    saved: list[str]
    """The parameters that a checkpoint holds."""
    adapter: Adapter | None
    originals: dict[str, Tensor] | None
    """The initial values of the trained tensors, under all their names. Kept only if just an adapter trains."""

    def unfreeze(self, values: Mapping[str, Tensor]) -> None:
        """Record that these weights train from now on. `values` are full tensors, even if the model is sharded."""
        self.saved += [name for name in values if name not in self.saved]
        if self.originals is not None and values:
            parameters = dict(self.model.named_parameters())
            copies = {parameters[name]: value.detach().clone() for name, value in values.items()}
            self.originals |= by_every_name(self.model, copies)

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors of model.safetensors, tied ones once."""
        parameters = dict(self.model.named_parameters())
        return {name: parameters[name] for name in self.saved} | persistent_buffers(self.model)

    def load(self, checkpoint: Checkpoint, averaged: bool = False) -> None:
        parameters = dict(self.model.named_parameters())
        self.unfreeze({name: parameters[name] for name in checkpoint.state["thawed"] if name in parameters})
        unsaved = parameters.keys() - self.saved
        self.saved += [name for name in checkpoint.state["saved_too"] if name in unsaved]
        live, stored = self.tensors(), checkpoint.files["model"]
        average: Mapping[str, Tensor] = checkpoint.files.get("average", {}) if averaged else {}
        for name in sorted({*live, *stored}):
            if name not in live or name not in stored or live[name].shape != stored.like(name).shape:
                raise UserError(
                    f"{checkpoint.path}: the weight {name} does not fit the model that is built now. "
                    "Install the plugin versions that the run's run.json lists."
                )
            load_into(live[name], average if name in average else stored, name)
        for name in checkpoint.state["thawed"]:
            live[name].requires_grad_(True)


def assemble(task: Task, adapter: Adapter | None, device: Device, settings: TrainSettings) -> Assembly:
    device.seed(derive_seed(settings.seed, "build"))
    model = task.build()
    first_new_rows = task.fresh(model)
    if inherited := BASE_WEIGHTS in task.assets:
        first_new_rows = inherit(task, model)
    unfrozen = _parameters_to_unfreeze(model, settings.unfreeze)
    originals = None
    if adapter is not None:
        first_rows = {model.get_parameter(name): row for name, row in first_new_rows.items()}
        first_rows |= dict.fromkeys(unfrozen, 0)
        targets = task.adapter_targets(model)
        model.requires_grad_(False)
        adapter.attach(model, targets)
        originals = None if first_rows else first_values(model)
        for parameter, row in first_rows.items():
            new_rows.unfreeze(model, parameter, row)
    for parameter in unfrozen:
        parameter.requires_grad_(True)
    # Without a base model, nothing but the checkpoint could give the frozen weights back.
    has_base = inherited or task.base is not None
    saved = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or not has_base or (adapter is None and name in first_new_rows)
    ]
    return Assembly(model, saved, adapter, originals)


def _parameters_to_unfreeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    modules = {
        name: module for name, module in model.named_modules() if name and any(True for _ in module.parameters())
    }
    parameters: list[nn.Parameter] = []
    for pattern in patterns:
        chosen = [name for name in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not chosen:
            hint = suggest(pattern, (name.rpartition(".")[2] for name in modules))
            raise UserError(f'"{pattern}" matches no module that has weights. {hint}', place="train.unfreeze")
        parameters += [parameter for name in chosen for parameter in modules[name].parameters()]
    return parameters


def inherit(task: Task, model: nn.Module) -> Mapping[str, int]:
    return task.load_base(model, TensorFile(task.assets.folder / f"{BASE_WEIGHTS}.safetensors"))


def first_values(model: nn.Module) -> dict[str, Tensor]:
    """Copy the trainable parameters and the buffers."""
    changing = [*(p for p in model.parameters() if p.requires_grad), *persistent_buffers(model).values()]
    return by_every_name(model, {tensor: tensor.detach().clone() for tensor in changing})


def by_every_name(model: nn.Module, values: Mapping[Any, Tensor]) -> dict[str, Tensor]:
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: values[tensor] for name, tensor in named if tensor in values}


@torch.no_grad()
def make_plain(model: nn.Module, adapter: Adapter | None) -> nn.Module:
    """Merge newly initialised rows and the adapter into `model`, which then has the layers that `build` gave it."""
    new_rows.fold(model)
    if adapter is not None:
        adapter.merge(model)
    return model
