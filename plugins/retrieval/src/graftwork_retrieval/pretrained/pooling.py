"""Pooling the hidden states of a text's tokens into one embedding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graftwork import Packing


def pool(
    states: Tensor,
    modes: Sequence[str],
    positions: Tensor,
    lengths: Tensor,
    first: int,
    total: Callable[[Tensor], Tensor],
    highest: Callable[[Tensor], Tensor],
) -> Tensor:
    """Pool packed or padded token states into one embedding per text.

    `total` and `highest` take the sum and the maximum over each text's tokens. `positions` and `lengths` are per token,
    shaped to broadcast over `states`. Tokens before `first` are left out.
    """
    counted = (positions >= first) & (positions < lengths)
    pooled = []
    for mode in modes:
        if mode == "max":
            pooled.append(highest(states.masked_fill(~counted, -1e9)))
            continue
        chosen = {"cls": positions == first, "lasttoken": positions == lengths - 1}.get(mode, counted)
        weights = (chosen * (positions + 1) if mode == "weightedmean" else chosen).to(states.dtype)
        mass = total(weights).clamp(min=1e-9)
        pooled.append(total(states * weights) / (mass.sqrt() if mode == "mean_sqrt_len_tokens" else mass))
    return torch.cat(pooled, dim=-1)


def pool_packed(states: Tensor, modes: Sequence[str], packing: Packing, first: int) -> Tensor:
    """[N, D] -> [B, D * modes]"""

    def highest(rows: Tensor) -> Tensor:
        return torch.stack([text.amax(0) for text in packing.split(rows)])

    lengths = packing.offsets.diff()[packing.sequence]
    return pool(states, modes, packing.positions[:, None], lengths[:, None], first, packing.sum, highest)
