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

# oneDNN compiles a kernel for each shape, which takes milliseconds, and packed batches come in ever new shapes.
_SMALL = 2**27
"""Below so many multiplications, that costs more than oneDNN saves in fp32."""
_IN_CACHE = 2**19
"""Below so many entries in the three matrices, it costs more than widening them from bf16."""
_FEW_ROWS = 64
"""Generation multiplies the same few rows again and again, and waits for the weights, not the arithmetic."""
_choosing = threading.RLock()
"""torch's choice of library holds for the whole process, so threads take turns."""


def processor() -> Mapping[str, Any]:
    """What the CPU is and can do; empty on a torch too old to say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@functools.cache
def native_bf16() -> bool:
    """Whether this processor multiplies bf16 matrices in hardware."""
    return any(processor().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@contextmanager
def _through_onednn() -> Iterator[None]:
    """torch hands fp32 products to oneDNN only with leave to round them to bf16, which oneDNN takes only with AMX."""
    choice = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _choosing:
        before, choice.fp32_precision = choice.fp32_precision, "bf16"
        try:
            yield
        finally:
            choice.fp32_precision = before


def _onednn_is_exact() -> bool:
    """The identity must give back all 24 bits of every number."""
    numbers = torch.arange(2**23, 2**23 + 2**18, dtype=torch.float32, device="cpu").view(512, 512)
    identity = torch.eye(512, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False), _through_onednn():
            return torch.equal(numbers @ identity, numbers) and torch.equal(
                identity[None] @ numbers[None], numbers[None]
            )
    except (AttributeError, RuntimeError):
        return False


@functools.cache
def prefers_onednn() -> bool:
    """torch's default, MKL, leaves AVX-512 unused on AMD processors. With AVX2 the two are level.

    Decided by what the processor is, never by timing: a resumed run must round as it did before.
    """
    found = processor()
    is_slighted = "AMD" in found.get("cpu_name", "") and found.get("avx512_f") and torch.backends.mkl.is_available()
    return bool(is_slighted) and not found.get("amx_bf16") and _onednn_is_exact()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return left.dtype == torch.float32 and _has_rows(left) and left.numel() * right.shape[-1] >= _SMALL


def _suits_widening(left: Tensor, right: Tensor) -> bool:
    if left.dtype == torch.bfloat16 and native_bf16():
        return _has_rows(left) and left.numel() + right.numel() + left.shape[:-1].numel() * right.shape[-1] < _IN_CACHE
    return left.dtype in (torch.float16, torch.bfloat16)


def _has_rows(left: Tensor) -> bool:
    return left.shape[:-1].numel() > _FEW_ROWS or not left.is_contiguous()  # the latter: a weight's gradient


def _override(onednn: bool) -> torch.library.Library:
    """Replace the CPU kernels beneath autograd and autocast, so that backward passes gain too."""

    def replacement(overload: str) -> Any:
        name, plain = overload.removesuffix(".out"), torch.library.get_kernel(f"aten::{overload}", "CPU")

        def kernel(keys: Any, *tensors: Tensor, **options: Any) -> Any:
            left, right = tensors[-2:]
            if _suits_widening(left, right) and all(tensor.dtype == left.dtype for tensor in tensors):
                # Widening is exact, and 16-bit hardware accumulates in fp32 as well: only the speed differs.
                out = options.pop("out", None)  # compiled graphs write into their own buffers
                product = getattr(torch, name)(*(tensor.float() for tensor in tensors), **options).to(left.dtype)
                return product if out is None else out.resize_(product.shape).copy_(product)
            with _through_onednn() if onednn and _suits_onednn(left, right) else _choosing:
                return plain.call_boxed(keys, *tensors, **options)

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
    gains = prefers_onednn() or precision != "fp32"
    with _Shared.lock:
        if gains and not _Shared.library and cpu.is_wanted() and hasattr(torch.library, "get_kernel"):
            _Shared.library = _override(prefers_onednn())
        _Shared.users += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users and _Shared.library:
                _Shared.library._destroy()
                _Shared.library = None
