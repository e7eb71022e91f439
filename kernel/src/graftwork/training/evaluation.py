"""Computing validation losses and the task's own metrics. The batches are the same in every evaluation."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from graftwork.contracts.step import Context, Step
from graftwork.contracts.values import Evaluation
from graftwork.data.store import Dataset
from graftwork.errors import UserError
from graftwork.prepared.batches import Plan, divide
from graftwork.progress import track
from graftwork.run import files
from graftwork.seeds import derive_seed
from graftwork.settings.schema import TrainSettings
from graftwork.training.objective import EXAMPLES, MicroBatch, Objective, Term, Totals

SEED = derive_seed("evaluation")
_SAMPLE_FOR_LOSS = 128


def evaluate(objective: Objective, dataset: Dataset, settings: TrainSettings, context: Context) -> Evaluation:
    """The caller sets eval mode and autocast.

    Each of several datasets is evaluated as `NAME/METRIC`. `METRIC` is their mean, weighted by share of an epoch.
    """
    if not dataset._parts:
        return _evaluate_one(objective, dataset, settings, context)
    shares = dict(zip(dataset._names, Plan.of(dataset.tables["train"], settings).drawn, strict=True))
    results = {name: _evaluate_one(objective, part, settings, context) for name, part in dataset._parts.items()}
    metrics = {}
    for metric in dict.fromkeys(metric for result in results.values() for metric in result.metrics):
        having = {name: result.metrics[metric] for name, result in results.items() if metric in result.metrics}
        metrics[metric] = float(np.average([*having.values()], weights=[max(1, shares[name]) for name in having]))
    metrics |= {f"{name}/{key}": value for name, result in results.items() for key, value in result.metrics.items()}
    media = {f"{name}-{file}": content for name, result in results.items() for file, content in result.media.items()}
    return Evaluation(metrics, media)


@torch.no_grad()
def _evaluate_one(objective: Objective, dataset: Dataset, settings: TrainSettings, context: Context) -> Evaluation:
    """Whole batches go to a process, so the number of processes changes no metric."""
    task, device, world = objective.task, objective.references.device, context._world
    size = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    # Shuffled, since neighbours in a file are alike, and a coupled loss would find few negatives among them.
    order = np.random.RandomState(0).permutation(len(dataset))
    if context.final and task.main_metrics:
        order = order[:_SAMPLE_FOR_LOSS]
    starts = range(0, len(order), settings.batch_size)[world.rank :: world.size]
    own, sums = Totals(), []
    for start in track(starts, "Evaluating", len(starts)):
        batch = order[start : start + settings.batch_size]
        for number, part in enumerate(divide(batch, 0, 1, None if task.coupled else size)):
            device.seed(derive_seed(SEED, start, number))
            with torch.autocast("cpu", enabled=False):  # as in training, where collating is outside the forward pass
                micro = MicroBatch(task, dataset, SEED, 0, part.tolist())
            step = Step(0, SEED, micro.indices, size, world.alone(), objective.references, epoch=context.epoch)
            for name, term in all_terms(objective, micro.on(world.device), step).items():
                sums.append((name, term, int(micro.counts.get(term.counted_as, micro.counts[EXAMPLES]))))
    for name, term, count in sums:  # read only now, so that the device never waits for the next batch
        own.add(name, term.value.item(), count, term.weight)
    totals = Totals()
    for terms in world.gather(dict(own.terms)):
        totals.update(Totals(terms))
    device.seed(SEED)
    result = task.evaluate(objective.model, dataset, context)
    metrics = totals.means() | {name: float(value) for name, value in result.metrics.items()}
    return Evaluation(world.broadcast(metrics), result.media)


def all_terms(objective: Objective, micro: MicroBatch, step: Step) -> dict[str, Term]:
    """The loss terms of all phases. Autograd stays on for a named phase, whose loss may have a gradient penalty."""
    terms: dict[str, Term] = {}
    for phase in objective.phase_names:
        with torch.set_grad_enabled(phase is not None):
            found = objective.terms(micro, replace(step, phase=phase))
        terms |= {name: term._replace(value=term.value.detach()) for name, term in found.items()}
    return terms


def _media_folder(run: Path, step: int) -> Path:
    return run / "media" / f"step-{step:08}"


def remove_media(run: Path, step: int) -> None:
    if (folder := _media_folder(run, step)).exists():
        files.remove(folder)


def write_media(run: Path, step: int, evaluation: Evaluation) -> tuple[Path, ...]:
    folder = _media_folder(run, step)
    if not evaluation.media:
        return ()
    remove_media(run, step)  # left over if this step is being repeated after a crash
    with files.atomic(folder) as partial:
        write_files(partial, evaluation)
    return tuple(folder / name for name in evaluation.media)


def write_files(folder: Path, evaluation: Evaluation) -> None:
    folder.mkdir()
    for name, content in evaluation.media.items():
        if Path(name).name != name or not isinstance(content, bytes):
            raise UserError(f'Evaluation.media["{name}"]: give a plain file name, and the file\'s content as bytes.')
        (folder / name).write_bytes(content)
