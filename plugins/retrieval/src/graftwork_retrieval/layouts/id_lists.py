"""Lists of ids without a header: TREC's judgments, and the pairs and triples of MS MARCO and ColBERT.

`7 12 1` could be either, since its last number may be a grade or a document id. `_ends_with_grade` decides which.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from graftwork import Record
from graftwork_retrieval.data import names
from graftwork_retrieval.data.derived_records import DerivedRecords
from graftwork_retrieval.data.files import DataFile, is_word, most
from graftwork_retrieval.layouts.judgments import Judgment, Judgments
from graftwork_retrieval.layouts.table import Table

_SAMPLE = 50
_USUAL_GRADES = 4
_HIGHEST_GRADE = 100


class TrecJudgments(Judgments):
    """QUERY 0 DOCUMENT GRADE, or the same without the 0."""

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        if data.columns:
            return False
        rows = _first_rows(data)
        if data.header:
            return cls._positions(data) is not None and IdTuples.recognises(data)
        if not (most(_may_be_judgment, rows) and _may_be_judgment(rows[0])):
            return False
        return _ends_with_grade(data, list(filter(_may_be_judgment, rows)))

    @staticmethod
    def _positions(data: DataFile) -> list[int] | None:
        """The positions of the query, the document and the grade in `task.header`."""
        roles = (names.QUERY_ID, names.DOCUMENT_ID, names.GRADE)
        found = [index for role in roles for index, name in enumerate(data.header) if name in role]
        return found if len(found) == len(roles) else None

    def judgments(self) -> Iterator[Judgment]:
        data = self.data
        data.note("judgments without a header; query, document and grade are taken by position")
        query, document, grade = self._positions(data) or (0, -2, -1)
        widths = [len(data.header)] if data.header else [3, 4]
        form = " ".join(data.header) or "QUERY 0 DOCUMENT GRADE"
        for place, cells in _rows(data):
            if len(cells) in widths:
                yield place, data.split, cells[query], cells[document], cells[grade]
            else:
                data.source.reject(place, f"a judgment reads {form}. Fix or remove the line.")


class IdTuples(Table):
    """Each row has a query, a positive and any negatives, or the columns that `task.header` names."""

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        rows = _first_rows(data)
        if not rows or len(rows[0]) < 2 or (data.columns and not data.header):
            return False
        if not most(lambda cells: len(cells) == len(rows[0]) and all(map(is_word, cells)), rows):
            return False
        if {*map(names.normalise, rows[0])} & {*names.TEXTS, *names.IDS}:
            return False
        if data.header:
            is_delimited = data.arrays or re.search(r"[\t,;]", data.head()[0])  # then `Table` can read it
            return len(data.header) == len(rows[0]) and (any(map(names.says_id, data.header)) or not is_delimited)
        return all(cell.isdecimal() for cell in rows[0]) or data.are_ids([rows[0][0]], "queries")

    def open(self) -> DerivedRecords:
        data = self.data
        rows = _first_rows(self.data)
        negatives = [f"negative_{number}" for number in range(1, len(rows[0]) - 1)]
        columns = data.header or ["query", "positive", *negatives]
        if not data.header:
            data.queries()
            for number, values in enumerate(zip(*rows, strict=False), start=1):
                if number > 2 and data.companion("corpus") and not _may_be_documents(data, values):
                    raise data.error(f'column {number} ("{values[0]}") does not hold document ids. {names.HEADER_HINT}')

        def records() -> Iterator[Record]:
            for place, cells in _rows(data):
                if 2 <= len(cells) <= len(columns):
                    yield Record(dict(zip(columns, cells, strict=False)), place)
                else:
                    data.source.reject(place, f"the row has {len(cells)} values, not {len(columns)}. Fix or remove it.")

        return DerivedRecords(data, "a list without a header", columns, records)


def _rows(data: DataFile) -> Iterator[tuple[str, list[str]]]:
    if data.arrays:
        for record in data.numbered():
            yield record.place, [str(value).strip() for value in record.values()]
        return
    head = data.head()
    has_commas = bool(head) and "\t" not in head[0] and bool(re.search("[,;]", head[0]))
    for place, line in data.source.lines(data.path) if head else ():
        if has_commas:
            cells = re.split("[,;]", line.rstrip(",; "))
        elif "\t" in line and not _may_be_judgment(line.split()):  # its cells may be texts
            cells = line.strip().split("\t")
        else:
            cells = line.split()
        cells = [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in cells]
        if any(cells):
            yield place, cells


def _first_rows(data: DataFile) -> list[list[str]]:
    return [cells for _, cells in itertools.islice(_rows(data), _SAMPLE)]


def _may_be_judgment(cells: list[str]) -> bool:
    has_shape = len(cells) == 3 or (len(cells) == 4 and bool(re.fullmatch(r"Q?\d+(\.\d)?", cells[1])))
    return has_shape and all(map(is_word, cells)) and bool(re.fullmatch(r"-?\d+(\.0+)?", cells[-1]))


def _name_says(data: DataFile, word: str) -> bool:
    return word in data.path.name.lower() or data.path.absolute().parent.name.lower() == word


def _may_be_documents(data: DataFile, values: tuple[str, ...] | list[str]) -> bool:
    return _name_says(data, "triple") or data.are_ids(values, "corpus")


def _ends_with_grade(data: DataFile, rows: list[list[str]]) -> bool:
    last = [cells[-1] for cells in rows]
    highest = max(map(float, last))
    if _name_says(data, "qrels") and highest <= _HIGHEST_GRADE:
        return True
    if _name_says(data, "triple"):
        return False
    if highest <= _USUAL_GRADES and not data.arrays:
        return True
    if not data.are_ids(last, "corpus"):
        return highest <= _HIGHEST_GRADE
    if highest > _HIGHEST_GRADE or (highest > _USUAL_GRADES and 2 * len(set(last)) > len(last)):
        return False
    if len(rows[0]) == 3:
        choices = ("query_id,document_id,grade", "query_id,positive_id,negative_id")
    else:
        choices = ("query_id,-,document_id,grade", "query_id,positive_id,negative_id,negative_id")
    raise data.error(
        f"the last column ({', '.join(last[:3])}, …) could be grades, or ids of negatives. "
        f"Say which: task.header={choices[0]} or task.header={choices[1]}"
    )
