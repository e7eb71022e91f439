"""One optimizer step. Its gradient does not depend on the micro-batch size or the number of processes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from graftwork.errors import UserError
from graftwork.prepared.batches import divide, within_tokens
from graftwork.seeds import derive_seed
from graftwork.training import memory
from graftwork.training.learner import Learner
from graftwork.training.objective import EXAMPLES, MicroBatch, Totals, overrides
from graftwork.training.phases import Phase


@dataclass(frozen=True)
class Work:
    """This process's micro-batches of step `number`, and the counts of all processes."""

    number: int
    micros: list[MicroBatch]
    counts: dict[str, float]


@dataclass
class Outcome:
    totals: Totals = field(default_factory=Totals)
    norms: list[tuple[list[str], Tensor]] = field(default_factory=list)
    """For each phase, the parameters that trained, and their gradients' norms."""
    grad_norm: float = 0.0
    lr: float = 0.0
    not_finite: str | None = None
    """What kept an update from being applied: a loss term, or the gradient."""


def take_step(
    learner: Learner, number: int, batch: np.ndarray, lr_factor: float, upcoming: np.ndarray | None = None
) -> Outcome:
    """Take step `number`, counted from 1, on the examples `batch`. Meanwhile, collate the `upcoming` ones."""
    learner.include_unfrozen()
    if learner.has_after_step and overrides(learner.task, "checkpoint_state"):
        upcoming = None  # its batch may depend on what `after_step` does, as it would after a resume
    work = fetch_work(learner, number, batch)
    outcome = Outcome()
    with memory.explaining_a_large_batch(learner.world.device, learner.at_once):
        for phase in learner.phases:
            ahead = upcoming if phase is learner.phases[-1] else None
            collating = learner.feed.working_ahead(functools.partial(_micro_batches, learner, number + 1), ahead)
            with learner.training_only(phase):
                _update(learner, phase, work, lr_factor, collating, outcome)
            if outcome.not_finite:
                break
    if learner.scaler:
        learner.scaler.update()
    if learner.has_after_step:
        learner.after_step(number, batch.tolist())
    if learner.average and not outcome.not_finite:
        learner.average.update(number)
    return outcome


def fetch_work(learner: Learner, number: int, batch: np.ndarray) -> Work:
    """Every loss is divided by the count of the whole step, so that is added up first."""
    micros = learner.feed.take(functools.partial(_micro_batches, learner, number), batch)
    names = sorted(micros[0].counts)
    own = [float(sum(micro.counts[name] for micro in micros if not micro.is_dummy)) for name in names]
    return Work(number, micros, dict(zip(names, learner.world.sum(own), strict=True)))


def accumulate(learner: Learner, phase: Phase, work: Work) -> None:
    """Run the forward and backward pass of each micro-batch, so that the gradients are those of the whole batch."""
    world = learner.world
    phase_name = [] if phase.name is None else [phase.name]
    for index, micro in enumerate(work.micros):
        learner.device.seed(derive_seed(learner.settings.seed, "step", work.number, world.rank, index, *phase_name))
        step = learner.step_info(work.number, micro.indices, phase, micro.is_dummy)
        is_last = micro is work.micros[-1]
        learner.strategy.backward(is_last, micro.on(world.device), step, work.counts, is_last)


def _update(
    learner: Learner,
    phase: Phase,
    work: Work,
    lr_factor: float,
    collating: AbstractContextManager[None],
    outcome: Outcome,
) -> None:
    trainable = {name: parameter for name, parameter in phase.parameters.items() if parameter.requires_grad}
    if not trainable:
        if phase.name is None:
            raise UserError(f"Step {work.number}: every weight is frozen. Leave some that require a gradient.")
        return
    parameters = list(trainable.values())
    buffers_before = [buffer.clone() for buffer in learner.buffers]
    # The next batch is usually collated while the model runs. But `augment` uses the global generators, as dropout
    # does, so with it the batch is collated later, while the host waits for the device.
    with nullcontext() if learner.feed.augments else collating:
        accumulate(learner, phase, work)
    if learner.scaler:
        learner.strategy.gradients(parameters)
        learner.scaler.unscale_(phase.optimizer)
    norms = learner.strategy.gradient_norms(parameters)
    learner.feed.upload()
    with collating if learner.feed.augments else nullcontext():
        totals, grad_norm = _add_up(learner, work, norms)
    outcome.totals.update(totals)
    outcome.norms.append((list(trainable), norms))
    outcome.grad_norm = math.hypot(outcome.grad_norm, grad_norm)
    outcome.lr = outcome.lr or float(phase.optimizer.param_groups[phase.logged_group]["lr"]) * lr_factor
    outcome.not_finite = _first_not_finite(totals, grad_norm)
    if outcome.not_finite:
        for buffer, before in zip(learner.buffers, buffers_before, strict=True):  # undo the running statistics
            buffer.copy_(before)
    elif totals.terms:  # a phase whose loss has no terms is skipped in this step
        clipping = min(1.0, (learner.settings.clip_norm or math.inf) / (grad_norm + 1e-6))
        _apply(learner, phase, parameters, lr_factor, clipping)
    phase.optimizer.zero_grad()
    for parameter in parameters:
        parameter.grad = None


