"""`--precision int8`: linear layers with int8 quantization, for inference. M rows, K inputs, N outputs.

Each row of the input and each of the weight has a scale of its own, so no result depends on its neighbours.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from graftwork_cpu import products
from graftwork_cpu.processor import processor

_SMALL = 2**15
"""A layer with fewer weights, such as a head with one output, would gain no time and only lose accuracy."""

# `op` skips the checks that torch makes in Python on each call, which take as long as a small product.
_round_rows = torch.ops.quantized.embedding_bag_byte_prepack.op
_by_fbgemm = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.op


@functools.cache
def is_native() -> bool:
    """Without AVX2, torch's int8 product is a plain loop, many times slower than fp32."""
    return bool(processor().get("avx2") and torch.backends.mkldnn.is_available())


def _quantize(weight: Tensor) -> _Bytes:
    return _Bytes(weight) if processor().get("avx512_vnni") else _BytesWithoutVnni(weight)


def swap_linear(model: nn.Module) -> None:
    """As `products.swap_linear`. An adapter's own products stay in fp32, and so do the stored weights."""
    products.swap_linear(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight.numel() >= _SMALL:
            layer.product = _Product(layer.weight)  # type: ignore[assignment]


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
        """The product with a matrix that a task has made, of several layers say. It keeps only the int8 weights."""
        return functools.partial(_quantize(weight).multiply, bias=bias)

    @functools.cached_property
    def _bytes(self) -> _Bytes:
        return _quantize(self._weight)


class _Bytes:
    _few_rows = 8
    """Up to so many, the product is fastest with the weight as [N, K]; beyond, as [K, N]. The sums are the same."""

    def __init__(self, weight: Tensor) -> None:
        weight = weight.detach().float()
        # An input that the weights hardly use is often a huge one, and would take most of its row's 256 levels.
        # Each side takes half of that imbalance, which changes no product.
        self._balance = weight.norm(dim=0).sqrt_().clamp_(min=1e-15)  # [K]
        weight = weight / self._balance
        self._scales = self._peaks(weight).clamp_(min=1e-30) / 127  # [N]
        self._codes = (weight / self._scales[:, None]).round_().to(torch.int8).T  # [K, N]
        self._sums = self._codes.sum(0) * self._scales  # [N]

    def _peaks(self, weight: Tensor) -> Tensor:
        """What each row's greatest code stands for. [N]"""
        return weight.abs().amax(1)

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """[M, K] -> [M, N]"""
        # One pass rounds each row between its least and greatest entry; the step and the least follow the bytes.
        rounded = _round_rows(rows * self._balance).numpy()  # [M, K + 8]
        # In NumPy, whose calls cost a fraction of torch's. In decoding they outweigh the work.
        codes, ends = rounded[:, :-8], rounded[:, -8:].copy().view(np.float32)
        steps, middles = torch.from_numpy(ends[:, :1]), torch.from_numpy(ends[:, 1:] + 128 * ends[:, :1])  # [M, 1]
        multiply = self._multiply_few if len(codes) <= self._few_rows else self._multiply_many
        result = multiply(codes).mul_(steps).addcmul_(middles, self._sums)
        return result if bias is None else result.add_(bias)

    def _multiply_few(self, codes: np.ndarray) -> Tensor:
        """(codes - 128) times the weight."""
        return torch._int_mm(torch.from_numpy((codes ^ 128).view(np.int8)), self._codes).float().mul_(self._scales)

    def _multiply_many(self, codes: np.ndarray) -> Tensor:
        """The same, widened and scaled in registers. For signed codes, oneDNN would take a plain loop."""
        input = torch.from_numpy(codes.copy()), 1.0, 128
        weight = self._for_many_rows, self._scales, torch.zeros(len(self._scales), dtype=torch.long)
        output = 1.0, 0, torch.float32  # as the others: a scale and a zero point
        result: Tensor = torch.ops.onednn.qlinear_pointwise(*input, *weight, None, *output, "none", [], "")
        return result

    @functools.cached_property
    def _for_many_rows(self) -> Tensor:
        prepared: Tensor = torch.ops.onednn.qlinear_prepack(self._codes.T, None)
        return prepared


class _BytesWithoutVnni(_Bytes):
    # FBGEMM is twice as fast as oneDNN on few rows, but takes its weight in a form that torch means to remove.
    _few_rows = 64 if hasattr(torch, "_make_per_channel_quantized_tensor") else 0

    def _peaks(self, weight: Tensor) -> Tensor:
        """AVX2 adds two neighbouring products in 16 bits. They fit while the two weights' sum is a byte too."""
        return torch.maximum(super()._peaks(weight), super()._peaks(weight[:, :-1:2] + weight[:, 1::2]))

    def _multiply_few(self, codes: np.ndarray) -> Tensor:
        input = torch.from_numpy(np.subtract(codes, 128, dtype=np.float32)), 1.0, 128
        result: Tensor = _by_fbgemm(*input, self._for_few_rows)
        return result

    @functools.cached_property
    def _for_few_rows(self) -> object:
        zeros = torch.zeros(len(self._scales), dtype=torch.long)
        with warnings.catch_warnings(action="ignore"):
            weight = torch._make_per_channel_quantized_tensor(self._codes.T, self._scales.double(), zeros, 0)
        return torch.ops.quantized.linear_prepack(weight, None)
