"""Downsamples logged values as they are read, so that memory and the page's size do not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Bucket:
    """A summary of consecutive values. It keeps their extremes, since the mean would hide a single spike."""

    first_step: int
    last_step: int
    count: int
    total: float
    low: float
    high: float

    @property
    def step(self) -> int:
        return (self.first_step + self.last_step) // 2

    @property
    def mean(self) -> float:
        return min(max(self.total / self.count, self.low), self.high)  # the total may be rounded, or overflow

    def absorb(self, later: Bucket) -> None:
        self.last_step = later.last_step
        self.count += later.count
        self.total += later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)


class Curve:
    """One metric over the steps, in at most `limit` buckets of equally many values."""

    def __init__(self, limit: int) -> None:
        self.buckets: list[Bucket] = []
        self.last = math.nan
        self.not_finite = 0
        self._limit, self._width = limit - limit % 2, 1

    def extend(self, steps: Sequence[int], values: Sequence[Any]) -> None:
        if not _all_finite(values):
            kept = [(step, value) for step, value in zip(steps, values, strict=True) if _all_finite([value])]
            self.not_finite += len(values) - len(kept)
            steps, values = [step for step, _ in kept], [value for _, value in kept]
        start = 0
        while start < len(values):
            room = self._width - self.buckets[-1].count if self.buckets else 0
            if not room and len(self.buckets) == self._limit:
                self._halve()
            part = values[start : start + (room or self._width)]
            bucket = Bucket(steps[start], steps[start + len(part) - 1], len(part), sum(part), min(part), max(part))
            if room:
                self.buckets[-1].absorb(bucket)
            else:
                self.buckets.append(bucket)
            start += len(part)
            self.last = part[-1]

    def _halve(self) -> None:
        for earlier, later in zip(self.buckets[::2], self.buckets[1::2], strict=True):
            earlier.absorb(later)
        self.buckets, self._width = self.buckets[::2], 2 * self._width


def _all_finite(values: Sequence[Any]) -> bool:
    try:
        return math.isfinite(sum(values))
    except (TypeError, OverflowError):  # metrics.jsonl has null for NaN
        return False
