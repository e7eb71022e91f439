"""Documents without queries: a folder of them, cut into passages, or a file with a row for each."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork import Source, UserError
from graftwork_retrieval.data.cells import NO_EXTRA, Extra, join_texts
from graftwork_retrieval.data.collections import CORPUS_NAMES, Text, find_named, key, read_texts
from graftwork_retrieval.data.conversion import READERS, MissingExtra, Section
from graftwork_retrieval.data.cutting import Cutter

if TYPE_CHECKING:
    from graftwork_retrieval.tokens import Tokens

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_ABOUT_DATA = ("readme", "source", "license", "licence", "notice")
_OWN_FOLDERS = ("run.json", "index.json")
"""A run or an index may lie among the documents."""


def read_passages(
    source: Source,
    tokens: Tokens | None,
    *,
    columns: Mapping[str, str] | None = None,
    extra: Extra = NO_EXTRA,
    header: Sequence[str] = (),
) -> Iterator[Text]:
    """The passages of `source.path`. What cannot be read goes to `source.reject`.

    Documents are cut to fit `tokens`. The rows of a corpus stay whole and keep their ids, which judgments refer to.
    """
    top = source.path
    if corpus := corpus_of(source):
        for row in read_texts(source, corpus, columns=columns, extra=extra, header=header, keep_fields=True):
            yield replace(row, fields={"source": corpus.name, **row.fields})
        return
    cutter, empty, found = Cutter(tokens), [], False
    files = files_in(top) if top.is_dir() else [top]
    for path in filter(is_readable, files):
        name, count = path.relative_to(top).as_posix() if top.is_dir() else path.name, 0
        name = os.fsencode(name).decode(errors="backslashreplace")
        try:
            if path.suffix.lower() in READERS:
                parts: Iterable[Text] = _of_document(source, path, name, cutter)
            else:
                parts = _of_rows(source, path, name, cutter, columns, extra)
            for count, passage in enumerate(parts, start=1):  # noqa: B007
                yield passage
        except MissingExtra as error:
            raise UserError(error.cause, place=str(path)) from error
        except UserError as error:
            source.reject(str(path), str(error).removeprefix(f"{path}:1: ").removeprefix(f"{path}: "))
        except (OSError, RecursionError) as error:
            cause = getattr(error, "strerror", "it is nested too deeply")
            source.reject(str(path), f"cannot read ({cause}). Fix the file, or move it away.")
        else:
            found |= count > 0
            empty += [] if count else [path]
    others = [path for path in files if not is_readable(path)]
    if not found and not source.problems:
        there = f" ({_some(top, [*empty, *others])}: empty, or of another kind)" if files and top.is_dir() else ""
        raise UserError(
            f"--data {top}: there is no document with text{there}. "
            "Give a folder of Markdown, text, HTML, PDF or Word (.docx) files, or a file of records."
        )
    if empty:
        source.warn(f"{top}: no passage comes from {_some(top, empty)}.")
    if others:
        source.warn(f"{top}: not read, as no Markdown, text, HTML, PDF, .docx or records: {_some(top, others)}.")


def corpus_of(source: Source) -> Path | None:
    """The one table that holds all documents, if that is how they come."""
    top = source.path
    if not top.is_dir():
        return None if is_prose(top) else top
    corpus = find_named(source, top, CORPUS_NAMES)
    if corpus is None:
        return top if source.is_sharded(top) else None
    others = [path for path in documents_in(top) if path != corpus]
    is_one_of_many = corpus.suffix.lower() == ".txt" and any(map(is_prose, others))
    if others and not is_one_of_many:
        source.note(f"{top}: the documents are those in {corpus.name}; not read: {_some(top, others)}")
    return None if is_one_of_many else corpus


def files_in(folder: Path) -> list[Path]:
    """At any depth, without hidden files and the lock files of word processors."""
    files = []

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot read ({error.strerror}). Check the folder's permissions.")

    for home, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = {parent.resolve() for parent in (Path(home), *Path(home).parents)}  # a link may lead back up
        inner = (Path(home, name) for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [
            path.name
            for path in inner
            if path.resolve() not in above and not any(os.path.exists(path / name) for name in _OWN_FOLDERS)
        ]
        files += [Path(home, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(files)


def documents_in(folder: Path) -> list[Path]:
    """Without the notes that come with a data set."""
    return [
        path for path in files_in(folder) if path.suffix.lower() in READERS and path.stem.lower() not in _ABOUT_DATA
    ]


def is_prose(path: Path) -> bool:
    """Given alone, a .txt is a list."""
    return path.suffix.lower() in READERS and path.suffix.lower() != ".txt"


def is_readable(path: Path) -> bool:
    return path.suffix.lower() in (*READERS, *RECORD_SUFFIXES)


def _of_document(source: Source, path: Path, name: str, cutter: Cutter) -> Iterator[Text]:
    """An id comes from the passage's text, so that an edit elsewhere in the file leaves it as it is."""
    seen = Counter[str]()
    for section, title, body in cutter.passages(list(READERS[path.suffix.lower()](source, path))):
        text = join_texts(title, body)
        digest = f"{key(text) % 2**32:08x}"
        seen[digest] += 1
        own = digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"
        shown = title or "".join(section.headings[-1:]) or Path(name).stem
        yield Text(f"{name}#{own}", text, str(path), shown, {**section.fields, "source": name})


def _of_rows(
    source: Source, path: Path, name: str, cutter: Cutter, columns: Mapping[str, str] | None, extra: Extra
) -> Iterator[Text]:
    """A table among the documents, which need not be one of texts."""
    try:
        rows = list(read_texts(source, path, columns=columns, extra=extra, keep_fields=True))
    except UserError as error:
        source.warn(f"Not read as documents: {str(error).splitlines()[0]}")
        return
    for row in rows:
        section = Section(row.text.removeprefix(row.title), (row.title,) if row.title else ())
        for number, (_, title, body) in enumerate(cutter.passages([section]), start=1):
            own = row.id if number == 1 else f"{row.id}#{number}"
            yield Text(f"{name}#{own}", join_texts(title, body), row.place, row.title, {**row.fields, "source": name})


def _some(top: Path, paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(str(path.relative_to(top)) for path in paths[:5]) + more
