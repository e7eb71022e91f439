"""What an optimizer and a schedule implement."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from graftwork.contracts.stateful import Stateful
from graftwork.settings.schema import Settings, setting

if TYPE_CHECKING:
    import torch


class OptimizerSettings(Settings):
    """What every optimizer takes."""

    lr: float = setting(1e-3, "Learning rate, at the schedule's peak.", gt=0)
    weight_decay: float = setting(0.0, "Weight decay; biases and norms get none.", ge=0)


class Optimizer(Stateful, ABC):
    """How the weights are updated."""

    Settings: ClassVar[type[OptimizerSettings]] = OptimizerSettings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        """Make the optimizer from groups with `params`, `lr` and `weight_decay`; they may be split further.

        The kernel scales each group's `lr` by the schedule, and checkpoints `state` and `param_groups`, which may
        hold tensors, numbers, text, and lists and dicts of them. It is called again where weights have thawed.
        """

    def has_converged(self) -> bool:
        """Whether the run should finish now, before its last step. All processes must give the same answer."""
        return False


class ScheduleSettings(Settings):
    """What every schedule takes."""

    warmup: float = setting(0, "Linear warm-up: a number of steps, or below 1 a share of the run.", ge=0)
    every: int = setting(1, "After the warm-up, the rate moves once in so many units.", ge=1)
    unit: Literal["step", "epoch"] = setting("step", "What `every` counts.")


class Schedule(Stateful, ABC):
    """How the rate moves: a function of the step, and perhaps of the evaluations."""

    Settings: ClassVar[type[ScheduleSettings]] = ScheduleSettings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def shape(self, progress: float, moves: int) -> float:
        """The share of the peak rate after the warm-up: `progress` runs from 0 towards 1 in `moves` so far."""

    def evaluated(self, is_best: bool) -> None:
        """After each evaluation. What it changes belongs in `checkpoint_state`."""

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """The share of the peak rate for the update that follows `step` finished ones."""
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
