"""Frozen models that a loss may use: the task's reference models, and the model without its adapter."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.task import Task
from graftwork.contracts.weights import evaluating, place
from graftwork.errors import UserError
from graftwork.model.assembly import BASE_WEIGHTS, Assembly, assemble, first_values, inherit
from graftwork.seeds import derive_seed
from graftwork.settings.schema import TrainSettings


@dataclass(eq=False)
class References:
    task: Task
    assembly: Assembly
    device: Device
    where: torch.device
    settings: TrainSettings
    is_sharded: bool = False

    @property
    def model(self) -> nn.Module:
        return self.assembly.model

    @functools.cached_property
    def models(self) -> dict[str, nn.Module]:
        with self._building(), _building_from_the_run(self.task):
            self.device.seed(derive_seed(self.settings.seed, "build"))
            return {name: self._frozen(model) for name, model in self.task.references().items()}

    @contextmanager
    def without_adapter(self) -> Iterator[nn.Module]:
        """Swap the initial weights in. A new adapter changes no output, so that gives the base model."""
        swaps = []
        for name, tensor in self._first_weights.items():
            owner, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(owner)
            held: Any = module._parameters if attribute in module._parameters else module._buffers
            swaps.append((held, attribute, held[attribute], tensor))

        def swap(*ignored: Any) -> None:
            for held, attribute, _, first in swaps:
                held[attribute] = first

        swap()
        # A sharding strategy puts the trained weights back whenever it gathers a block.
        hooks = [block.register_forward_pre_hook(swap) for block in self.task.blocks(self.model) if self.is_sharded]
        try:
            with evaluating(self.model), torch.no_grad():
                yield self.model
        finally:
            for hook in hooks:
                hook.remove()
            for held, attribute, trained, _ in swaps:
                held[attribute] = trained
            torch.clear_autocast_cache()  # a weight's 16-bit copy from here would carry no gradient

    @property
    def _first_weights(self) -> Mapping[str, Tensor]:
        assembly = self.assembly
        if assembly.originals is None:
            with self._building():
                again = assemble(self.task, assembly.adapter, self.device, self.settings).model
                assembly.originals = first_values(again) if assembly.adapter else self._frozen(again).state_dict()
        assembly.originals.update({name: tensor.to(self.where) for name, tensor in assembly.originals.items()})
        return assembly.originals

    @contextmanager
    def _building(self) -> Iterator[None]:
        with keeping_generators(self.device), torch.autocast(self.where.type, enabled=False):
            yield

    def _frozen(self, model: nn.Module) -> nn.Module:
        self.device.tune(place(model.requires_grad_(False), self.where))
        return model.eval()


class _RefusedBase:
    def __getattr__(self, name: str) -> Any:
        raise UserError(
            "references: --base is a run, and `self.base` is only the pretrained model beneath it. "
            "Call `self.build()` there, which has the run's weights, or use `step.without_adapter()`."
        )


@contextmanager
def _building_from_the_run(task: Task) -> Iterator[None]:
    """If `--base` is a run, make `task.build()` load that run's weights, and make using `task.base` an error."""
    if BASE_WEIGHTS not in task.assets:
        yield
        return
    base, build = task.base, task.build
    guard: Any = base and _RefusedBase()

    def with_the_runs_weights() -> nn.Module:
        task.base = base
        inherit(task, model := build())
        task.base = guard
        return model

    vars(task).update(base=guard, build=with_the_runs_weights)
    try:
        yield
    finally:
        task.base = base
        del vars(task)["build"]
