"""`fit`: train an unchanged LightningModule."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graftwork import Component, hookimpl

if TYPE_CHECKING:
    from graftwork_lightning.fitting import fit

__all__ = ["fit"]


def __getattr__(name: str) -> Any:
    """Every graftwork command imports this module, so torch is imported only when `fit` is asked for."""
    if name != "fit":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from graftwork_lightning.fitting import fit

    return fit


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [Component("_lightning", "A LightningModule", "graftwork_lightning.components:_Lightning")]


@hookimpl
def graftwork_optimizers() -> list[Component]:
    target = "graftwork_lightning.components:_LightningOptimizer"
    return [Component("_lightning_optimizer", "What configure_optimizers returns", target)]
