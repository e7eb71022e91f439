"""Matrix products by a faster kernel than torch's choice, where the processor has one."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from graftwork import cpu

_SMALL = 2**24
"""Below so many multiplications, oneDNN's set-up costs more than it saves."""
_FEW_ROWS = 1024
"""oneDNN keeps a kernel for each shape, and a server's small batches come in ever new ones."""


def processor() -> Mapping[str, Any]:
    """What the CPU is and can do; empty on a torch too old to say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@functools.cache
def native_bf16() -> bool:
    """Whether this processor multiplies bf16 matrices in hardware."""
    return any(processor().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t().contiguous(), bias, "none", [], "")
    return product


@functools.cache
def prefers_onednn() -> bool:
    """torch's default, MKL, runs at half speed on AMD processors with AVX-512. With AVX2 the two are level.

    Decided by what the processor is, never by timing: a resumed run must round as it did before.
    """
    if not (
        "AMD" in processor().get("cpu_name", "") and processor().get("avx512_f") and torch.backends.mkl.is_available()
    ):
        return False
    try:
        grid = torch.arange(12.0).view(3, 4)
        return torch.equal(_onednn(grid, grid.t(), grid[:, 0].contiguous()), grid @ grid.t() + grid[:, 0])
    except (AttributeError, RuntimeError):
        return False


def _override(onednn: bool, widened: tuple[torch.dtype, ...]) -> torch.library.Library:
    """Replace the CPU kernels beneath autograd and autocast, so that backward passes gain too."""

    def suits_onednn(left: Tensor, right: Tensor) -> bool:
        fits = onednn and left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2
        if not fits or left.shape[1] != len(right) or left.numel() * right.shape[1] < _SMALL:
            return False
        return len(left) >= _FEW_ROWS or not left.is_contiguous()  # the latter: a weight's gradient

    def faster(name: str, tensors: tuple[Tensor, ...], scales: dict[str, Any]) -> Tensor | None:
        *bias, left, right = tensors
        if left.dtype in widened and all(tensor.dtype == left.dtype for tensor in tensors):
            # Widening is exact, and 16-bit hardware accumulates in fp32 as well: only the speed differs.
            wide: Tensor = getattr(torch, name)(*(tensor.float() for tensor in tensors), **scales)
            return wide.to(left.dtype)
        is_plain = not scales and all(b.shape == right.shape[1:] and b.dtype == left.dtype for b in bias)
        if is_plain and suits_onednn(left, right):
            return _onednn(left, right, *(b.contiguous() for b in bias))
        return None

    def replacement(overload: str) -> Any:
        name, plain = overload.removesuffix(".out"), torch.library.get_kernel(f"aten::{overload}", "CPU")

        def kernel(keys: Any, *tensors: Tensor, **options: Any) -> Any:
            out = options.pop("out", None)  # compiled graphs write into their own buffers
            if (product := faster(name, tensors, options)) is None:
                return plain.call_boxed(keys, *tensors, **options, **{} if out is None else {"out": out})
            return product if out is None else out.resize_(product.shape).copy_(product)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for overload in ("mm", "addmm", "bmm", "mm.out", "addmm.out", "bmm.out"):
            library.impl(overload, replacement(overload), "CPU", with_keyset=True, allow_override=True)
    return library


class _Shared:
    """Kernels are replaced for the whole process, so sessions in several threads share one replacement."""

    lock = threading.Lock()
    users = 0
    library: torch.library.Library | None = None


@contextmanager
def faster_products(precision: str) -> Iterator[None]:
    """Only where there is a gain: a replaced kernel adds some microseconds to every product."""
    widened = (torch.float16,) if native_bf16() else (torch.float16, torch.bfloat16)
    gains = prefers_onednn() or (precision != "fp32" and not native_bf16())
    with _Shared.lock:
        if gains and not _Shared.library and cpu.is_wanted() and hasattr(torch.library, "get_kernel"):
            _Shared.library = _override(prefers_onednn(), widened)
        _Shared.users += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users and _Shared.library:
                _Shared.library._destroy()
                _Shared.library = None
