"""The model and its optimizers, set up on this process's device."""

from __future__ import annotations

import functools
import gc
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from graftwork.contracts.device import Device, recomputed
from graftwork.contracts.step import Step
from graftwork.contracts.storage import LazyWeight
from graftwork.contracts.strategy import Strategy
from graftwork.contracts.values import Group
from graftwork.contracts.weights import evaluating, persistent_buffers
from graftwork.contracts.world import World
from graftwork.data.store import Dataset
from graftwork.distributed.fabric import make_fabric
from graftwork.errors import UserError
from graftwork.model.assembly import assemble
from graftwork.model.job import Job, make_storage
from graftwork.model.references import References
from graftwork.prepared.batches import Plan
from graftwork.run.checkpoints import Checkpoint
from graftwork.seeds import derive_seed
from graftwork.settings.schema import TrainSettings
from graftwork.training import memory, micro_batches
from graftwork.training.announce import announce
from graftwork.training.average import Average, MeanWithStart
from graftwork.training.compiling import compile_blocks
from graftwork.training.feed import Feed
from graftwork.training.frozen_watch import FrozenWatch
from graftwork.training.objective import Objective, overrides
from graftwork.training.phases import Phase, require_one_phase_each
from graftwork.training.request import strategy_of

log = logging.getLogger("graftwork")


def total_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    if settings.steps is not None:
        return settings.steps
    return steps_per_epoch * (1 if settings.epochs is None else settings.epochs)


