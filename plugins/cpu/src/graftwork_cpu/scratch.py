"""Memory for a large tensor that lives for one product only, such as a decoded weight.

torch asks for aligned blocks, and glibc cannot fit one into the hole that another of the same size has left. Between
the activations that a step keeps, such holes add up to most of the model in fp32. A plain block fits its own hole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
"""As torch's own: how a matrix is aligned decides how its products round."""
_SMALL = 2**16
"""Holes of fewer entries are soon filled by activations."""


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu" or math.prod(shape) < _SMALL:
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return torch.from_numpy(block[start : start + size]).view(dtype).view(*shape)


def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As `values.to(dtype)`, for values that need no gradient."""
    if values.dtype == dtype or not values.is_cpu:
        return values.to(dtype)
    if values.ndim == 2 and values.stride(0) < values.stride(1):  # transposed, and much faster to copy as it lies
        return converted(values.T, dtype).T
    return empty(values.shape, dtype, values.device).copy_(values)
