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
    """The second half of `Task.loss`'s input."""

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
    """The steps of the whole run; 0 in evaluation."""
    _is_dummy: bool = False
    """This process has no example in the step, and takes part with a borrowed one."""

    @property
    def device(self) -> torch.device:
        return self._world.device

    @property
    def references(self) -> Mapping[str, nn.Module]:
        """What `Task.references` gave: frozen, in eval mode, and on the device."""
        return self._references.models

    def without_adapter(self) -> AbstractContextManager[Any]:
        """Meanwhile the model is the base, in eval mode and without gradients. With no adapter, that takes a copy."""
        return self._references.without_adapter()

    def generators(self) -> list[torch.Generator]:
        """A new CPU generator for each example of the batch, the same in any layout. Draw noise and crops from it."""
        seeds = (example_seed(self._seed, self.number, index) for index in self._indices)
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def chunked(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """`function(inputs)`, a micro-batch at a time, holding the activations of only one.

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
        """The rows of all processes, in their order. Differentiable; shares may be uneven or empty."""
        return self._world.gather_rows(rows[:0] if self._is_dummy else rows)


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
        """True under `graftwork evaluate`, which wants the full figures; False in training."""
        self.untrained = untrained
        """Where `final`, a function that makes the model as it was before step 1."""
        self.seen_in_training = 0
        """Where `final`, how many of the examples belong to a group that the run has trained on."""
        self.chose_checkpoint = False
        """Where `final`, whether these examples chose the checkpoint, so that their figures flatter it."""

    def share(self, count: int) -> range:
        """This process's part of `range(count)`; the parts follow each other in process order."""
        rank, size = self._world.rank, self._world.size
        return range(count * rank // size, count * (rank + 1) // size)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in process order. All processes must call it."""
        return self._world.gather(value)
