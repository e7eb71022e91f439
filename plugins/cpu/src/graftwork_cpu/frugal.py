"""A linear layer's product that keeps no converted copy of the weight for backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import LazyWeight


def product_dtype(input: Tensor) -> torch.dtype:
    kind = input.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else input.dtype


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, multiply: Any = F.linear) -> Tensor:
    """As `F.linear`, through `multiply`. The weight is converted, or decoded, once more in backward."""
    dtype = product_dtype(input)
    rows = input.reshape(-1, input.shape[-1]).to(dtype)
    result: Tensor = _Linear.apply(rows, weight, None if bias is None else bias.to(dtype), multiply)
    return result.view(*input.shape[:-1], len(weight))


def _values(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.whole(dtype) if isinstance(weight, LazyWeight) else weight.to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, multiply: Any) -> Tensor:
        ctx.weight, ctx.multiply = weight, multiply
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        with torch.autocast(rows.device.type, enabled=False):
            result: Tensor = multiply(rows, _values(weight, rows.dtype), bias)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (rows,), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        multiply = F.linear if torch.is_grad_enabled() else ctx.multiply  # a gradient penalty derives this again
        with torch.autocast(grad.device.type, enabled=False):
            by_rows = multiply(grad, _values(ctx.weight, grad.dtype).T) if needs[0] else None
            by_weight = multiply(grad.T, rows.T) if needs[1] else None
        return by_rows, by_weight, grad if needs[2] else None, None  # autograd sums the bias's over the rows
