"""Learning rate schedules, which apply after the warm-up."""

from __future__ import annotations

import logging
import math

from graftwork import Schedule, ScheduleSettings, setting

log = logging.getLogger("graftwork")


class DecaySettings(ScheduleSettings):
    final: float = setting(0.0, "The final learning rate, as a fraction of the peak.", ge=0, le=1)


class ExponentialSettings(ScheduleSettings):
    gamma: float = setting(
        0.999, "The factor by which each update of the schedule multiplies the learning rate.", gt=0, le=1
    )


class Constant(Schedule):
    def shape(self, progress: float, moves: int) -> float:
        return 1.0


class Linear(Schedule):
    Settings = DecaySettings

    def shape(self, progress: float, moves: int) -> float:
        return float(1 - (1 - self.settings.final) * progress)


class Cosine(Schedule):
    Settings = DecaySettings

    def shape(self, progress: float, moves: int) -> float:
        return float(1 - (1 - self.settings.final) * (1 - math.cos(math.pi * progress)) / 2)


class Exponential(Schedule):
    Settings = ExponentialSettings

    def shape(self, progress: float, moves: int) -> float:
        return float(self.settings.gamma**moves)


class OneCycleSettings(ScheduleSettings):
    rise: float = setting(0.3, "The fraction of the run during which the learning rate rises.", gt=0, lt=1)
    start: float = setting(0.04, "The initial learning rate, as a fraction of the peak.", ge=0, le=1)
    final: float = setting(4e-6, "The final learning rate, as a fraction of the peak.", ge=0, le=1)


class OneCycle(Schedule):
    """The learning rates of torch's OneCycleLR. The momentum stays as it is, and the rise is the warm-up."""

    Settings = OneCycleSettings

    def __init__(self, settings: OneCycleSettings) -> None:
        super().__init__(settings)
        for name, field in ScheduleSettings.model_fields.items():
            if (value := getattr(settings, name)) != field.default:  # no error: it may be the task's own default
                log.warning(
                    "schedule.%s=%s is not used: onecycle warms up by schedule.rise, step by step.", name, value
                )

    def shape(self, progress: float, moves: int) -> float:
        return _between(1, self.settings.final, progress)

    def factor(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        top = self.settings.rise * total_steps - 1
        if step < top:
            return _between(self.settings.start, 1, step / top)
        return self.shape((step - top) / max(1e-9, total_steps - 1 - top), step)


def _between(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class PlateauSettings(ScheduleSettings):
    patience: int = setting(
        2, "How many evaluations without improvement to wait before lowering the learning rate.", ge=0
    )
    gamma: float = setting(0.1, "The factor by which the learning rate is lowered.", gt=0, lt=1)
    final: float = setting(0.0, "The lowest learning rate, as a fraction of the peak.", ge=0, le=1)


class Plateau(Schedule):
    Settings = PlateauSettings
    _cuts = _waited = 0

    def shape(self, progress: float, moves: int) -> float:
        return float(max(self.settings.final, self.settings.gamma**self._cuts))

    def evaluated(self, is_best: bool) -> None:
        self._waited = 0 if is_best else self._waited + 1
        if self._waited > self.settings.patience:
            self._cuts, self._waited = self._cuts + 1, 0

    def checkpoint_state(self) -> tuple[int, int]:
        return self._cuts, self._waited

    def restore_state(self, state: tuple[int, int]) -> None:
        self._cuts, self._waited = state
