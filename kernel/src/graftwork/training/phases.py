"""The parameters that one optimizer updates, and their groups. A task without phases has one, with no name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graftwork.contracts.optimizer import Optimizer
from graftwork.contracts.task import Task
from graftwork.contracts.values import Group
from graftwork.errors import UserError


class Phase:
    optimizer: torch.optim.Optimizer

    def __init__(self, name: str | None, group: Group, plugin: Optimizer) -> None:
        self.name, self.plugin = name, plugin
        self.all_parameters = set(group.parameters)
        """Including the frozen ones."""
        self.lr = plugin.settings.lr if group.lr is None else group.lr
        self.weight_decay = plugin.settings.weight_decay if group.weight_decay is None else group.weight_decay
        self.parameters: dict[str, nn.Parameter] = {}
        """The parameters that have been trainable at some point."""

    def include(self, trainable: Mapping[str, nn.Parameter], task: Task, model: nn.Module) -> None:
        """Make the optimizer cover this phase's `trainable` parameters. If it is rebuilt, it keeps its state."""
        self.parameters = {name: weight for name, weight in trainable.items() if weight in self.all_parameters}
        if not self.parameters:
            whose = "The model" if self.name is None else f'The phase "{self.name}"'
            raise UserError(f"{whose} has no trainable parameter. Check adapter.targets, or the task's `build`.")
        old = getattr(self, "optimizer", None)
        if old and {p for group in old.param_groups for p in group["params"]} >= set(self.parameters.values()):
            return
        self.optimizer = self.plugin.build(self._groups(task, model), model)
        groups = self.optimizer.param_groups
        self.logged_group = next((index for index, group in enumerate(groups) if group["lr"] == self.lr), 0)
        if old:
            self.optimizer.state.update(old.state)
            earlier = {parameter: group for group in old.param_groups for parameter in group["params"]}
            for group in groups:  # such as a scheduler's learning rate
                values: dict[str, Any] = next(
                    (earlier[parameter] for parameter in group["params"] if parameter in earlier), {}
                )
                group.update({key: value for key, value in values.items() if key not in ("params", "param_names")})

    def _groups(self, task: Task, model: nn.Module) -> list[dict[str, Any]]:
        """Grouped by learning rate and weight decay."""
        own = {parameter: group for group in task.parameter_groups(model) for parameter in group.parameters}
        without_decay = {
            parameter
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if _is_norm(module) or "bias" in name.split("_")
        }
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.parameters.values():
            group = own.get(parameter)
            lr = self.lr if group is None or group.lr is None else group.lr
            decay = self.weight_decay if group is None or group.weight_decay is None else group.weight_decay
            groups.setdefault((lr, 0.0 if parameter in without_decay else decay), []).append(parameter)
        return [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]


def require_one_phase_each(phases: list[Phase], trainable: Mapping[str, nn.Parameter], task: Task) -> None:
    for name, parameter in trainable.items():
        owners = [f'"{phase.name}"' for phase in phases if parameter in phase.all_parameters]
        where = f"{type(task).__name__}.phases: the weight {name} is in"
        if not owners:
            raise UserError(f"{where} no phase, so it would never train. Add it to one, or freeze it.")
        if len(owners) > 1:
            raise UserError(f"{where} {' and '.join(owners)}, so one's loss would train the other's. Keep it in one.")


def _is_norm(module: nn.Module) -> bool:
    # By class name, because libraries define their own normalization layers, such as LlamaRMSNorm.
    return any(cls.__name__.rstrip("123d").endswith("Norm") for cls in type(module).__mro__)
