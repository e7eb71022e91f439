"""The model, in its one order: build, load the base, adapt, free what is fresh, load the checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graftwork.adapter import Adapter
from graftwork.data.batches import derive_seed
from graftwork.device import Device
from graftwork.errors import UserError
from graftwork.task import Task
from graftwork.weights import owners, persistent_buffers

BASE_WEIGHTS = "base"
"""The asset that holds the weights of a base that was a run or a file."""


class FreshRows(nn.Module):
    """Trains a matrix's last rows alone: the others stay in the frozen original, without optimizer state."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows.detach().clone())

    def forward(self, original: Tensor) -> Tensor:
        return torch.cat([original[: -len(self.rows)], self.rows])


@dataclass
class Assembly:
    model: nn.Module
    saved: list[str]
    """The parameters that a checkpoint holds."""

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors of model.safetensors, tied ones once."""
        parameters = dict(self.model.named_parameters())
        return {name: parameters[name] for name in self.saved} | persistent_buffers(self.model)

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], place: object) -> None:
        live = self.tensors()
        for name in sorted(live.keys() | stored.keys()):
            if name not in live or name not in stored or live[name].shape != stored[name].shape:
                raise UserError(
                    f"{place}: the weight {name} does not fit the model that is built now. "
                    "Install the plugin versions that the run's run.json lists."
                )
            live[name].copy_(stored[name])


def assemble(task: Task, adapter: Adapter | None, device: Device, seed: int) -> Assembly:
    device.seed(derive_seed(seed, "build"))
    model = task.build()
    fresh = dict(task.fresh(model))
    if inherited := BASE_WEIGHTS in task.assets:
        fresh = dict(task.load_base(model, task.assets.load_tensors(BASE_WEIGHTS)))
    if adapter is not None:
        first_rows = {model.get_parameter(name): row for name, row in fresh.items()}
        targets = task.adapter_targets(model)
        model.requires_grad_(False)
        adapter.attach(model, targets)
        for parameter, row in first_rows.items():
            _free(model, parameter, row)
    # Without a base, nothing but the checkpoint could give the frozen weights back.
    has_base = inherited or task.base is not None
    saved = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or not has_base or (adapter is None and name in fresh)
    ]
    return Assembly(model, saved)


def _free(model: nn.Module, parameter: nn.Parameter, first_row: int) -> None:
    if first_row == 0:
        parameter.requires_grad_(True)
    elif not parameter.requires_grad and first_row < len(parameter):
        rows = FreshRows(parameter[first_row:])
        for module, name in owners(model, parameter):
            parametrize.register_parametrization(module, name, rows)


@torch.no_grad()
def make_plain(model: nn.Module, adapter: Adapter | None) -> nn.Module:
    """Fold fresh rows and the adapter into `model`, which then has the layers that `build` gave it."""
    for module in list(model.modules()):
        held: Any = getattr(module, "parametrizations", {})
        for name, chain in list(held.items()):
            if isinstance(chain[0], FreshRows):
                chain.original[-len(chain[0].rows) :] = chain[0].rows
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    if adapter is not None:
        adapter.merge(model)
    return model
