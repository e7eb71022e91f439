"""Attention over packed sequences, by the best kernel that applies."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graftwork.errors import UserError, first_line
from graftwork.packing import on_cpu
from graftwork.packing.sequences import Packing

log = logging.getLogger("graftwork")

_MOST_SEQUENCES = 65_535
"""In one call of a fused kernel: CUDA's grids end there."""
_TINY = 32
"""Fused kernels round each sequence up to 128 rows in backward. Up to this length, the plain formula needs less."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attend within each sequence. N rows, H heads, G key heads (a divisor of H), D head width.

    query [N, H, D], key and value [N, G, D] -> [N, H, D]
    """
    if torch.compiler.is_compiling():  # a graph would be tied to these very lengths
        uncompiled = torch.compiler.disable(attention)
        return uncompiled(query, key, value, packing, causal=causal, dropout=dropout, scale=scale)
    if query.is_cuda:
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
        if _suits_varlen(query, packing) and (kernel := flash_kernel() or _torch_kernel()):
            q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
            return kernel(q, k, v, packing, causal, dropout, scale)
    # Neighbours of equal length make one call.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(packing.lengths) if length]
    sizes = [length * count for length, count in runs]
    parts = zip(runs, *(x.split_with_sizes(sizes) for x in (query, key, value)), strict=True)
    attend, results = on_cpu.attend if query.is_cpu else _dense, []
    for (length, count), *inputs in parts:
        q, k, v = (x.unflatten(0, (count, length)).transpose(1, 2) for x in inputs)  # [count, H, length, D]
        results.append(attend(q, k, v, causal, dropout, scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(results) if results else query


def _suits_varlen(query: Tensor, packing: Packing) -> bool:
    """Sequences of one length (the codes of each frame, in a dual-AR model) are one dense call."""
    fits = query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] <= 256 and query.shape[-1] % 8 == 0
    return fits and len(packing) <= _MOST_SEQUENCES and len(set(packing.lengths)) > 1


def _dense(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH) if q.shape[2] <= _TINY or len(q) > _MOST_SEQUENCES else nullcontext():
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)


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
