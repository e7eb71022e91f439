"""Listing a folder of data. Everything here uses `Source.walk`, so it never leaves the folder."""

from __future__ import annotations

import functools
import json
import os
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

from graftwork import Source

_DATA_SUFFIXES = (".jsonl", ".json", ".ndjson", ".tsv", ".csv", ".parquet", ".arrow", ".txt", ".qrels", ".trec", ".gz")
_MANIFESTS = {
    "run.json": ("a graftwork run", {"format_version", "status", "settings"}),
    "index.json": ("a graftwork index", {"format_version", "model", "dimensions"}),
}
"""Other programs use these file names too, so a manifest is recognised by its keys."""


class SilentSource(Source):
    """A source that prints no messages, for trying to read a file that may be unrelated to the data."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass


@dataclass
class _Contents:
    files: list[Path]

    @functools.cached_property
    def real_paths(self) -> set[Path]:
        """The resolved paths of the files and of all the folders above them."""
        paths = {*self.files, *(folder for parent in {file.parent for file in self.files} for folder in parent.parents)}
        return {Path(os.path.realpath(path)) for path in paths | {file.parent for file in self.files}}


_WALKED = weakref.WeakKeyDictionary[Source, _Contents]()
"""A cache, because several layouts ask about the same folder."""


def _contents(source: Source) -> _Contents:
    if source not in _WALKED:
        _WALKED[source] = _Contents(source.walk(skip=_own_output))
    return _WALKED[source]


def files_in(source: Source) -> list[Path]:
    """The files of the source's folder at any depth, without graftwork's own runs and indexes."""
    return _contents(source).files


def entries(source: Source, folder: Path) -> list[Path]:
    """The files and folders directly in `folder`.

    Inside the source's folder, those that its walk skips are left out.
    """
    found = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    if not (source.path.is_dir() and folder.is_relative_to(source.path)):
        return found
    return [path for path in found if Path(os.path.realpath(path)) in _contents(source).real_paths]


def data_files(source: Source, folder: Path) -> list[Path]:
    return [path for path in entries(source, folder) if may_be_data(path) and path.is_file()]


def may_be_data(path: Path) -> bool:
    return path.suffix.lower() in _DATA_SUFFIXES or not path.suffix


def first_name(path: Path) -> str:
    """The lower-case name before the first dot: `corpus` for `Corpus.jsonl.gz`."""
    return path.name.lower().partition(".")[0]


def words_of(path: Path) -> list[str]:
    return re.findall(r"[a-z]+", path.name.lower())


def split_of(path: Path) -> str | None:
    return next(filter(None, map(Source.split_named, words_of(path))), None)


def some_of(top: Path, paths: list[Path]) -> str:
    """List the first five paths, for a message."""
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(str(path.relative_to(top)) for path in paths[:5]) + more


def _own_output(folder: Path) -> str | None:
    for name, (kind, keys) in _MANIFESTS.items():
        try:
            manifest = json.loads((folder / name).read_bytes()) if (folder / name).is_file() else None
        except (OSError, ValueError, RecursionError):
            continue
        if isinstance(manifest, dict) and keys <= manifest.keys():
            return kind
    return None
