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
    return any(processor().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
