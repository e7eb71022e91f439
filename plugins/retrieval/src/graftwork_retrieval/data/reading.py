"""Any format to the same examples: (query, positive) pairs that refer to a side table of documents."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from graftwork import Example, Source, UserError
from graftwork_retrieval.data import collections
from graftwork_retrieval.data.collections import CORPUS_NAMES, QUERY_NAMES, data_files, find_named, key
from graftwork_retrieval.data.rows import Judged, Passage, QueryRows
from graftwork_retrieval.settings import RetrievalSettings

CORPUS = "corpus"
UNMATCHED = "unmatched"
"""Judgments that make no example, because their document is missing or not relevant. They count in the metrics."""


def read(source: Source, settings: RetrievalSettings) -> Iterator[Example]:
    parts, corpus = _locate(source, settings)
    documents = _Documents()
    if corpus:
        yield from documents.read(source, corpus, itertools.chain(*parts))
    missing: list[tuple[str, str]] = []
    without_positive = 0
    for row in itertools.chain(*parts):
        if corpus is None and any(passage.text is None for passage in (*row.positives, *row.negatives)):
            raise UserError(f"{row.place}: documents are named by id, and there is no corpus. Give task.corpus=FILE.")
        for passage in (*row.positives, *row.negatives):
            yield from documents.add(passage, row.place)
        relevant = [found for passage in row.positives if (found := documents.find(passage))]
        listed = dict.fromkeys(filter(None, map(documents.find, row.negatives)))
        negatives = [found for found in listed if found not in relevant]
        missing += [(row.place, p.id) for p in (*row.positives, *row.negatives) if not documents.find(p)]
        without_positive += not row.positives

        query = {"query": row.query, "query_id": row.id or f"{key(row.query) % 2**64:016x}", "prefix": row.prefix}
        for passage in row.positives:
            if found := documents.find(passage):
                values = query | {"positive": found[0], "grade": passage.grade, "negatives": [n[0] for n in negatives]}
                content = [row.query, row.prefix, found[1], passage.grade, [n[1] for n in negatives]]
                yield Example(values, row.place, row.split, row.query, content)
        unmatched = [p for p in row.positives if not documents.find(p)] if row.positives else row.negatives[:1]
        for passage in unmatched:
            if passage.text is None and (passage.grade <= 0 or row.positives):
                values = query | {"document": passage.id, "grade": passage.grade}
                yield Example(values, row.place, f"{UNMATCHED}:{row.split or 'train'}", content=())
    if missing:
        some = ", ".join(f'"{name}" ({place})' for place, name in missing[:3])
        source.warn(
            f"{len(missing):,} judgments name a missing or empty document, such as {some}. "
            "They are left out of training, and count as not found in the metrics."
        )
    if without_positive:
        source.warn(f"{without_positive:,} queries have no positive, and are not trained on.")


class _Documents:
    """Each document once. It is known by a hash of its id and text, and fingerprinted by a hash of its text."""

    def __init__(self) -> None:
        self._by_id: dict[str, tuple[int, int]] = {}
        self._by_text: dict[int, int] = {}
        self._names: set[int] = set()

    def find(self, passage: Passage) -> tuple[int, int] | None:
        if passage.text is None:
            return self._by_id.get(passage.id)
        content = key(passage.text)
        return self._by_text[content] or content, content

    def add(self, passage: Passage, place: str) -> Iterator[Example]:
        """A passage that came inline. Most have no id, and then cost one dict entry."""
        if passage.text is None or (content := key(passage.text)) in self._by_text:
            return
        named = bool(passage.id) and key(passage.id) not in self._names
        if named:
            self._names.add(key(passage.id))
        self._by_text[content] = key(passage.id, passage.text) if named else 0
        name = passage.id if named else f"{content % 2**64:016x}"
        yield Example(
            {"id": name, "text": passage.text, "key": self._by_text[content] or content}, place, CORPUS, content=()
        )

    def read(self, source: Source, corpus: Path, rows: Iterable[Judged]) -> Iterator[Example]:
        """Stream a corpus, remembering only the documents that some row uses."""
        ids, texts = set(), set()
        for row in rows:
            for passage in (*row.positives, *row.negatives):
                if passage.text is None:
                    ids.add(passage.id)
                else:
                    texts.add(key(passage.text))
        count = 0
        for document in collections.read_texts(source, corpus, by_id=bool(ids)):
            if not document.text:
                continue
            count += 1
            identity, content = key(document.id, document.text), key(document.text)
            if document.id in ids:
                self._by_id[document.id] = identity, content
            if content in texts:
                self._by_text.setdefault(content, identity)
                self._names.add(key(document.id))
            # Used documents are fingerprinted through their examples, as in formats without a corpus.
            used = document.id in ids or content in texts
            values = {"id": document.id, "text": document.text, "key": identity}
            yield Example(values, document.place, CORPUS, content=() if used else content)
        if not count and not source.problems:
            raise UserError(f"{corpus}:1: the corpus is empty: no row has a text. Check that it is the right file.")


def _locate(source: Source, settings: RetrievalSettings) -> tuple[list[Iterable[Judged]], Path | None]:
    """The rows of each file, and the corpus if there is one."""
    path = source.path
    if not path.is_dir():
        files: dict[Path, str | None] = {path: None}
        homes = [path.absolute().parent, path.absolute().parent.parent]
    else:
        folder = next((entry for entry in path.iterdir() if entry.name.lower() == "qrels" and entry.is_dir()), path)
        files, homes = {file: split for file in data_files(folder) if (split := _split_of(file))}, [path]
        others = [file for file in data_files(folder) if folder != path or "qrels" in file.name.lower()]
        files = files or dict.fromkeys(others[:1] if len(others) == 1 else [])
        names = (*CORPUS_NAMES, *QUERY_NAMES)
        if files and (
            unread := [
                f.name for f in data_files(folder) if f not in files and f.name.lower().partition(".")[0] not in names
            ]
        ):
            source.note(f"{folder}: not read, since the name says no split: {', '.join(unread[:5])}")
        if not files:
            raise UserError(
                f"--data {path}: the folder holds neither qrels/train.tsv nor files named train, dev or "
                "test. Name one file, or see `graftwork show retrieval`."
            )

    def companion(setting: str, names: tuple[str, ...], search: bool) -> Path | None:
        """The setting's file; where that has moved with the data, or is not given, the one that lies by the data."""
        given: Path | None = getattr(source.options, setting, None) or getattr(settings, setting)
        if given is None:
            return next(filter(None, (find_named(home, names) for home in homes if search)), None)
        if path.is_dir() and (own := find_named(path, names)) and own.resolve() != given.resolve():
            source.note(f"The {setting} is {given}, as task.{setting} says, and not {own}.")
        if found := next((p for p in (given, *(home / given.name for home in homes)) if p.is_file()), None):
            return found
        raise UserError(f"task.{setting}: there is no file {given}. Check the path.")

    judgments = {
        file: split
        for file, split in files.items()
        if not _columns(source, file, settings) and collections.is_judgments(source, file)
    }
    tables = [
        QueryRows(source, file, split, _columns(source, file, settings))
        for file, split in files.items()
        if file not in judgments
    ]
    parts: list[Iterable[Judged]] = [*tables]
    if judgments:
        if not (queries := companion("queries", QUERY_NAMES, search=True)):
            raise UserError(
                f"{path}: these are judgments, and no queries.jsonl lies beside them. Give task.queries=FILE."
            )
        parts.append(collections.read_judgments(source, judgments, queries))
    by_id = bool(judgments) or any(table.columns["positive"].endswith("_ids") for table in tables)
    return parts, companion("corpus", CORPUS_NAMES, search=by_id or path.is_dir())


def _columns(source: Source, file: Path, settings: RetrievalSettings) -> dict[str, str]:
    """Under `evaluate`, the file may have other columns than the one that the run trained on."""
    if source.options is None:
        return settings.columns
    if source.options.columns is not None or not settings.columns:
        return source.options.columns or {}
    first = next(iter(source.records(file, known=settings.columns.values())), ())
    return {role: name for role, name in settings.columns.items() if name in first}


def _split_of(file: Path) -> str | None:
    words = re.split(r"[^a-z]+", file.name.lower())
    if set(words) & {*CORPUS_NAMES, "queries", "topics"}:
        return None
    return next(filter(None, map(Source.split_named, words)), None)
