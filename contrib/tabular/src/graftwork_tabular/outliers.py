"""Finds the numbers that would ruin a mean and a standard deviation: placeholders like 99999999, and heavy tails."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

NO_LIMITS = (-np.inf, np.inf)
ByColumn = dict[str, Sequence[float]]

_MIN_VALUES = 20
"""With fewer values than this, we cannot tell what is usual in a column."""
_NORMAL_SCORES = np.linspace(-2.5, 2.5, 41)
"""What the stored quantiles of a column are mapped to."""
_GAP = 10
"""An outlier lies this many times the range of the other values away from them."""
_MAX_ROWS = 20_000
_NINES = re.compile(r"-?9{2,}(\.9+)?")


class NumberSample:
    """An evenly spaced sample of numeric columns, in bounded memory, with each column's lowest and highest value."""

    def __init__(self, names: Sequence[str], target: str) -> None:
        self.names, self._target = names, target
        self._rows: list[np.ndarray] = []
        self._count, self._stride = 0, 1
        self._extremes = np.full((2, len(names)), -np.inf)  # the negated minimum, and the maximum
        self._places = np.full((2, len(names)), "", object)

    def add(self, cells: Mapping[str, Any], place: str = "") -> None:
        values = np.array([cells[name] for name in self.names], np.float64)  # None becomes NaN
        both = np.array([-values, values])
        is_extreme = both > self._extremes
        self._extremes[is_extreme] = both[is_extreme]
        self._places[is_extreme] = place
        if self._count % self._stride == 0:
            self._rows.append(values)
        self._count += 1
        if len(self._rows) == _MAX_ROWS:
            self._rows = self._rows[::2]
            self._stride *= 2

    def columns(self) -> list[np.ndarray]:
        """Each column's values, without the missing ones."""
        table = np.array(self._rows).reshape(len(self._rows), len(self.names))
        return [column[~np.isnan(column)] for column in table.T]

    def fences(self) -> list[tuple[float, float]]:
        return [_fences(values, name == self._target) for name, values in zip(self.names, self.columns(), strict=True)]

    def outliers(self) -> Iterator[tuple[str, float, str]]:
        """The column, value and place of each lowest or highest value that is an outlier."""
        for index, (low, high) in enumerate(self.fences()):
            for value, place in zip(self._extremes[:, index] * (-1, 1), self._places[:, index], strict=True):
                if place and not low <= value <= high:
                    yield self.names[index], float(value), place


def scales_and_limits(
    rows: Iterable[Mapping[str, Any]], sample: NumberSample, limit_outliers: bool
) -> tuple[ByColumn, ByColumn]:
    """Each column's mean and standard deviation, and its range widened by its length on each side, without outliers."""
    names = sample.names
    bounds = sample.fences() if limit_outliers else [NO_LIMITS] * len(names)
    low, high = np.reshape(bounds, (len(names), 2)).T
    counts, means, squares = np.zeros((3, len(names)))
    least, most = np.full((2, len(names)), np.nan)
    for cells in rows:  # Welford's algorithm: a plain sum of squares would round away the variance of timestamps
        values = np.array([cells[name] for name in names], np.float64)
        is_usual = (low <= values) & (values <= high)
        values[~is_usual] = np.nan
        counts += is_usual
        offsets = np.where(is_usual, values - means, 0)
        means += offsets / np.maximum(counts, 1)
        squares += np.where(is_usual, offsets * (values - means), 0)
        least, most = np.fmin(least, values), np.fmax(most, values)
    deviations = np.sqrt(squares / np.maximum(counts, 1))
    scales: ByColumn = dict(zip(names, zip(means, deviations, strict=True), strict=True))
    widths = most - least
    limits: ByColumn = {
        name: (least[n] - widths[n], most[n] + widths[n]) for n, name in enumerate(names) if high[n] < np.inf
    }
    return scales, limits


def _fences(values: np.ndarray, is_target: bool) -> tuple[float, float]:
    """The bounds beyond which a value is an outlier. A wide gap must separate it from the rest, unlike a long tail."""
    distinct = np.unique(values)
    if len(values) < _MIN_VALUES or len(distinct) < 2:
        return NO_LIMITS
    # Start from the densest half of the distinct values, where a placeholder counts once however often it is used.
    half = max(1, (len(distinct) - 1) // 2)
    start = int(np.argmin(distinct[half:] - distinct[:-half]))
    usual = distinct[start : start + half + 1]
    while True:
        low, high = _widened(usual)
        reached = distinct[(low <= distinct) & (distinct <= high)]
        if len(reached) == len(usual):
            break
        usual = reached
    outside = values[(values < low) | (values > high)]
    are_placeholders = len(distinct) - len(usual) <= 3 and len(outside) < len(values) / 2
    are_rare = len(outside) <= len(values) / 20
    if is_target:  # stricter: a clipped feature is still useful, but a target that is left out is never learned
        are_placeholders &= all(_NINES.fullmatch(f"{value:.15g}") for value in np.unique(outside))
        are_rare = len(outside) <= max(1, len(values) / 100)
    return (low, high) if are_placeholders or are_rare else _widened(distinct)


def _widened(ascending: np.ndarray) -> tuple[float, float]:
    margin = _GAP * (ascending[-1] - ascending[0])
    return float(ascending[0] - margin), float(ascending[-1] + margin)


def has_heavy_tail(values: np.ndarray) -> bool:
    """Whether standardising would squeeze most values together. The most frequent value, often 0, is ignored."""
    if len(values) < _MIN_VALUES:
        return False
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:
        return False
    lower, upper = np.quantile(values[values != distinct[counts.argmax()]], [0.25, 0.75])
    return bool(values.std() > 1.5 * (upper - lower) > 0)


def quantiles(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Ascending quantiles and their normal scores. `np.interp` over them gives the score of any value."""
    shares = [NormalDist().cdf(score) for score in _NORMAL_SCORES]
    knots, ties = np.unique(np.quantile(values, shares, method="nearest"), return_inverse=True)
    scores = np.bincount(ties, _NORMAL_SCORES) / np.bincount(ties)
    return knots.tolist(), scores.tolist()
