"""Dropout whose masks are drawn several times faster, and kept for backward as a byte an entry."""

from __future__ import annotations

from torch import Tensor, nn

from graftwork.packing.on_cpu import keep_mask, offer_masks_to_compiler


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
