"""The optimizer's parameter groups."""

from __future__ import annotations

from typing import Any

from torch import nn

from graftwork.contracts.optimizer import OptimizerSettings
from graftwork.contracts.task import Task
from graftwork.errors import UserError


def parameter_groups(task: Task, model: nn.Module, settings: OptimizerSettings) -> list[dict[str, Any]]:
    """Trainable parameters by rate and decay."""
    own = {parameter: group for group in task.parameter_groups(model) for parameter in group.parameters}
    spared = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if _is_norm(module) or "bias" in name.split("_")
    }
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            group = own.get(parameter)
            lr = settings.lr if group is None or group.lr is None else group.lr
            decay = settings.weight_decay if group is None or group.weight_decay is None else group.weight_decay
            groups.setdefault((lr, 0.0 if parameter in spared else decay), []).append(parameter)
    if not groups:
        raise UserError("The model has no trainable parameter. Check adapter.targets, or the task's `build`.")
    return [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]


def _is_norm(module: nn.Module) -> bool:
    # By type, not by the attribute's name. Libraries define their own, such as LlamaRMSNorm.
    return any(cls.__name__.rstrip("123d").endswith("Norm") for cls in type(module).__mro__)
