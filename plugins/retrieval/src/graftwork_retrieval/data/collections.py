"""Finding a corpus or a file of queries in a folder, and reading its texts and ids."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graftwork import Record, Records, Source, UserError
from graftwork_retrieval.data.cells import NO_EXTRA, Extra, Fields, flattened, join_texts
from graftwork_retrieval.data.folders import SilentSource, data_files, entries, first_name, split_of, words_of
from graftwork_retrieval.data.names import SKIPPED, skipped

CORPUS = "corpus"
"""The name of the dataset's side table that holds the documents."""
NUL_IN_ID = "an id holds a NUL character, at which the metrics would cut it off. Remove that character."
CORPUS_NAMES = ("corpus", "collection", "documents", "docs", "passages")
QUERY_NAMES = ("queries", "topics", "questions")

_COLUMNS = {
    "documents": {
        "id": ["_id", "id", "docid", "doc_id", "docno", "document_id", "corpus_id", "pid", "passage_id"],
        "title": ["title"],
        "text": ["text", "contents", "document_text", "content", "body", "passage", "document"],
    },
    "queries": {"id": ["_id", "query_id", "qid", "id"], "text": ["query", "question", "query_text", "text", "anchor"]},
}


@dataclass(frozen=True)
class Text:
    id: str
    text: str
    """The text that is embedded. It starts with the title, unless the title is only the file's name."""
    place: str
    title: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, as JSON values."""


def key(*parts: str | bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    joined = b"\0".join(part.encode(errors="backslashreplace") if isinstance(part, str) else part for part in parts)
    return int.from_bytes(hashlib.blake2b(joined, digest_size=8).digest(), "little", signed=True)


def find_named(source: Source, folder: Path, names: Sequence[str], belongs_to: Path | None = None) -> Path | None:
    """Find the file or the folder of shards that has one of these names.

    If there are several files of queries, choose the one whose name is most like `belongs_to`.
    """
    if not folder.is_dir():
        return None
    files = data_files(source, folder)
    found = [path for path in files if first_name(path) in names]
    found = [path for path in found if path.suffix.lower() != ".json" or not _is_configuration(path)]
    if names is QUERY_NAMES and (not found or split_of(found[0])):
        found += [path for path in files if path not in found and {"queries", "topics"} & {*words_of(path)}]
    found = found or [path for path in entries(source, folder) if path.name in names and source.is_sharded(path)]
    if len(found) > 1 and belongs_to and names is QUERY_NAMES:
        likeness = {path: _likeness(path, belongs_to) for path in found}
        found = [path for path in found if likeness[path] == max(likeness.values())]
    if len(found) > 1:
        raise UserError(
            f"{folder}: {found[0].name} and {found[1].name} could each be the {names[0]}. "
            f"Move one away, or name the right one with task.{names[0]}=FILE."
        )
    return found[0] if found else None


def _is_configuration(path: Path) -> bool:
    """Whether a file is a single JSON object without a text field, such as a website's `docs.json`."""
    try:
        content = SilentSource(path).json(path)
    except UserError:
        return False
    text_names = [name for roles in _COLUMNS.values() for name in roles["text"]]
    return bool(content) and not any(isinstance(Record(content).get(name), str) for name in text_names)


def is_table_of_texts(path: Path, columns: Mapping[str, str] | None) -> bool:
    """Whether a record file holds documents. A damaged table counts as one, so that reading it reports the damage."""
    trial = SilentSource(path)
    with contextlib.suppress(UserError):
        if next(read_texts(trial, path, columns=columns), None):
            return True
    trial = SilentSource(path)
    with contextlib.suppress(UserError):
        if next(iter(trial.records(path)), None) is not None or not trial.problems:
            return False
    with path.open("rb") as file:
        start = file.read(4096).decode(errors="ignore").replace("\0", "").lstrip("\ufeff")
    if path.suffix.lower() == ".json":  # it could be anything, such as settings with comments or a list of names
        return bool(re.search(rf'\A\s*\[\s*{{\s*"|"({"|".join(_COLUMNS["documents"]["text"])})"\s*:\s*"', start))
    return bool(start.strip())


def _likeness(queries: Path, other: Path) -> tuple[bool, bool, int]:
    """A sort key. `qrels.dev.small.tsv` prefers `queries.dev.small.tsv`, then `queries.dev.tsv` and `queries.tsv`."""
    if split_of(queries) is None or split_of(queries) != split_of(other):
        return False, split_of(queries) is None, 0
    return True, False, -len({*words_of(queries)} ^ {*words_of(other)})


