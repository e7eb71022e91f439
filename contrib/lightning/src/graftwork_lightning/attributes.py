"""State that is no weight: counters, lists of outputs, a metric's sums, which layers are frozen or in eval mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graftwork_lightning.values import copied, decode, digest, encode_plain

_LIGHTNINGS_OWN = ("_trainer", "_current_fx_name", "_metric_attributes")


class Attributes:
    """The plain attributes of a module, its layers and its dataset. A checkpoint holds those that training changed."""

    def __init__(self, module: nn.Module, dataset: Any) -> None:
        self._module, self._dataset = module, dataset
        self._torchs_own = set(vars(nn.Module()))
        self.initial = {name: copied(value) for name, value in self._now().items()}
        self._restored: set[str] = set()

    def changed(self) -> dict[str, Any]:
        return {
            name: copied(value)
            for name, value in self._now().items()
            if name in self._restored or name not in self.initial or _differ(value, self.initial[name])
        }

    def restore(self, changes: Mapping[str, Any], device: torch.device) -> None:
        """Make them the initial ones with these `changes`."""
        holders, now = self._holders(), self._now()
        self._restored.update(changes)
        for name, value in {**self.initial, **changes}.items():
            place, _, attribute = name.rpartition(".")
            if place in holders and (name not in now or _differ(value, now[name])):
                setattr(holders[place], attribute, decode(value, device))

    def _holders(self) -> dict[str, Any]:
        holders = dict(self._module.named_modules(prefix="self"))
        holders["hparams"] = getattr(self._module, "_hparams", {})
        name, dataset = "dataset", self._dataset
        while hasattr(dataset, "__dict__"):  # a Subset wraps another
            holders[name] = dataset
            name, dataset = f"{name}.dataset", vars(dataset).get("dataset")
        return holders

    def _now(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for place, holder in self._holders().items():
            if isinstance(holder, nn.Module):
                values = {name: value for name, value in vars(holder).items() if name not in self._torchs_own}
                values |= {name: holder._buffers.get(name) for name in holder._non_persistent_buffers_set}
            elif place == "hparams":
                values = hparams(self._module)
            else:  # the rest is the data itself
                values = {name: value for name, value in vars(holder).items() if isinstance(value, int | float | str)}
            found |= {f"{place}.{name}": value for name, value in values.items() if name not in _LIGHTNINGS_OWN}
        return encode_plain(found)


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, list) or isinstance(other, list):
        return digest(one) != digest(other)
    return bool(one != other)


def hparams(module: nn.Module) -> dict[str, Any]:
    """Reading `module.hparams` would create the attribute."""
    return dict(getattr(module, "_hparams", {}))


def modes(module: nn.Module) -> dict[str, bool]:
    """Which layers are in training mode."""
    return {name: layer.training for name, layer in module.named_modules()}


def set_modes(module: nn.Module, training: Mapping[str, bool]) -> None:
    for name, layer in module.named_modules():
        layer.training = training.get(name, layer.training)


def trainable(module: nn.Module) -> dict[str, bool]:
    return {name: weight.requires_grad for name, weight in module.named_parameters(remove_duplicate=False)}


def set_trainable(module: nn.Module, flags: Mapping[str, bool]) -> None:
    for name, weight in module.named_parameters():
        weight.requires_grad_(flags.get(name, weight.requires_grad))
