"""Data in several files that refer to each other by id: a corpus, queries, and BEIR or TREC judgments."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graftwork import Source, UserError
from graftwork_retrieval.data.rows import KNOWN, Judged, Passage, join_title, parse_grade

CORPUS_NAMES = ("corpus", "collection", "documents", "docs", "passages")
QUERY_NAMES = ("queries", "topics", "questions")
_SUFFIXES = (".jsonl", ".json", ".ndjson", ".tsv", ".csv", ".parquet", ".txt", ".qrels", ".trec", ".gz")

_COLUMNS = {
    "documents": {
        "id": ["_id", "id", "docid", "doc_id", "docno", "document_id", "corpus_id", "pid", "passage_id"],
        "title": ["title"],
        "text": ["text", "contents", "document_text", "content", "body", "passage", "document"],
    },
    "queries": {"id": ["_id", "query_id", "qid", "id"], "text": ["query", "question", "query_text", "text", "anchor"]},
}
_JUDGMENTS = {
    "query": ["query_id", "qid", "queryid"],
    "document": ["corpus_id", "doc_id", "docid", "document_id", "pid", "passage_id"],
    "grade": ["score", "relevance", "grade", "label", "rel"],
}


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    place: str


def key(*parts: str | bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    joined = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return int.from_bytes(hashlib.blake2b(joined, digest_size=8).digest(), "little", signed=True)


def data_files(folder: Path) -> list[Path]:
    visible = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
    return [path for path in visible if path.suffix.lower() in _SUFFIXES or not path.suffix]


def find_named(folder: Path, names: Sequence[str]) -> Path | None:
    found = [path for path in data_files(folder) if path.name.lower().partition(".")[0] in names]
    if len(found) > 1:
        raise UserError(f"{folder}: {found[0].name} and {found[1].name} could each be the {names[0]}. Move one away.")
    return found[0] if found else None


def read_texts(
    source: Source,
    path: Path,
    kind: str = "documents",
    columns: Mapping[str, str] | None = None,
    *,
    by_id: bool = False,
) -> Iterator[Text]:
    """Documents or queries, each id once. Without ids they are numbered from 1, unless others refer to them `by_id`."""
    seen: dict[int, int] = {}
    for text in _texts(source, path, _COLUMNS[kind], columns, by_id):
        name, content = key(text.id), key(text.text)
        if not text.id:
            source.reject(text.place, "the id is empty. Fill it in, or remove the row.")
        elif name not in seen:
            seen[name] = content
            yield text
        elif seen[name] != content:
            source.reject(
                text.place, f'duplicate id "{text.id}": an earlier row has it, with another text. Rename one.'
            )
        else:
            source.warn(f"{path}: some rows repeat an earlier one's id and text (a duplicate), and are read once.")


def _texts(
    source: Source, path: Path, roles: Mapping[str, list[str]], columns: Mapping[str, str] | None, by_id: bool
) -> Iterator[Text]:
    known = {*itertools.chain(*roles.values()), *(name.lower() for name in (columns or {}).values())}
    start = source.head(path)[:20] if {".txt", ".tsv"} & set(path.suffixes) else []
    if start and not any(_is_header(line, known, first=line is start[0]) for line in start):
        with_ids = all(re.match(r"\S+\t", line) for line in start)  # as MS MARCO has them
        if with_ids or (".txt" in path.suffixes and not by_id):
            for number, (place, line) in enumerate(source.lines(path), start=1):
                name, _, text = line.partition("\t") if with_ids else (str(number), "", line)
                yield Text(name.strip(), text.strip(), place)
            return
    records = source.records(path, known=known, headerless=("id", "text"))
    first = {role: [name for name in names if name in records.columns][:1] or names for role, names in roles.items()}
    required, setting = ["text", *["id"] * by_id], None if columns is None else "columns"
    found = records.match(first, required=required, chosen=columns, setting=setting)
    for number, record in enumerate(records, start=1):
        try:
            name = record.text(found["id"]) if "id" in found else str(number)
            yield Text(name, join_title(record.text(found.get("title")), record.text(found["text"])), record.place)
        except UserError as error:
            source.reject(record.place, str(error).removeprefix(f"{record.place}: "))


def _is_header(line: str, known: set[str], first: bool) -> bool:
    cells = [cell.strip(' "').lower() for cell in line.split("\t" if "\t" in line else ";" if ";" in line else ",")]
    names = known.intersection(re.sub(r"[ -]", "_", cell) for cell in cells)
    plain = all(re.fullmatch(r"([^\W\d][\w-]*( \w+)?)?", cell) for cell in cells)
    return len(names) > 1 or (bool(names) and plain and (first or "\t" in line))


def is_judgments(source: Source, path: Path) -> bool:
    """Whether a file holds ids and grades alone."""
    if _is_headerless(source, path):
        return True
    records = source.records(path, known=itertools.chain(*_JUDGMENTS.values()))
    columns = set(next(iter(records), ()) if records.format == "JSON" else records.columns)  # without a whole pass
    return all(columns.intersection(_JUDGMENTS[role]) for role in ("query", "document")) and not columns & {*KNOWN}


def _is_headerless(source: Source, path: Path) -> bool:
    pattern = r"\s*[^\s,;]+\s+(Q?\d+(\.\d)?\s+)?[^\s,;]+\s+-?\d+\s*"
    fits = [bool(re.fullmatch(pattern, line)) for line in source.head(path)[:20]]
    return 2 * sum(fits) > len(fits) and fits[0]


def _judgments(source: Source, path: Path) -> Iterator[tuple[str, list[str]]]:
    if _is_headerless(source, path):
        source.note(f"{path}: judgments without a header; query, document and grade are taken by position")
        for place, line in source.lines(path):
            cells = line.split()
            if len(cells) in (3, 4):
                yield place, [cells[0], *cells[-2:]]
            else:
                source.reject(place, "a judgment reads QUERY 0 DOCUMENT GRADE. Mend or remove the line.")
        return
    records = source.records(path, known=itertools.chain(*_JUDGMENTS.values()))
    missing = [
        names[0] for role, names in _JUDGMENTS.items() if role != "grade" and not set(names) & set(records.columns)
    ]
    if missing:
        raise UserError(f"{path}:1: no column {missing[0]}. Columns found: {', '.join(records.columns)}. Rename one.")
    found = records.match(_JUDGMENTS)
    for record in records:
        grade = record.text(found["grade"]) if "grade" in found else "1"
        yield record.place, [record.text(found["query"]), record.text(found["document"]), grade]


def read_judgments(source: Source, files: Mapping[Path, str | None], queries: Path) -> list[Judged]:
    """Grade 0 means judged irrelevant, and makes a listed negative."""
    grades: dict[tuple[str | None, str], dict[str, int]] = {}
    places: dict[tuple[str | None, str], str] = {}
    for path, split in files.items():
        for place, (query, document, written) in _judgments(source, path):
            grade = parse_grade(written)
            if grade is None or not query or not document:
                source.reject(
                    place, f'a judgment needs two ids and a whole number, not "{query} {document} {written}".'
                )
                continue
            places.setdefault((split, query), place)
            if grades.setdefault((split, query), {}).setdefault(document, grade) != grade:
                source.reject(place, f'"{query}" and "{document}" were judged before, with another grade. Keep one.')

    wanted = {query for _, query in grades}
    texts = {text.id: text for text in read_texts(source, queries, "queries", by_id=True) if text.id in wanted}
    rows = []
    for (split, query), judged in grades.items():
        if query not in texts:
            source.reject(places[split, query], f'the query "{query}" is not in {queries.name}. Add it there.')
        elif not texts[query].text:
            source.reject(texts[query].place, f'the query "{query}" is empty. Fill it in, or remove its judgments.')
        else:
            row = Judged(texts[query].text, places[split, query], split, query)
            for document, grade in judged.items():
                (row.positives if grade > 0 else row.negatives).append(Passage(None, document, grade))
            rows.append(row)
    return rows
