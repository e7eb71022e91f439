"""A table of query id, document id and grade, as BEIR and MTEB have it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from graftwork import UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.grades import find_grade, parse_grade
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.scores import parse_score
from graftwork_retrieval.layouts.table import has_splits, split_in

Judgment = tuple[str, str | None, str, str, str]
"""The place, split, query id, document id and unparsed grade."""

_ROLES = {"query": names.QUERY_ID, "document": names.DOCUMENT_ID, "grade": names.GRADE}


class Judgments(Layout):
    uses_corpus = True

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        if data.columns or data.arrays:
            return False
        records = data.records
        # JSON's columns would need a full pass
        columns = set(data.first_record() if records.format == "JSON" else records.columns)
        has_ids = columns & {*names.QUERY_ID} and columns & {*names.DOCUMENT_ID}
        return bool(has_ids) and not columns & {*names.TEXTS} and not any(map(names.is_negative_id, columns))

    def __init__(self, data: DataFile) -> None:
        super().__init__(data)
        self.together: Sequence[Judgments] = [self]
        """The files that are read together. In a folder, several may judge the same query."""

    def judgments(self) -> Iterator[Judgment]:
        data = self.data
        records = self.data.records
        found = records.match(_ROLES)
        if data.split is None and has_splits(records):
            found["split"] = "split"
        skipped = names.skipped(records.columns)
        others = [name for name in records.columns if name not in (*found.values(), *skipped, "iteration", "id")]
        if "grade" not in found and (grade := find_grade(data.source, data.path, records, others, found["query"])):
            found["grade"] = grade
        records.report_unused({*records.columns} - {*others} | {*found.values()})
        for record in records:
            try:
                split = split_in(record, "split") if "split" in found else data.split
                written = record.text(found["grade"]) if "grade" in found else "1"
                yield record.place, split, record.text(found["query"]), record.text(found["document"]), written
            except UserError as error:
                data.source.reject(record.place, error.cause)

    def rows(self) -> list[Judged]:
        return self._rows

    @functools.cached_property
    def _rows(self) -> list[Judged]:
        """The judgments, grouped by query. Grade 0 means irrelevant, and makes the document a listed negative."""
        reject = self.data.source.reject
        threshold = self.data.setting("threshold")
        grades: dict[tuple[str | None, str], dict[str, int]] = {}
        origins: dict[tuple[str | None, str], tuple[str, int]] = {}
        queries = [file.data.queries() for file in self.together]
        for number, file in enumerate(self.together):
            for place, split, query, document, written in file.judgments():
                grade = parse_grade(written, threshold)
                if grade is None or not query or not document:
                    cause = f'a judgment needs two ids and a whole number, not "{query} {document} {written}".'
                    is_rating = grade is None and parse_score(written) is not None
                    reject(place, f"{cause} For ratings, set task.threshold." if is_rating else cause)
                    continue
                origins.setdefault((split, query), (place, number))
                if grades.setdefault((split, query), {}).setdefault(document, grade) != grade:
                    reject(place, f'"{query}" and "{document}" were judged before, with another grade. Keep one.')

        rows = []
        for (split, query), judged in grades.items():
            place, number = origins[split, query]
            path, texts = queries[number]
            if query not in texts:
                reject(place, f'the query "{query}" is not in {path.name}. Add it there.')
            elif not texts[query].text:
                reject(texts[query].place, f'the query "{query}" is empty. Fill it in, or remove its judgments.')
            else:
                row = Judged(texts[query].text, place, split, query)
                for document, grade in judged.items():
                    (row.positives if grade > 0 else row.negatives).append(Passage(None, document, grade))
                rows.append(row)
        return rows
