"""The model and its optimizer, set up on this process's device."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import torch.distributed as dist

from graftwork.contracts.device import Device, recomputed
from graftwork.contracts.strategy import Strategy
from graftwork.contracts.weights import persistent_buffers
from graftwork.data.store import Dataset
from graftwork.distributed.fabric import make_fabric
from graftwork.distributed.world import World
from graftwork.errors import counted
from graftwork.model import frozen
from graftwork.model.assembly import BASE_WEIGHTS, assemble
from graftwork.model.job import Job
from graftwork.progress import size
from graftwork.run.checkpoints import Checkpoint
from graftwork.training import memory
from graftwork.training.average import Average
from graftwork.training.compiling import compile_blocks
from graftwork.training.feed import Feed
from graftwork.training.groups import parameter_groups
from graftwork.training.objective import Objective
from graftwork.training.request import strategy_of

log = logging.getLogger("graftwork")


class Learner:
    def __init__(
        self, job: Job, device: Device, dataset: Dataset, world: World, start: Checkpoint | None = None
    ) -> None:
        self.device, self.dataset, self.world = device, dataset, world
        self.settings = settings = job.config.train
        self.strategy: Strategy = strategy_of(settings)(settings, world)
        self.fabric = make_fabric(self.strategy.fabric_strategy(), world, settings.precision)
        self.scaler: torch.amp.GradScaler | None = getattr(self.fabric.strategy.precision, "scaler", None)
        is_never_whole = settings.frozen != "fp32" or self.strategy.shares(settings)[0] < 1
        self.task = task = job.task(world.device, "streamed" if is_never_whole else "now")
        self.lengths = np.asarray(task.lengths(dataset), np.int64)

        with memory.explaining_a_large_model():
            self.assembly = assemble(task, job.config.make("adapter"), device, settings.seed)
            self.model = model = self.assembly.model.train()
            if start is not None:
                self.assembly.load(start)
            blocks = list(task.blocks(model))
            self._announce(frozen.forms(model, blocks, settings.frozen), adapted="adapter" in job.config.names)
            frozen.compress(model, blocks, settings.frozen, world.device)
            self.strategy.place(model, blocks)
        device.tune(model)
        if settings.compile:
            compile_blocks(blocks, world.device)
        for block in blocks if settings.recompute else ():
            block.forward = functools.partial(recomputed, device, world.device, block.forward)

        self.objective = Objective(task, model)
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.buffers = list(persistent_buffers(model).values())
        if settings.micro_batch_size == "auto":
            chosen = min(world.gather(memory.choose_micro_batch_size(self)))
            self.settings = settings.model_copy(update={"micro_batch_size": chosen})
            if chosen * world.size < settings.batch_size:
                log.info("Micro-batch size: %d", chosen)
        optimizer = job.config.make("optimizer")
        self.optimizer = optimizer.build(parameter_groups(task, model, optimizer.settings), model)
        self.strategy.wrap(self.fabric, self.objective, [self.optimizer])
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.average = Average(self.parameters, settings.average) if settings.average else None
        self.feed = Feed(world.device)

    @property
    def micro_batch_size(self) -> int | None:
        return self.settings.micro_batch_size if isinstance(self.settings.micro_batch_size, int) else None

    @property
    def at_once(self) -> int:
        return self.micro_batch_size or math.ceil(self.settings.batch_size / self.world.size)

    @contextmanager
    def inferring(self, averaged: bool) -> Iterator[None]:
        """The model in eval mode and without gradients, the same in every process."""
        for buffer in self.buffers if self.world.size > 1 else ():
            dist.broadcast(buffer, src=0)
        self.model.eval()
        with (
            memory.explaining_a_large_batch(self),
            self.average.applied() if averaged and self.average else nullcontext(),
            self.strategy.running(),
            torch.no_grad(),
            self.fabric.autocast(),
        ):
            yield
        self.model.train()

    def _announce(self, forms: dict[int, str], adapted: bool) -> None:
        world, settings, parameters = self.world, self.settings, list(self.model.parameters())
        line = f"Device: {world.device}"
        if world.device.type == "cpu":
            line += f" ({counted(torch.get_num_threads(), 'thread')})"
        line += f", precision {settings.precision}"
        if forms:
            line += f", frozen weights in {settings.frozen}"
        if world.size > 1:
            line += f", {world.size} processes ({settings.strategy.replace('auto', 'ddp')})"
        log.info("%s", line)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        log.info(
            "Parameters: %s trainable (%s) of %s in total (%s)",
            f"{sum(p.numel() for p in trainable):,}",
            size(sum(p.nbytes for p in trainable)),
            f"{sum(p.numel() for p in parameters):,}",
            size(frozen.total_bytes(self.model, forms)),
        )
        if adapted and self.task.base is None and BASE_WEIGHTS not in self.task.assets:
            log.warning("There is no --base, so the adapter trains on top of frozen random weights.")
        if (world.size > 1 or settings.micro_batch_size) and memory.has_batch_norm(self.model):
            log.warning("The model has BatchNorm, so its gradient depends on micro-batches and processes.")
