"""Output heads whose size is not a multiple of 8, for which cuBLAS would use kernels that are several times slower."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEAST_OUTPUTS = 256
_LEAST_ROWS = 64
"""Fewer rows wait for memory and not for arithmetic, so copying the weight would cost more than it saves."""


def pad_products(model: nn.Module) -> None:
    """Only the product is padded. The weight keeps its shape, and the extra outputs are dropped."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.out_features >= _LEAST_OUTPUTS and layer.out_features % 8:
            layer.product = padded_product  # type: ignore[assignment]
            if type(layer) is nn.Linear:  # an adapter's layer calls `product` itself
                layer.__class__ = _Padded


def remove_padding(model: nn.Module) -> None:
    for layer in model.modules():
        if vars(layer).get("product") is padded_product:
            del layer.product
        if type(layer) is _Padded:
            layer.__class__ = nn.Linear  # type: ignore[assignment]


class _Padded(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return padded_product(input, self.weight, self.bias)


def padded_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = len(weight)
    extra = -outputs % 8
    if not extra or input.shape[:-1].numel() < _LEAST_ROWS or not torch.is_autocast_enabled("cuda"):
        return F.linear(input, weight, bias)
    weight = F.pad(weight.to(torch.get_autocast_dtype("cuda")), (0, 0, 0, extra))
    padded = F.linear(input, weight, None if bias is None else F.pad(bias, (0, extra)))
    return padded[..., :outputs].contiguous()
