"""`fit` and `test`: train and test an unchanged LightningModule."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graftwork import Component, hookimpl

if TYPE_CHECKING:
    from graftwork_lightning.evaluating import test
    from graftwork_lightning.fitting import fit

__all__ = ["fit", "test"]

_FILES = {"fit": "fitting", "test": "evaluating"}


def __getattr__(name: str) -> Any:
    """Every graftwork command imports this module, so `fit` and `test`, which need torch, are imported on first use."""
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("_lightning", "A LightningModule", "graftwork_lightning.components:_Lightning")]


@hookimpl
def graftwork_optimizers() -> list[Component]:
    target = "graftwork_lightning.components:_LightningOptimizer"
    return [Component("_lightning_optimizer", "What configure_optimizers returns", target)]


@hookimpl
def graftwork_strategies() -> list[Component]:
    target = "graftwork_lightning.components:_LightningStrategy"
    return [Component("_lightning_strategy", "Lightning's loops make the backward pass and the update", target)]