class Learner:
    def __init__(
        self, job: Job, device: Device, dataset: Dataset, world: World, start: Checkpoint | None = None
    ) -> None:
        self.device, self.dataset, self.world = device, dataset, world
        self.settings = settings = job.config.train
        self.strategy: Strategy = strategy_of(settings)(settings, world)
        self.fabric = make_fabric(self.strategy.fabric_strategy(), world, settings.precision)
        self.scaler: torch.amp.GradScaler | None = getattr(self.fabric.strategy.precision, "scaler", None)
        storage = make_storage(settings.frozen)
        world.equal_calls = self.strategy.equal_calls
        self.task = task = job.task(world.device, storage.defer or self.strategy.defer)
        self.lengths = np.asarray(task.lengths(dataset), np.int64)

        with memory.explaining_a_large_model():
            self.assembly = assemble(task, job.config.make("adapter"), device, settings)
            self.model = model = self.assembly.model.train()
            self.saved_at_first = set(self.assembly.saved)
            self.trainable_at_first = {name for name, p in model.named_parameters() if p.requires_grad}
            if start is not None:
                self.assembly.load(start)
            blocks = list(task.blocks(model))
            announce(task, self.assembly, settings, world, storage.size(model, blocks))
            storage.compress(model, blocks, world.device)
            needs_all_weights = overrides(task, "penalty") or overrides(task, "phases")
            self.strategy.place(model, [] if needs_all_weights else blocks)
        device.tune(model)
        if settings.compile:
            compile_blocks(blocks, world.device, settings.precision)
        for block in blocks if settings.recompute else ():
            block.forward = functools.partial(recomputed, device, world.device, block.forward)

        self.references = References(task, self.assembly, device, world.device, settings, world.equal_calls)
        with memory.explaining_a_large_model():
            self.references.models  # noqa: B018  built now, so that their mistakes come before step 1
        self.objective = Objective(self.references)
        self.weights = dict(model.named_parameters())
        self.parameters = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        """The weights that have been trainable at some point."""
        self.plan = Plan.of(dataset, settings, self.lengths, task.shared_work(dataset))
        self.epoch = 0
        self.total_steps = total_steps(settings, self.plan.steps_per_epoch)
        self.buffers = list(persistent_buffers(model).values())
        if settings.micro_batch_size == "auto":
            self._resolve_auto_micro_batches(blocks)
        chosen_phases: Any = task.phases(model) or {None: self.weights.values()}
        self.phases = [
            Phase(name, group if isinstance(group, Group) else Group(group), job.config.make("optimizer"))
            for name, group in chosen_phases.items()
        ]
        self.average = Average({}, settings.average) if settings.average else None
        if settings.keep_base:
            self.average = MeanWithStart({}, settings.keep_base)
        self._set_up_optimizers()
        self._scale_adapter_update()  # now, so that an adapter that cannot do it is refused before step 1
        self.feed = Feed(world.device, overrides(task, "augment"))
        self.has_after_step = overrides(task, "after_step")
        may_write = self.has_after_step or overrides(task, "before_epoch")
        self._watch = FrozenWatch(self.references, self.strategy, self.weights) if may_write else None

    def _resolve_auto_micro_batches(self, blocks: list[torch.nn.Module]) -> None:
        settings, world = self.settings, self.world
        size = min(world.gather(self._choose_micro_batch_size()))
        tokens = settings.micro_batch_tokens
        if not tokens and not settings.recompute and micro_batches.helps_on_cpu(self.objective, world.device):
            tokens = micro_batches.tokens_on_cpu(blocks)
        self.settings = settings.model_copy(update={"micro_batch_size": size, "micro_batch_tokens": tokens})
        if size * world.size < settings.batch_size:
            log.info("Micro-batch size: %d", size)

    def _choose_micro_batch_size(self) -> int:
        if self.world.device.type == "cuda":  # elsewhere a trial is of no use, since running out of memory is fatal
            return self._try_batch(np.argsort(-self.lengths, kind="stable")[: self.at_once].tolist())
        if micro_batches.helps_on_cpu(self.objective, self.world.device):
            return micro_batches.size_on_cpu(self.lengths, self.at_once)
        return self.at_once

    def _try_batch(self, longest: list[int]) -> int:
        step = Step(1, 0, (), None, self.world, self.references, self.objective.phase_names[0], 0, self.total_steps)
        return micro_batches.largest_that_fits(self.objective, self.strategy, self.dataset, longest, step)

    def _set_up_optimizers(self) -> None:
        require_one_phase_each(self.phases, self.parameters, self.task)
        for phase in self.phases:
            phase.include(self.parameters, self.task, self.model)
        if self.average:
            self.average.include(self.parameters)
        # DDP must fill its buckets as it would in a resumed run, so weights that were frozen again are included.
        with _requiring_grad(self.parameters.values(), True):
            self.strategy.wrap(self.fabric, self.objective, [phase.optimizer for phase in self.phases])

    def _scale_adapter_update(self) -> None:
        """For `train.keep_base`, the adapter says how its own parameters are averaged with the base model."""
        adapter = self.assembly.adapter
        if adapter is None or not isinstance(self.average, MeanWithStart):
            return
        with self.strategy.unsharded(), torch.no_grad():
            scaled = adapter.scaled_update(self.model, 1 - self.average.decay)
            by_name = {name: scaled[p].clone() for name, p in self.model.named_parameters() if p in scaled}
        for name in by_name.keys() & self.parameters.keys():
            self.average.tensors[name] = self.strategy.part(self.parameters[name], by_name[name])

    def include_unfrozen(self) -> None:
        unfrozen = [
            name for name, weight in self.weights.items() if weight.requires_grad and name not in self.parameters
        ]
        if not unfrozen:
            return
        if compressed := [name for name in unfrozen if isinstance(self.weights[name], LazyWeight)]:
            raise UserError(
                f"{compressed[0]} was unfrozen, but is stored in {self.settings.frozen}. "
                "Start a new run with train.frozen=fp32; `--base` with this one keeps what it has learned."
            )
        self.assembly.unfreeze({name: self.strategy.whole(self.weights[name]) for name in unfrozen})
        self.model.zero_grad()  # a weight that was unfrozen within a step has part of its gradient
        self.parameters = {name: w for name, w in self.weights.items() if w.requires_grad or name in self.parameters}
        self._set_up_optimizers()
        if self.world.size > 1:
            gc.collect()  # the earlier DDP wrapper's hooks are removed only when it is collected

    def training_only(self, phase: Phase) -> AbstractContextManager[None]:
        if phase.name is None:
            return nullcontext()
        return _requiring_grad((p for p in self.parameters.values() if p not in phase.all_parameters), False)

    def step_info(
        self, number: int, indices: Sequence[int], phase: Phase | None = None, is_dummy: bool = False
    ) -> Step:
        return Step(
            number,
            self.settings.seed,
            indices,
            self.micro_batch_size,
            self.world,
            self.references,
            phase=phase.name if phase else None,
            epoch=self.epoch,
            total=self.total_steps,
            _is_dummy=is_dummy,
        )

    @torch.no_grad()
    def after_step(self, number: int, indices: Sequence[int]) -> None:
        self._share_buffers()
        self.device.seed(derive_seed(self.settings.seed, "after", number))
        self.task.after_step(self.model, self.step_info(number, indices))
        if number == 1 and self._watch:
            self._watch.require_same_references()

    def before_saving(self) -> None:
        """Note frozen weights that were unfrozen or modified, which a checkpoint would otherwise leave out."""
        self.include_unfrozen()
        self._scale_adapter_update()
        if self._watch:
            self._watch.save_what_has_changed()

    def _share_buffers(self) -> None:
        for buffer in self.buffers if self.world.size > 1 else ():
            dist.broadcast(buffer, src=0)

    @property
    def micro_batch_size(self) -> int | None:
        return self.settings.micro_batch_size if isinstance(self.settings.micro_batch_size, int) else None

    @property
    def at_once(self) -> int:
        """How many examples this process runs at a time."""
        return self.micro_batch_size or math.ceil(self.settings.batch_size / self.world.size)

    @contextmanager
    def inferring(self, averaged: bool) -> Iterator[None]:
        """The model in eval mode and without gradients, the same in every process."""
        self._share_buffers()
        if averaged:
            self._scale_adapter_update()
        with (
            evaluating(self.model),
            memory.explaining_a_large_batch(self.world.device, self.at_once),
            self.average.applied() if averaged and self.average else nullcontext(),
            self.strategy.unsharded(),
            torch.no_grad(),
            self.fabric.autocast(),
        ):
            yield


@contextmanager
def _requiring_grad(parameters: Iterable[torch.Tensor], wanted: bool) -> Iterator[None]:
    changed = [parameter.requires_grad_(wanted) for parameter in parameters if parameter.requires_grad != wanted]
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not wanted)
