"""Regularization penalties on the weights, for `Task.penalty`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graftwork import UserError, suggest

_KINDS = ("l1", "l2", "l1_l2")


def penalty(module: nn.Module, kind: str, *, l1: float = 0.01, l2: float = 0.01) -> Tensor:
    """Return `l1` Σ|w|, `l2` Σw² or both (`l1_l2`) over the trainable parameters. Tied weights count once."""
    if kind not in _KINDS:
        raise UserError(f'There is no penalty "{kind}". {suggest(kind, _KINDS)}')
    parameters = list(module.parameters())
    total = torch.zeros((), device=parameters[0].device if parameters else None)
    for parameter in parameters:
        if parameter.requires_grad:
            weights = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
            if l1 and kind != "l2":
                total = total + l1 * weights.abs().sum()
            if l2 and kind != "l1":
                total = total + l2 * weights.square().sum()
    return total
