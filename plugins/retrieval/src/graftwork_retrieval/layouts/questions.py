"""Questions that name the file or passage that answers them. The documents are in a separate folder."""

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
from graftwork_retrieval.data.files import DataFile, most
from graftwork_retrieval.data.folders import SilentSource
from graftwork_retrieval.data.labels import FILE_COLUMNS, LABEL_COLUMNS, Labels, read_questions
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.data.selection import RECORD_SUFFIXES
from graftwork_retrieval.layouts.unlabelled import Unlabelled

_SAMPLE = 50
_SUFFIXES = "|".join(map(re.escape, (*READERS, *RECORD_SUFFIXES)))
_FILE_OR_PASSAGE = re.compile(rf"(?!https?:).{{1,255}}({_SUFFIXES})(#\S+)?", re.IGNORECASE)


class Questions(Layout):
    brings_corpus = True

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        return _label_column(data) is not None

    @functools.cached_property
    def _places(self) -> list[Path]:
        """Where the documents are: `task.corpus`, the run's own data, or a folder such as `docs` next to the file."""
        data = self.data
        if stated := data.setting("corpus"):
            if not stated.exists():
                raise UserError(f"task.corpus: there is no file or folder {stated}. Check the path.")
            return [stated]
        trained_on = [path for path in data.source.training_data if Unlabelled.recognises(self._silent_file(path))]
        found = trained_on or [folder for name in CORPUS_NAMES if (folder := data.path.parent / name).is_dir()][:1]
        if not found:
            setting = "task.corpus" if data.source.options is None else "corpus"
            raise data.error(f"its rows name files. Say where those documents are, with {setting}=FOLDER.")
        return found

    @functools.cached_property
    def _passages(self) -> list[Text]:
        data = self.data
        passages = []
        columns = {role: name for role, name in data.settings.columns.items() if role in ("id", "title", "text")}
        for path in self._places:
            source = self._silent_file(path).source
            found = read_passages(source, data.tokens(), columns=columns, extra=data.extra("document_extra"))
            passages += [passage for passage in found if passage.text]
            data.source.problems += source.problems
        data.note(f"labels name files or passages of {', '.join(map(str, self._places))}")
        return passages

    def documents(self) -> Iterator[Passage]:
        return (Passage(passage.text, passage.id) for passage in self._passages)

    def rows(self) -> Iterator[Judged]:
        """A file's positive is its best passage by BM25. Its other passages count too, and are not negatives."""
        data = self.data
        documents = list(self.documents())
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

    def _silent_file(self, path: Path) -> DataFile:
        source = SilentSource(path, follow_links=self.data.source.follow_links)
        return DataFile(source, path, None, self.data.settings, self.data.layouts)


def _label_column(data: DataFile) -> str | None:
    """Find the column of labels. There is none if the rows hold passage texts, or the ids of a corpus next to them."""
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
    are_files = most(_FILE_OR_PASSAGE.fullmatch, values)
    is_label = are_files or (column in FILE_COLUMNS and "positive" not in data.columns)
    return column if is_label and (column in FILE_COLUMNS or not data.are_ids(values, "corpus")) else None
