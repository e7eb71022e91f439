"""Searching an index."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Run, RunFolder, UserError
from graftwork_retrieval import index
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.ranking import FUSION_DEPTH, Bm25, Ranking, fuse
from graftwork_retrieval.task import Retrieval, open_run

_MODES = ("dense", "exact", "bm25", "hybrid")


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    text: str


class Index:
    """An index, checked against its checksums. `run` says where its run is now, if that has moved."""

    def __init__(
        self, path: str | os.PathLike[str], *, run: str | os.PathLike[str] | None = None, device: str = "auto"
    ) -> None:
        self.path, self._given_run, self._device = Path(path), run, device
        self._manifest = manifest = _read_manifest(self.path)
        self._vectors = np.memmap(self.path / index.VECTORS, "<f4", "c", shape=(len(self), manifest["dimensions"]))
        self._offsets = np.memmap(self.path / index.OFFSETS, "<i8", "r")

    def __len__(self) -> int:
        return int(self._manifest["documents"])

    def search(self, query: str, top: int = 10, mode: str | None = None) -> list[Hit]:
        """`mode`: dense (through FAISS where the index has it), exact, bm25 or hybrid. By default the best it has."""
        return self.search_many([query], top, mode)[0]

    def search_many(self, queries: Sequence[str], top: int = 10, mode: str | None = None) -> list[list[Hit]]:
        weight = self._manifest["hybrid_weight"]
        mode = mode or ("dense" if weight is None else "hybrid")
        if mode not in _MODES or top < 1:
            raise UserError(f"--mode {mode} --top {top}: choose a mode of {', '.join(_MODES)}, and at least one hit.")
        if mode in ("bm25", "hybrid") and weight is None:
            raise UserError(f"--mode {mode}: {self.path} holds no BM25. Build it again with --hybrid.")
        for number, query in enumerate(queries, start=1):
            if not query.strip():
                raise UserError(f"Query {number} is empty. Give the words to search for.")
        if mode == "hybrid":
            depth = max(top, FUSION_DEPTH)
            pairs = zip(self._dense(queries, depth, exact=False), self._bm25.search(queries, depth), strict=True)
            rankings = [fuse(dense, lexical, weight) for dense, lexical in pairs]
        else:
            rankings = self._bm25.search(queries, top) if mode == "bm25" else self._dense(queries, top, mode == "exact")
        with (self.path / index.DOCUMENTS).open("rb") as file:

            def hit(row: int, score: float) -> Hit:
                file.seek(self._offsets[row])
                return Hit(score=score, **json.loads(file.readline()))

            return [[hit(*entry) for entry in list(ranking.items())[:top]] for ranking in rankings]

    def _dense(self, queries: Sequence[str], depth: int, exact: bool) -> list[Ranking]:
        run, task = self._run
        model: Any = run.model
        with run.inferring():
            asked = task.embed(model, queries, "query", self._manifest["dimensions"])
        if exact or self._manifest["faiss_recall"] is None:
            return neighbours.exact(self._vectors, asked, depth)
        return neighbours.approximate(self._faiss, self._vectors, asked, depth)

    @functools.cached_property
    def _run(self) -> tuple[Run, Retrieval]:
        """Vectors of another model would give plausible and wrong results, so only its own is accepted."""
        stored = self._manifest["run"]
        places = (
            [Path(self._given_run)]
            if self._given_run
            else [self.path.resolve() / stored["relative"], Path(stored["path"])]
        )
        found = [place for place in places if (place / "run.json").exists()]
        if not found:
            raise UserError(f"{self.path}: its run is not at {places[-1]}. Say where it is now with --run.")
        for place in found:
            if stored["step"] in RunFolder(place).checkpoints():
                run, task = open_run(place, stored["step"], self._device)
                if run.identity == self._manifest["model"]:
                    return run, task
        raise UserError(
            f"{self.path}: it was built with another model than {os.path.normpath(found[0])} holds now "
            f"(a checkpoint of step {stored['step']}). Give that run with --run, or build the index again."
        )

    @functools.cached_property
    def _bm25(self) -> Bm25:
        import bm25s

        return Bm25(bm25s.BM25.load(self.path / index.BM25, mmap=True, allow_pickle=False, show_progress=False))

    @functools.cached_property
    def _faiss(self) -> Any:
        return neighbours.import_faiss().read_index(str(self.path / index.FAISS))


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / index.MANIFEST).is_file():
        raise UserError(f"{path}: not an index; it holds no {index.MANIFEST}. Make one with `graftwork index`.")
    try:
        manifest: dict[str, Any] = json.loads((path / index.MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > index.FORMAT_VERSION:
            raise UserError(
                f"{path}: the index has format version {manifest['format_version']}. Upgrade graftwork-retrieval."
            )
        present = index.checksums(path)
        wrong = [name for name, expected in manifest["files"].items() if present.get(name) != expected]
        whole = {"run", "model", "hybrid_weight", "faiss_recall"} <= manifest.keys()
        if not wrong and not (
            whole and (path / index.VECTORS).stat().st_size == 4 * manifest["documents"] * manifest["dimensions"]
        ):
            wrong = [index.MANIFEST]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        wrong = [index.MANIFEST]
    if wrong:
        raise UserError(
            f"{path}: the index is damaged; {wrong[0]} is missing or altered. Build it again, or restore it."
        )
    return manifest
