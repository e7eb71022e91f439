"""Validation: the losses over fixed batches, each example once, and the task's own figures."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch

from graftwork.data.batches import derive_seed, divide
from graftwork.data.store import Dataset
from graftwork.device import Device
from graftwork.engine.context import Context, Step
from graftwork.engine.objective import EXAMPLES, MicroBatch, Objective, Totals
from graftwork.engine.world import World
from graftwork.errors import UserError
from graftwork.progress import track
from graftwork.run import files
from graftwork.settings import TrainSettings
from graftwork.task import Evaluation

SEED = derive_seed("evaluation")


@torch.no_grad()
def evaluate(
    objective: Objective, dataset: Dataset, settings: TrainSettings, device: Device, world: World, context: Context
) -> Evaluation:
    """The caller sets eval mode and autocast. Whole batches go to a process, so the layout changes no figure."""
    task = objective.task
    size = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
    # Shuffled, since neighbours in a file are alike, and a coupled loss would find few negatives among them.
    order = np.random.RandomState(0).permutation(len(dataset))
    starts = range(0, len(order), settings.batch_size)[world.rank :: world.size]
    own = Totals()
    for start in track(starts, "Evaluating", len(starts)):
        batch = order[start : start + settings.batch_size]
        for number, part in enumerate(divide(batch, 0, 1, None if task.coupled else size)):
            device.seed(derive_seed(SEED, start, number))
            micro = MicroBatch(task, dataset, part.tolist(), seed=SEED)
            step = Step(0, SEED, micro.indices, size, world.alone())
            for name, term in objective.terms(micro, step, world.device).items():
                own.add(name, term.value.item(), int(micro.counts.get(name, micro.counts[EXAMPLES])), term.weight)
    totals = Totals()
    for terms in world.gather(dict(own.terms)):
        totals.update(Totals(terms))
    device.seed(SEED)
    result = task.evaluate(objective.model, dataset, context)
    metrics = totals.means() | {name: float(value) for name, value in result.metrics.items()}
    return Evaluation(world.broadcast(metrics), result.media)


def write_media(run: Path, step: int, evaluation: Evaluation) -> tuple[Path, ...]:
    folder = run / "media" / f"step-{step:08}"
    if not evaluation.media:
        return ()
    if folder.exists():  # from steps that were lost and are now taken again
        files.remove(folder)
    with files.atomic(folder) as partial:
        partial.mkdir()
        for name, content in evaluation.media.items():
            if Path(name).name != name or not isinstance(content, bytes):
                raise UserError(
                    f'Evaluation.media["{name}"]: give a plain file name, and the file\'s content as bytes.'
                )
            (partial / name).write_bytes(content)
    return tuple(folder / name for name in evaluation.media)
