"""What an optimizer and a schedule implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from graftwork.contracts.stateful import Stateful
from graftwork.settings.schema import Settings, setting

if TYPE_CHECKING:
    import torch


class OptimizerSettings(Settings):
    """The settings that every optimizer has."""

    lr: float = setting(1e-3, "The peak learning rate.", gt=0)
    weight_decay: float = setting(0.0, "Weight decay. It is not applied to biases and normalization layers.", ge=0)


class Optimizer(Stateful, ABC):
    """Builds the torch optimizer that updates the weights."""

    Settings: ClassVar[type[OptimizerSettings]] = OptimizerSettings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        """Make the optimizer from groups with `params`, `lr` and `weight_decay`; they may be split further.

        The kernel scales each group's `lr` by the schedule, and checkpoints `state` and `param_groups`, which may
        hold tensors, numbers, text, and lists and dicts of them. It is called again after unfreezing.
        """

    def has_converged(self) -> bool:
        """Whether the run should finish now, before its last step. All processes must give the same answer."""
        return False


class ScheduleSettings(Settings):
    """The settings that every learning rate schedule has."""

    warmup: float = setting(
        0, "The length of the linear warm-up in steps. A value below 1 is a fraction of the run.", ge=0
    )
    every: int = setting(
        1, "How many steps or epochs pass between changes of the learning rate, after the warm-up.", ge=1
    )
    unit: Literal["step", "epoch"] = setting("step", "Whether `every` counts steps or epochs.")


class Schedule(Stateful, ABC):
    """A learning rate schedule: a function of the step, and optionally of the evaluations."""

    Settings: ClassVar[type[ScheduleSettings]] = ScheduleSettings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def shape(self, progress: float, moves: int) -> float:
        """Return the learning rate after the warm-up, as a fraction of the peak.

        `progress` runs from 0 towards 1, and `moves` counts the schedule's updates so far.
        """

    def evaluated(self, is_best: bool) -> None:
        """Called after each evaluation. Return any state that it changes from `checkpoint_state`."""

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """The fraction of the peak learning rate to use after `step` completed steps."""
        warmup = self.settings.warmup
        warmup = round(warmup * total_steps if warmup < 1 else warmup)
        if step < warmup:
            return float((step + 1) / (warmup + 1))
        if self.settings.unit == "epoch":
            period = self.settings.every * steps_per_epoch
            moves = step // period - warmup // period  # on the epochs' own boundaries
            moved_at = max(warmup, step // period * period)
        else:
            moves = (step - warmup) // self.settings.every
            moved_at = warmup + moves * self.settings.every
        return self.shape((moved_at - warmup) / max(1, total_steps - warmup), moves)
