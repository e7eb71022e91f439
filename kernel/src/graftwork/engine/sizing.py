"""`train.micro_batch_size=auto`, and what to say when memory runs out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import nn

from graftwork.data.store import Dataset
from graftwork.engine.context import Step
from graftwork.engine.objective import MicroBatch, Objective
from graftwork.engine.world import World
from graftwork.weights import persistent_buffers

ROWS_ON_CPU = 2048
"""Enough for full speed in a matrix product, and few enough for a layer's activations to stay in cache."""


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def choose_size(
    objective: Objective,
    dataset: Dataset,
    lengths: np.ndarray,
    share: int,
    world: World,
    autocast: Callable[[], AbstractContextManager[Any]],
) -> int:
    """At most a process's `share` of the batch. Memory is tried on CUDA alone: elsewhere, running out is fatal."""
    if world.device.type == "cuda":
        longest = np.argsort(-lengths, kind="stable")[:share].tolist()
        return largest_that_fits(objective, dataset, longest, world.alone(), autocast)
    # Dividing a coupled batch costs a second forward pass.
    if world.device.type != "cpu" or objective.task.coupled or has_batch_norm(objective.model):
        return share
    parts = max(1, round(share * float(lengths.mean()) / ROWS_ON_CPU))
    return -(-share // parts)


def largest_that_fits(objective: Objective, dataset: Dataset, longest: list[int], world: World, autocast: Any) -> int:
    """Halve until the longest examples pass, with room left for the optimizer's state."""
    task, model = objective.task, objective.model
    buffers = {name: buffer.clone() for name, buffer in persistent_buffers(model).items()}
    ballast = [torch.empty(3, *p.shape, device=p.device) for p in model.parameters() if p.requires_grad]
    count = len(longest)
    while count > 1:
        micro = MicroBatch(task, dataset, longest if task.coupled else longest[:count], step=1)
        try:
            with autocast():
                loss = objective(micro, Step(1, 0, micro.indices, count, world), micro.counts, 1, True)
            loss.backward()
            break
        except torch.OutOfMemoryError:
            loss, count = None, count // 2
    del ballast
    model.zero_grad()
    for name, buffer in persistent_buffers(model).items():
        buffer.copy_(buffers[name])
    return count


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
