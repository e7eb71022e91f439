"""The attention kernels of the CUDA device."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graftwork import Device, Packing, UserError, first_line

log = logging.getLogger("graftwork")

_MOST_SEQUENCES = 65_535
"""In one call of a fused kernel: CUDA's grids end there."""
_TINY = 32
"""Fused kernels round each sequence up to 128 rows in backward. Up to this length, the plain formula needs less."""


def varlen_kernel(query: Tensor, packing: Packing) -> Callable[..., Tensor] | None:
    """`None` for sequences of one length, such as each frame's codes in a dual-AR model: they are one dense call."""
    fits = query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    if fits and len(packing) <= _MOST_SEQUENCES and len(set(packing.lengths)) > 1:
        return flash_kernel() or _torch_kernel()
    return None


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH) if q.shape[2] <= _TINY or len(q) > _MOST_SEQUENCES else nullcontext():
        return Device.dense_attention(q, k, v, causal, dropout, scale)


def _by_flash_attn(q: Tensor, k: Tensor, v: Tensor, at: Packing, causal: bool, dropout: float, scale: Any) -> Any:
    from flash_attn import flash_attn_varlen_func

    bounds, repeatable = (at.offsets, at.offsets, *[max(at.lengths)] * 2), torch.are_deterministic_algorithms_enabled()
    options = {"dropout_p": dropout, "softmax_scale": scale, "causal": causal, "deterministic": repeatable}
    return flash_attn_varlen_func(q, k, v, *bounds, **options)


def _by_torch(q: Tensor, k: Tensor, v: Tensor, at: Packing, causal: bool, dropout: float, scale: Any) -> Any:
    """What torch's `varlen_attn` calls. That takes no dropout, and its keywords differ between releases."""
    bounds = (at.offsets, at.offsets, *[max(at.lengths)] * 2)
    return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, dropout, causal, False, scale=scale)[0]


@torch.no_grad()
def _tried(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """After one real call, with grouped heads and every keyword: a broken build can import well."""
    query, key = (torch.ones(4, heads, 16, dtype=torch.float16, device="cuda") for heads in (2, 1))
    torch.testing.assert_close(kernel(query, key, key, Packing([1, 3], "cuda"), True, 0.0, 0.5).cpu(), query.cpu())
    return kernel


@functools.cache
def flash_kernel() -> Callable[..., Tensor] | None:
    """flash-attn's kernel, if it works here. GRAFTWORK_FLASH=1 demands it; 0 turns it off."""
    wanted = os.environ.get("GRAFTWORK_FLASH")
    if wanted == "0":
        return None
    try:
        import flash_attn  # noqa: F401  (before any tensor, so that its absence is the cause that is given)

        return _tried(_by_flash_attn)
    except Exception as error:
        if wanted == "1":
            raise UserError(
                f"GRAFTWORK_FLASH=1: flash-attn does not work here ({first_line(error)}). "
                "Run `pip install --no-build-isolation flash-attn`, or unset the variable."
            ) from error
        log.info("Using torch's own attention: flash-attn does not work here (%s).", first_line(error))
        return None


@functools.cache
def _torch_kernel() -> Callable[..., Tensor] | None:
    try:
        return _tried(_by_torch)
    except Exception as error:
        log.info("Attending one sequence at a time: torch's varlen kernel does not work here (%s).", first_line(error))
        return None
