"""Linear layers whose products use a faster kernel than torch's choice, where the processor has one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork_cpu import frugal
from graftwork_cpu.processor import native_bf16, processor
from graftwork_cpu.scratch import converted

# oneDNN compiles a kernel for each shape, which takes milliseconds, and packed batches come in ever new shapes.
_SMALL = 2**27
"""Below so many multiplications, that costs more than oneDNN saves in fp32."""
_IN_CACHE = 2**19
"""Below so many entries in the three matrices, it costs more than widening them from bf16."""
_FEW_ROWS = 64
"""Generation multiplies the same few rows again and again, and waits for the weights, not the arithmetic."""
_WORTH_THREADS = 2**16
"""A smaller weight is read faster than a second thread starts."""


@functools.cache
def is_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in processor().get("cpu_name", "")


@functools.cache
def prefers_onednn() -> bool:
    """torch's default, MKL, leaves AVX-512 unused on AMD processors. With AVX2 the two are level.

    Decided by what the processor is, never by timing: a resumed run must round as it did before.
    """
    return bool(is_mkl_on_amd() and torch.backends.mkldnn.is_available() and processor().get("avx512_f"))


def swap_linear(model: nn.Module) -> None:
    """A subclass with a forward of its own (an adapter's) finds the faster product in its attribute `product`."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.product = product  # type: ignore[assignment]
            if type(layer) is nn.Linear:
                layer.__class__ = Linear


class Linear(nn.Linear):
    product: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.weight, self.bias)


def product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not input.is_cpu:
        return F.linear(input, weight, bias)
    dtype, rows = frugal.product_dtype(input), math.prod(input.shape[:-1])
    is_decoding = not torch.is_grad_enabled() and dtype == torch.float32
    if is_decoding and 0 < rows <= _FEW_ROWS and _suits_splitting(weight):
        return _split_among_threads(input, rows, weight, bias)
    if _suits_widening(dtype, rows, weight) or _suits_onednn(dtype, rows, weight):
        return frugal.linear(input, weight, bias, _multiply)
    return F.linear(input, weight, bias)


def _suits_splitting(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_contiguous()
    return is_plain and weight.numel() >= _WORTH_THREADS and is_mkl_on_amd()


def _split_among_threads(input: Tensor, rows: int, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL multiplies a few rows on one thread of an AMD processor. As a batch of products, they use every thread."""
    outputs, inputs = weight.shape
    parts = math.gcd(outputs, torch.get_num_threads())
    columns = (input if input.ndim == 2 else input.reshape(rows, inputs)).T.expand(parts, inputs, rows)
    result = torch.bmm(weight.view(parts, -1, inputs), columns)  # [parts, outputs / parts, rows]
    if rows > 1:
        result = result.view(outputs, rows).T.contiguous()
    result = result.view(*input.shape[:-1], outputs)
    return result if bias is None else result.add_(bias)


def _suits_onednn(dtype: torch.dtype, rows: int, weight: Tensor) -> bool:
    return dtype == torch.float32 and rows > _FEW_ROWS and rows * weight.numel() >= _SMALL and prefers_onednn()


def _suits_widening(dtype: torch.dtype, rows: int, weight: Tensor) -> bool:
    if dtype == torch.bfloat16 and native_bf16():
        return rows > _FEW_ROWS and rows * sum(weight.shape) + weight.numel() < _IN_CACHE
    return dtype in (torch.float16, torch.bfloat16)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left [M, K] times right [N, K], transposed -> [M, N]"""
    if left.dtype != torch.float32:
        # Widening is exact, and 16-bit hardware accumulates in fp32 as well: only the speed differs.
        wide = converted(right, torch.float32)
        return _multiply(left.float(), wide, None if bias is None else bias.float()).to(left.dtype)
    if not _suits_onednn(left.dtype, len(left), right) or (bias is not None and bias.ndim > 1):
        return F.linear(left, right, bias)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result