def read_texts(
    source: Source,
    path: Path,
    kind: str = "documents",
    columns: Mapping[str, str] | None = None,
    *,
    by_id: bool = False,
    extra: Extra = NO_EXTRA,
    header: Sequence[str] = (),
    keep_fields: bool = False,
) -> Iterator[Text]:
    """Read documents or queries, and skip repeated rows.

    Rows without ids are numbered from 1, unless `by_id` says that other files refer to their ids. `header` names the
    columns of a file that has no header. Other columns are kept as `fields` with `keep_fields`, and are otherwise
    reported as unused.
    """
    known = {*itertools.chain(*_COLUMNS[kind].values()), *(name.lower() for name in (columns or {}).values())}
    texts = None if header else _plain_lines(source, path, known, by_id)
    if texts is None:
        stated = [f"{SKIPPED}{number}" if name == "-" else name for number, name in enumerate(header)]
        records = source.records(path, known=known, headerless=("id", "text"), columns=stated)
        texts = _from_records(source, records, kind, columns, by_id, extra, keep_fields)
    seen: dict[int, int] = {}
    for text in texts:
        name = key(text.id)
        content = key(text.text)
        if not text.id:
            source.reject(text.place, "the id is empty. Fill it in, or remove the row.")
        elif "\0" in text.id:
            source.reject(text.place, NUL_IN_ID)
        elif name not in seen:
            seen[name] = content
            yield text
        elif seen[name] != content:
            source.reject(
                text.place, f'duplicate id "{text.id}": an earlier row has it, with another text. Rename one.'
            )
        else:
            source.warn(f"{path}: some rows repeat an earlier one's id and text (a duplicate), and are read once.")


def _plain_lines(source: Source, path: Path, known: set[str], by_id: bool) -> Iterator[Text] | None:
    """Read a file with one text per line, optionally after an id and a tab. Return `None` for any other file."""
    start = source.head(path)[:20] if {".txt", ".tsv"} & set(path.suffixes) else []
    if not start or any(_is_header(line, known, first=line is start[0]) for line in start):
        return None
    if all(re.match(r"\S+\t", line) for line in start):  # MS MARCO's format
        if all("\t" in line.strip().partition("\t")[2] for line in start):
            source.note(f"{path}: no header; the first column is the id, and all others together are the text")
        parts = ((place, line.partition("\t")) for place, line in source.lines(path))
        return (Text(name.strip(), text.strip(), place) for place, (name, _, text) in parts)
    if ".txt" in path.suffixes and not by_id:
        lines = enumerate(source.lines(path), start=1)
        return (Text(str(number), line.strip(), place) for number, (place, line) in lines)
    return None


def _from_records(
    source: Source,
    records: Records,
    kind: str,
    columns: Mapping[str, str] | None,
    by_id: bool,
    extra: Extra,
    keep_fields: bool,
) -> Iterator[Text]:
    roles = {
        role: [name for name in names if name in records.columns][:1] or names for role, names in _COLUMNS[kind].items()
    }
    required = ["text", "id"] if by_id else ["text"]
    found = records.match(roles, required=required, chosen=columns, setting=None if columns is None else "columns")
    used = {*found.values(), *skipped(records.columns)}
    fields = Fields(used | {"split"}, extra)
    for number, record in enumerate(records, start=1):
        try:
            name = record.text(found["id"]) if "id" in found else str(number)
            title = record.text(found.get("title"))
            text = join_texts(title, record.text(found["text"]), fields.extra_of(record))
        except UserError as error:
            source.reject(record.place, error.cause)
            continue
        if not keep_fields:
            fields.remember_unused(record)
        kept = _other_fields(record, used) if keep_fields else {}
        yield Text(name, text, record.place, title, kept)
    fields.report(source, records.path, kind)


def _other_fields(record: Record, used: set[str]) -> dict[str, Any]:
    """The fields that are not `used`, as JSON values. Other types, such as Parquet's dates, become strings."""
    found = sorted(dict(flattened(record, used)).items())
    filled = {name: value for name, value in found if value not in (None, "") and value == value}  # not NaN
    return json.loads(json.dumps(filled, default=str)) if filled else {}


def _is_header(line: str, known: set[str], first: bool) -> bool:
    cells = [cell.strip(' "').lower() for cell in line.split("\t" if "\t" in line else ";" if ";" in line else ",")]
    names = known.intersection(re.sub(r"[ -]", "_", cell) for cell in cells)
    plain = all(re.fullmatch(r"([^\W\d][\w-]*( \w+)?)?", cell) for cell in cells)
    return len(names) > 1 or (bool(names) and plain and (first or "\t" in line))
