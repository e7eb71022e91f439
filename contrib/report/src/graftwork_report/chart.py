"""Curves as SVG, which shows without a script."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graftwork_report.curves import Curve
from graftwork_report.markup import Markup, tag

WIDTH, HEIGHT = 380, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, WIDTH - 18, 10, HEIGHT - 24
_COLOURS, _DASHES = 8, 4
"""As many as page.css defines."""
_LOG_FROM_RATIO = 50
_MOST_DOTS = 30
_LARGEST = 1e300


@dataclass(frozen=True)
class Line:
    label: str
    curve: Curve
    pen: int


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def place(self, value: float) -> float:
        low, high, at = (math.log10(v) if self.logarithmic else v for v in (self.low, self.high, _bounded(value)))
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


def chart(title: str, lines: Sequence[Line], last_step: int, *, alone: bool, best_step: int | None = None) -> Markup:
    """A run that is `alone` has room for a legend, and for a band between the extremes of what was averaged."""
    drawn = [line for line in lines if line.curve.stretches]
    stretches = [stretch for line in drawn for stretch in line.curve.stretches]
    values = [_bounded(value) for s in stretches for value in ((s.low, s.high) if alone else (s.mean,))]
    x = Axis(0, max(1, last_step), _LEFT, _RIGHT)
    y = _value_axis(min(values, default=0), max(values, default=1), linear=title == "learning rate")

    notes = ["log scale"] if y.logarithmic else []
    if lost := sum(line.curve.not_finite for line in lines):
        notes.append(f"{lost:,} not finite")
    legend = [tag("span", swatch(line.pen), line.label) for line in drawn] if alone else []
    best = None
    if best_step is not None:
        best = tag("path", tag("title", "best checkpoint"), d=f"M{x.place(best_step)} {_TOP}V{_BOTTOM}", class_="best")
    picture = tag(
        "svg",
        _grid(x, y),
        best,
        (_draw(line, x, y, banded=alone) for line in drawn),
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label=f"{title} over steps",
        data_axis=json.dumps([_LEFT, _RIGHT, x.high]),
    )
    return tag("figure", tag("figcaption", tag("b", title), tag("span", ", ".join(notes)), legend), picture)


def swatch(pen: int) -> Markup:
    return tag("svg", tag("path", d="M0 5H22", class_="line"), viewBox="0 0 22 10", class_=f"swatch {_pen(pen)}")


def _pen(pen: int) -> str:
    return f"colour{pen % _COLOURS} dash{pen // _COLOURS % _DASHES}"


def _bounded(value: float) -> float:
    """So that differences and margins stay finite."""
    return max(-_LARGEST, min(value, _LARGEST))


def _value_axis(low: float, high: float, linear: bool) -> Axis:
    if not linear and low > 1 / _LARGEST and high > _LOG_FROM_RATIO * low:
        return Axis(low / 1.2, high * 1.2, _BOTTOM, _TOP, logarithmic=True)
    size = max(abs(low), abs(high))
    flat = high - low <= max(1e-5 * size, 1 / _LARGEST)
    margin = (0.1 * size if size > 1 / _LARGEST else 1) if flat else 0.05 * (high - low)
    return Axis(low - margin, high + margin, _BOTTOM, _TOP)


def _grid(x: Axis, y: Axis) -> Iterable[Markup]:
    for value in y.ticks():
        yield tag("path", d=f"M{_LEFT} {y.place(value)}H{_RIGHT}", class_="grid")
        label = f"{value:.0e}" if y.logarithmic and not 1e-3 <= value < 1e5 else f"{value:.6g}"
        yield tag("text", label, x=_LEFT - 6, y=y.place(value), class_="value")
    for step in x.ticks(finest=1):
        scale, suffix = (1e6, "M") if step >= 1e6 else (1e3, "k") if step >= 1e4 else (1, "")
        yield tag("text", f"{step / scale:g}{suffix}", x=x.place(step), y=HEIGHT - 7, class_="step")


def _draw(line: Line, x: Axis, y: Axis, banded: bool) -> Markup:
    stretches = line.curve.stretches
    means = [(x.place(s.step), y.place(s.mean)) for s in stretches]
    parts = []
    if banded and stretches[0].count > 1:
        edges = [(s.step, s.high) for s in stretches] + [(s.step, s.low) for s in reversed(stretches)]
        parts.append(tag("polygon", points=_points((x.place(a), y.place(b)) for a, b in edges), class_="band"))
    parts.append(tag("polyline", points=_points(means), class_="line"))
    if len(means) <= _MOST_DOTS:
        parts += [tag("circle", cx=cx, cy=cy, r=2.2 if len(means) > 1 else 4) for cx, cy in means]
    readout = json.dumps([[s.step, float(f"{s.mean:.5g}")] for s in stretches], separators=(",", ":"))
    return tag("g", parts, class_=_pen(line.pen), data_pen=line.pen, data_label=line.label, data_points=readout)


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
