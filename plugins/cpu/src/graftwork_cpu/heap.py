"""Fewer page faults. Touching a new page costs ten times as much as filling it, on a virtual machine."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

from torch import Tensor

_MAPPED_BYTES = 2**25
"""From so many bytes on, a block never lies in the heap."""


@functools.cache
def tune_process() -> None:
    """None of this can be undone, so it is only for a process that is ours."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage/enabled"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads this when it makes its first tensor
    # oneDNN would keep 1,024 kernels, for shapes that never return, in up to a gigabyte.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    if platform.libc_ver()[0] == "glibc":
        # It hands a step's activations back to the system, and the next step then faults every page in again.
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, _MAPPED_BYTES)  # larger tensors would fragment the heap


def make_room(like: Tensor) -> None:
    """Before a huge tensor is made. It cannot use the heap's holes, so their pages go back to the system."""
    if like.is_cpu and like.nbytes >= _MAPPED_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
