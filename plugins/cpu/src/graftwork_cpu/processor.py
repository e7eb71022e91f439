"""What this processor can do."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch


def processor() -> Mapping[str, Any]:
    """What the CPU is and can do; empty on a torch too old to say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@functools.cache
def native_bf16() -> bool:
    """Whether this processor multiplies bf16 matrices in hardware."""
    has_instructions = any(processor().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # Only oneDNN uses them. Without it, as on a Mac, bf16 is many times slower than fp32.
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
