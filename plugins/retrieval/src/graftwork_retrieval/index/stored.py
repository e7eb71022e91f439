"""One generation of an index, checked and mapped. It stays readable when an update replaces it."""

from __future__ import annotations

import functools
import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import UserError
from graftwork_retrieval import index
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.fields import Where, rows_where
from graftwork_retrieval.ranking import Bm25

_OF_FORMAT_1 = {"generation": 0, "fields": [], "pretrained": None, "data": None, "max_length": None}
_REQUIRED = {"run", "model", "hybrid_weight", "faiss_recall"}


class Generation:
    def __init__(self, folder: Path, stated: bytes) -> None:
        """`stated` is the manifest."""
        self.folder, self._stated = folder, stated
        try:
            self.manifest: dict[str, Any] = _OF_FORMAT_1 | json.loads(stated)
            if (version := self.manifest["format_version"]) > index.FORMAT_VERSION:
                raise UserError(f"{folder}: the index has format version {version}. Upgrade graftwork-retrieval.")
            present = index.checksums(folder, self.manifest["files"])
            wrong = [name for name, expected in self.manifest["files"].items() if present.get(name) != expected]
            if not wrong:
                self._map()
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            wrong = [index.MANIFEST]
        if wrong:
            raise UserError(
                f"{folder}: the index is damaged; {wrong[0]} is missing or altered. Build it again, or restore it."
            )

    @classmethod
    def current(cls, folder: Path) -> Generation:
        while True:
            if (stated := _read_manifest(folder)) is None:
                raise UserError(
                    f"{folder}: not an index; it holds no {index.MANIFEST}. Make one with `graftwork index`."
                )
            try:
                return cls(folder, stated)
            except UserError:
                if _read_manifest(folder) == stated:  # else an update has cleared these files away meanwhile
                    raise

    def _map(self) -> None:
        manifest = self.manifest
        self.vectors = np.asarray(np.memmap(self.path(index.VECTORS), "<f4", "c")).reshape(-1, manifest["dimensions"])
        self._offsets = np.memmap(self.path(index.OFFSETS), "<i8", "r")
        if not (manifest.keys() >= _REQUIRED and len(self.vectors) == len(self._offsets) == manifest["documents"]):
            raise ValueError
        with self.path(index.DOCUMENTS).open("rb") as file:
            self._documents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if manifest["fields"]:
            self._postings = np.asarray(np.memmap(self.path(index.FIELDS), "<i8", "r")).reshape(2, -1)

    def path(self, file: str) -> Path:
        return self.folder / index.named(file, self.manifest["generation"])

    def is_replaced(self) -> bool:
        return _read_manifest(self.folder) not in (None, self._stated)

    def document(self, row: int) -> dict[str, Any]:
        start = self._offsets[row]
        document: dict[str, Any] = json.loads(self._documents[start : self._documents.find(b"\n", start)])
        return document

    def texts(self) -> Iterator[str]:
        return (self.document(row)["text"] for row in range(len(self.vectors)))

    def rows_where(self, where: Where) -> np.ndarray:
        if not self.manifest["fields"]:
            raise UserError(
                f"--where {next(iter(where))}: this index was built before fields were kept. "
                "Add them with `graftwork index --update`, which encodes nothing anew."
            )
        return rows_where(self._postings, self.manifest["fields"], where)

    @functools.cached_property
    def bm25(self) -> Bm25:
        import bm25s

        return Bm25(bm25s.BM25.load(self.path(index.BM25), mmap=True, allow_pickle=False, show_progress=False))

    @functools.cached_property
    def faiss(self) -> Any:
        return neighbours.import_faiss().read_index(str(self.path(index.FAISS)))


def _read_manifest(folder: Path) -> bytes | None:
    path = folder / index.MANIFEST
    return path.read_bytes() if path.is_file() else None
