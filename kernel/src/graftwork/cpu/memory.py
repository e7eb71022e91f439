"""Fewer page faults. Touching fresh memory costs ten times as much as filling it, on a virtual machine."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

from graftwork import cpu


def ask_for_huge_pages() -> None:
    """For large tensors, on Linux. torch reads this when it makes its first tensor, and later it does nothing."""
    if cpu.is_wanted() and os.path.exists("/sys/kernel/mm/transparent_hugepage/enabled"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_few_kernels() -> None:
    """oneDNN would keep 1,024, for shapes that never return, in up to a gigabyte. It reads this on first use."""
    if cpu.is_wanted():
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, and the next step then faults every page in again.

    This lasts as long as the process: glibc has no way back to its own, adaptive limits.
    """
    if cpu.is_wanted() and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)  # larger tensors would fragment the heap
