"""`--precision int8`: linear layers that multiply bytes, for inference. M rows, K inputs, N outputs.

Each row of the input and each of the weight has a scale of its own, so no result depends on its neighbours.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from graftwork.builtin.cpu import products
from graftwork.packing.on_cpu import processor

_SMALL = 2**15
"""A layer with fewer weights, such as a head with one output, would gain no time and only lose accuracy."""
_FEW_ROWS = 8
"""Up to so many, the product is fastest with the weight as [N, K]; beyond, as [K, N]. The sums are the same."""


@functools.cache
def is_native() -> bool:
    """Without VNNI, torch multiplies bytes in a plain loop, many times slower than it does fp32."""
    return bool(processor().get("avx512_vnni") and torch.backends.mkldnn.is_available())


def swap_linear(model: nn.Module) -> None:
    """As `products.swap_linear`. An adapter's own products stay in fp32, and so do the stored weights."""
    products.swap_linear(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight.numel() >= _SMALL:
            layer.product = _Product(layer.weight)  # type: ignore[assignment]


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[M, K] -> bytes [M, K], and the scales [M, 1] that restore them."""
    largest = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
    scales = largest.clamp_(min=1e-30).div_(127)
    return (rows * scales.reciprocal()).round_().to(torch.int8), scales


class _Product:
    """As `F.linear`. The weight is quantized on first use."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._layouts: dict[bool, tuple[Tensor, Tensor]] = {}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is not self._weight or torch.is_grad_enabled() or not input.numel():
            return products.product(input, weight, bias)
        rows, row_scales = quantize(input.reshape(-1, input.shape[-1]).float())
        columns, column_scales = self._quantized(len(rows) <= _FEW_ROWS)
        result = torch._int_mm(rows, columns).float().mul_(column_scales)  # [M, N]
        result = result.mul_(row_scales) if bias is None else torch.addcmul(bias, result, row_scales, out=result)
        return result.view(*input.shape[:-1], -1)

    def _quantized(self, for_few_rows: bool) -> tuple[Tensor, Tensor]:
        """[K, N], [N]"""
        if for_few_rows not in self._layouts:
            codes, scales = quantize(self._weight.float())
            self._layouts[for_few_rows] = codes.T if for_few_rows else codes.T.contiguous(), scales[:, 0]
        return self._layouts[for_few_rows]
