"""What the kernel hands a task, so that the task need not know how the work is divided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from graftwork.data.batches import derive_seed
from graftwork.engine.world import World

T = TypeVar("T")


class Step:
    """The second half of `Task.loss`'s input. `number` counts from 1, and is 0 in evaluation."""

    def __init__(
        self, number: int, seed: int, indices: Sequence[int], chunk_size: int | None, world: World, dummy: bool = False
    ) -> None:
        self.number = number
        self._seed, self._indices, self._chunk_size = seed, indices, chunk_size
        self._world, self._dummy = world, dummy

    def generators(self) -> list[torch.Generator]:
        """A new CPU generator for each example of the batch, the same in any layout. Draw noise and crops from it."""
        seeds = (derive_seed(self._seed, "example", self.number, int(index)) for index in self._indices)
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def chunked(self, function: Callable[[Any], Tensor], inputs: Sequence[Any] | Tensor) -> Tensor:
        """`function(inputs)`, a micro-batch at a time, holding the activations of only one."""
        size = self._chunk_size or max(1, len(inputs))
        chunks = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        if len(chunks) < 2:
            return function(inputs)
        if not torch.is_grad_enabled():
            return torch.cat([function(chunk) for chunk in chunks])
        # The checkpoint restores the generators of the devices that its arguments are on.
        marker = torch.empty(0, device=self._world.device)
        return torch.cat([checkpoint(lambda c, _: function(c), chunk, marker, use_reentrant=False) for chunk in chunks])

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all processes, in their order. Differentiable; shares may be uneven or empty."""
        return self._world.gather_rows(rows[:0] if self._dummy else rows)


class Context:
    """For `Task.evaluate` and `Task.before_epoch`, which run in every process."""

    def __init__(
        self,
        world: World,
        *,
        epoch: int = 0,
        options: Any = None,
        untrained: Callable[[], nn.Module] | None = None,
        final: bool = False,
    ) -> None:
        self._world = world
        self.device = world.device
        self.is_main = world.rank == 0
        self.epoch = epoch
        """Counts from 0."""
        self.options = options
        """The task's `EvaluateOptions`."""
        self.final = final
        """True under `graftwork evaluate`, which wants the full figures and writes no media; False in training."""
        self.untrained = untrained
        """Where `final`, a function that makes the model as it was before step 1."""

    def share(self, count: int) -> range:
        """This process's part of `range(count)`; the parts follow each other in process order."""
        rank, size = self._world.rank, self._world.size
        return range(count * rank // size, count * (rank + 1) // size)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in process order. All processes must call it."""
        return self._world.gather(value)
