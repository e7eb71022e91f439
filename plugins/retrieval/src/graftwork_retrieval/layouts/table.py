"""Each row holds a query with its passages: tables, DPR, ReLiK, Tevatron and FlagEmbedding. Texts may be ids."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from graftwork import Record, Records, Source, UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.cells import Fields, Passages, entries, join_texts
from graftwork_retrieval.data.derived_records import DerivedRecords
from graftwork_retrieval.data.files import DataFile, is_word, most
from graftwork_retrieval.data.grades import find_grade, parse_grade
from graftwork_retrieval.data.layout import Judged, Layout, SharedNegatives
from graftwork_retrieval.data.scores import RATINGS, TeacherScores, find_ratings, parse_score

_SAMPLE = 50
_MEANINGLESS = ("id", "_id", "idx", "index", "__index_level_0__", *names.QUERY_ID)
# A spreadsheet may have saved whole numbers as 300.0 or 3.00E+02.
_SURELY_ID = re.compile(r"\d+(\.0+)?|\d\.\d+[eE]\+\d+|[\da-f-]{32,36}")
_PERHAPS_ID = re.compile(r"[A-Za-z_:#-]{0,12}\d[\w:#.-]*")


class Table(Layout):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        return True

    def open(self) -> Records | DerivedRecords:
        data = self.data
        lists = [value for row in data.arrays for value in row if isinstance(value, list)]
        if any(isinstance(entry, float) for value in lists for entry in value):
            raise data.error(
                "its passages come with a teacher's scores, which do not say which are relevant. "
                "Write each row as [QUERY, POSITIVE, NEGATIVE, …]."
            )
        if data.arrays and not data.header:
            if max(map(len, data.arrays)) > 3:
                raise data.error(f"its rows are lists of more than three values. {names.HEADER_HINT}")
            for number, values in enumerate(zip(*data.arrays, strict=False), start=1):
                if most(_is_id_or_label, [str(value) for value in values]):
                    raise data.error(f"value {number} of its rows is not a text. {names.HEADER_HINT}")
            data.warn("rows without names, so they are taken as query, positive, negative")
        return data.records

    def __init__(self, data: DataFile) -> None:
        super().__init__(data)
        self.records = self.open()
        self.threshold = data.setting("threshold")
        self.query_fields = Fields((), data.extra("query_extra"))
        self.passages = Passages(data.extra("document_extra"))
        self.columns = self._match()
        self.queries_by_id, self.uses_corpus = self._find_ids()
        self._queries = data.queries() if self.queries_by_id else None
        self.negatives = self._find_negatives()
        if len(self.negatives) > 1:
            data.note(f"negatives = {', '.join(self.negatives)}")

        extras = [names.normalise(extra.field) for extra in map(data.extra, names.EXTRAS) if extra.field]
        used = {*self.columns.values(), *self.negatives, *_MEANINGLESS, *extras}
        used |= {name.partition(".")[0] for name in extras}
        used.update(names.skipped(self.records.columns))
        if self.columns["positive"] == "pos":
            used.add("prompt")
        first = next(iter(self.records), Record({}))
        passage_columns = [self.columns["positive"], *self.negatives]
        self.teacher = TeacherScores(first, self.records.columns, passage_columns, data.teacher_column)
        if self.teacher.columns:
            data.note(f"a teacher's scores = {', '.join(self.teacher.columns)}")
        used.update(self.teacher.columns)
        self._find_labels([name for name in self.records.columns if name not in used])
        self.records.report_unused({*used, *self.columns.values()})
        if "doc_topic" in self.records.columns and not self.query_fields.extra.field:
            data.source.note("To append doc_topic to each query, as ReLiK can, set task.columns.query_extra=doc_topic.")

    def rows(self) -> Iterator[Judged]:
        irrelevant = self._irrelevant if "grade" in self.columns else {}
        for row in self._rows():
            if all(passage.grade > 0 for passage in row.positives):
                if shared := irrelevant.get((row.query, row.split)):
                    row.negatives = [*row.negatives, *shared] if row.negatives else shared
                yield row
        if not self.queries_by_id:
            self.query_fields.report(self.data.source, self.data.path, "queries")
        if not self.uses_corpus:
            self.passages.report(self.data.source, self.data.path, "passages")

    def _find_labels(self, unused: list[str]) -> None:
        """Find the column of scores or grades.

        Ratings are used as scores, unless a threshold turns them into grades.
        """
        data = self.data
        columns = self.columns
        is_undecided = not {"grade", "score"} & {*data.columns, *columns}
        if is_undecided and not any(map(names.is_negative, self.records.columns)):
            # Next to a `positive` or an `answer`, a score often comes from a miner or a filter, and is not a rating.
            may_be_rated = self.threshold is not None or not re.match("pos|answer", columns["positive"])
            if may_be_rated and (ratings := find_ratings(self.records, unused)):
                columns["score"] = ratings
            elif self.threshold is not None and (named := [name for name in RATINGS if name in unused]):
                columns["score"] = named[0]
            elif grade := find_grade(data.source, data.path, self.records, unused, columns["query"]):
                columns["grade"] = grade
                data.note(f"grade = {grade}")
        if "score" in columns and "grade" in columns:
            raise UserError("task.columns.score and task.columns.grade both name the labels. Keep one.")
        if "score" in columns and self.threshold is not None:
            columns["grade"] = columns.pop("score")
            data.note(f'pairs are relevant where "{columns["grade"]}" is {self.threshold:g} or more')
        elif "score" in columns:
            data.note(
                f'scored pairs: the higher "{columns["score"]}", the more similar. '
                "To learn only relevant or not, set task.threshold."
            )
        elif "grade" not in columns and self.threshold is not None and data.source.options is None:
            data.warn("task.threshold is not used, since no column holds ratings.")

    def _match(self) -> dict[str, str]:
        data = self.data
        present = self.records.columns
        # A list of passages comes first, because DPR also has `answers`. Columns of ids are used only if there are no
        # texts.
        lists = [name for name in names.POSITIVE_LISTS if name in present][:1]
        positives = (lists, names.POSITIVE, names.SECOND, names.POSITIVE_ID, names.DOCUMENT_ID)
        queries = (names.QUERY, names.FIRST, names.QUERY_ID)
        roles = {
            "query": next((each for each in queries if {*each} & {*present}), names.QUERY),
            "positive": next((each for each in positives if {*each} & {*present}), names.POSITIVE),
            "negative": sorted(filter(names.is_negative, present), key=_negative_order)[:1],
            "grade": [],
            "score": [],
            "split": [],
        }
        chosen = {role: name for role, name in data.columns.items() if name}
        for name in names.GRADE:
            if name in data.header and name in present and name not in chosen.values():
                is_rating = name == "score" and find_ratings(self.records, [name]) and not data.companion("queries")
                chosen.setdefault("score" if is_rating else "grade", name)
        if "split" not in data.columns and data.split is None and has_splits(self.records):
            chosen["split"] = "split"
        try:
            return self.records.match(roles, required=["query", "positive"], chosen=chosen)
        except UserError as error:
            if data.header or chosen or not self.records.format.endswith("separated") or {*present} & {*names.TEXTS}:
                raise
            raise UserError(f"{error}\n{names.HEADER_HINT}") from error

    def _find_ids(self) -> tuple[bool, bool]:
        """Whether the queries are ids, and whether the passages are, judging by column names or by looking them up."""
        data = self.data
        query = self.columns["query"]
        positive = self.columns["positive"]
        first = list(itertools.islice(self.records, _SAMPLE))
        queries, positives = (
            [str(entry).strip() for row in first for entry in entries(row, name, True) if entry not in (None, "")]
            for name in (query, positive)
        )
        if names.says_id(query) or data.are_ids(queries, "queries"):
            return True, names.says_id(positive) or most(is_word, positives)
        by_id = names.says_id(positive) or data.are_ids(positives[:_SAMPLE], "corpus")
        if data.settings.queries and data.source.options is None:
            data.source.warn(f'task.queries is not used for {data.path}, whose "{query}" holds none of its ids.')
        suspects = queries if by_id else positives
        if most(_SURELY_ID.fullmatch, queries) and most(_SURELY_ID.fullmatch, suspects):
            raise data.error(
                f'"{query}" and "{positive}" hold ids and no texts, and no file of queries with those '
                "ids is next to it. Give task.queries=FILE and task.corpus=FILE."
            )
        if most(_PERHAPS_ID.fullmatch, suspects):
            data.warn(
                f'"{query if by_id else positive}" looks like ids ("{suspects[0]}"), and is read as text. '
                "If they are ids, give the files that have them as task.queries and task.corpus."
            )
        return False, by_id

    def _find_negatives(self) -> list[str]:
        found = [name for name in self.records.columns if names.is_negative(name)]
        if "negative" in self.data.columns:
            found = [self.columns["negative"]] if "negative" in self.columns else []
        elif self.uses_corpus and not found:
            found = [name for name in self.records.columns if names.is_negative_id(name)]
        taken = (self.columns["query"], self.columns["positive"])
        return sorted((name for name in found if name not in taken), key=_negative_order)

    @functools.cached_property
    def _irrelevant(self) -> dict[tuple[str, str | None], SharedNegatives]:
        """In labelled pairs, each query's passages of grade 0."""
        found: dict[tuple[str, str | None], SharedNegatives] = {}
        for row in self._rows():
            shared = found.setdefault((row.query, row.split), SharedNegatives())
            shared.extend(passage for passage in row.positives if passage.grade <= 0)
            shared.positives += sum(passage.grade > 0 for passage in row.positives)
        if alone := sum(bool(shared) and not shared.positives for shared in found.values()):
            self.data.warn(f"{alone:,} queries have only irrelevant pairs, and are left out.")
        return found

    def _rows(self) -> Iterator[Judged]:
        for record in self.records:
            try:
                yield self._read(record)
            except UserError as error:
                self.data.source.reject(record.place, error.cause)

    def _read(self, record: Record) -> Judged:
        columns = self.columns
        split = split_in(record, columns["split"]) if "split" in columns else self.data.split
        row = Judged(record.text(columns["query"]), record.place, split, record.text("query_id") or record.text("qid"))
        if row.query and self._queries:
            file, texts = self._queries
            if row.query not in texts:
                raise UserError(f'the query "{row.query}" is not in {file.name}. Add it there.')
            row.id = row.query
            row.query = texts[row.query].text
        if not row.query:
            raise UserError(f'the query ("{columns["query"]}") is empty or absent. Fill it in, or remove the row.')
        row.query = join_texts(row.query, self.query_fields.extra_of(record))

        row.positives = self.passages.read(
            record, columns["positive"], self.uses_corpus, self.passages.extra_of(record)
        )
        if not row.positives and record.get(columns["positive"]) not in ([], "[]"):
            raise UserError(
                f'the positive ("{columns["positive"]}") is empty or absent. Fill it in, or remove the row.'
            )
        if "grade" in columns:
            written = record.text(columns["grade"])
            if (grade := parse_grade(written, self.threshold)) is None:
                fix = "Write 0 for irrelevant." if parse_score(written) is None else "For ratings, set task.threshold."
                raise UserError(f'the grade "{written}" is not a whole number. {fix}')
            row.positives = [replace(passage, grade=grade) for passage in row.positives]
        for name in self.negatives:
            row.negatives += self.passages.read(record, name, self.uses_corpus or name.endswith("_ids"))
        scored = self.teacher.add_to(record, [*row.positives, *row.negatives])
        row.negatives = scored[len(row.positives) :]
        row.positives = scored[: len(row.positives)]
        if "score" in columns:
            row.similarity = parse_score(written := record.text(columns["score"]))
            if row.similarity is None:
                raise UserError(f'the score "{written}" is not a number. Fill it in, or remove the row.')
        if columns["positive"] == "pos" and isinstance(prompt := record.get("prompt"), str) and prompt:
            row.prefix = prompt  # FlagEmbedding's query prefix, with its trailing space
        return row


def has_splits(records: Records | DerivedRecords) -> bool:
    """Whether the column `split` names splits. One valid value is enough, as ignoring it would train on test data."""
    return "split" in records.columns and any(Source.split_named(str(record.get("split"))) for record in records)


def split_in(record: Record, column: str) -> str:
    if split := Source.split_named(record.text(column)):
        return split
    raise UserError(f'"{record.text(column)}" is not a split. Write train, val or test.')


def _is_id_or_label(value: str) -> bool:
    return bool(_PERHAPS_ID.fullmatch(value) or _SURELY_ID.fullmatch(value)) or parse_grade(value) is not None


def _negative_order(name: str) -> tuple[bool, int]:
    return not name.startswith("hard"), int(re.sub(r"\D", "", name) or 0)
