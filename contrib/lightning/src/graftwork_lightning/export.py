"""The export format `ckpt`: the file that `load_from_checkpoint` opens."""

from __future__ import annotations

import copy
import logging
import math
from pathlib import Path
from typing import Any

import torch

from graftwork import Exporter, UserError, first_line
from graftwork_lightning.refusals import package_of
from graftwork_lightning.trainer import quiet_trainer
from graftwork_lightning.values import digest

log = logging.getLogger("graftwork")


class CkptExporter(Exporter):
    """The weights, with an adapter merged into them, and the hyperparameters."""

    tolerance = 0.0

    def write(self, run: Any, path: Path) -> None:
        if self.out.resolve().is_relative_to(run.path.resolve()):
            cause = "a .ckpt file is a pickle, which a run may not hold. Export it outside the run's folder."
            raise UserError(cause, place=str(self.out))
        module = run.merged()
        module.trainer = quiet_trainer(package_of(module), accelerator="cpu")
        module.trainer.strategy.connect(module)
        checkpoint = module.trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        del checkpoint["loops"], checkpoint["epoch"]  # meaningless, since this Trainer has not trained

        torch.save(checkpoint | {"global_step": run.step}, path)

    def verify(self, run: Any, path: Path) -> float:
        trained = run.merged()
        try:
            reloaded = type(trained).load_from_checkpoint(path, map_location="cpu", weights_only=False)
        except Exception as error:  # the user's constructor may raise anything
            log.warning(
                "%s cannot be built from the file alone (%s), so only the stored weights were checked. Give "
                "load_from_checkpoint the arguments that save_hyperparameters() does not record.",
                type(trained).__name__,
                first_line(error),
            )
            reloaded = copy.deepcopy(trained).requires_grad_(False)
            for weight in reloaded.parameters():
                weight.zero_()
            reloaded.load_state_dict(torch.load(path, weights_only=False)["state_dict"])
        is_equal = digest(sorted(reloaded.state_dict().items())) == digest(sorted(trained.state_dict().items()))
        return 0.0 if is_equal else math.inf
