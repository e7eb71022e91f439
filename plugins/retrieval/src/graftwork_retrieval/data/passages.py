"""Reading documents: a folder of files that are split into passages, or a table with one document per row."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork import Source, UserError
from graftwork_retrieval.data.cells import NO_EXTRA, Extra, join_texts
from graftwork_retrieval.data.collections import Text, is_table_of_texts, key, read_texts
from graftwork_retrieval.data.conversion import READERS, Section
from graftwork_retrieval.data.conversion.sections import LONGEST_TITLE
from graftwork_retrieval.data.cutting import Cutter
from graftwork_retrieval.data.folders import some_of
from graftwork_retrieval.data.selection import RECORD_SUFFIXES, corpus_of, files_to_read, is_prose

if TYPE_CHECKING:
    from graftwork_retrieval.pretrained.tokens import Tokens

MAX_MARKUP = 50_000_000
"""The most bytes in a Markdown, text or HTML file. Parsing one takes many times its size in memory."""


def read_passages(
    source: Source,
    tokens: Tokens | None,
    *,
    columns: Mapping[str, str] | None = None,
    extra: Extra = NO_EXTRA,
    header: Sequence[str] = (),
) -> Iterator[Text]:
    """The passages of `source.path`. A file in a folder that cannot be read goes to `source.reject`.

    Documents are cut to fit `tokens`. The rows of a corpus stay whole and keep their ids, which judgments refer to.
    """
    top = source.path
    cutter = Cutter(tokens)

    def read_corpus(path: Path) -> Iterator[Text]:
        for row in read_texts(source, path, columns=columns, extra=extra, header=header, keep_fields=True):
            yield replace(row, fields={"source": path.name, **row.fields})

    def read_file(path: Path) -> Iterator[Text]:
        name = path.relative_to(top).as_posix() if top.is_dir() else path.name
        name = os.fsencode(name).decode(errors="backslashreplace")
        if path.suffix.lower() in READERS:
            yield from _split_document(source, path, name, cutter)
        elif is_table_of_texts(path, columns):
            rows = list(read_texts(source, path, columns=columns, extra=extra, keep_fields=True))
            yield from _split_rows(rows, name, cutter)

    if not top.is_dir() and not is_prose(top):
        yield from read_corpus(top)
        return
    corpus = corpus_of(source, columns, header) if top.is_dir() else None
    files = files_to_read(source, corpus) if top.is_dir() else [top]
    readable = [path for path in files if path.suffix.lower() in (*READERS, *RECORD_SUFFIXES)]
    counts = Counter[Path]()
    damaged = set[Path]()
    for path in filter(None, [corpus, *readable]):
        problems = len(source.problems)
        for passage in _read_or_reject(source, path, read_corpus if path == corpus else read_file):
            counts[path] += 1
            yield passage
        if len(source.problems) > problems:
            damaged.add(path)
    empty = [path for path in readable if not counts[path] and path not in damaged]
    _report(source, bool(counts), empty, sorted(set(files) - set(readable)))


def _read_or_reject(source: Source, path: Path, read: Callable[[Path], Iterator[Text]]) -> Iterator[Text]:
    try:
        yield from read(path)
    except UserError as error:
        source.reject(str(path), str(error).removeprefix(f"{path}:1: ").removeprefix(f"{path}: "))
    except (OSError, RecursionError) as error:
        cause = getattr(error, "strerror", "it is nested too deeply")
        source.reject(str(path), f"cannot read ({cause}). Fix the file, or move it away.")


def _report(source: Source, has_passages: bool, empty: list[Path], of_other_types: list[Path]) -> None:
    top = source.path
    tables = [path for path in empty if path.suffix.lower() in RECORD_SUFFIXES]
    documents = [path for path in empty if path.suffix.lower() in READERS]
    notes = {
        "no text was found in": documents,
        "not read, as they have no column `text`, `content` or `body` (task.columns.text names another):": tables,
        "not read, as they are not Markdown, text, HTML, PDF, .docx or records:": of_other_types,
    }
    for note, paths in notes.items():
        if paths and top.is_dir():
            source.warn(f"{top}: {note} {some_of(top, paths)}.")
    if not has_passages and not source.problems:
        raise UserError(
            f"--data {top}: there is no document with text. "
            "Give a folder of Markdown, text, HTML, PDF or Word (.docx) files, or a file of records."
        )


def _split_document(source: Source, path: Path, name: str, cutter: Cutter) -> Iterator[Text]:
    """Split one document. A passage's id is a hash of its text, so an edit elsewhere in the file does not change it."""
    suffix = path.suffix.lower()
    if suffix not in (".pdf", ".docx") and path.stat().st_size > MAX_MARKUP:
        raise UserError(f"it is larger than the limit of {MAX_MARKUP / 1e6:.0f} MB for one document. Split it up.")
    seen = Counter[str]()
    given: Mapping[str, Any] | None = None
    for section, title, body in cutter.passages(list(READERS[suffix](source, path))):
        text = join_texts(title, body)
        digest = f"{key(text) % 2**32:08x}"
        seen[digest] += 1
        passage_id = digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"
        shown_title = title or "".join(section.headings[-1:]) or Path(name).stem
        if section.fields is not given:  # large front matter is not copied for each passage
            given = section.fields
            fields = {**given, "source": name}
        yield Text(f"{name}#{passage_id}", text, str(path), shown_title, fields)


def _split_rows(rows: Sequence[Text], name: str, cutter: Cutter) -> Iterator[Text]:
    """Split the rows of a table that is in a folder of documents, in the same way as those documents."""
    taken = {row.id for row in rows}
    for row in rows:
        section = Section(row.text.removeprefix(row.title), (row.title,) if row.title else ())
        shown_title = row.title[:LONGEST_TITLE]
        fields = {**row.fields, "file" if "source" in row.fields else "source": name}
        for number, (_, title, body) in enumerate(cutter.passages([section]), start=1):
            passage_id = row.id if number == 1 else f"{row.id}#{number}"
            while number > 1 and passage_id in taken:  # another row's id may look like a later passage's
                passage_id += "-"
            taken.add(passage_id)
            yield Text(f"{name}#{passage_id}", join_texts(title, body), row.place, shown_title, fields)
