"""One optimizer step: the same gradient whatever the micro-batches and processes."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from graftwork.compose import Config
from graftwork.data.batches import derive_seed, divide
from graftwork.data.store import Dataset
from graftwork.device import Device
from graftwork.engine import cluster, sizing
from graftwork.engine.assemble import BASE_WEIGHTS, assemble
from graftwork.engine.average import Average
from graftwork.engine.compiling import compile_blocks
from graftwork.engine.context import Step
from graftwork.engine.feed import Feed
from graftwork.engine.groups import parameter_groups
from graftwork.engine.objective import EXAMPLES, MicroBatch, Objective, Totals
from graftwork.engine.strategies import choose_strategy
from graftwork.engine.world import World
from graftwork.errors import UserError
from graftwork.progress import size
from graftwork.run import checkpoints
from graftwork.task import Task
from graftwork.weights import persistent_buffers

log = logging.getLogger("graftwork")


@dataclass(frozen=True)
class Outcome:
    totals: Totals
    norms: Tensor
    grad_norm: float
    not_finite: str | None
    """What kept the update from being applied: a loss term, or the gradient."""


class Learner:
    """The model and its optimizer, set up on this process's device."""

    def __init__(
        self,
        config: Config,
        task: Task,
        device: Device,
        dataset: Dataset,
        seat: cluster.Seat,
        world: World,
        start: Path | None = None,
    ) -> None:
        self.task, self.device, self.dataset, self.world = task, device, dataset, world
        self.settings = settings = config.train
        self.lengths = np.asarray(task.lengths(dataset), np.int64)
        precision = cluster.choose_precision(config, device)
        self.strategy = choose_strategy(settings, device, precision, task.coupled)(settings, seat, device, precision)

        adapter = config.make("adapter")
        with nullcontext() if world.device.type == "cpu" else self.strategy.fabric.init_module(empty_init=False):
            self.assembly = assemble(task, adapter, device, settings.seed)
        self.model = model = self.assembly.model.to(world.device).train()
        if start is not None:
            self.assembly.load(checkpoints.read(start, "model"), start)
        device.tune(model)
        self._announce(precision, adapted=adapter is not None)
        if settings.compile:
            compile_blocks(list(task.blocks(model)), world.device)
        for block in task.blocks(model) if settings.recompute else ():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

        self.objective = Objective(task, model)
        asked = settings.micro_batch_size
        self.micro_batch_size = min(world.gather(self._choose_size())) if asked == "auto" else asked
        optimizer = config.make("optimizer")
        self.strategy.set_up(
            self.objective, lambda: optimizer.build(parameter_groups(task, model, optimizer.settings), model)
        )
        self.peak_rates = [group["lr"] for group in self.strategy.optimizer.param_groups]
        self.average = Average(self.strategy.parameters, settings.average) if settings.average else None
        self._buffers = list(persistent_buffers(model).values())
        self._feed = Feed(world.device)

    @property
    def at_once(self) -> int:
        return self.micro_batch_size or math.ceil(self.settings.batch_size / self.world.size)

    def accumulate(
        self, number: int, batch: np.ndarray, upcoming: np.ndarray | None = None
    ) -> tuple[list[MicroBatch], dict[str, float]]:
        """Leave the whole batch's gradient in the parameters. Returns this process's work, and the counts of all."""
        world, strategy = self.world, self.strategy
        micros = self._feed.take(functools.partial(self._micro_batches, number), batch)
        names = sorted(micros[0].counts)
        own = [float(sum(micro.counts[name] for micro in micros if not micro.dummy)) for name in names]
        counts = dict(zip(names, world.sum(own), strict=True))
        ahead = self._feed.working_ahead(functools.partial(self._micro_batches, number + 1), upcoming)
        with self.explaining_memory(), ahead, strategy.accumulating():
            for index, micro in enumerate(micros):
                self.device.seed(derive_seed(self.settings.seed, "step", number, world.rank, index))
                step = Step(number, self.settings.seed, micro.indices, self.micro_batch_size, world, micro.dummy)
                strategy.backward(micro is micros[-1], micro, step, counts, world.size)
        return micros, counts

    def step(self, number: int, batch: np.ndarray, rate_factor: float, upcoming: np.ndarray | None = None) -> Outcome:
        """Take update `number`, counted from 1, on the examples `batch`. Meanwhile, collate the `upcoming` ones."""
        strategy, buffers = self.strategy, [buffer.clone() for buffer in self._buffers]
        micros, counts = self.accumulate(number, batch, upcoming)
        norms = strategy.gradient_norms()
        totals, grad_norm = self._add_up(micros, counts, norms)
        faults = [f'the loss term "{name}"' for name, (total, *_) in totals.terms.items() if not math.isfinite(total)]
        not_finite = next(iter(faults), None if math.isfinite(grad_norm) else "the gradient")
        if not_finite:
            strategy.update(None)
            for buffer, before in zip(self._buffers, buffers, strict=True):  # running statistics saw it too
                buffer.copy_(before)
        else:
            for group, peak in zip(strategy.optimizer.param_groups, self.peak_rates, strict=True):
                group["lr"] = peak * rate_factor
            with self.explaining_memory():
                strategy.update(min(1.0, (self.settings.clip_norm or math.inf) / (grad_norm + 1e-6)))
            if self.average:
                self.average.update(number)
        return Outcome(totals, norms, grad_norm, not_finite)

    @contextmanager
    def inferring(self, averaged: bool) -> Iterator[None]:
        """The model in eval mode, whole and without gradients."""
        self.model.eval()
        weights = self.average.applied() if averaged and self.average else nullcontext()
        with self.explaining_memory(), weights, self.strategy.whole(), torch.no_grad(), self.strategy.autocast():
            yield
        self.model.train()

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not sizing.is_out_of_memory(error):
                raise
            now = self.at_once
            raise UserError(
                f"Out of memory on {self.world.device}, with {now} example{'s' * (now > 1)} at a time. "
                f"Lower train.micro_batch_size (to {max(1, now // 2)}, or auto), or set train.recompute=true. "
                "Neither changes the gradient, and `graftwork resume` takes both."
            ) from error

    def _micro_batches(self, number: int, batch: np.ndarray) -> list[MicroBatch]:
        world, limit = self.world, None if self.task.coupled else self.micro_batch_size
        parts = divide(batch, world.rank, world.size, limit)
        needed = 1
        if self.strategy.equal_micro_batches:
            needed = max(len(divide(batch, rank, world.size, limit)) for rank in range(world.size))
        micros = [
            MicroBatch(self.task, self.dataset, part.tolist(), False, self.settings.seed, number) for part in parts
        ]
        # A process without examples must still take part in the collectives.
        return micros + [
            MicroBatch(self.task, self.dataset, batch[-1:].tolist(), True) for _ in range(needed - len(parts))
        ]

    def _add_up(self, micros: Sequence[MicroBatch], counts: dict[str, float], norms: Tensor) -> tuple[Totals, float]:
        """The step's one wait for the device."""
        weights = {name: term.weight for name, term in micros[0].terms.items()}
        if any(micro.terms.keys() != weights.keys() for micro in micros):
            raise UserError(f"{type(self.task).__name__}.loss must return the same terms for every batch.")
        penalty, real = micros[-1].penalty, [micro for micro in micros if not micro.dummy]
        scalars = [micro.terms[name].value for name in weights for micro in real]
        scalars += [torch.linalg.vector_norm(norms), *([] if penalty is None else [penalty.reshape(())])]
        values = iter(torch.stack([scalar.to(norms) for scalar in scalars]).tolist())
        own, grad_norm = [sum(itertools.islice(values, len(real)), 0.0) for _ in weights], next(values)
        totals = Totals()
        for (name, weight), total in zip(weights.items(), self.world.sum(own), strict=True):
            totals.add(name, total, counts.get(name, counts[EXAMPLES]), weight)
        if penalty is not None:
            totals.add("penalty", next(values), 1, 1)
        return totals, grad_norm

    def _choose_size(self) -> int:
        share, autocast = math.ceil(self.settings.batch_size / self.world.size), self.strategy.autocast
        return sizing.choose_size(self.objective, self.dataset, self.lengths, share, self.world, autocast)

    def _announce(self, precision: str, adapted: bool) -> None:
        world, parameters = self.world, list(self.model.parameters())
        layout = f", {world.size} processes ({self.settings.strategy.replace('auto', 'ddp')})" if world.size > 1 else ""
        threads = f" ({torch.get_num_threads()} threads)".replace("(1 threads", "(1 thread") * (
            world.device.type == "cpu"
        )
        log.info("Device: %s%s, precision %s%s", world.device, threads, precision, layout)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        log.info(
            "Parameters: %s trainable (%s) of %s in total (%s)",
            f"{sum(p.numel() for p in trainable):,}",
            size(sum(p.nbytes for p in trainable)),
            f"{sum(p.numel() for p in parameters):,}",
            size(sum(t.nbytes for t in (*parameters, *self.model.buffers()))),
        )
        if adapted and self.task.base is None and BASE_WEIGHTS not in self.task.assets:
            log.warning("There is no --base, so the adapter trains on top of frozen random weights.")
        divided = world.size > 1 or self.settings.micro_batch_size
        if divided and sizing.has_batch_norm(self.model):
            log.warning("The model has BatchNorm, so its gradient depends on micro-batches and processes.")
