"""Decides which columns are used and of what kind each is, from the settings or else from what the cells look like."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from graftwork import Record, Source, UserError, suggest
from graftwork_tabular.settings import TabularSettings
from graftwork_tabular.survey import MAX_DISTINCT, Column, Survey

TARGET_NAMES = ("target", "label", "class", "y")
MAX_WHOLE_CLASSES = 20
_DATE_NAME = re.compile(r"(^|_)(date|datetime|timestamp|day|time|when|datum|created|updated)(_|$)|_(at|on)$")


@dataclass(frozen=True)
class Layout:
    target: str
    kinds: dict[str, str]
    """The kind of each column, including the target: number, category, text or date. Sorted by name."""
    units: dict[str, str]

    @property
    def features(self) -> list[str]:
        return [name for name in self.kinds if name != self.target]

    @property
    def classifies(self) -> bool:
        return self.kinds[self.target] == "category"

    def of_kind(self, kind: str) -> list[str]:
        return [name for name in self.features if self.kinds[name] == kind]

    def scaled(self, periodic: Collection[str]) -> list[str]:
        """The columns that are standardised, with the target if it is a number."""
        return [name for name, kind in self.kinds.items() if kind in ("number", "date") and name not in periodic]

    def __str__(self) -> str:
        parts = [f"target = {self.target} ({'classification' if self.classifies else 'regression'})"]
        for kind in ("number", "category", "text", "date"):
            if names := self.of_kind(kind):
                parts.append(f"{kind}: {listed(f'{n} [{self.units[n]}]' if n in self.units else n for n in names)}")
        return "; ".join(parts)


def listed(names: Iterable[str], most: int = 30) -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


def by_column(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting's keys as a record spells them: `Sale Price` becomes `sale_price`."""
    return {Record.normalise(name): value for name, value in settings.items()}


def holds_splits(survey: Survey) -> bool:
    labels = survey.columns.get("split", Column()).labels
    return bool(labels) and all(map(Source.split_named, labels))


def find_layout(survey: Survey, settings: TabularSettings, source: Source, class_labels: Collection[str]) -> Layout:
    """`class_labels` are the columns that the data itself declares to be categories."""
    columns, where = survey.columns, f"{source.path}:1"
    found = f"Columns found: {listed(columns)}."
    given, periods = by_column(settings.kinds), by_column(settings.periods)
    features = [Record.normalise(name) for name in settings.features or ()]
    targets = [Record.normalise(settings.target)] if settings.target else []
    for key, names in {"target": targets, "features": features, "kinds": given, "periods": periods}.items():
        for name in names:
            if name not in columns:
                advice = f"{suggest(name, columns)} {found}" if difflib.get_close_matches(name, columns) else found
                raise UserError(f'{where}: task.{key} names "{name}", which is not a column. {advice}')
    targets = targets or [name for name in TARGET_NAMES if name in columns]
    if len(targets) != 1:
        cause = f"{' and '.join(targets)} could each be" if targets else f"no column ({listed(TARGET_NAMES)}) holds"
        raise UserError(f"{where}: {cause} the target. {found}\nName the column to predict with task.target=NAME.")
    (target,) = targets
    for name in periods:
        if name == target or given.setdefault(name, "number") != "number":
            raise UserError(f"task.periods.{name}: only a feature that is a number can be periodic. Remove it.")

    if target in class_labels and settings.objective == "auto":
        given.setdefault(target, "category")
    kinds = {target: _target_kind(target, columns[target], given.get(target), settings.objective)}
    for name, column in columns.items():
        if name in class_labels:
            given.setdefault(name, "category")
        if name != target and not why_unused(name, survey, settings):
            kinds[name] = given.get(name) or _feature_kind(name, column, where)
    if len(kinds) < 2:
        raise UserError(f"{where}: no column besides {target} has values to learn from. {found}\nAdd rows or columns.")
    units = {name: columns[name].unit for name, kind in kinds.items() if kind == "number" and columns[name].unit}
    return Layout(target, dict(sorted(kinds.items())), units)


def why_unused(name: str, survey: Survey, settings: TabularSettings) -> str | None:
    """Why a column other than the target is not a feature; None if it is one."""
    given = by_column(settings.kinds)
    if given.get(name) == "ignore":
        return "task.kinds"
    if settings.features is not None:
        return None if name in map(Record.normalise, settings.features) else "not in task.features"
    if name in given or name in by_column(settings.periods):
        return None
    column = survey.columns[name]
    if not column.present:
        return "no values"
    if name == "split" and holds_splits(survey):
        return "gives the splits"
    unique = len(column.labels) >= min(column.filled, MAX_DISTINCT) and not column.fractions
    if name in ("id", "_id", "__index_level_0__") or (unique and re.search(r"^(index|row|uuid)$|_id$", name)):
        return "an id"
    return "constant" if len(column.values) == 1 and column.present == survey.rows else None


def _target_kind(name: str, column: Column, given: str | None, objective: str) -> str:
    asked = {"classification": "category", "regression": "number"}.get(objective)
    if given not in (None, "number", "category") or (given and asked and given != asked):
        raise UserError(
            f"task.kinds.{name}: the target cannot be {given} here. Remove this, and set task.objective alone."
        )
    if kind := given or asked:
        return kind
    few = len(column.values) <= max(2, min(MAX_WHOLE_CLASSES, column.present // 2))
    codes = not column.fractions and not column.unit and (few or column.leading_zeros)
    return "number" if column.numeric and not codes else "category"


def _feature_kind(name: str, column: Column, where: str) -> str:
    if column.numeric and (column.fractions or not column.leading_zeros):
        if _DATE_NAME.search(name) and column.datelike_numbers == column.present:
            raise UserError(
                f'{where}: {name} holds numbers such as "{next(iter(column.labels))}", which may be dates. '
                f"Say which with task.kinds.{name}=date or task.kinds.{name}=number."
            )
        return "number"
    if column.dated:
        return "date"
    varied = 2 * len(column.values) > min(column.present, MAX_DISTINCT)
    if column.wordy or (varied and 2 * column.phrases > column.present):
        return "text"
    return "category"
