"""NF4, by bitsandbytes. A matrix is one vector of bytes: its 4-bit codes, then its scales."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from graftwork_cpu.scratch import empty

BLOCK = 64
"""NF4 keeps four bits for each weight, and one fp32 scale for so many."""
_AT_ONCE = 2**18
"""Weights in one call of bitsandbytes on a CPU, where quantizing needs many times their memory."""


def encode(values: Tensor, device: torch.device) -> Tensor:
    library = _bitsandbytes()
    at_once = _AT_ONCE if device.type == "cpu" else values.numel()
    parts = [
        library.quantize_4bit(part.float(), blocksize=BLOCK, quant_type="nf4")
        for part in values.to(device).flatten().split(at_once)
    ]
    return torch.cat([codes.flatten() for codes, _ in parts] + [state.absmax.view(torch.uint8) for _, state in parts])


def decode(stored: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    count = shape.numel()
    codes, scales = stored[: count // 2, None], stored[count // 2 :].view(torch.float32)
    if not stored.is_cpu:
        return _dequantized(codes, scales, dtype).view(shape)
    values = empty((count // BLOCK, BLOCK), dtype, stored.device)
    blocks = _AT_ONCE // BLOCK
    parts = zip(values.split(blocks), codes.split(_AT_ONCE // 2), scales.split(blocks), strict=True)
    for rows, own_codes, own_scales in parts:
        rows.copy_(_dequantized(own_codes, own_scales, dtype))
    return values.view(shape)


def _dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    library, shape = _bitsandbytes(), (len(scales), BLOCK)
    state = library.QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    values: Tensor = library.dequantize_4bit(codes, state)
    return values.view(shape)


@functools.cache
def _bitsandbytes() -> Any:
    """Where it can import `kernels`, importing it downloads code from the hub and runs it."""
    logger, hidden = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden
