"""The next generation of an index, in a work folder from which an interrupted build continues."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from graftwork import atomic, track
from graftwork_retrieval import index
from graftwork_retrieval.data.collections import Text
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.fields import Postings
from graftwork_retrieval.index.stored import Generation
from graftwork_retrieval.ranking import Bm25

log = logging.getLogger("graftwork")

CHUNK = 256
"""Documents encoded and saved at a time: the most that an interruption loses."""
_COPIED = 16_384


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Draft:
    """Made with its documents. A text that the `old` generation has keeps its vector, whatever its id and fields."""

    def __init__(self, work: Path, documents: Iterable[Text], old: Generation | None) -> None:
        self.folder, self._progress, self._old = work / "index", work / "key", old
        self.folder.mkdir(exist_ok=True)
        known = {_hash(text): row for row, text in enumerate(old.texts())} if old else {}
        self._offsets, old_rows, postings, digest = array("q"), array("q"), Postings(), hashlib.sha256()
        self.empty = 0
        with (self.folder / index.DOCUMENTS).open("wb") as file:
            for document in track(documents, "Reading"):
                if not document.text:
                    self.empty += 1
                    continue
                own = {"id": document.id} | ({"title": document.title} if document.title else {})
                postings.add(len(self._offsets), {**document.fields, **own})
                old_rows.append(known.get(_hash(document.text), -1))
                self._offsets.append(file.tell())
                stored = own | {"text": document.text, "fields": dict(document.fields)}
                file.write(line := json.dumps(stored, ensure_ascii=False).encode() + b"\n")
                digest.update(line)
        (self.folder / index.OFFSETS).write_bytes(np.array(self._offsets, "<i8").tobytes())
        postings.save(self.folder / index.FIELDS)
        self.count, self.digest, self.fields = len(self._offsets), digest.hexdigest(), sorted(postings.names)
        self._old_rows = np.array(old_rows, np.int64)
        self.new = np.flatnonzero(self._old_rows < 0)
        """The rows to encode."""
        self.dropped = len(set(known.values()) - set(old_rows))

    def chunks(self, rows: Sequence[int] | np.ndarray, doing: str) -> Iterator[tuple[Any, list[str]]]:
        """Some of the rows at a time, with their texts."""
        starts = range(0, len(rows), CHUNK)
        with (self.folder / index.DOCUMENTS).open("rb") as file:
            for start in track(starts, doing, len(starts)):
                texts = []
                for row in rows[start : start + CHUNK]:
                    file.seek(self._offsets[row])
                    texts.append(json.loads(file.readline())["text"])
                yield rows[start : start + CHUNK], texts

    def encode(self, embed: Callable[[list[str]], Tensor], width: int, depends_on: list[Any]) -> None:
        """The file `key` says what the vectors on disk depend on, and how many of the new ones are safely there."""
        path, size = self.folder / index.VECTORS, 4 * width
        key = [*depends_on, width, self.digest, self._old and self._old.manifest["files"]]
        try:
            *known, done = json.loads(self._progress.read_text())
        except (OSError, ValueError):
            known, done = [], 0
        if known == key and done and path.exists() and path.stat().st_size > size * self.new[done - 1]:
            log.info("Continuing after %s of %s documents.", f"{done:,}", f"{len(self.new):,}")
        else:
            done = 0
            self._progress.unlink(missing_ok=True)
            with path.open("wb") as file:
                for start in range(0, self.count, _COPIED) if self._old else ():
                    assert self._old
                    file.write(self._old.vectors[self._old_rows[start : start + _COPIED]].data)  # -1 is written over
        with path.open("r+b") as file:
            for rows, texts in self.chunks(self.new[done:], "Encoding"):
                for row, vector in zip(rows, embed(texts).numpy().astype("<f4"), strict=True):
                    file.seek(size * row)
                    file.write(vector)
                file.flush()
                os.fsync(file.fileno())
                with atomic(self._progress) as partial:
                    partial.write_text(json.dumps([*key, done := done + len(rows)]))

    def add_bm25(self) -> None:
        texts = (text for _, chunk in self.chunks(range(self.count), "BM25") for text in chunk)
        Bm25.of(texts).index.save(self.folder / index.BM25, show_progress=False)

    def add_faiss(self, width: int, queries: Tensor | None) -> float:
        """Returns its recall."""
        vectors = np.memmap(self.folder / index.VECTORS, "<f4", "c", shape=(self.count, width))
        earlier = self._old.faiss if self._old and self._old.manifest["faiss_recall"] is not None else None
        built, recall = neighbours.build_faiss(vectors, queries, earlier)
        neighbours.import_faiss().write_index(built, str(self.folder / index.FAISS))
        asked = "documents as queries" if queries is None else "validation queries"
        message = "FAISS: recall@10 is %.3f against exact search (%s), probing %d of %d lists."
        log.info(message, recall, asked, built.nprobe, built.nlist)
        return recall

    def forget_additions(self) -> None:
        """Those of an interrupted build, which may have had other flags."""
        for name in (index.BM25, index.FAISS, index.QUERY_ENCODER, index.MANIFEST):
            _delete(self.folder / name)

    def publish(self, out: Path, manifest: dict[str, Any]) -> None:
        """One rename decides: that of the whole folder, or in an update that of the manifest."""
        generation, sums = self._old.manifest["generation"] + 1 if self._old else 0, index.checksums(self.folder)

        def final(name: str) -> str:
            return name if name == index.QUERY_ENCODER else index.named(name, generation)

        files = {final(name): checksum for name, checksum in sums.items()}
        if self._old and index.QUERY_ENCODER in self._old.manifest["files"]:
            files[index.QUERY_ENCODER] = self._old.manifest["files"][index.QUERY_ENCODER]
        manifest = {"format_version": index.FORMAT_VERSION, "generation": generation} | manifest | {"files": files}
        stated = json.dumps(manifest, indent=2) + "\n"
        if not self._old:
            (self.folder / index.MANIFEST).write_text(stated, encoding="utf-8")
            with atomic(out) as partial:
                self.folder.rename(partial)
            return
        for path in sorted(self.folder.iterdir()):
            with atomic(out / final(path.name)) as partial:
                shutil.move(path, partial)
        with atomic(out / index.MANIFEST) as partial:
            partial.write_text(stated, encoding="utf-8")
        clear_all_but(generation, out)


def clear_all_but(generation: int, folder: Path) -> None:
    """The generation before, and what a killed update left. A search that has them open can go on."""
    others = [other for other in (generation - 1, generation + 1) if other >= 0]
    for path in [folder / index.named(file, other) for other in others for file in index.OF_A_GENERATION]:
        _delete(path)
    for path in folder.glob(".partial-*"):  # of `atomic`
        _delete(path)


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):  # Windows keeps a file that is open; the next update tries again
        path.unlink()
