"""One optimizer step: the same gradient whatever the micro-batches and processes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftwork.contracts.step import Step
from graftwork.contracts.strategy import gradients
from graftwork.data.batches import divide
from graftwork.errors import UserError
from graftwork.seeds import derive_seed
from graftwork.training import memory
from graftwork.training.learner import Learner
from graftwork.training.objective import EXAMPLES, MicroBatch, Totals


@dataclass(frozen=True)
class Outcome:
    totals: Totals
    norms: Tensor
    grad_norm: float
    not_finite: str | None
    """What kept the update from being applied: a loss term, or the gradient."""


def take_step(
    learner: Learner, number: int, batch: np.ndarray, rate_factor: float, upcoming: np.ndarray | None = None
) -> Outcome:
    """Take update `number`, counted from 1, on the examples `batch`. Meanwhile, collate the `upcoming` ones."""
    strategy, optimizer, scaler = learner.strategy, learner.optimizer, learner.scaler
    parameters, buffers_before = list(learner.parameters.values()), [buffer.clone() for buffer in learner.buffers]
    with memory.explaining_a_large_batch(learner):
        micros, counts = accumulate(learner, number, batch, upcoming)
        if scaler:
            gradients(parameters)
            scaler.unscale_(optimizer)
        norms = strategy.gradient_norms(parameters)
        totals, grad_norm = _add_up(learner, micros, counts, norms)
        not_finite = _first_not_finite(totals, grad_norm)
        if not_finite:
            for buffer, before in zip(learner.buffers, buffers_before, strict=True):  # running statistics saw it too
                buffer.copy_(before)
        else:
            for group, peak in zip(optimizer.param_groups, learner.peak_rates, strict=True):
                group["lr"] = peak * rate_factor
            strategy.step(
                optimizer, parameters, min(1.0, (learner.settings.clip_norm or math.inf) / (grad_norm + 1e-6))
            )
            if learner.average:
                learner.average.update(number)
    if scaler:
        scaler.update()
    optimizer.zero_grad()
    return Outcome(totals, norms, grad_norm, not_finite)


def accumulate(
    learner: Learner, number: int, batch: np.ndarray, upcoming: np.ndarray | None = None
) -> tuple[list[MicroBatch], dict[str, float]]:
    """Leave the whole batch's gradient in the parameters. Returns this process's work, and the counts of all."""
    world, seed = learner.world, learner.settings.seed
    micros = learner.feed.take(functools.partial(_micro_batches, learner, number), batch)
    # Every loss is divided by the count of the whole step, so that is added up first.
    names = sorted(micros[0].counts)
    own = [float(sum(micro.counts[name] for micro in micros if not micro.is_dummy)) for name in names]
    counts = dict(zip(names, world.sum(own), strict=True))
    collating = learner.feed.working_ahead(functools.partial(_micro_batches, learner, number + 1), upcoming)
    with collating, learner.strategy.running():
        for index, micro in enumerate(micros):
            learner.device.seed(derive_seed(seed, "step", number, world.rank, index))
            step = Step(number, seed, micro.indices, learner.micro_batch_size, world, learner.device, micro.is_dummy)
            is_last = micro is micros[-1]
            learner.strategy.backward(is_last, micro.on(world.device), step, counts, is_last)
    return micros, counts


def _micro_batches(learner: Learner, number: int, batch: np.ndarray) -> list[MicroBatch]:
    world, limit = learner.world, None if learner.task.coupled else learner.micro_batch_size
    collate = functools.partial(MicroBatch, learner.task, learner.dataset, learner.settings.seed, number)
    micros = [collate(part.tolist()) for part in divide(batch, world.rank, world.size, limit)]
    needed = 1  # a process without examples must still take part in the collectives
    if learner.strategy.equal_micro_batches:
        needed = max(len(divide(batch, rank, world.size, limit)) for rank in range(world.size))
    return micros + [collate(batch[-1:].tolist(), is_dummy=True) for _ in range(needed - len(micros))]


def _add_up(
    learner: Learner, micros: Sequence[MicroBatch], counts: dict[str, float], norms: Tensor
) -> tuple[Totals, float]:
    """The step's one wait for the device: all sums, the gradient's norm and the penalty are read together."""
    weights = {name: term.weight for name, term in micros[0].terms.items()}
    if any(micro.terms.keys() != weights.keys() for micro in micros):
        raise UserError(f"{type(learner.task).__name__}.loss must return the same terms for every batch.")
    penalty, real = micros[-1].penalty, [micro for micro in micros if not micro.is_dummy]
    scalars = [micro.terms[name].value for name in weights for micro in real]
    scalars += [torch.linalg.vector_norm(norms), norms.new_zeros(()) if penalty is None else penalty.reshape(())]
    *sums, grad_norm, cost = torch.stack([scalar.to(norms) for scalar in scalars]).tolist()
    own = [sum(sums[index * len(real) : (index + 1) * len(real)], 0.0) for index in range(len(weights))]
    totals = Totals()
    for (name, weight), total in zip(weights.items(), learner.world.sum(own), strict=True):
        totals.add(name, total, counts.get(name, counts[EXAMPLES]), weight)
    if penalty is not None:
        totals.add("penalty", cost, 1, 1)
    return totals, grad_norm


def _first_not_finite(totals: Totals, grad_norm: float) -> str | None:
    for name, (total, *_) in totals.terms.items():
        if not math.isfinite(total):
            return f'the loss term "{name}"'
    return None if math.isfinite(grad_norm) else "the gradient"
