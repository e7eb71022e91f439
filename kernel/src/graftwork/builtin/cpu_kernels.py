"""Faster equals of torch's CPU dropout and matrix products, for every task at once."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from graftwork.packing import keep_mask, native_bf16, processor

_SMALL = 2**24
"""Below so many multiplications, oneDNN's set-up costs more than it saves."""
_FEW_ROWS = 1024
"""oneDNN keeps a kernel for each shape, and a server's small batches come in ever new ones."""


class ByteDropout(nn.Dropout):
    """Draws its mask several times faster, and keeps a byte per entry for backward instead of a float."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or input.device.type != "cpu":
            return super().forward(input)
        keep, factor = keep_mask(input.shape, self.p)
        return (input * keep).mul_(factor)


def swap_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = ByteDropout


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then faults every page in again."""
    if platform.libc_ver()[0] == "glibc" and os.environ.get("GRAFTWORK_PLAIN_KERNELS") != "1":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)  # larger tensors would fragment the heap


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t().contiguous(), bias, "none", [], "")
    return product


@functools.cache
def prefers_onednn() -> bool:
    """torch's default, MKL, is slow on AMD processors: by a fifth with AVX2, by half with AVX-512.

    Decided by what the processor is, never by timing: a resumed run must round as it did before.
    """
    cpu = processor()
    if not ("AMD" in cpu.get("cpu_name", "") and cpu.get("avx2") and torch.backends.mkl.is_available()):
        return False
    try:
        grid = torch.arange(12.0).view(3, 4)
        return torch.equal(_onednn(grid, grid.t(), grid[:, 0].contiguous()), grid @ grid.t() + grid[:, 0])
    except (AttributeError, RuntimeError):
        return False


def _override(onednn: bool, widened: tuple[torch.dtype, ...]) -> torch.library.Library:
    """Replace the CPU kernels beneath autograd and autocast, so that backward passes gain too."""
    plain: dict[str, Any] = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in ("mm", "addmm", "bmm")}

    wide = bool(processor().get("avx512_f"))

    def suits_onednn(left: Tensor, right: Tensor) -> bool:
        fits = onednn and left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2
        if not fits or left.shape[1] != len(right) or left.numel() * right.shape[1] < _SMALL:
            return False
        # A weight's gradient has a transposed left side, whose copy only the larger gain pays for.
        return len(left) >= _FEW_ROWS if left.is_contiguous() else wide

    # Widening is exact, and 16-bit hardware accumulates in fp32 as well: only the speed differs.
    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        if left.dtype in widened and right.dtype == left.dtype:
            return mm(keys, left.float(), right.float()).to(left.dtype)
        return _onednn(left, right) if suits_onednn(left, right) else plain["mm"].call_boxed(keys, left, right)

    def addmm(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        if left.dtype in widened and right.dtype == bias.dtype == left.dtype:
            return addmm(keys, bias.float(), left.float(), right.float(), **scales).to(left.dtype)
        if not scales and suits_onednn(left, right) and bias.shape == right.shape[1:] and bias.dtype == left.dtype:
            return _onednn(left, right, bias.contiguous())
        return plain["addmm"].call_boxed(keys, bias, left, right, **scales)

    def bmm(keys: Any, left: Tensor, right: Tensor) -> Any:
        if left.dtype in widened and right.dtype == left.dtype:
            return plain["bmm"].call_boxed(keys, left.float(), right.float()).to(left.dtype)
        return plain["bmm"].call_boxed(keys, left, right)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for kernel in (mm, addmm, bmm):
            library.impl(kernel.__name__, kernel, "CPU", with_keyset=True, allow_override=True)
    return library


class _Shared:
    """Kernels are replaced for the whole process, so sessions in several threads share one replacement."""

    lock = threading.Lock()
    users = 0
    library: torch.library.Library | None = None


@contextmanager
def faster_products() -> Iterator[None]:
    """GRAFTWORK_PLAIN_KERNELS=1 keeps torch's own."""
    with _Shared.lock:
        wanted = os.environ.get("GRAFTWORK_PLAIN_KERNELS") != "1" and hasattr(torch.library, "get_kernel")
        if not _Shared.users and wanted and (prefers_onednn() or not native_bf16()):
            widened = (torch.float16,) if native_bf16() else (torch.float16, torch.bfloat16)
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
