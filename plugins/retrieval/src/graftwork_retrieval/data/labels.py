"""Questions that are labelled with the file that answers them, or with a passage's id."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graftwork import Records, Source, UserError, suggest
from graftwork_retrieval.data import names
from graftwork_retrieval.data.cells import entries

FILE_COLUMNS = ["source", "sources", "file", "files", "filename", "file_name", "path"]
LABEL_COLUMNS = [*FILE_COLUMNS, *names.DOCUMENT_ID, *names.POSITIVE_ID, "label", *names.POSITIVE, "id"]
"""The possible names of the label column, in order of preference."""
_MOST_SUGGESTED_FROM = 5000


@dataclass(frozen=True)
class Question:
    text: str
    place: str
    answers: Mapping[str, list[int]]
    """For each label, the indices of the passages that it refers to. Any one of them answers the question."""
    split: str | None = None


class Labels:
    """Resolves a label to passages. Each passage is given as its id and its fields."""

    def __init__(self, passages: Iterable[tuple[str, Mapping[str, Any]]], folders: Iterable[str] = ()) -> None:
        """A label may begin with one of the `folders` that hold the documents."""
        self._folders = [f"/{_normalise_path(name)}/" for name in folders]
        self._by_id: dict[str, int] = {}
        self._by_file: dict[str, list[int]] = defaultdict(list)
        for number, (name, fields) in enumerate(passages):
            self._by_id[name] = number
            for file in {str(fields[key]) for key in ("source", "file") if key in fields}:
                self._by_file[file].append(number)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for file in self._by_file:
            parts = _normalise_path(file).split("/")
            for start in range(len(parts)):
                self._by_ending["/".join(parts[start:])].append(file)

    def find(self, label: str) -> tuple[str, list[int]]:
        """Return the id or file that a label means, and its passages. The caller adds the place to any `UserError`."""
        if label in self._by_id:
            return label, [self._by_id[label]]
        normalised = _normalise_path(label)
        within = (f"/{normalised}".rpartition(folder)[2] for folder in self._folders)
        spelling = next((each for each in (normalised, *within) if each in self._by_ending), normalised)
        fitting = self._by_ending.get(spelling, [])
        files = (
            [file for file in fitting if file == label]
            or [f for f in fitting if _normalise_path(f) == spelling]
            or fitting
        )
        if len(files) > 1:
            raise UserError(f'"{label[:200]}" could be {files[0]} or {files[1]}. Write its path in full.')
        if not files:
            hint = suggest(label[:200], list(self._by_file)[:_MOST_SUGGESTED_FROM])
            raise UserError(f'"{label[:200]}" does not match any file or passage among the documents. {hint}')
        return files[0], self._by_file[files[0]]


def read_questions(
    source: Source, records: Records, labels: Labels, chosen: Mapping[str, str], setting: str = "task.columns"
) -> Iterator[Question]:
    """Yield a question for each row. `chosen` may name the columns `query`, `positive` and `split`."""
    likeliest = [name for name in LABEL_COLUMNS if name in records.columns][:1]
    roles = {"query": names.QUERY, "positive": likeliest or ["source", "passage_id"], "split": ["split"]}
    columns = records.match(roles, required=["query", "positive"], chosen=chosen, setting=setting)
    for record in records:
        try:
            text = record.text(columns["query"])
            written = [
                record.as_text(each, columns["positive"]) for each in entries(record, columns["positive"], False)
            ]
            if not (text and written and all(written)):
                raise UserError("the question or its label is empty. Fill it in, or remove the row.")
            split = Source.split_named(record.text(columns.get("split")))
            yield Question(text, record.place, dict(map(labels.find, written)), split)
        except UserError as error:
            source.reject(record.place, error.cause)


def _normalise_path(path: str) -> str:
    """Normalise a path's case, accents and slashes, so that it matches however it was typed."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").casefold()
