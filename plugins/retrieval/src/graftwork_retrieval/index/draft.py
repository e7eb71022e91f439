"""Writing the next generation of an index, in a work folder from which an interrupted build can continue."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from graftwork import atomic, hash_path, track
from graftwork_retrieval import index
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.collections import Text, key
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.deletions import source_of
from graftwork_retrieval.index.fields import FieldChoice
from graftwork_retrieval.index.filters import Postings
from graftwork_retrieval.index.stored import Generation, read_documents

log = logging.getLogger("graftwork")

CHUNK = 256
"""How many documents are encoded and saved at a time, which is the most that an interruption can lose."""
PROGRESS = "progress.json"
"""The file that records what the work folder's embeddings depend on, and how many of them are saved."""
MAX_TITLE = 1000
"""The most characters in a title, which is stored with each of its passages."""
_SHARE_FIELDS_ABOVE = 500
"""Fields larger than this many bytes are stored once for all the passages of a row or document."""
_LARGEST_GROUP = 100_000
"""The most passages with the same fields that are held in memory together."""
_ROWS_COPIED_AT_ONCE = 16_384

Rows = Sequence[int] | np.ndarray


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _is_same_row(fields: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare values by identity, which is fast for large values and tells True from 1."""
    return fields.keys() == other.keys() and all(fields[name] is other[name] for name in fields)


class Draft:
    """Call `add`, `finish_reading`, `encode` and `seal` in this order. `old` is the generation that it replaces."""

    def __init__(self, work: Path, generation: int, choice: FieldChoice, old: Generation | None) -> None:
        self.folder = work / "files"
        self._progress = work / PROGRESS
        self._generation = generation
        self._choice = choice
        self._old = old
        self.folder.mkdir(exist_ok=True)
        for path in self.folder.iterdir():  # left by an interrupted build, which may have had other flags
            if path.is_dir():
                shutil.rmtree(path)
            elif path != self.path(index.VECTORS):
                path.unlink()

        self._row_of_text: dict[bytes, int] = {}
        self._old_texts = array("q")
        self._old_ids = array("q")
        for row, document in enumerate(old.documents(range(len(old))) if old else ()):
            self._old_texts.append(self._row_of_text.setdefault(_hash(document["text"]), row))
            self._old_ids.append(key(document["id"]))

        self._offsets = array("q")
        self._ids = array("q")
        self._old_rows = array("q")
        self._postings = Postings()
        self.sources: set[str] = set()

    def __len__(self) -> int:
        return len(self._offsets)

    def path(self, file: str) -> Path:
        return self.folder / index.named(file, self._generation)

    def add(self, documents: Iterable[Text]) -> None:
        with self.path(index.DOCUMENTS).open("ab") as file:
            for group in _with_the_same_fields(track(documents, "Reading")):
                first = len(self)
                fields = self._choice.select(group[0].id, group[0].fields)
                is_shared = len(group) > 1 and len(_json(fields)) > _SHARE_FIELDS_ABOVE
                self.sources.add(source_of({"id": group[0].id, "fields": fields}))
                searchable = {name: value for name, value in fields.items() if name not in ("id", "title")}
                self._postings.add(first, first + len(group) - 1, searchable)
                for row, document in enumerate(group, start=first):
                    stored: dict[str, Any] = {"id": document.id}
                    if document.title:
                        stored["title"] = document.title[:MAX_TITLE]
                    self._postings.add(row, row, stored)
                    self._ids.append(key(document.id))
                    self._old_rows.append(self._row_of_text.get(_hash(document.text), -1))
                    self._offsets.append(file.tell())
                    stored["text"] = document.text
                    stored["fields"] = first if is_shared and row > first else fields
                    file.write(_json(stored) + b"\n")

    def missing_rows(self) -> np.ndarray:
        """The old rows whose ids have not been added."""
        return np.flatnonzero(~np.isin(self._old_ids, self._ids))

    def finish_reading(self) -> None:
        self.path(index.OFFSETS).write_bytes(np.array(self._offsets, "<i8").tobytes())
        self._postings.save(self.path(index.FIELDS))
        self.fields = sorted(self._postings.names)
        self.digest = hash_path(self.path(index.DOCUMENTS))
        self.added = np.flatnonzero(np.array(self._old_rows) < 0)
        """The rows whose text the old generation lacks."""
        self.gone = np.flatnonzero(~np.isin(self._old_texts, self._old_rows))
        """The old rows whose text this generation lacks."""

    def documents(self, rows: Rows) -> Iterator[dict[str, Any]]:
        return read_documents(self.path(index.DOCUMENTS), self._offsets, rows)

    def chunks(self, rows: Rows, progress: str) -> Iterator[tuple[Rows, list[str]]]:
        """Yield the rows in chunks, with their texts. `progress` is the label of a progress bar."""
        starts = range(0, len(rows), CHUNK)
        documents = self.documents(rows)
        for start in track(starts, progress, len(starts)):
            part = rows[start : start + CHUNK]
            yield part, [next(documents)["text"] for _ in part]

    def encode(self, embed: Callable[[list[str]], Tensor], rows: np.ndarray, width: int, depends_on: list[Any]) -> None:
        """Embed the texts of `rows`. Every other row gets the embedding that its text has in the old generation."""
        path = self.path(index.VECTORS)
        size = 4 * width
        inputs = [*depends_on, width, self.digest, len(rows), self._old and self._old.manifest["files"]]
        try:
            *known, done = json.loads(self._progress.read_text())
        except (OSError, ValueError):
            known = []
            done = 0
        if known == inputs and done and path.exists() and path.stat().st_size > size * rows[done - 1]:
            log.info("Continuing after %s of %s documents.", f"{done:,}", f"{len(rows):,}")
        else:
            done = 0
            self._progress.unlink(missing_ok=True)
            with path.open("wb") as file:
                for start in range(0, len(self), _ROWS_COPIED_AT_ONCE) if len(rows) < len(self) else ():
                    assert self._old
                    # Copy the old embeddings. New rows have the index -1 here, and are overwritten below.
                    file.write(self._old.embeddings[self._old_rows[start : start + _ROWS_COPIED_AT_ONCE]].data)
        with path.open("r+b") as file:
            for part, texts in self.chunks(rows[done:], "Encoding"):
                for row, embedding in zip(part, embed(texts).numpy().astype("<f4"), strict=True):
                    file.seek(size * row)
                    file.write(embedding)
                file.flush()
                os.fsync(file.fileno())
                done += len(part)
                with atomic(self._progress) as partial:
                    partial.write_text(json.dumps([*inputs, done]))

    def add_bm25(self) -> None:
        texts = (text for _, chunk in self.chunks(range(len(self)), "BM25") for text in chunk)
        Bm25.of(texts).index.save(self.path(index.BM25), show_progress=False)

    def add_faiss(self, width: int, queries: Tensor | None, earlier: Any) -> float:
        """Build and save a FAISS index, and return its recall. The centroids of an `earlier` one may be reused."""
        embeddings = np.memmap(self.path(index.VECTORS), "<f4", "c", shape=(len(self), width))
        built, recall = neighbours.build_faiss(embeddings, queries, earlier)
        # Written by Python, since FAISS reports a full disk as a RuntimeError.
        self.path(index.FAISS).write_bytes(neighbours.import_faiss().serialize_index(built).data)
        measured_on = "documents as queries" if queries is None else "validation queries"
        message = "FAISS: recall@10 is %.3f against exact search (%s), probing %d of %d lists."
        log.info(message, recall, measured_on, built.nprobe, built.nlist)
        return recall

    def seal(self, manifest: dict[str, Any], inherited: Sequence[Path]) -> None:
        """Write the manifest. It names this generation's files, and those `inherited` from the old one."""
        paths = {path.relative_to(self.folder).as_posix(): path for path in sorted(self.folder.rglob("*"))}
        paths = {name: path for name, path in paths.items() if path.is_file()} | {path.name: path for path in inherited}
        manifest = manifest | {
            "generation": self._generation,
            "files": {name: hash_path(path) for name, path in paths.items()},
            "quick_checksums": {name: index.quick_checksum(path) for name, path in paths.items()},
        }
        (self.folder / index.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def _with_the_same_fields(documents: Iterable[Text]) -> Iterator[list[Text]]:
    """Group consecutive documents that have the same fields, such as the passages of one row."""
    group: list[Text] = []
    for document in documents:
        if group and (len(group) == _LARGEST_GROUP or not _is_same_row(document.fields, group[0].fields)):
            yield group
            group = []
        group.append(document)
    if group:
        yield group
