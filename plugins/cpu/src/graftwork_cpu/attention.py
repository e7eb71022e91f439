"""Attention on a CPU. B sequences of T rows, H heads, G key heads, D head width."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork_cpu.dropout import keep_mask
from graftwork_cpu.processor import native_bf16

_SHORT = 128
"""Below this length, setting bf16 kernels up takes longer than the whole work in fp32."""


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
