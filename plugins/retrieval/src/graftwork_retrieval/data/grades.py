"""Finding the column that says whether a pair is relevant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from graftwork import Record, Source, UserError
from graftwork_retrieval.data.scores import parse_score

_LABELS = ("label", "score", "relevance", "relevant", "grade")
_MEANS_RELEVANT = re.compile(
    r"((is|are|gold)_?)?(labels?|rel|relevant|related|similar|similarity|duplicates?|match(es|ed)?|same|paraphrase"
    r"|equivalent|positive|correct|selected|click(ed)?|target|gold|y)"
)
_NEGATES = re.compile(
    r"(^|_)(not?(_|$)|non|un[a-z]{4}|ir[a-z]{4}|dis[a-z]{4}|mis[a-z]{4}|in(co|va)|neg|diff|wrong|hard)"
)
_WORDS = {
    **dict.fromkeys(("true", "yes", "relevant", "positive", "pos", "similar", "duplicate", "match"), "1"),
    **dict.fromkeys(("false", "no", "irrelevant", "negative", "neg", "dissimilar", "not_relevant"), "0"),
    **dict.fromkeys(("not_similar", "not_duplicate", "no_match"), "0"),
}
_BINARY = ({0, 1}, {-1, 1})


def parse_grade(text: str, threshold: float | None = None) -> int | None:
    """Parse a relevance grade, or return `None`.

    With a `threshold`, any number is accepted, and gives 0 if it is lower.
    """
    if threshold is not None and (rating := parse_score(text)) is not None:
        return 0 if rating < threshold else max(1, parse_grade(text) or 1)
    text = _WORDS.get(text.lower().replace(" ", "_"), text)
    whole = re.fullmatch(r"([+-]?\d{1,9})([.,]0{1,2})?", text)
    return int(whole[1]) if whole else None


def find_grade(source: Source, path: Path, rows: Iterable[Record], columns: Sequence[str], query: str) -> str | None:
    """Find a binary column whose name or content shows that its rows with 0 are negatives. Warn of doubtful ones."""
    values, count = _few_values(rows, columns)
    binary = [name for name in values if _is_binary(values[name])]
    for name in _LABELS:
        if name in binary:
            return name
    found = [name for name in binary if _MEANS_RELEVANT.fullmatch(name)]
    if not found and count > 2:
        clean = [name for name in binary if None not in map(parse_grade, values[name])]
        found = [name for name in clean if not _NEGATES.search(name) and _contrasts(rows, name, query)]
    if len(found) > 1:
        raise UserError(
            f"{path}:1: {' and '.join(found)} could each say which pairs are relevant. "
            "Name the right one with task.columns.grade=NAME, or write task.columns.grade= if all pairs are."
        )
    if found:
        source.warn(
            f'{path}: "{found[0]}" is taken as the label, so its rows with 0 are negatives. '
            "If all pairs are relevant, set task.columns.grade= (empty)."
        )
        return found[0]
    for name in columns:
        grades = set(map(parse_grade, values.get(name, ())))
        is_label = name in _LABELS or _MEANS_RELEVANT.fullmatch(name)
        has_two_values = count > 2 and (name in binary or len(values.get(name, ())) == 2)
        if (is_label and grades != {1}) or has_two_values:
            source.warn(f'{path}: "{name}" is not used, so every row counts as relevant. {_advice(name, grades)}')
    return None


def _is_binary(values: Counter[str]) -> bool:
    """Whether a column is a binary label.

    A few invalid cells are allowed and rejected later, but a fraction means scores.
    """
    stray = [value for value in values if parse_grade(value) is None]
    if any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in stray):
        return False
    grades = set(map(parse_grade, values)) - {None}
    return grades in _BINARY and 2 * sum(values[value] for value in stray) < values.total()


def _advice(name: str, grades: set[int | None]) -> str:
    marks_none_irrelevant = bool(grades) and all(grade is None or grade > 0 for grade in grades)
    if _NEGATES.search(name) or None in grades or marks_none_irrelevant:
        if not _NEGATES.search(name) and len(grades) != 2 and name in _LABELS:
            return f"If it rates them, set task.columns.score={name}, perhaps with a task.threshold."
        return f"If it tells relevant pairs from others, write it as 1 and 0, and set task.columns.grade={name}."
    return f"If it holds grades (0: irrelevant), set task.columns.grade={name}."


def _few_values(rows: Iterable[Record], columns: Sequence[str]) -> tuple[dict[str, Counter[str]], int]:
    """Count the values of each column that has only a few different ones. Also return the number of rows read."""
    values: dict[str, Counter[str]] = {name: Counter() for name in columns}
    count = 0
    for row in rows if columns else ():
        count += 1
        for name in list(values):
            values[name][str(row.get(name)).strip()] += 1
            if len(values[name]) > 8:  # 0 and 1 may each be spelt in several ways
                del values[name]
        if not values:
            break
    return values, count


def _contrasts(rows: Iterable[Record], column: str, query: str) -> bool:
    """Whether most queries that have a row with 0 also have one with 1, as they do in labelled pairs."""
    with_one = set[int]()
    with_zero = set[int]()
    for row in rows:
        queries = with_one if parse_grade(str(row.get(column))) == 1 else with_zero
        queries.add(hash(str(row.get(query))))
    return 2 * len(with_zero & with_one) > len(with_zero)
