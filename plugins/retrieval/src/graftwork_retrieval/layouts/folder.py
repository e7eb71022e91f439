"""A folder with a file for each split, perhaps beside a corpus and queries: BEIR, MTEB, MS MARCO, or one's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from graftwork import Source, UserError
from graftwork_retrieval.data.collections import CORPUS_NAMES, QUERY_NAMES
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.folders import data_files, entries, first_name, some_of, split_of, words_of
from graftwork_retrieval.data.layout import Judged, Layout, Passage
from graftwork_retrieval.data.selection import documents_in
from graftwork_retrieval.layouts.judgments import Judgments

_TEXTS = {*CORPUS_NAMES, "queries", "topics"}
_DERIVED = ("triples", "qidpidtriples", "top")
"""MS MARCO's folder has these files, which are derived from its judgments."""


class Folder(Layout):
    uses_corpus = True

    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        return data.path.is_dir() and (not data.source.is_sharded(data.path) or bool(_by_split(data.source, data.path)))

    def __init__(self, data: DataFile) -> None:
        super().__init__(data)
        files = _find_files(data)
        read = {*CORPUS_NAMES, *QUERY_NAMES, *(path.relative_to(data.path).parts[0] for path in files)}
        folders = (entry for entry in entries(data.source, data.path) if entry.is_dir() and entry.name not in read)
        if unread := [entry.name for entry in folders if data.source.is_sharded(entry)]:
            data.warn(f"these tables are not used: {', '.join(unread)}")
        if documents := documents_in(data.source):
            data.warn(
                f"the folder holds labelled data, so these documents are not read: "
                f"{some_of(data.path, documents)}. To train on them too, give a folder of them as another --data."
            )
        layouts = [replace(data, path=path, split=split).layout() for path, split in files.items()]
        judgments = [layout for layout in layouts if isinstance(layout, Judgments)]
        self.parts = [layout for layout in layouts if not isinstance(layout, Judgments)]
        if judgments:
            judgments[0].together = judgments
            self.parts.append(judgments[0])

    def rows(self) -> Iterator[Judged]:
        return itertools.chain.from_iterable(part.rows() for part in self.parts)

    def documents(self) -> Iterator[Passage]:
        return itertools.chain.from_iterable(part.documents() for part in self.parts)


def _by_split(source: Source, folder: Path) -> dict[Path, str | None]:
    files = data_files(source, folder)
    return {file: split_of(file) for file in files if split_of(file) and not _TEXTS & {*words_of(file)}}


def _find_files(data: DataFile) -> dict[Path, str | None]:
    source = data.source
    top = data.path
    inner = {entry.name.lower(): entry for entry in entries(source, top) if entry.is_dir()}
    folders = [inner["qrels"]] if "qrels" in inner else [top, *filter(None, map(inner.get, ("data", "default")))]
    for folder in folders:
        files = _by_split(source, folder)
        if not files and folder != top and source.is_sharded(folder):
            return {folder: None}
        unnamed = [file for file in data_files(source, folder) if folder != top or "qrels" in file.name.lower()]
        if not files and len(unnamed) == 1:
            files = {unnamed[0]: None}
        if files:
            return _without_derived(source, folder, files)
    splits = {entry: Source.split_named(name) for name, entry in inner.items() if source.is_sharded(entry)}
    if any(splits.values()):  # train/0000.parquet beside corpus/
        return {entry: split for entry, split in sorted(splits.items()) if split}
    tables = sorted(entry.name for entry in splits)
    fix = f"Name one of its tables ({', '.join(tables)})" if tables else "Name one file"
    raise UserError(
        f"--data {top}: the folder holds neither qrels/train.tsv nor files named train, dev or test. "
        f"{fix}, or see `graftwork show retrieval`."
    )


def _without_derived(source: Source, folder: Path, files: dict[Path, str | None]) -> dict[Path, str | None]:
    """Drop the files that are derived from the judgments, and report each file that is not read."""
    others = [file for file in data_files(source, folder) if file not in files and not _is_companion(file)]
    if others:
        source.note(
            f"{folder}: not read, since the name does not contain a split: {', '.join(f.name for f in others[:5])}"
        )
    judged = {split for file, split in files.items() if "qrels" in words_of(file)}
    derived = [file for file, split in files.items() if judged and words_of(file)[0] in _DERIVED and split in judged]
    if derived:
        source.warn(
            f"{folder}: not read, since qrels judge the same split: {', '.join(file.name for file in derived)}. "
            "To train on triples, give their file as --data."
        )
    return {file: split for file, split in files.items() if file not in derived}


def _is_companion(file: Path) -> bool:
    plain = first_name(file) in (*CORPUS_NAMES, *QUERY_NAMES)
    return plain or bool({"queries", "topics"} & {*words_of(file)})
