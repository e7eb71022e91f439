"""Questions that name the file, or the passage, that answers them. The documents lie in a folder elsewhere."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graftwork import UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.cells import entries
from graftwork_retrieval.data.collections import CORPUS_NAMES, Text
from graftwork_retrieval.data.conversion import READERS
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.folders import SilentSource
from graftwork_retrieval.data.labels import FILE_COLUMNS, LABEL_COLUMNS, Labels, read_questions
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.data.selection import RECORD_SUFFIXES
from graftwork_retrieval.layouts.unlabelled import Unlabelled

_SAMPLE = 50
_SUFFIXES = "|".join(re.escape(suffix) for suffix in (*READERS, *RECORD_SUFFIXES) if suffix)
_FILE_OR_PASSAGE = re.compile(rf"(?!https?:).{{1,255}}({_SUFFIXES})(#\S+)?", re.IGNORECASE)


class Questions(Layout):
    brings_corpus = True

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        return _label_column(data) is not None

    @functools.cached_property
    def _places(self) -> list[Path]:
        """Of the documents: as the user says, else the run's own, else a folder with a usual name beside the file."""
        data = self.data
        if stated := getattr(data.source.options, "corpus", None) or data.settings.corpus:
            if not stated.exists():
                raise UserError(f"task.corpus: there is no file or folder {stated}. Check the path.")
            return [stated]
        own = [path for path in data.source.training_data if Unlabelled.recognises(self._on_trial(path))]
        found = own or [folder for name in CORPUS_NAMES if (folder := data.path.parent / name).is_dir()][:1]
        if not found:
            setting = "task.corpus" if data.source.options is None else "corpus"
            raise UserError(
                f"{data.path}:1: its rows name files. Say where those documents are, with {setting}=FOLDER."
            )
        return found

    @functools.cached_property
    def _passages(self) -> list[Text]:
        data, passages = self.data, []
        columns = {role: name for role, name in data.settings.columns.items() if role in ("id", "title", "text")}
        for path in self._places:
            source = self._on_trial(path).source
            found = read_passages(source, data.tokens(), columns=columns, extra=data.extra("document_extra"))
            passages += [passage for passage in found if passage.text]
            data.source.problems += source.problems
        data.source.note(f"{data.path}: labels name files or passages of {', '.join(map(str, self._places))}")
        return passages

    def documents(self) -> Iterator[Passage]:
        return (Passage(passage.text, passage.id) for passage in self._passages)

    def rows(self) -> Iterator[Judged]:
        """A file's positive is its best passage by BM25. Its other passages count too, and are not negatives."""
        data, documents = self.data, list(self.documents())
        labels = Labels(((each.id, each.fields) for each in self._passages), (path.name for path in self._places))
        search = Bm25.of(passage.text for passage in self._passages)
        chosen = {role: name for role, name in data.columns.items() if role in ("query", "split") and name}
        chosen["positive"] = _label_column(data) or ""
        for question in read_questions(data.source, data.records, labels, chosen):
            positives = []
            for numbers in question.answers.values():
                (best,) = search.search([question.text], 1, np.array(numbers))[0] or numbers[:1]
                alike = tuple(documents[number] for number in numbers if number != best)
                positives.append(Passage(documents[best].text, documents[best].id, alike=alike))
            yield Judged(question.text, question.place, question.split or data.split, positives=positives)

    def _on_trial(self, path: Path) -> DataFile:
        source = SilentSource(path, follow_links=self.data.source.follow_links)
        return DataFile(source, path, None, self.data.settings, self.data.layouts)


def _label_column(data: DataFile) -> str | None:
    """A row that has a passage's text is a pair, whatever else it has. So are ids that a corpus beside it has."""
    if data.path.is_dir() or data.arrays:
        return None
    try:
        first = list(itertools.islice(data.records, _SAMPLE))
        present = {name for record in first for name in record}
        texts = [*names.POSITIVE_LISTS, *names.POSITIVE, *names.SECOND]
        column = data.columns.get("positive") or next((n for n in (*texts, *LABEL_COLUMNS) if n in present), None)
        if not column or not ("query" in data.columns or present & {*names.QUERY}):
            return None
        values = [str(each).strip() for record in first for each in entries(record, column, False)]
    except UserError:
        return None
    are_files = 2 * sum(bool(_FILE_OR_PASSAGE.fullmatch(value)) for value in values) > len(values)
    is_label = are_files or (column in FILE_COLUMNS and "positive" not in data.columns)
    return column if is_label and (column in FILE_COLUMNS or not data.are_ids(values, "corpus")) else None
