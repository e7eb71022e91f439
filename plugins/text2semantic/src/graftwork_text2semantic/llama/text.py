"""Encodes each unit (sound or pause) of a text in the context of its neighbours. U units, D width."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing

_LAYERS, _WINDOW = 3, 5
_NEAR_THE_END = 24
"""How many units before the end the model is told what remains. A voice slows down over a sentence's last words."""


class UnitEncoder(nn.Module):
    """Convolutions, as linear layers on windows. Attention would need more speech to learn which units are near."""

    def __init__(self, symbols: int, width: int, dropout: float) -> None:
        super().__init__()
        self.symbols = nn.Embedding(symbols, width)
        self.remaining = nn.Embedding(_NEAR_THE_END + 1, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(_LAYERS))
        self.layers = nn.ModuleList(nn.Linear(_WINDOW * width, width) for _ in range(_LAYERS))
        self.dropout = nn.Dropout(dropout)
        nn.init.normal_(self.symbols.weight, std=0.5)
        nn.init.zeros_(self.remaining.weight)

    def forward(self, units: Tensor, packing: Packing) -> Tensor:
        """[U, symbols of a unit] -> [U, D]"""
        remaining = packing.offsets.diff()[packing.sequence] - 1 - packing.positions
        shifts = torch.arange(_WINDOW, device=units.device) - _WINDOW // 2
        is_inside = (packing.positions[:, None] + shifts >= 0) & (shifts <= remaining[:, None])  # [U, window]
        neighbours = torch.arange(len(units), device=units.device)[:, None] + shifts * is_inside

        states: Tensor = (self.symbols(units) * (units != 0)[..., None]).sum(1)
        states = states + self.remaining(remaining.clamp(max=_NEAR_THE_END))
        for norm, layer in zip(self.norms, self.layers, strict=True):
            windows = F.embedding(neighbours, self.dropout(norm(states))) * is_inside[..., None]
            states = states + F.gelu(layer(windows.flatten(1)))
        return states
