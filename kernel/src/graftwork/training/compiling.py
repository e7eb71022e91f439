"""`train.compile`: compiling the task's blocks with torch.compile."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graftwork.contracts.storage import LazyWeight
from graftwork.errors import first_line

log = logging.getLogger("graftwork")


def compile_blocks(blocks: list[nn.Module], device: torch.device, precision: str) -> None:
    """Compile each block and not the whole model: equal blocks share their code, and parameter names do not change."""
    if not blocks:
        log.warning("train.compile does nothing here: the task's model has no repeated blocks.")
        return
    try:
        torch.compile(torch.square)(torch.ones(2, device=device))
    except Exception as error:
        log.warning("train.compile is skipped: torch cannot compile here (%s).", _cause(error))
        return
    log.info("Compiling, so the first steps are slow.")
    failures: list[Exception] = []
    for block in blocks:
        if precision == "bf16":
            _unwrap_bf16_weights(block)
        block.forward = _compiled_in_training(block, failures)


def _unwrap_bf16_weights(block: nn.Module) -> None:
    """The compiler cannot trace a `LazyWeight`. Under autocast, a linear layer can use what it stores directly."""
    for layer in block.modules():
        if isinstance(layer, nn.Linear) and isinstance(layer.weight, LazyWeight):
            stored = layer.weight.whole()
            if stored.dtype == torch.bfloat16:
                layer.weight = nn.Parameter(stored, requires_grad=False)


def _compiled_in_training(block: nn.Module, failures: list[Exception]) -> Callable[..., Any]:
    from torch._dynamo.exc import TorchDynamoException
    from torch.fx.experimental import _config as shapes

    plain, compiled = block.forward, torch.compile(block.forward, dynamic=True)  # packed lengths differ in every step

    def forward(*arguments: Any, **keywords: Any) -> Any:
        # Evaluation would compile everything again, and generation for every length of its cache.
        if block.training and torch.is_grad_enabled() and not failures:
            try:
                # Otherwise, sizes that happen to be equal in the first step are assumed to stay equal.
                with shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
                    return compiled(*arguments, **keywords)
            except TorchDynamoException as error:
                failures.append(error)
                log.warning("train.compile is turned off: torch cannot compile this model (%s).", _cause(error))
        return plain(*arguments, **keywords)

    return forward


def _cause(error: Exception) -> str:
    return first_line(getattr(error, "inner_exception", error))
