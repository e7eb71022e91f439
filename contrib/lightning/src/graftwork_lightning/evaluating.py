"""`test`, which hands the whole test loop to Lightning's Trainer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

from torch import nn

import graftwork
from graftwork import UserError
from graftwork_lightning.batches import seeded
from graftwork_lightning.callbacks import separate, those_that_run
from graftwork_lightning.refusals import overrides, package_of
from graftwork_lightning.trainer import quiet_trainer, reporting_mistakes


def test(
    model: graftwork.Run | nn.Module,
    test_loader: Any = None,
    *,
    datamodule: Any = None,
    callbacks: Sequence[Any] = (),
    **trainer_options: Any,
) -> list[dict[str, float]]:
    """Run `test_step` on a run's best checkpoint, or on a module as it is. Returns the metrics of each loader.

    `trainer_options` go to Lightning's `Trainer`: `accelerator`, `precision` or `logger`, for example.
    """
    module: Any = model.merged() if isinstance(model, graftwork.Run) else model
    if not overrides(module, "test_step"):
        raise UserError("it is missing. Write it.", place=f"{type(module).__name__}.test_step")
    package = package_of(module)
    lightning_callbacks, _ = separate(callbacks, package)
    trainer = quiet_trainer(package, **trainer_options)
    trainer.callbacks += those_that_run(lightning_callbacks, package)
    before = module._trainer
    try:
        # On a GPU, the Trainer sets environment variables, which must not outlast this call.
        with reporting_mistakes(module), seeded("test"), mock.patch.dict(os.environ):
            return list(trainer.test(module, test_loader, datamodule=datamodule, verbose=False))
    finally:
        module.trainer = before


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from a file that imports it
