"""One generation of an index, as its manifest describes it. Each file is loaded when it is first needed."""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import UserError, hash_path
from graftwork_retrieval import index
from graftwork_retrieval.data.bm25 import Bm25, split_words_by_regex
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.filters import Where, rows_where

log = logging.getLogger("graftwork")

_DEFAULTS = {"generation": 0, "fields": [], "pretrained": None, "data": None, "max_length": None, "chosen_fields": None}
"""Values for the keys that manifests of earlier formats lack."""
_REQUIRED = {"run", "model", "documents", "dimensions", "hybrid_weight", "faiss_recall"}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / index.MANIFEST
    if not os.path.isfile(path):
        raise UserError(f"{folder}: not an index; it holds no {index.MANIFEST}. Make one with `graftwork index`.")
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest: dict[str, Any] = _DEFAULTS | json.loads(path.read_bytes())
        if (version := manifest["format_version"]) > index.FORMAT_VERSION:
            raise UserError(f"{folder}: the index has format version {version}. Upgrade graftwork-retrieval.")
        if manifest.keys() >= _REQUIRED and isinstance(manifest["files"], dict):
            return manifest
    raise UserError(
        f"{path}: this is damaged, or is not the manifest of an index. Restore it, or build an index in a new folder."
    )


def read_documents(path: Path, offsets: Sequence[int] | np.ndarray, rows: Iterable[int]) -> Iterator[dict[str, Any]]:
    """Read the given rows, each as a dict with `id`, `text`, `title` and `fields`."""
    with path.open("rb") as file:

        def read(row: int) -> Any:
            file.seek(offsets[row])
            return {"title": "", "fields": {}} | json.loads(file.readline())

        read_shared = functools.lru_cache(maxsize=1024)(read)
        for row in rows:
            document = read(row)
            if isinstance(document["fields"], int):
                document["fields"] = read_shared(document["fields"])["fields"]
            yield document


class Generation:
    def __init__(self, folder: Path, *, thorough: bool = False, in_memory: bool = False) -> None:
        """The folder's current generation. Large files are only sampled for damage, unless `thorough` is set.

        Arrays are memory-mapped, unless `in_memory` is set. The system kills a process that reads a mapped file while
        something truncates it, which a server cannot risk.
        """
        self.folder = folder
        self._in_memory = in_memory
        while True:
            self._manifest_stamp = _stamp(folder / index.MANIFEST)
            self.manifest = read_manifest(folder)
            self._stamps = {name: _stamp(folder / name) for name in self.manifest["files"]}
            try:
                self._verify(thorough)
                return
            except UserError:
                if not self.is_replaced():  # otherwise an update has just deleted these files
                    raise

    def _verify(self, thorough: bool) -> None:
        """The quick checks come first, so that a server does not hash a truncated index for every request."""
        files = self.manifest["files"]
        quick = self.manifest.get("quick_checksums")
        for name in files:
            path = self.folder / name
            with self._reading(name):
                if quick:
                    _require(index.quick_checksum(path) == quick[name])
                # Formats 1 and 2 have only full checksums. Truncated fields would give wrong hits and no error.
                elif path.stat().st_size <= index.SMALL_FILE or name.endswith(index.FIELDS):
                    _require(hash_path(path) == files[name])
        with self._reading(index.MANIFEST):
            next(self.documents([len(self) - 1]))
        for name in files if thorough else ():
            with self._reading(name):
                _require(hash_path(self.folder / name) == files[name])

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError) as error:
            raise UserError(
                f"{self.folder}: the index is damaged; {name} is missing or altered. Build it again, or restore it."
            ) from error

    def __len__(self) -> int:
        return self.manifest["documents"]

    def path(self, file: str) -> Path:
        return self.folder / index.named(file, self.manifest["generation"])

    def is_replaced(self) -> bool:
        return _stamp(self.folder / index.MANIFEST) != self._manifest_stamp

    def is_intact(self) -> bool:
        """Whether its files are still those that were verified."""
        return all(_stamp(self.folder / name) == stamp for name, stamp in self._stamps.items())

    @property
    def query_encoder(self) -> str | None:
        """The name of the query encoder's file, if the index has one."""
        return next((name for name in self.manifest["files"] if name.endswith(index.QUERY_ENCODER)), None)

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        return self._array(index.VECTORS, "<f4", (len(self), self.manifest["dimensions"]))

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return self._array(index.OFFSETS, "<i8", (len(self),))

    @functools.cached_property
    def _postings(self) -> np.ndarray:
        return self._array(index.FIELDS, "<i8", (2 if self.manifest["format_version"] == 2 else 3, -1))

    def _array(self, file: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        path = self.path(file)
        with self._reading(path.name):
            flat = np.fromfile(path, dtype) if self._in_memory else np.asarray(np.memmap(path, dtype, "c"))
            return flat.reshape(shape)

    def documents(self, rows: Iterable[int]) -> Iterator[dict[str, Any]]:
        path = self.path(index.DOCUMENTS)
        with self._reading(path.name):
            yield from read_documents(path, self._offsets, rows)

    def rows_where(self, where: Where) -> np.ndarray:
        if not self.manifest["fields"]:
            raise UserError(
                f"--where {next(iter(where))}: this index was built before fields were kept. "
                "Add them with `graftwork index --update`, which does not encode anything again."
            )
        return rows_where(self._postings, self.manifest["fields"], where, len(self))

    @functools.cached_property
    def bm25(self) -> Bm25:
        import bm25s

        path = self.path(index.BM25)
        with self._reading(path.name):
            stored = bm25s.BM25.load(path, mmap=not self._in_memory, allow_pickle=False, show_progress=False)
        if self.manifest["format_version"] >= 3:
            return Bm25(stored)
        log.warning(
            "%s: its BM25 is from an earlier release, which misses words in scripts such as Chinese and Hindi. "
            "`graftwork index --update` builds it again.",
            self.folder,
        )
        return Bm25(stored, split_words_by_regex)

    @functools.cached_property
    def faiss(self) -> Any:
        path = self.path(index.FAISS)
        with self._reading(path.name):
            return neighbours.import_faiss().read_index(str(path))


def _require(is_as_recorded: bool) -> None:
    if not is_as_recorded:
        raise ValueError("the checksum differs")


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file is written, replaced or deleted."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
