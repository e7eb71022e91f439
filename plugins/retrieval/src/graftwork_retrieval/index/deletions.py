"""What an update may delete. It keeps passages whose files it failed to read, and large deletions need a flag."""

from __future__ import annotations

import bisect
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from graftwork import Source
from graftwork_retrieval.data.collections import Text
from graftwork_retrieval.data.selection import RECORD_SUFFIXES

log = logging.getLogger("graftwork")

Document = dict[str, Any]
"""A row from `Generation.documents`."""

_MAX_WARNINGS = 10


def unreadable_passages(source: Source, missing: Iterable[Document], files_read: Collection[str]) -> Iterator[Text]:
    """Yield the `missing` passages whose files could not be read, as opposed to being deleted or edited."""
    by_file: dict[str, list[Document]] = defaultdict(list)
    for document in missing:
        by_file[_file_of(document, source.path)].append(document)
    problems = sorted({problem.place for problem in source.problems})
    unmounted = _emptied_folders(source.path, by_file)
    kept: Counter[tuple[Path, str]] = Counter()
    for name, documents in by_file.items():
        if name:
            reason = _why_unread(source, name, problems, unmounted, name in files_read)
        else:  # the rows of one table, or of data in memory
            reason = (source.path, "some of it could not be read") if problems else None
        if reason:
            kept[reason] += len(documents)
            yield from (Text(place=name, **document) for document in documents)
    for (path, cause), count in kept.most_common(_MAX_WARNINGS):
        log.warning("%s: %s, so the index keeps %s of its passages.", path, cause, f"{count:,}")
    if kept:
        log.warning("%s passages are kept in all. To delete them, pass --allow-delete.", f"{kept.total():,}")


def _file_of(document: Document, top: Path) -> str:
    """The passage's file within the folder `top`, or "" if unknown.

    A corpus row's `source` may be the user's column.
    """
    name = source_of(document)
    is_corpus = name == Path(name).name and name.lower().endswith(RECORD_SUFFIXES) and os.path.lexists(top / name)
    return name if top.is_dir() and (is_corpus or document["id"].startswith(f"{name}#")) else ""


def source_of(document: Document) -> str:
    """The name of the passage's file. For a table row with its own `source` column, that name is in `file`."""
    fields = document["fields"]
    return str(fields["file"] if document["id"].startswith(f"{fields.get('file')}#") else fields.get("source", ""))


def _emptied_folders(top: Path, missing_files: Iterable[str]) -> set[Path]:
    """Subfolders that held several files and are empty now, as a mount point is when nothing is mounted."""
    held = Counter(top / parent for name in missing_files for parent in Path(name).parents[:-1])
    folders = [folder for folder, count in held.items() if count > 1 and os.path.isdir(folder)]
    return {folder for folder in folders if all(entry.name.startswith(".") for entry in folder.glob("*"))}


def _why_unread(
    source: Source, name: str, problems: Sequence[str], unmounted: Collection[Path], was_read: bool
) -> tuple[Path, str] | None:
    """Return the file or folder that could not be read, and the reason. `problems` are the sorted places of errors."""
    path = source.path
    for part in Path(name).parts:
        path = path / part
        if path in source.skipped:  # skipped on purpose, unless it is something like a link to a missing disk
            return None if os.path.exists(path) else (path, "it cannot be reached")
        if _first_from(problems, str(path)) == str(path):
            return path, "it could not be read"
        if path in unmounted:
            return path, "this folder is empty, and may not be mounted"
    if not os.path.isfile(path):
        return None
    if _first_from(problems, f"{path}:").startswith(f"{path}:"):
        return path, "some of it could not be read"
    if not was_read and (path.suffix.lower() in RECORD_SUFFIXES or not path.stat().st_size):
        return path, "it holds no text, and may be half written"
    return None


def _first_from(places: Sequence[str], start: str) -> str:
    position = bisect.bisect_left(places, start)
    return places[position] if position < len(places) else ""


def count_deleted(gone: Iterable[Document], added: Iterable[Document]) -> int:
    """Count the `gone` passages that nothing has replaced, so that an edit does not count as a deletion."""
    before = _lengths_by_source(gone)
    after = _lengths_by_source(added)
    deleted = 0
    for name, lengths in before.items():
        fewer_passages = len(lengths) - len(after[name])
        less_text = 1 - sum(after[name]) / sum(lengths)  # another model may split the same text differently
        deleted += max(0, min(fewer_passages, round(len(lengths) * less_text)))
    return deleted


def _lengths_by_source(documents: Iterable[Document]) -> defaultdict[str, list[int]]:
    lengths = defaultdict(list)
    for document in documents:
        lengths[source_of(document)].append(len(document["text"]))
    return lengths


def is_large_share(deleted: int, total: int) -> bool:
    return deleted > total / 2 or deleted > max(100, total / 5)
