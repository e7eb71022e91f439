"""Reading the scores in a table: the similarity of a pair, and a teacher's score for each passage."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from graftwork import Record, UserError
from graftwork_retrieval.data.cells import entries
from graftwork_retrieval.data.layout import Passage

RATINGS = ("score", "similarity", "similarity_score", "rating", "relevance", "grade", "label")
_LISTS = ("scores", "teacher_scores", "label", "labels")


def parse_score(value: Any) -> float | None:
    """Parse a finite number with a decimal point or comma, or return `None`."""
    with suppress(ValueError):
        if math.isfinite(score := float(re.sub(r"^([+-]?\d*),(\d+)$", r"\1.\2", str(value).strip()))):
            return score
    return None


def find_ratings(rows: Iterable[Record], columns: Sequence[str]) -> str | None:
    """Find a column with a name such as `score` that mostly holds numbers, with fractions or more than two values."""
    for name in (name for name in RATINGS if name in columns):
        values = [parse_score(row.get(name)) for row in rows]
        numbers = {value for value in values if value is not None}
        has_fractions = any(number % 1 for number in numbers)
        # Whole numbers in a column named `label` could just as well be classes.
        if 2 * values.count(None) < len(values) and (has_fractions or (len(numbers) > 2 and name != "label")):
            return name
    return None


class TeacherScores:
    """A table's teacher scores: in a column beside each passage column, in one list per row, or in each passage."""

    def __init__(
        self, first: Record, columns: Sequence[str], passage_columns: Sequence[str], stated: str | None
    ) -> None:
        self.passage_columns = passage_columns
        self.score_columns = dict[str, str]()
        self.list_column = None
        self.passage_field = None
        if stated is None and len(passage_columns) > 1:
            fits = {name: [c for c in (f"{name}_scores", f"{name}_score") if c in columns] for name in passage_columns}
            if all(fits.values()):
                self.score_columns = {name: found[0] for name, found in fits.items()}
            else:
                self.list_column = next((name for name in _LISTS if len(_listed(first.get(name))) > 1), None)
        elif stated in columns:
            self.list_column = stated
        elif stated:
            self.passage_field = stated
        self.columns = [*self.score_columns.values(), *filter(None, [self.list_column])]

    def add_to(self, record: Record, passages: list[Passage]) -> list[Passage]:
        """Return the row's `passages`, positives first, with their scores. A row may have no scores at all."""
        if self.passage_field:
            objects = [entry for name in self.passage_columns for entry in entries(record, name, False) if entry]
            values = [
                Record(entry).get(self.passage_field) if isinstance(entry, Mapping) else None for entry in objects
            ]
        else:
            values = [value for name in self.columns for value in _listed(record.get(name))]
        if not values:
            return passages
        scores = [parse_score(value) for value in values]
        counts_fit = all(
            len(_listed(record.get(column))) == sum(map(bool, entries(record, name, False)))
            for name, column in self.score_columns.items()
        )
        if len(scores) != len(passages) or None in scores or not counts_fit:
            where = " and ".join(f'"{name}"' for name in self.columns or [self.passage_field or ""])
            raise UserError(
                f"the teacher's scores in {where} are not one number for each of the {len(passages)} passages. "
                "Fix the row, or set task.columns.teacher= (empty) to use no scores."
            )
        return [replace(passage, score=score) for passage, score in zip(passages, scores, strict=True)]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.strip().startswith("["):
        with suppress(ValueError, RecursionError):
            return list(json.loads(value))
        return re.findall(r"[^\s,\[\]]+", value)  # as NumPy prints it
    return value if isinstance(value, list) else [] if value in (None, "") else [value]
