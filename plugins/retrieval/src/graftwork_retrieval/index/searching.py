"""Searching an index."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from graftwork import UserError, suggest
from graftwork_retrieval.evaluation import ranking
from graftwork_retrieval.evaluation.ranking import FUSION_DEPTH, fuse
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.index.filters import Where
from graftwork_retrieval.index.locations import PathLike
from graftwork_retrieval.index.stored import Generation

if TYPE_CHECKING:
    from graftwork_retrieval.cross_encoder.scoring import Reranker
    from graftwork_retrieval.pretrained.recipe import Side

log = logging.getLogger("graftwork")

_MODES = ("dense", "exact", "bm25", "hybrid")
MAX_QUERY_CHARACTERS = 100_000
_ROWS_FOR_A_HINT = 5000


@dataclass(frozen=True)
class Hit:
    """One search result: a passage, its stored fields and its scores."""

    id: str
    score: float
    """The score that orders the hits: the similarity, the BM25 or hybrid score, or a reranker's from 0 to 1."""
    text: str
    title: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    similarity: float | None = None
    """The similarity of the embeddings, which is comparable across queries. It is `None` in mode bm25."""


def as_json(hits: Sequence[Hit]) -> list[dict[str, Any]]:
    return [{"rank": rank, **dataclasses.asdict(hit)} for rank, hit in enumerate(hits, start=1)]


