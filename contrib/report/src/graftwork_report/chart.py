"""Where the curves and ticks of a chart lie. The templates draw them as SVG, which shows without a script."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graftwork_report.curves import Curve

WIDTH, HEIGHT = 380, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, WIDTH - 18, 10, HEIGHT - 24
_LOG_FROM_RATIO = 50
_LARGEST = 1e300
_LEAST_RANGE = 0.1
"""Of an axis, as a share of its values, so that a small change looks small."""


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    pen: int
    """Chooses its colour and dashes."""

    def readout(self) -> list[tuple[int, float]]:
        """The steps and values that show under the pointer."""
        return [(stretch.step, float(f"{stretch.mean:.5g}")) for stretch in self.curve.stretches]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def place(self, value: float) -> float:
        low, high, at = self.low, self.high, _bounded(value)
        if self.logarithmic:
            low, high, at = math.log10(low), math.log10(high), math.log10(at)
        return round(self.start + (at - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self, finest: float = 0) -> list[float]:
        if self.logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            factors = (1, 3) if len(powers) < 5 else (1,)
            marks = [factor * 10.0**power for power in powers[:: 1 + len(powers) // 8] for factor in factors]
            return [mark for mark in marks if self.low <= mark <= self.high]
        rough = max((self.high - self.low) / 6, finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= rough)
        return [count * gap for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


class Chart:
    width, height = WIDTH, HEIGHT

    def __init__(
        self,
        title: str,
        lines: Sequence[Line],
        last_step: int,
        *,
        alone: bool,
        best_step: int | None = None,
        linear: bool = False,
    ) -> None:
        """A run that is `alone` has room for a legend, and for a band between the extremes of what was averaged."""
        self.title, self.alone, self.best_step = title, alone, best_step
        self.lines = [line for line in lines if line.curve.stretches]
        stretches = [stretch for line in lines for stretch in line.curve.stretches]
        low = min((stretch.low if alone else stretch.mean for stretch in stretches), default=0)
        high = max((stretch.high if alone else stretch.mean for stretch in stretches), default=1)
        self.x = Axis(0, max(1, last_step), _LEFT, _RIGHT)
        self.y = _value_axis(_bounded(low), _bounded(high), linear)

        self.notes = ["log scale"] if self.y.logarithmic else []
        if lost := sum(line.curve.not_finite for line in lines):
            self.notes.append(f"{lost:,} not finite")

    def means(self, line: Line) -> list[tuple[float, float]]:
        return [self._point(stretch.step, stretch.mean) for stretch in line.curve.stretches]

    def band(self, line: Line) -> list[tuple[float, float]]:
        """Along the highest values, and back along the lowest."""
        stretches = line.curve.stretches
        if not self.alone or stretches[0].count == 1:
            return []
        highs = [self._point(stretch.step, stretch.high) for stretch in stretches]
        return highs + [self._point(stretch.step, stretch.low) for stretch in reversed(stretches)]

    def value_ticks(self) -> Iterator[tuple[float, str]]:
        for value in self.y.ticks():
            is_extreme = self.y.logarithmic and not 1e-3 <= value < 1e5
            yield self.y.place(value), f"{value:.0e}" if is_extreme else f"{value:.6g}"

    def step_ticks(self) -> Iterator[tuple[float, str]]:
        for step in self.x.ticks(finest=1):
            yield self.x.place(step), _step_label(step)

    def _point(self, step: int, value: float) -> tuple[float, float]:
        return self.x.place(step), self.y.place(value)


def _step_label(step: float) -> str:
    if step >= 1e6:
        return f"{step / 1e6:g}M"
    if step >= 1e4:
        return f"{step / 1e3:g}k"
    return f"{step:g}"


def _bounded(value: float) -> float:
    """So that differences and margins stay finite."""
    return max(-_LARGEST, min(value, _LARGEST))


def _value_axis(low: float, high: float, linear: bool) -> Axis:
    if not linear and low > 1 / _LARGEST and high > _LOG_FROM_RATIO * low:
        return Axis(low / 1.2, high * 1.2, _BOTTOM, _TOP, logarithmic=True)
    size = max(abs(low), abs(high))
    if high - low > max(1e-5 * size, 1 / _LARGEST):
        margin = max(0.05 * (high - low), (_LEAST_RANGE * size - (high - low)) / 2)
    elif size > 1 / _LARGEST:  # a flat curve
        margin = 0.1 * size
    else:
        margin = 1
    return Axis(low - margin, high + margin, _BOTTOM, _TOP)
