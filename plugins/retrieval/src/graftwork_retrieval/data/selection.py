"""Choosing which files in a folder are its documents. No file's name or type causes other documents to be skipped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from graftwork import Source
from graftwork_retrieval.data.collections import CORPUS_NAMES, QUERY_NAMES, is_table_of_texts
from graftwork_retrieval.data.conversion import READERS
from graftwork_retrieval.data.folders import entries, files_in, first_name, may_be_data, some_of, split_of, words_of

SHARD_SUFFIXES = (".parquet", ".arrow")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *SHARD_SUFFIXES)
JUDGMENT_WORDS = {"qrels", "triples", "qidpidtriples"}
_NOTES = ("readme", "source", "license", "licence", "notice")
"""Notes that come with a dataset. They count as documents only among other documents."""


def files_to_read(source: Source, corpus: Path | None) -> list[Path]:
    """The files to read besides the corpus. A dataset's queries, judgments and notes are skipped, with a message."""
    top = source.path
    files = [path for path in files_in(source) if not _is_part_of(corpus, path)]
    if corpus is None:
        return files
    has_documents = bool(documents_in(source))
    if has_documents and not any(JUDGMENT_WORDS & words_in(path, top) for path in files if may_be_data(path)):
        return files
    unread = [path for path in files if has_dataset_name(path, top) or (_is_note(path) and not has_documents)]
    if unread:
        source.note(f"{top}: not read, as they are a dataset's queries, judgments or notes: {some_of(top, unread)}")
    return sorted(set(files) - set(unread))


def corpus_of(source: Source, columns: Mapping[str, str] | None, header: Sequence[str]) -> Path | None:
    """Find the folder's corpus, if it has one: the table whose rows are not split and keep their ids."""
    documents = documents_in(source)
    named = [path for path in entries(source, source.path) if first_name(path) in CORPUS_NAMES]
    files = [path for path in named if path.is_file() and may_be_data(path)]
    files.sort(key=lambda path: CORPUS_NAMES.index(first_name(path)))
    for path in files:
        is_one_of_the_documents = path.suffix.lower() == ".txt" and bool(documents)
        if not is_one_of_the_documents and (header or is_table_of_texts(path, columns)):
            return path
    for folder in [*filter(Path.is_dir, named), source.path]:
        if source.is_sharded(folder) and not any(path.is_relative_to(folder) for path in documents):
            return folder
    return None


def documents_in(source: Source) -> list[Path]:
    """The Markdown, text, HTML, PDF and Word files, without those that may be part of a dataset."""
    top = source.path
    found = [path for path in files_in(source) if path.suffix.lower() in READERS and not _is_note(path)]
    return [path for path in found if not has_dataset_name(path, top) and not is_named_as_corpus(path, top)]


def has_dataset_name(path: Path, top: Path) -> bool:
    """Whether the name of a data file, or of a folder above it, says queries, judgments or a split."""
    if not may_be_data(path):
        return False
    return bool(words_in(path, top) & {*QUERY_NAMES, *JUDGMENT_WORDS}) or split_in(path, top) is not None


def is_named_as_corpus(path: Path, top: Path) -> bool:
    first = Path(path.relative_to(top).parts[0])
    is_own_table = path.parent == top or path.suffix.lower() in SHARD_SUFFIXES
    return may_be_data(path) and is_own_table and first_name(first) in CORPUS_NAMES


def words_in(path: Path, top: Path) -> set[str]:
    return {word for part in path.relative_to(top).parts for word in words_of(Path(part))}


def split_in(path: Path, top: Path) -> str | None:
    return next(filter(None, (split_of(Path(part)) for part in reversed(path.relative_to(top).parts))), None)


def is_prose(path: Path) -> bool:
    """Whether a file is one document. A .txt that is given on its own is a list of texts instead."""
    return path.suffix.lower() in READERS and path.suffix.lower() != ".txt"


def _is_note(path: Path) -> bool:
    is_hugging_face_metadata = path.name in ("dataset_info.json", "dataset_dict.json", "state.json")
    return path.stem.lower() in _NOTES or is_hugging_face_metadata


def _is_part_of(corpus: Path | None, path: Path) -> bool:
    is_shard = path.suffix.lower() in SHARD_SUFFIXES
    return corpus is not None and (path == corpus or (is_shard and path.is_relative_to(corpus)))
