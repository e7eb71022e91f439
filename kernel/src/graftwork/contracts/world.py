"""The processes of a job, and the collective operations between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass
class World:
    """With `size` 1, every collective returns its input, so the loop needs no special case for one process."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1
    hosts: Any = None
    """The process group for Python values and CPU tensors. Using it never waits for a device."""
    devices: Any = None
    """The group for device tensors. It is not the strategy's, whose reductions would interleave with our gathers."""
    equal_calls: bool = False
    """Whether each call of the model is a collective, so that all processes must make as many."""

    def alone(self) -> World:
        return World(self.device)

    def sum(self, values: list[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: list[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def broadcast(self, value: T, group: Any = None) -> T:
        """The first process's `value`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=group or self.hosts)
        return box[0]

    def _reduce(self, values: list[float], operation: Any) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation, group=self.hosts)
        return tensor.tolist()

    def gather_rows(self, rows: Tensor) -> Tensor:
        return rows if self.size == 1 else _GatherRows.apply(rows, self)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, world: World) -> Tensor:
        own = [0.0] * world.size
        own[world.rank] = len(rows)
        sizes = [int(size) for size in world.sum(own)]
        ctx.world, ctx.sizes = world, sizes
        padded = rows.new_zeros(max(1, *sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=world.devices)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        # Every process's loss used these rows, so their gradient is the sum over processes.
        total = grads[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.world.devices)
        return total.split_with_sizes(ctx.sizes)[ctx.world.rank], None
