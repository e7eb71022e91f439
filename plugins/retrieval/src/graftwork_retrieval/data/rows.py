"""Files in which each row holds a query with its passages: tables, DPR, ReLiK, Tevatron and FlagEmbedding."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftwork import Record, Records, Source, UserError

_QUERY = ["query", "question", "anchor", "query_text"]
_POSITIVE = ["positive", "pos", "passage", "document", "answer", "context", "positives", "positive_passage"]
_POSITIVE_LISTS = ["positive_ctxs", "positive_passages", "positive_document_ids"]
_NEGATIVE = r"(hard_?)?(neg|negatives?)(_?(ctxs|passages?|document_ids|\d+))?"
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LABELS = ["label", "score", "relevance", "relevant", "grade"]
KNOWN = [*_QUERY, *_POSITIVE, *_POSITIVE_LISTS, "negative", "neg"]


@dataclass(frozen=True)
class Passage:
    """A document by its text, by its id in a corpus, or both."""

    text: str | None = None
    id: str = ""
    grade: int = 1


@dataclass
class Judged:
    """A query with what is known about it."""

    query: str
    place: str
    split: str | None
    id: str = ""
    prefix: str | None = None
    positives: list[Passage] = field(default_factory=list)
    negatives: list[Passage] = field(default_factory=list)


def join_title(title: str, text: str) -> str:
    return f"{title} {text}".strip()


def parse_grade(text: str) -> int | None:
    text = {"true": "1", "false": "0", "yes": "1", "no": "0"}.get(text.lower(), text)
    whole = re.fullmatch(r"([+-]?\d{1,9})([.,]0{1,2})?", text)
    return int(whole[1]) if whole else None


class QueryRows:
    """One file's rows, as often as they are asked for."""

    def __init__(self, source: Source, path: Path, split: str | None, columns: Mapping[str, str]) -> None:
        self.source, self.split = source, split
        self.records = records = source.records(
            path, known=[*KNOWN, *columns.values()], headerless=("query", "positive", "negative")
        )
        # DPR has `answers` beside its passages, and a list of passages leaves no doubt.
        lists = [name for name in _POSITIVE_LISTS if name in records.columns]
        negatives = sorted((name for name in records.columns if re.fullmatch(_NEGATIVE, name)), key=_negative_order)
        roles = {
            "query": _QUERY,
            "positive": lists[:1] or _POSITIVE,
            "negative": negatives[:1],
            "grade": [],
            "split": [],
        }
        found = {**columns}
        if "grade" not in columns and not negatives and (label := _binary_label(records, source)):
            found["grade"] = label
        if "split" not in columns and split is None and _has_splits(records):
            found["split"] = "split"
        self.columns = records.match(roles, required=["query", "positive"], chosen=found)
        negatives = [self.columns["negative"]] if "negative" in columns else negatives
        self.negatives = [name for name in negatives if name not in (self.columns["query"], self.columns["positive"])]
        if len(self.negatives) > 1:
            source.note(f"{path}: negatives = {', '.join(self.negatives)}")

    def __iter__(self) -> Iterator[Judged]:
        irrelevant: dict[tuple[str, str | None], list[Passage]] = {}
        for row in self._rows() if "grade" in self.columns else ():
            irrelevant.setdefault((row.query, row.split), []).extend(p for p in row.positives if p.grade <= 0)
        for row in self._rows():
            if all(passage.grade > 0 for passage in row.positives):
                row.negatives += irrelevant.get((row.query, row.split), [])
                yield row

    def _rows(self) -> Iterator[Judged]:
        for record in self.records:
            try:
                yield self._read(record)
            except UserError as error:
                self.source.reject(record.place, str(error).removeprefix(f"{record.place}: "))

    def _read(self, record: Record) -> Judged:
        columns, split = self.columns, self.split
        if "split" in columns and not (split := Source.split_named(record.text(columns["split"]))):
            raise UserError(f'"{record.text(columns["split"])}" is no split. Write train, val or test.')
        row = Judged(record.text(columns["query"]), record.place, split, record.text("query_id") or record.text("qid"))
        if not row.query:
            raise UserError(f'the query ("{columns["query"]}") is empty or absent. Fill it in, or remove the row.')
        grade = parse_grade(record.text(columns["grade"])) if "grade" in columns else 1
        if grade is None:
            raise UserError(f'the grade "{record.text(columns["grade"])}" is no whole number. Write 0 for irrelevant.')
        row.positives = [Passage(p.text, p.id, grade) for p in _passages(record, columns["positive"])]
        if not row.positives and record.get(columns["positive"]) not in ([], "[]"):
            raise UserError(
                f'the positive ("{columns["positive"]}") is empty or absent. Fill it in, or remove the row.'
            )
        row.negatives = [passage for name in self.negatives for passage in _passages(record, name)]
        if columns["positive"] == "pos" and isinstance(prompt := record.get("prompt"), str) and prompt:
            row.prefix = prompt  # FlagEmbedding's own, with its trailing space
        return row


def _negative_order(name: str) -> tuple[bool, int]:
    return not name.startswith("hard"), int(re.sub(r"\D", "", name) or 0)


def _has_splits(records: Records) -> bool:
    """One such value is enough: passing the column over would train on the test."""
    return "split" in records.columns and any(Source.split_named(str(record.get("split"))) for record in records)


def _binary_label(records: Records, source: Source) -> str | None:
    """A column of 0 and 1 says that some rows are no positives. Any other such column could mean anything."""
    for name in _LABELS:
        if name in records.columns:
            values = {parse_grade(str(record.get(name))) for record in records}
            if values == {0, 1}:
                return name
            if values != {1}:
                source.warn(
                    f'{records.path}: "{name}" is not used, so every row counts as relevant. '
                    f"If it holds grades (0: irrelevant), set task.columns.grade={name}."
                )
    return None


def _passages(record: Record, column: str) -> list[Passage]:
    value = record.get(column)
    if isinstance(value, str):
        value = _listed(value, of_ids=column.endswith("_ids"))
    passages = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, Mapping):
            inner = Record(entry, record.place)
            if "text" not in inner and "contents" not in inner:
                raise UserError(f'a passage of "{column}" has no field "text", only {", ".join(inner)}. Rename one.')
            text = join_title(inner.text("title"), inner.text("text") or inner.text("contents"))
            passage = Passage(text, next(filter(None, map(inner.text, ("docid", "passage_id", "id", "_id"))), ""))
        elif column.endswith("_ids"):
            passage = Passage(None, record.as_text(entry, column))
        else:
            passage = Passage(record.as_text(entry, column))
        if passage.text or (passage.text is None and passage.id):
            passages.append(passage)
    return passages


def _listed(cell: str, of_ids: bool) -> Any:
    """A list that was saved into a table's cell: as JSON, or as Python or NumPy prints it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    if of_ids:
        return re.findall(r"""[^\s,'"]+""", cell[1:-1])
    if not re.match(r"""\[\s*["'{\]]""", cell):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
        if _LITERAL.sub("", cell[1:-1]).strip(", \n"):
            return ast.literal_eval(cell)
        # One by one: NumPy prints no commas, and Python would join such texts into one.
        return [ast.literal_eval(literal) for literal in _LITERAL.findall(cell)]
    return cell