def _apply(learner: Learner, phase: Phase, parameters: Sequence[Tensor], lr_factor: float, clipping: float) -> None:
    """The schedule scales the learning rates for this update only, so the optimizer's own scheduler works too."""
    if lr_factor == 1:
        learner.strategy.step(phase.optimizer, parameters, clipping)
        return
    peak_lrs = [(group, group["lr"]) for group in phase.optimizer.param_groups]
    for group, peak_lr in peak_lrs:
        group["lr"] = peak_lr * lr_factor
    learner.strategy.step(phase.optimizer, parameters, clipping)
    for group, peak_lr in peak_lrs:
        if group["lr"] != peak_lr * lr_factor:
            raise UserError(
                "schedule: the optimizer has a scheduler of its own, and two cannot set one learning rate. "
                "Set schedule=constant schedule.warmup=0."
            )
        group["lr"] = peak_lr


def _micro_batches(learner: Learner, number: int, batch: np.ndarray) -> list[MicroBatch]:
    world = learner.world
    collate = functools.partial(MicroBatch, learner.task, learner.dataset, learner.settings.seed, number)
    micros = [collate(part.tolist()) for part in _parts(learner, batch, world.rank)]
    needed = 1  # a process without examples must still take part in the collectives
    if learner.strategy.equal_micro_batches:
        needed = max(len(_parts(learner, batch, rank)) for rank in range(world.size))
    return micros + [collate(batch[-1:].tolist(), is_dummy=True) for _ in range(needed - len(micros))]


def _parts(learner: Learner, batch: np.ndarray, rank: int) -> list[np.ndarray]:
    if learner.task.coupled:
        return divide(batch, rank, learner.world.size, None)
    parts = divide(batch, rank, learner.world.size, learner.micro_batch_size)
    if tokens := learner.settings.micro_batch_tokens:
        return [smaller for part in parts for smaller in within_tokens(part, learner.lengths, tokens)]
    return parts


def _add_up(learner: Learner, work: Work, norms: Tensor) -> tuple[Totals, float]:
    """Read the losses, the gradient norm and the penalty together, so that an update waits for the device once."""
    micros, counts = work.micros, work.counts
    terms = micros[0].terms
    if any(micro.terms.keys() != terms.keys() for micro in micros):
        raise UserError(f"{type(learner.task).__name__}.loss must return the same terms for every batch.")
    penalty = micros[-1].penalty
    real = [micro for micro in micros if not micro.is_dummy]
    scalars = [micro.terms[name].value for name in terms for micro in real]
    scalars += [torch.linalg.vector_norm(norms), norms.new_zeros(()) if penalty is None else penalty.reshape(())]
    *sums, grad_norm, penalty_value = torch.stack([scalar.to(norms) for scalar in scalars]).tolist()
    own = [sum(sums[index * len(real) : (index + 1) * len(real)], 0.0) for index in range(len(terms))]
    totals = Totals()
    for (name, term), total in zip(terms.items(), learner.world.sum(own), strict=True):
        totals.add(name, total, counts.get(term.counted_as, counts[EXAMPLES]), term.weight)
    if penalty is not None and terms:
        totals.add("penalty", penalty_value, 1, 1)
    return totals, grad_norm


def _first_not_finite(totals: Totals, grad_norm: float) -> str | None:
    for name, (total, *_) in totals.terms.items():
        if not math.isfinite(total):
            return f'the loss term "{name}"'
    return None if math.isfinite(grad_norm) else "the gradient"
