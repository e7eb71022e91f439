"""The coordinates of a chart's curves and ticks. The templates draw them as SVG, which needs no JavaScript."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graftwork_report.curves import Curve

WIDTH, HEIGHT = 380, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, WIDTH - 18, 10, HEIGHT - 24
_LOG_FROM_RATIO = 50
_LARGEST = 1e300
_MIN_RANGE = 0.1
"""The smallest range of an axis, as a fraction of its values, so that a small change looks small."""


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    pen: int
    """The number of its colour and dash pattern."""

    def readout(self) -> list[tuple[int, float]]:
        """The steps and values that show under the pointer."""
        return [(bucket.step, float(f"{bucket.mean:.5g}")) for bucket in self.curve.buckets]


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
        """With `alone`, the chart shows a single run, and has room for a legend and a band of minima and maxima."""
        self.title, self.alone, self.best_step = title, alone, best_step
        self.lines = [line for line in lines if line.curve.buckets]
        buckets = [bucket for line in lines for bucket in line.curve.buckets]
        low = min((bucket.low if alone else bucket.mean for bucket in buckets), default=0)
        high = max((bucket.high if alone else bucket.mean for bucket in buckets), default=1)
        self.x = Axis(0, max(1, last_step), _LEFT, _RIGHT)
        self.y = _value_axis(_bounded(low), _bounded(high), linear)

        self.notes = ["log scale"] if self.y.logarithmic else []
        if lost := sum(line.curve.not_finite for line in lines):
            self.notes.append(f"{lost:,} not finite")

    def means(self, line: Line) -> list[tuple[float, float]]:
        return [self._point(bucket.step, bucket.mean) for bucket in line.curve.buckets]

    def band(self, line: Line) -> list[tuple[float, float]]:
        """The outline of the band: along the maxima, and back along the minima."""
        buckets = line.curve.buckets
        if not self.alone or buckets[0].count == 1:
            return []
        highs = [self._point(bucket.step, bucket.high) for bucket in buckets]
        return highs + [self._point(bucket.step, bucket.low) for bucket in reversed(buckets)]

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
    """Clamp a value so that differences and margins stay finite."""
    return max(-_LARGEST, min(value, _LARGEST))


def _value_axis(low: float, high: float, linear: bool) -> Axis:
    if not linear and low > 1 / _LARGEST and high > _LOG_FROM_RATIO * low:
        return Axis(low / 1.2, high * 1.2, _BOTTOM, _TOP, logarithmic=True)
    size = max(abs(low), abs(high))
    if high - low > max(1e-5 * size, 1 / _LARGEST):
        margin = max(0.05 * (high - low), (_MIN_RANGE * size - (high - low)) / 2)
    elif size > 1 / _LARGEST:  # a flat curve
        margin = 0.1 * size
    else:
        margin = 1
    return Axis(low - margin, high + margin, _BOTTOM, _TOP)
