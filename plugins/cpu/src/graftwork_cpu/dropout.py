"""Dropout whose masks are drawn several times faster, and kept for backward as a byte an entry.

Stored runs resume with these masks, so their stream must not change.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor, nn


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


class ByteDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or input.device.type != "cpu":
            return super().forward(input)
        keep, factor = keep_mask(input.shape, self.p)
        return (input * keep).mul_(factor)


def swap_dropout(model: nn.Module) -> None:
    offer_masks_to_compiler()
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = ByteDropout