class Index:
    """An index, opened for search. Each search sees the latest update.

    `run` says where its model is, if the index cannot find it. It may also be a `static` run of that model, which
    then encodes the queries. With `in_memory`, the embeddings are read into memory
    instead of being mapped, so that overwriting the files during a search cannot crash the process.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        run: PathLike | None = None,
        device: str = "auto",
        precision: str = "auto",
        in_memory: bool = False,
    ) -> None:
        self.path = Path(path)
        self._given_run = run
        self._device = device
        self._precision = precision
        self._in_memory = in_memory
        self._generation = Generation(self.path, in_memory=in_memory)
        self._encoders: dict[tuple[str, str], Any] = {}
        self._model_errors: dict[str, str] = {}
        self._rerankers: dict[str, Reranker] = {}
        self._warned = ""

    def __len__(self) -> int:
        return len(self._latest())

    def health(self) -> str | None:
        """Return the reason why a search would fail now, or `None`. This does not load a model."""
        try:
            return self._model_errors.get(self._latest().manifest["model"])
        except UserError as error:
            return str(error)

    def search(
        self,
        query: str,
        top: int = 10,
        mode: str | None = None,
        *,
        where: Where | None = None,
        rerank: PathLike | None = None,
        rerank_depth: int = 20,
    ) -> list[Hit]:
        """Return the `top` best hits for a query.

        `mode` is dense (through FAISS if the index has it), exact, bm25 or hybrid. By default it is hybrid if the
        index has BM25, and otherwise dense.

        `where` keeps documents that have each field's value, or one of a list of values. `rerank`, a cross-encoder's
        name or folder or a run, reranks the best `rerank_depth` hits, or the best `top` if that is more.
        """
        return self.search_many([query], top, mode, where=where, rerank=rerank, rerank_depth=rerank_depth)[0]

    def search_many(
        self,
        queries: Sequence[str],
        top: int = 10,
        mode: str | None = None,
        *,
        where: Where | None = None,
        rerank: PathLike | None = None,
        rerank_depth: int = 20,
    ) -> list[list[Hit]]:
        """Like `search`, for several queries at once. Returns a list of hits for each query."""
        if mode not in (None, "", *_MODES) or top < 1:
            raise UserError(f"--mode {mode} --top {top}: choose a mode of {', '.join(_MODES)}, and at least one hit.")
        for number, query in enumerate(queries, start=1):
            if not query.strip():
                raise UserError(f"Query {number} is empty. Give the words to search for.")
            if len(query) > MAX_QUERY_CHARACTERS:
                raise UserError(
                    f"Query {number} has {len(query):,} characters, which is over the limit of "
                    f"{MAX_QUERY_CHARACTERS:,}. Shorten it."
                )
        while True:  # repeat if an update or a copy changes the files during the search
            generation = self._latest()
            try:
                found = self._find(generation, queries, max(top, rerank_depth) if rerank else top, mode, where)
                if generation.is_intact():
                    break
            except Exception:
                if generation.is_intact():
                    raise
        if rerank:
            found = [_reranked(self._reranker(rerank), *each)[:top] for each in zip(queries, found, strict=True)]
        return found

    def embed(self, texts: Sequence[str], side: Side = "query") -> Tensor:
        """Return embeddings [texts, dimensions] that match the index's. Embedding documents needs the index's model."""
        generation = self._latest()
        return self._encoder(generation, side).embed(texts, side, generation.manifest["dimensions"])

    def filter_hint(self, where: Mapping[str, Sequence[str]]) -> str:
        """Explain a filter that matches nothing, by suggesting values that the failing field does have."""
        generation = self._latest()
        for name, values in where.items():
            if not len(generation.rows_where({name: values})):
                rows = range(0, len(generation), 1 + len(generation) // _ROWS_FOR_A_HINT)
                stored = (each | each["fields"] for each in generation.documents(rows))
                known = {str(each[field]) for each in stored for field in each if field.lower() == name.lower()}
                return f" {suggest(values[0], filter(None, known))}"
        return " Each condition matches some, but none meets them all." if len(where) > 1 else ""

    def _latest(self) -> Generation:
        """The newest generation that can be opened."""
        known = self._generation
        is_replaced = known.is_replaced()
        is_intact = known.is_intact()
        if is_replaced or not is_intact:
            try:
                # Files that changed under the same manifest are suspect, so all of their bytes are checked.
                self._generation = Generation(self.path, thorough=not is_replaced, in_memory=self._in_memory)
            except UserError as error:
                if not is_intact:
                    raise
                if str(error) != self._warned:
                    log.warning("Searching the index as it was before. %s", error)
                    self._warned = str(error)
        return self._generation

    def _find(
        self, generation: Generation, queries: Sequence[str], top: int, mode: str | None, where: Where | None
    ) -> list[list[Hit]]:
        manifest = generation.manifest
        embeddings = generation.embeddings
        weight = manifest["hybrid_weight"]
        mode = mode or ("dense" if weight is None else "hybrid")
        if mode in ("bm25", "hybrid") and weight is None:
            raise UserError(f"--mode {mode}: the index holds no BM25. Add it with `graftwork index --update --hybrid`.")
        among = generation.rows_where(where) if where else None
        if not queries or (among is not None and not len(among)):
            return [[] for _ in queries]
        depth = max(top, FUSION_DEPTH) if mode == "hybrid" else top
        query_embeddings = None
        if mode == "bm25":
            rankings = generation.bm25.search(queries, top, among)
        else:
            query_embeddings = self._encoder(generation).embed(queries, "query", manifest["dimensions"])
            if mode == "exact" or manifest["faiss_recall"] is None or neighbours.faiss_conflicts():
                rankings = neighbours.exact(embeddings, query_embeddings, depth, among)
            else:
                rankings = neighbours.approximate(generation.faiss, embeddings, query_embeddings, depth, among)
        if mode == "hybrid":
            pairs = zip(rankings, generation.bm25.search(queries, depth, among), strict=True)
            rankings = [fuse(dense, lexical, weight) for dense, lexical in pairs]

        rankings = [ranking.top(each, top) for each in rankings]
        rows = sorted({row for each in rankings for row in each})
        documents = dict(zip(rows, generation.documents(rows), strict=True))

        def hit(number: int, row: int, score: float) -> Hit:
            similarity = None if query_embeddings is None else score
            if query_embeddings is not None and mode == "hybrid":
                similarity = float(embeddings[row] @ query_embeddings[number].numpy())
            return Hit(score=score, similarity=similarity, **documents[row])

        return [[hit(number, *entry) for entry in each.items()] for number, each in enumerate(rankings)]

    def _encoder(self, generation: Generation, side: Side = "query") -> Any:
        """Return the encoder for a side. They are cached by model, since the index may be rebuilt with another one."""
        model = generation.manifest["model"]
        if (model, side) not in self._encoders:
            try:
                encoder = self._load_encoder(generation, side)
            except UserError as error:
                if side == "query":
                    self._model_errors = {model: str(error)}
                raise
            self._model_errors = {}
            self._encoders = {key: cached for key, cached in self._encoders.items() if key[0] == model}
            self._encoders[model, side] = encoder
        return self._encoders[model, side]

    def _load_encoder(self, generation: Generation, side: Side) -> Any:
        given = self._given_run
        if side == "query" and generation.query_encoder and not given:
            from graftwork_retrieval.index.query_encoder import QueryEncoder

            return QueryEncoder(self.path / generation.query_encoder, self._device, self._precision)
        from graftwork_retrieval.index import origin, student

        if given and (encoder := student.open_student(given, generation, self._device)):
            if side == "query":
                return encoder
            given = None
        return origin.reopen(generation.manifest, self.path, given, self._device, self._precision)

    def _reranker(self, name: PathLike) -> Reranker:
        if (key := os.fspath(name)) not in self._rerankers:
            from graftwork_retrieval.cross_encoder.scoring import Reranker

            self._rerankers[key] = Reranker(name, device=self._device, precision=self._precision)
        return self._rerankers[key]


def _reranked(reranker: Reranker, query: str, hits: Sequence[Hit]) -> list[Hit]:
    scores = reranker.probabilities([query] * len(hits), [hit.text for hit in hits])
    scored = (dataclasses.replace(hit, score=score) for hit, score in zip(hits, scores, strict=True))
    return sorted(scored, key=lambda hit: -hit.score)
