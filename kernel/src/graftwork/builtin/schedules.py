"""The shapes of the rate after its warm-up."""

from __future__ import annotations

import math

from graftwork import Schedule, ScheduleSettings, setting


class DecaySettings(ScheduleSettings):
    final: float = setting(0.0, "The rate at the end, as a share of the peak.", ge=0, le=1)


class ExponentialSettings(ScheduleSettings):
    gamma: float = setting(0.999, "What each move multiplies the rate by.", gt=0, le=1)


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
