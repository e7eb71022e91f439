"""`train.compile`: the task's blocks through torch.compile, where that works."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graftwork.errors import first_line

log = logging.getLogger("graftwork")


def compile_blocks(blocks: list[nn.Module], device: torch.device) -> None:
    """Blocks, not the model: equal ones share their code, and names in checkpoints stay as they are."""
    if not blocks:
        log.warning("train.compile does nothing here: the task's model has no repeated blocks.")
        return
    try:
        torch.compile(torch.square)(torch.ones(2, device=device))
    except Exception as error:
        log.warning("train.compile is passed over: torch cannot compile here (%s).", _cause(error))
        return
    log.info("Compiling, so the first steps are slow.")
    failures: list[Exception] = []
    for block in blocks:
        block.forward = _compiled_in_training(block, failures)


def _compiled_in_training(block: nn.Module, failures: list[Exception]) -> Callable[..., Any]:
    from torch._dynamo.exc import TorchDynamoException

    plain, compiled = block.forward, torch.compile(block.forward, dynamic=True)  # packed lengths differ in every step

    def forward(*arguments: Any, **keywords: Any) -> Any:
        # Evaluation would compile everything again, and generation for every length of its cache.
        if block.training and torch.is_grad_enabled() and not failures:
            try:
                return compiled(*arguments, **keywords)
            except TorchDynamoException as error:
                failures.append(error)
                log.warning("train.compile is given up: torch cannot compile this model (%s).", _cause(error))
        return plain(*arguments, **keywords)

    return forward


def _cause(error: Exception) -> str:
    return first_line(getattr(error, "inner_exception", error))
