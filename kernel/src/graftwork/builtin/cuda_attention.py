"""The attention kernels of the CUDA device."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable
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


def varlen_kernel(query: Tensor, packing: Packing, dropout: float, window: int | None) -> Callable[..., Tensor] | None:
    """`None` for sequences of one length, such as each frame's codes in a dual-AR model: they are one dense call."""
    fits = query.shape[-1] <= 256 and query.shape[-1] % 8 == 0 and len(packing) <= _MOST_SEQUENCES
    if not fits or (len(set(packing.lengths)) < 2 and window is None):
        return None
    if _suits_flash(query):
        return flash_kernel() or _if_it_works(torch_flash, torch.float16)
    if not dropout and window is None and query.dtype in (torch.float16, torch.float32):
        return _if_it_works(torch_memory_efficient, query.dtype)
    return None


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    if q.shape[2] <= _TINY or len(q) > _MOST_SEQUENCES:
        with sdpa_kernel(SDPBackend.MATH):
            return Device.dense_attention(q, k, v, causal, dropout, scale)
    if not _suits_flash(q):  # the other kernel that takes grouped heads needs quadratic memory
        k, v = _for_each_head(k, q), _for_each_head(v, q)
    return Device.dense_attention(q, k, v, causal, dropout, scale)


def _suits_flash(query: Tensor) -> bool:
    return query.dtype.itemsize == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // grouped.shape[1]
    return grouped if repeats == 1 else grouped.repeat_interleave(repeats, 1)


def _bounds(packing: Packing) -> tuple[Tensor, Tensor, int, int]:
    longest = max(packing.lengths)
    return packing.offsets, packing.offsets, longest, longest


def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, at: Packing, causal: bool, dropout: float, scale: Any, window: Any
) -> Any:
    from flash_attn import flash_attn_varlen_func

    reach = -1 if window is None else window - 1
    options = {"dropout_p": dropout, "softmax_scale": scale, "causal": causal, "window_size": (reach, reach)}
    repeatable = torch.are_deterministic_algorithms_enabled()
    return flash_attn_varlen_func(q, k, v, *_bounds(at), **options, deterministic=repeatable)


def torch_flash(
    q: Tensor, k: Tensor, v: Tensor, at: Packing, causal: bool, dropout: float, scale: Any, window: Any
) -> Any:
    """What torch's `varlen_attn` calls. That function takes no dropout."""
    options = {"scale": scale}
    if window is not None:
        options |= {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
    return torch.ops.aten._flash_attention_forward(q, k, v, *_bounds(at), dropout, causal, False, **options)[0]


def torch_memory_efficient(
    q: Tensor, k: Tensor, v: Tensor, at: Packing, causal: bool, _: float, scale: Any, __: Any
) -> Any:
    """For fp32, and for GPUs before Ampere, such as the T4."""
    inputs = q[None], _for_each_head(k, q)[None], _for_each_head(v, q)[None]
    for_backward = torch.is_grad_enabled()
    return torch.ops.aten._efficient_attention_forward(
        *inputs, None, *_bounds(at), 0.0, int(causal), for_backward, scale=scale
    )[0][0]


def _tried(kernel: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    """Compares one real call, with grouped heads, with the plain formula: a broken build can import well."""
    query = torch.arange(5 * 2 * 16).view(5, 2, 16).sin().to(dtype)
    key, value = query[:, :1].flip(0), query[:, 1:].flip(2)
    with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        inputs = (x.to("cuda") for x in (query, key, value))
        found = kernel(*inputs, Packing([2, 3], "cuda"), True, 0.0, 0.5, None)
        expected = Device.attention(query.float(), key.float(), value.float(), Packing([2, 3]), True, 0.0, 0.5)
    torch.testing.assert_close(found.float().cpu(), expected, atol=0.01, rtol=0)
    return kernel


@functools.cache
def _if_it_works(kernel: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor] | None:
    try:
        return _tried(kernel, dtype)
    except Exception as error:
        log.info("Attending one sequence at a time: %s does not work here (%s).", kernel.__name__, first_line(error))
        return None


@functools.cache
def flash_kernel() -> Callable[..., Tensor] | None:
    """flash-attn's kernel, if it works here. GRAFTWORK_FLASH=1 demands it; 0 turns it off."""
    wanted = os.environ.get("GRAFTWORK_FLASH")
    if wanted == "0":
        return None
    try:
        importlib.import_module("flash_attn")  # before any tensor, so that its absence is the cause that is given
        return _tried(flash_attn, torch.float16)
    except Exception as error:
        if wanted == "1":
            raise UserError(
                f"GRAFTWORK_FLASH=1: flash-attn does not work here ({first_line(error)}). "
                "Run `pip install --no-build-isolation flash-attn`, or unset the variable."
            ) from error
        log.info("Using torch's own attention: flash-attn does not work here (%s).", first_line(error))
        return None
