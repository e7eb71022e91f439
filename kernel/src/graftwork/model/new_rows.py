"""Training only the last rows of a frozen matrix, such as the embeddings of new tokens beside an adapter."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graftwork.contracts.device import device_of
from graftwork.contracts.weights import holders


class NewRows(nn.Module):
    """The other rows stay in the frozen original, without gradient or optimizer state."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows.clone().detach())

    def forward(self, original: Tensor) -> Tensor:
        return torch.cat([original[: -len(self.rows)], self.rows])


def unfreeze(model: nn.Module, parameter: nn.Parameter, first_row: int) -> None:
    if first_row == 0:
        parameter.requires_grad_(True)
    elif not parameter.requires_grad and first_row < len(parameter):
        rows = NewRows(parameter[first_row:])
        for module, name in holders(model)[parameter]:
            is_plain = not parametrize.is_parametrized(module, name)
            parametrize.register_parametrization(module, name, rows)
            # Joining the rows would copy the whole matrix in each call, and compute a gradient for the frozen part.
            # Parametrizing gave this module a class of its own, so other layers are not affected.
            own: Any = type(module)
            if is_plain and name == "weight" and own.forward is nn.Linear.forward:
                own.forward, own.weight_parts = _multiply_separately, _parts_for_a_loss
            elif is_plain and own.forward is nn.Embedding.forward and not _depends_on_use(module):
                own.forward = _look_up_separately


@torch.no_grad()
def fold(model: nn.Module) -> None:
    for module in list(model.modules()):
        held: Any = getattr(module, "parametrizations", {})
        for name, chain in list(held.items()):
            if isinstance(chain[0], NewRows):
                chain.original[-len(chain[0].rows) :] = chain[0].rows
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)


def _depends_on_use(table: nn.Module) -> bool:
    return bool(table.max_norm or table.scale_grad_by_freq)


def _old_and_new(layer: Any) -> tuple[Tensor, Tensor]:
    chain = layer.parametrizations.weight
    return chain.original[: -len(chain[0].rows)], chain[0].rows


def _parts_for_a_loss(layer: Any) -> tuple[Tensor, Tensor]:
    """The loss allocates the new rows' gradient while all activations are still in memory, so make room for it."""
    old, new = _old_and_new(layer)
    device_of(new).make_room(new)
    return old, new


def _multiply_separately(layer: nn.Linear, input: Tensor) -> Tensor:
    product = getattr(layer, "product", F.linear)  # the device's
    result = torch.cat([product(input, rows) for rows in _old_and_new(layer)], -1)
    return result if layer.bias is None else result.add_(layer.bias)


def _look_up_separately(layer: nn.Embedding, input: Tensor) -> Tensor:
    old, new = _old_and_new(layer)
    padding = None if layer.padding_idx is None or layer.padding_idx < len(old) else layer.padding_idx - len(old)
    from_new = F.embedding((input - len(old)).clamp(min=0), new, padding)
    if from_new.requires_grad and not torch.compiler.is_compiling():  # its gradient is as large as all new rows
        from_new.register_hook(lambda _: device_of(new).make_room(new))
    return torch.where((input < len(old))[..., None], F.embedding(input.clamp(max=len(old) - 1), old), from_new)
