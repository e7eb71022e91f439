"""The interface to an index that `graftwork serve` gets through the hook `graftwork_searchers`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graftwork import Inference, UserError
from graftwork_retrieval import index
from graftwork_retrieval.index.searching import Index, as_json
from graftwork_retrieval.pretrained.recipe import Side


class IndexSearcher:
    @staticmethod
    def opens(path: Path) -> bool:
        return (path / index.MANIFEST).is_file()

    def __init__(self, path: Path, *, device: str, precision: str, rerank: str | None, run: Path | None = None) -> None:
        self.device = Inference(device, precision).device
        self._index = Index(path, run=run, device=device, precision=precision, in_memory=True)
        self._rerank = rerank
        self._index.search("one", 1, rerank=rerank, rerank_depth=1)  # loads the models

    def search(self, queries: Sequence[str], rerank: bool | None = None, **options: Any) -> list[list[dict[str, Any]]]:
        if rerank and not self._rerank:
            raise UserError("rerank: this server has no reranker. Start it with --rerank MODEL.")
        found = self._index.search_many(queries, rerank=None if rerank is False else self._rerank, **options)
        return list(map(as_json, found))

    def embed(self, texts: Sequence[str], side: Side) -> list[list[float]]:
        return self._index.embed(texts, side).tolist()

    def health(self) -> str | None:
        return self._index.health()

    def score(self, queries: Sequence[str], documents: Sequence[str]) -> list[float]:
        assert self._rerank
        return self._index._reranker(self._rerank).probabilities(queries, documents)
