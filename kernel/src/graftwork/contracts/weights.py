"""Listing, replacing and loading a model's tensors, with tied weights kept tied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from graftwork.contracts.storage import LazyWeight
from graftwork.errors import UserError

Holders = list[tuple[nn.Module, str]]
"""The modules that hold a parameter, each with the attribute's name; several if it is tied."""


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a checkpoint."""
    return {
        f"{prefix}.{name}" if prefix else name: buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and then restore each module's own mode, since a frozen norm may always be in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # a module's own `train` may do more than set the flag
        for module, mode in modes:
            module.training = mode


def holders(model: nn.Module) -> dict[Tensor, Holders]:
    found: dict[Tensor, Holders] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(parameter, []).append((module, name))
    return found


def replace_parameters(model: nn.Module, replacement: Callable[[Tensor, Holders], Tensor]) -> None:
    """Call `replacement(parameter, holders)` for each, and put its result under all of the parameter's names.

    Each old parameter is freed before the next is replaced, so memory never holds the whole model twice.
    """
    remaining = holders(model)
    while remaining:
        parameter = next(iter(remaining))
        places = remaining.pop(parameter)
        if (new := replacement(parameter, places)) is not parameter:
            for module, name in places:
                module._parameters[name] = new  # type: ignore[assignment]
            if not isinstance(parameter, LazyWeight):
                parameter.data = parameter.new_empty(0)  # an adapter may still refer to it


def place(model: nn.Module, device: torch.device) -> nn.Module:
    """Move the model to `device`, loading what is still on disk."""
    replace_parameters(model, lambda weight, _: weight.placed(device) if isinstance(weight, LazyWeight) else weight)
    return model.to(device)


@torch.no_grad()
def load_into(target: Tensor, weights: Mapping[str, Tensor], name: str) -> None:
    """Copy `weights[name]` into `target`. A lazy weight stays on disk, and is read from `weights` when needed."""
    if isinstance(target, LazyWeight):
        target.read_from(lambda: weights[name])
    else:
        target.copy_(weights[name])


@torch.no_grad()
def load_grown(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Copy `weights` into `model`; return each parameter's first row that they did not fill."""
    targets = dict(model.named_parameters(remove_duplicate=False)) | persistent_buffers(model)
    if unknown := sorted(set(weights) - set(targets)):
        raise UserError(
            f"--base: its weight {unknown[0]} has no place in this model. Use a base model of the same shape."
        )
    filled: dict[Tensor, tuple[str, torch.Size]] = {}
    for name, given in weights.items():
        target = targets[name]
        if given.shape != target.shape and (given.shape[1:] != target.shape[1:] or given.numel() > target.numel()):
            raise UserError(
                f"--base: its {name} has shape {list(given.shape)}, but this model needs {list(target.shape)}. "
                "Leave the settings that shape the model as the base model has them."
            )
        if target in filled and not torch.equal(weights[filled[target][0]], given):
            # Merging an adapter untied two weights that `build` ties.
            owner, _, attribute = name.rpartition(".")
            target = nn.Parameter(target.clone(), target.requires_grad)
            setattr(model.get_submodule(owner), attribute, target)
        load_into(target if given.shape == target.shape else target[: len(given)], weights, name)
        filled[target] = name, given.shape
    return {
        name: filled[parameter][1][0] if parameter in filled else 0
        for name, parameter in model.named_parameters()
        if parameter not in filled or filled[parameter][1] != parameter.shape
    }
