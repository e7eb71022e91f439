"""The statistics and vocabularies fitted on the training rows, and how they turn cells into the model's inputs."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graftwork import Assets
from graftwork_tabular import outliers
from graftwork_tabular.dates import DAY
from graftwork_tabular.layout import Layout, by_column
from graftwork_tabular.settings import TabularSettings

FORMAT_VERSION = 1
ASSET = "table"
_RANGES = "ranges"
"""The asset with `limits` and `quantiles`. Runs of the first release have none, and are encoded without them."""
UNKNOWN = 0
"""The id of a category or word that was not learned; the learned ones count from 1."""
NO_PHASE = -1.0
NO_CLASS = -1

Rows = Callable[[], Iterable[Mapping[str, Any]]]
"""A function that iterates over the training rows again on each call."""

_CALENDAR = (365.2425 * DAY, 7 * DAY, DAY)
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])[\w\u0900-\u0dff])+|[^\w\s]")


def split_words(text: str) -> list[str]:
    """Split into runs of letters, with Indic vowel marks. A symbol or a Chinese or Japanese character stands alone."""
    return _WORD.findall(text.casefold())


@dataclass
class Encoding:
    layout: Layout
    scales: dict[str, Sequence[float]] = field(default_factory=dict)
    """The mean and standard deviation, without outliers, of each date, non-periodic number and numeric target."""
    gaps: list[str] = field(default_factory=list)
    """The scaled features that were missing in some training row. Each gets a flag, to tell missing from average."""
    circles: list[tuple[str, float]] = field(default_factory=list)
    """Periodic inputs, as pairs of a column and a period. A date has several: the year, the week and the day."""
    categories: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a column and a label. All columns share one list, so that a later run can append to it."""
    words: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    limits: dict[str, Sequence[float]] = field(default_factory=dict)
    """A feature is clipped to these, and a target beyond them stays out of the loss."""
    quantiles: dict[str, Sequence[Sequence[float]]] = field(default_factory=dict)
    """Quantiles and their normal scores for each heavy-tailed feature. The model gets the score as a second input."""

    @classmethod
    def load(cls, assets: Assets) -> Encoding:
        stored = assets.load(ASSET, FORMAT_VERSION)
        ranges = assets.load(_RANGES) if _RANGES in assets else {}
        return cls(layout=Layout(**stored.pop("layout")), **stored, **ranges)

    def save(self, assets: Assets) -> None:
        stored = dataclasses.asdict(self)
        assets.save(_RANGES, {name: stored.pop(name) for name in ("limits", "quantiles")})
        assets.save(ASSET, stored, FORMAT_VERSION)

    @cached_property
    def scaled(self) -> list[str]:
        return [name for name in self.scales if name != self.layout.target]

    def fit_numbers(self, rows: Rows, settings: TabularSettings) -> None:
        layout, periods = self.layout, by_column(settings.periods)
        self.circles = sorted(periods.items())
        sample = outliers.NumberSample(layout.scaled(periods), layout.target)
        calendar = [(name, period) for name in layout.of_kind("date") for period in _CALENDAR]
        phases: dict[tuple[str, float], set[float]] = {circle: set() for circle in calendar}
        missing: set[str] = set()
        for cells in rows():
            sample.add(cells)
            missing.update(name for name in sample.names if cells[name] is None)
            for (name, period), seen in phases.items():
                if len(seen) < 2 and cells[name] is not None:
                    seen.add(cells[name] % period)
        self.gaps = [name for name in sample.names if name in missing]
        self.circles += [circle for circle, seen in phases.items() if len(seen) > 1]  # dates without times have no hour
        self.scales, self.limits = outliers.scales_and_limits(rows(), sample, settings.limit_outliers)
        for name, values in zip(sample.names, sample.columns(), strict=True):
            if name != layout.target and outliers.has_heavy_tail(values):
                self.quantiles[name] = outliers.quantiles(values)

    def widen_limits(self, rows: Rows, settings: TabularSettings) -> None:
        """When training continues from another run, widen its limits so that the new data's usual values fit."""
        sample = outliers.NumberSample(list(self.limits), self.layout.target)
        for cells in rows():
            sample.add(cells)
        _, own = outliers.scales_and_limits(rows(), sample, settings.limit_outliers)
        both = {name: [*self.limits[name], *own[name]] for name in own}
        self.limits = {name: (min(ends), max(ends)) for name, ends in both.items()}

    def grow_vocabularies(self, rows: Iterable[Mapping[str, Any]], settings: TabularSettings) -> None:
        """Append new classes, categories and words, so that existing ids keep their meaning."""
        layout, texts = self.layout, self.layout.of_kind("text")
        labelled = [name for name, kind in layout.kinds.items() if kind == "category"]
        labels, words = Counter[tuple[str, str]](), Counter[str]()
        for cells in rows:
            labels.update((name, cells[name]) for name in labelled)
            words.update(word for name in texts for word in split_words(cells[name])[: settings.max_length])

        known = _Index([*self.categories, *((layout.target, label) for label in self.classes)])
        spellings = Counter((name, label.casefold()) for name, label in labels)
        new = [
            (name, label)
            for name, label in sorted(labels, key=lambda key: (key[0], key[1].casefold(), key[1]))
            if known.find(name, label, exactly=spellings[name, label.casefold()] > 1) is None
        ]
        self.classes += [label for name, label in new if name == layout.target]
        features = [key for key in new if key[0] != layout.target]
        self.categories += _most_frequent(features, labels, settings, len(self.categories))
        self.words += _most_frequent(sorted(words.keys() - set(self.words)), words, settings, len(self.words))

    def inputs(self, cells: Mapping[str, Any], max_length: int) -> dict[str, np.ndarray]:
        numbers = [self._standardised(name, cells[name]) for name in self.scaled]
        numbers += [
            0 if cells[name] is None else np.interp(cells[name], values, scores)
            for name, (values, scores) in self.quantiles.items()
        ]
        phases = [NO_PHASE if cells[name] is None else cells[name] % period / period for name, period in self.circles]
        texts = [split_words(cells[name]) for name in self.layout.of_kind("text")]
        return {
            "numbers": np.array(numbers + [cells[name] is None for name in self.gaps], np.float32),
            "phases": np.array(phases, np.float32),
            "categories": np.array([self._category_id(n, cells[n]) for n in self.layout.of_kind("category")], np.int64),
            "words": np.array([self._word_ids.get(w, UNKNOWN) for text in texts for w in text[:max_length]], np.int64),
            "word_counts": np.array([min(len(text), max_length) for text in texts], np.int64),
            "cut": np.array(any(len(text) > max_length for text in texts)),
        }

    def target(self, cells: Mapping[str, Any]) -> float:
        """A class's index, or the standardised number."""
        name = self.layout.target
        if self.layout.classifies:
            index = self._class_index.find(name, cells[name])
            return NO_CLASS if index is None else index
        mean, deviation = self.scales[name]
        return float((cells[name] - mean) / deviation)

    def is_unusual(self, name: str, value: Any) -> bool:
        """Whether a cell is a label that was not learned, or a number beyond the limits."""
        if self.layout.kinds[name] == "category":
            index = self._class_index if name == self.layout.target else self._category_index
            return index.find(name, value) is None
        low, high = self.limits.get(name, outliers.NO_LIMITS)
        return isinstance(value, float) and not low <= value <= high

    def _category_id(self, name: str, label: str) -> int:
        index = self._category_index.find(name, label)
        return UNKNOWN if index is None else index + 1

    def _standardised(self, name: str, value: float | None) -> float:
        """Clip and standardise a value. Beyond about three standard deviations, it is compressed logarithmically."""
        mean, deviation = self.scales[name]
        if value is None or not deviation:
            return 0.0
        low, high = self.limits.get(name, outliers.NO_LIMITS)
        return 3 * math.asinh((min(max(value, low), high) - mean) / deviation / 3)

    @cached_property
    def _category_index(self) -> _Index:
        return _Index(self.categories)

    @cached_property
    def _class_index(self) -> _Index:
        return _Index([(self.layout.target, label) for label in self.classes])

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words, start=1)}


class _Index:
    """Looks up a column's label exactly, or failing that in another letter case."""

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        self._exact = {(name, label): index for index, (name, label) in enumerate(keys)}
        self._caseless = {(name, label.casefold()): index for (name, label), index in reversed(self._exact.items())}

    def find(self, name: str, label: str, exactly: bool = False) -> int | None:
        if exactly or (name, label) in self._exact:
            return self._exact.get((name, label))
        return self._caseless.get((name, label.casefold()))


def _most_frequent(keys: list[Any], counts: Mapping[Any, int], settings: TabularSettings, taken: int) -> list[Any]:
    frequent = sorted((key for key in keys if counts[key] >= settings.min_count), key=lambda key: -counts[key])
    return frequent[: max(0, settings.max_vocabulary - taken)]
