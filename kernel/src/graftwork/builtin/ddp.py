"""Data parallelism: every process holds everything, and gradients are averaged."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from graftwork import LazyWeight, Strategy


class Ddp(Strategy):
    @classmethod
    def shares(cls, settings: Any) -> tuple[float, float, float]:
        return 1, 2, 1  # gradients are copied into buckets

    def fabric_strategy(self) -> Any:
        from lightning_fabric.strategies import DDPStrategy

        # Looking for unused parameters also stops DDP from rebuilding its buckets after the first step.
        # That would sum a resumed run's first gradients in another order than an unbroken run's.
        return DDPStrategy(find_unused_parameters=True, broadcast_buffers=False, init_sync=False)

    def place(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        super().place(model, blocks)
        for parameter in model.parameters():  # DDP's own broadcast would expand what is frozen in fewer bits
            if not isinstance(parameter, LazyWeight):
                dist.broadcast(parameter.detach(), src=0)

    def wrap(self, fabric: Any, objective: nn.Module, optimizers: Sequence[Any]) -> None:
        # DDP prints a warning in every process if it looks for unused parameters and finds none.
        objective.unused = nn.Parameter(torch.zeros(1, device=self.world.device))
        super().wrap(fabric, objective, optimizers)

    def backward(self, last: bool, *arguments: Any) -> None:
        with nullcontext() if last else self.fabric.no_backward_sync(self.module):  # type: ignore[arg-type]
            super().backward(last, *arguments)
