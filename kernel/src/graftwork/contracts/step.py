"""What the kernel hands a task, so that the task need not know how the work is divided."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from graftwork.contracts.device import Device, recomputed
from graftwork.contracts.world import World
from graftwork.seeds import example_seed

T = TypeVar("T")


class References(Protocol):
    device: Device

    @property
    def models(self) -> Mapping[str, nn.Module]: ...

    def without_adapter(self) -> AbstractContextManager[nn.Module]: ...


@dataclass(eq=False, repr=False)
class Step:
    """The current training step, as passed to `Task.loss`."""

    number: int
    """Counts from 1, and is 0 in evaluation."""
    _seed: int
    _indices: Sequence[int]
    _chunk_size: int | None
    _world: World
    _references: References
    phase: str | None = None
    """Which of `Task.phases` this call trains, or evaluates."""
    epoch: int = 0
    """Counts from 0."""
    total: int = 0
    """The number of steps in the whole run, or 0 in evaluation."""
    _is_dummy: bool = False
    """True if this process has no example in this step, and runs a dummy one to take part in the collectives."""

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def references(self) -> Mapping[str, nn.Module]:
        """The models that `Task.references` returned: frozen, in eval mode, and on the device."""
        return self._references.models

    def without_adapter(self) -> AbstractContextManager[Any]:
        """Inside this block, the model acts as the base model, in eval mode and without gradients.

        If there is no adapter, this needs a copy of the model.
        """
        return self._references.without_adapter()

    def generators(self) -> list[torch.Generator]:
        """A new CPU generator for each example of the batch, to draw noise and crops from.

        Its seed does not depend on how the batch is divided.
        """
        seeds = (example_seed(self._seed, self.number, index) for index in self._indices)
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def chunked(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """Compute `function(inputs)` one micro-batch at a time, keeping the activations of only one in memory.

        `inputs` is anything that has a length and can be sliced.
        """
        size = self._chunk_size or max(1, len(inputs))
        chunks = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        calls = int(self._world.max([len(chunks)])[0]) if self._world.equal_calls else len(chunks)
        if calls < 2:
            return function(inputs)
        run = functools.partial(recomputed, self._references.device, self.device, function)
        results = [run(chunk) for chunk in chunks]
        results += [run(inputs[0:1])[:0] for _ in range(calls - len(chunks))]  # only to keep in step with the others
        return torch.cat(results)

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate the rows of all processes in rank order.

        This is differentiable, and processes may have different numbers of rows, or none.
        """
        return self._world.gather_rows(rows[:0] if self._is_dummy else rows)


class Context:
    """Passed to `Task.evaluate` and `Task.before_epoch`, which run in every process."""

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
        """True under `graftwork evaluate`, which wants all metrics, and False during training."""
        self.untrained = untrained
        """If `final`, a function that builds the model as it was before step 1."""
        self.seen_in_training = 0
        """If `final`, how many of the examples belong to a group that the run has trained on."""
        self.chose_checkpoint = False
        """If `final`, whether these examples chose the checkpoint, which makes their metrics too optimistic."""

    def share(self, count: int) -> range:
        """This process's part of `range(count)`; the parts follow each other in process order."""
        rank, size = self._world.rank, self._world.size
        return range(count * rank // size, count * (rank + 1) // size)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in process order. All processes must call it."""
        return self._world.gather(value)
