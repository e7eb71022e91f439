"""Attention on a CPU, and its dropout masks. B sequences of T rows, H heads, G key heads, D head width.

Stored runs resume with these masks, so their stream must not change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SHORT = 128
"""Below this length, setting bf16 kernels up takes longer than the whole work in fp32."""


def processor() -> Mapping[str, Any]:
    """What the CPU is and can do; empty on a torch too old to say."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@functools.cache
def native_bf16() -> bool:
    """Whether this processor multiplies bf16 matrices in hardware."""
    return any(processor().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def keep_mask(shape: torch.Size, dropout: float) -> tuple[Tensor, float]:
    """A mask of bytes (1 keeps), and the factor that restores the mean. Each 64-bit draw decides four entries."""
    count, dropped = shape.numel(), min(round(dropout * 2**16), 2**16 - 1)
    draw = torch.ops.graftwork.draw_mask if torch.compiler.is_compiling() else _draw_mask
    # Seeded from torch's generator, so that a recomputed block draws the same mask.
    return draw(torch.randint(2**62, ()), count, dropped).view(shape), 2**16 / (2**16 - dropped)


def _draw_mask(seed: Tensor, count: int, dropped: int) -> Tensor:
    bits = np.random.SFC64(int(seed)).random_raw((count + 3) // 4)  # twice as fast as torch's generator
    return torch.from_numpy((bits.view(np.uint16)[:count] >= dropped).view(np.uint8))


@functools.cache
def offer_masks_to_compiler() -> None:
    """As one operator: NumPy's calls would end a compiled graph."""
    operator = torch.library.custom_op("graftwork::draw_mask", _draw_mask, mutates_args=())
    operator.register_fake(lambda seed, count, dropped: seed.new_empty(count, dtype=torch.uint8))


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    """q [B, H, T, D], k and v [B, G, T, D] -> [B, H, T, D]"""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else v.dtype
    # Without hardware for them, 16-bit products are many times slower than fp32 ones.
    is_worth_bf16 = dtype == torch.bfloat16 and native_bf16() and q.shape[2] >= _SHORT
    inner = dtype if is_worth_bf16 else torch.promote_types(dtype, torch.float32)
    q, k, v, repeats = q.to(inner), k.to(inner), v.to(inner), q.shape[1] // k.shape[1]
    with torch.autocast("cpu", enabled=False):
        if not dropout:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=repeats > 1)
            return attended.to(dtype)
        # torch's fused kernel has no dropout, and its fallback spends most of its time drawing the mask.
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        scaled = q * ((q.shape[-1] ** -0.5 if scale is None else scale) / math.log(2))
        return _Dropped.apply(scaled, k, v, causal, dropout).to(dtype)


class _Dropped(torch.autograd.Function):
    """Keeps a byte per weight for backward, and recomputes the weights in cache.

    Scores are in bits, since exp2 takes half of exp's time. Weights stay unnormalised: their sums divide the
    narrow tensors instead.
    """

    @staticmethod
    def scores(q: Tensor, k: Tensor, causal: bool) -> Tensor:
        scores = q @ k.mT  # [B, H, T, T]
        return scores.add_(torch.full(scores.shape[-2:], -torch.inf, dtype=scores.dtype).triu_(1)) if causal else scores

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
        scores = _Dropped.scores(q, k, causal)
        highest = scores.amax(-1, keepdim=True)
        weights = scores.sub_(highest).exp2_()
        sums = weights.sum(-1, keepdim=True)
        keep, factor = keep_mask(weights.shape, dropout)
        attended = (weights.mul_(keep.to(weights.dtype)) @ v).mul_(factor / sums)
        ctx.save_for_backward(q, k, v, keep, highest, sums, attended)
        ctx.causal, ctx.factor = causal, factor
        return attended

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, keep, highest, sums, attended = ctx.saved_tensors
        weights = _Dropped.scores(q, k, ctx.causal).sub_(highest).exp2_()
        kept, grad = keep.to(weights.dtype).mul_(weights), grads[0] * (ctx.factor / sums)
        # Softmax's backward needs Σ weight · grad over each row, which equals Σ output · grad.
        row_sums = (grads[0] * attended).sum(-1, keepdim=True) / sums
        slope = (grad @ v.mT).mul_(kept).addcmul_(weights, row_sums, value=-1)
        return (slope @ k).mul_(math.log(2)), (slope.mT @ q).mul_(math.log(2)), kept.mT @ grad, None, None
