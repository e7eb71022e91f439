"""`--precision int8`: linear layers that multiply bytes, for inference. M rows, K inputs, N outputs.

Each row of the input and each of the weight has a scale of its own, so no result depends on its neighbours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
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

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is not self._weight or torch.is_grad_enabled() or not input.numel():
            return products.product(input, weight, bias)
        return self._bytes.multiply(input.reshape(-1, input.shape[-1]).float(), bias).view(*input.shape[:-1], -1)

    @staticmethod
    def prepare(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """The product with a matrix that a task has made, of several layers say. It keeps the bytes alone."""
        return functools.partial(_Bytes(weight).multiply, bias=bias)

    @functools.cached_property
    def _bytes(self) -> _Bytes:
        return _Bytes(self._weight)


class _Bytes:
    def __init__(self, weight: Tensor) -> None:
        codes, scales = quantize(weight.detach().float())
        self._for_few_rows, self._scales = codes.T, scales[:, 0].numpy()  # [K, N], [N]

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """[M, K] -> [M, N]"""
        if rows.shape[0] <= _FEW_ROWS:
            result = self._multiply_few(rows.numpy(force=True))
            return result if bias is None else result.add_(bias)
        codes, row_scales = quantize(rows)
        result = torch._int_mm(codes, self._for_many_rows).float().mul_(torch.from_numpy(self._scales))
        return result.mul_(row_scales) if bias is None else result.mul_(row_scales).add_(bias)

    def _multiply_few(self, rows: np.ndarray) -> Tensor:
        """The same arithmetic in NumPy, whose calls cost a fraction of torch's. In decoding they outweigh the work."""
        scales = np.maximum.reduce(np.abs(rows), 1, keepdims=True, initial=1e-30) / 127
        codes = np.rint(rows * (1 / scales)).astype(np.int8)
        result = torch._int_mm(torch.from_numpy(codes), self._for_few_rows).numpy().astype(np.float32)
        result *= self._scales
        result *= scales
        return torch.from_numpy(result)

    @functools.cached_property
    def _for_many_rows(self) -> Tensor:
        return self._for_few_rows.contiguous()
