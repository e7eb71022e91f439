"""Refuses a run that would outlast its OneCycleLR, which fails after its last step and keeps its length on resuming."""

from __future__ import annotations

import re

from graftwork import UserError
from graftwork_lightning.identity import Description
from graftwork_lightning.session import Session


def require_long_enough(session: Session, began: Description) -> None:
    optimization, steps = session.optimization, session.total_steps
    counts = {"step": steps, "epoch": steps // session.steps_per_epoch}
    stepped_by_lightning = optimization.schedulers if session.module.automatic_optimization else []
    returned = {config.scheduler: config for config in stepped_by_lightning}
    for name, cycle in optimization.one_cycles().items():
        if not (lengths := _lengths(name, began)):
            continue
        length, planned = lengths
        if config := returned.get(cycle):
            needed = counts[config.interval] // config.frequency
        elif steps > planned:  # the module steps it; assume once per step if it was long enough, else once per epoch
            needed = counts["step" if length >= planned else "epoch"]
        else:
            continue
        if needed > length:
            fix = "Give it total_steps=self.trainer.estimated_stepping_batches."
            if steps != planned:
                fix = (
                    f"The run was planned for {planned} steps, and a cycle cannot be stretched. To train longer, call "
                    "fit with the run's own length to load its weights. Then call it again with another `out`."
                )
            raise UserError(
                f"its OneCycleLR ends after {length} steps, but would be stepped {needed} times. {fix}",
                place=f"{session.name}.configure_optimizers",
            )


def _lengths(scheduler: str, began: Description) -> tuple[int, int] | None:
    """The lengths of the cycle and of the run, in steps, as they were when the run began."""
    for fact, value in began["optional"].items():
        if match := re.fullmatch(rf"total_steps of {re.escape(scheduler)}, over (\d+) steps", fact):
            return int(value), int(match[1])
    return None
