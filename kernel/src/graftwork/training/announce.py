"""What is logged about the device and the model before step 1."""

from __future__ import annotations

import logging

import torch

from graftwork.contracts.task import Task
from graftwork.contracts.world import World
from graftwork.errors import counted
from graftwork.model.assembly import Assembly
from graftwork.progress import readable_size
from graftwork.settings.schema import TrainSettings
from graftwork.training.micro_batches import has_batch_norm

log = logging.getLogger("graftwork")


def announce(task: Task, assembly: Assembly, settings: TrainSettings, world: World, model_bytes: int) -> None:
    parameters = list(assembly.model.parameters())
    line = f"Device: {world.device}"
    if world.device.type == "cpu":
        line += f" ({counted(torch.get_num_threads(), 'thread')})"
    line += f", precision {settings.precision}"
    if settings.frozen != "fp32":
        line += f", frozen weights in {settings.frozen}"
    if world.size > 1:
        line += f", {world.size} processes ({settings.strategy.replace('auto', 'ddp')})"
    log.info("%s", line)
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    log.info(
        "Parameters: %s trainable (%s) of %s in total (%s)",
        f"{sum(p.numel() for p in trainable):,}",
        readable_size(sum(p.nbytes for p in trainable)),
        f"{sum(p.numel() for p in parameters):,}",
        readable_size(model_bytes),
    )
    if assembly.adapter and task.base is None and "base" not in task.assets:
        log.warning("There is no --base, so the adapter trains on top of frozen random weights.")
    if (world.size > 1 or settings.micro_batch_size) and has_batch_norm(assembly.model):
        log.warning("The model has BatchNorm, so its gradient depends on micro-batches and processes.")
