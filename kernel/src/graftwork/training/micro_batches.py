"""Choosing the micro-batch size for `train.micro_batch_size=auto`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from graftwork.contracts.step import Step
from graftwork.contracts.strategy import Strategy
from graftwork.contracts.weights import persistent_buffers
from graftwork.data.store import Dataset
from graftwork.training.objective import MicroBatch, Objective

ROWS_ON_CPU = 2048
"""Enough for full speed in a matrix product, and few enough for a layer's activations to stay in cache."""
_ACTIVATION_BYTES = 950_000_000
_LEAST_TOKENS = 512
"""With fewer, matrix products are much slower."""


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def helps_on_cpu(objective: Objective, device: torch.device) -> bool:
    """Dividing a coupled batch would cost a second forward pass, and with BatchNorm it would change the gradient."""
    return device.type == "cpu" and not objective.task.coupled and not has_batch_norm(objective.model)


def size_on_cpu(lengths: np.ndarray, share: int) -> int:
    """Divide a process's `share` of the batch into equal parts of about `ROWS_ON_CPU` tokens."""
    parts = max(1, round(share * float(lengths.mean()) / ROWS_ON_CPU))
    return -(-share // parts)


def tokens_on_cpu(blocks: list[nn.Module]) -> int | None:
    """How many tokens' activations fit in the budget. Backward keeps about each linear layer's input and output."""
    layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    bytes_for_each = 4 * sum(layer.in_features + layer.out_features for layer in layers)
    return max(_LEAST_TOKENS, _ACTIVATION_BYTES // bytes_for_each) if layers else None


def largest_that_fits(
    objective: Objective, strategy: Strategy, dataset: Dataset, longest: list[int], step: Step
) -> int:
    """Halve the size until the `longest` examples fit, leaving room for the gradients and the optimizer's state."""
    task, model, settings, device = objective.task, objective.model, strategy.settings, strategy.world.device
    _, gradients, state = strategy.shares(settings)
    copies = gradients + state * (2 + bool(settings.average) + 2 * bool(settings.keep_base))
    reserved = round(copies * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad))
    buffers = {buffer: buffer.clone() for buffer in persistent_buffers(model).values()}
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(settings.precision)

    def fits(count: int) -> bool:
        micro = MicroBatch(task, dataset, 0, 1, longest if task.coupled else longest[:count])
        loss = torch.autocast(device.type, dtype, enabled=dtype is not None)(objective.forward)
        try:
            _reserve = torch.empty(reserved, dtype=torch.uint8, device=device)
            own = replace(step, _indices=micro.indices, _chunk_size=count, _world=strategy.world.alone())
            strategy.try_alone(lambda: loss(micro.on(device), own, micro.counts, True))
        except torch.OutOfMemoryError:
            return False
        finally:
            model.zero_grad()
        return True

    count = len(longest)
    while count > 1 and not fits(count):
        count //= 2
    for buffer, before in buffers.items():
        buffer.copy_(before)
    return count
