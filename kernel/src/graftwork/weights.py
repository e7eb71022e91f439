"""A model's tensors by name: tied ones once, and loading into a model that has grown."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from graftwork.errors import UserError


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a checkpoint."""
    return {
        f"{prefix}.{name}" if prefix else name: buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def owners(model: nn.Module, parameter: nn.Parameter) -> list[tuple[nn.Module, str]]:
    """Every module that holds `parameter`, with the attribute's name; several if it is tied."""
    return [
        (module, name)
        for module in model.modules()
        for name, held in module.named_parameters(recurse=False)
        if held is parameter
    ]


@torch.no_grad()
def load_grown(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Copy `weights` into `model`; return each parameter's first row that they did not fill."""
    targets = dict(model.named_parameters(remove_duplicate=False)) | persistent_buffers(model)
    if unknown := sorted(set(weights) - set(targets)):
        raise UserError(f"--base: its weight {unknown[0]} has no place in this model. Use a base of the same shape.")
    filled: dict[int, Tensor] = {}
    for name, given in weights.items():
        target = targets[name]
        if given.shape != target.shape and (given.shape[1:] != target.shape[1:] or given.numel() > target.numel()):
            raise UserError(
                f"--base: its {name} has shape {list(given.shape)}, but this model needs {list(target.shape)}. "
                "Leave the settings that shape the model as the base has them."
            )
        if id(target) in filled and not torch.equal(filled[id(target)], given):
            # Merging an adapter parted two weights that `build` ties.
            owner, _, attribute = name.rpartition(".")
            target = nn.Parameter(target.clone(), target.requires_grad)
            setattr(model.get_submodule(owner), attribute, target)
        (target[: len(given)] if given.ndim else target).copy_(given)
        filled[id(target)] = given
    return {
        name: len(filled.get(id(parameter), ()))
        for name, parameter in model.named_parameters()
        if id(parameter) not in filled or filled[id(parameter)].shape != parameter.shape
    }
