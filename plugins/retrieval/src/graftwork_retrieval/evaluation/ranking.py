"""Exact top-k search in bounded memory, and combining its results with BM25's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from graftwork import to_device, track

if TYPE_CHECKING:
    from graftwork import Context, Dataset
    from graftwork_retrieval.model import BiEncoder

Ranking = dict[int, float]
"""Scores by document row, best first."""

_DOCUMENTS_AT_ONCE = 1024
_SCORES_AT_ONCE = 2**24


def top_k(queries: Tensor, blocks: Iterable[tuple[Tensor, Tensor]], depth: int) -> tuple[Tensor, Tensor]:
    """Return the best scores and their rows, each [Q, at most depth], from blocks of (embeddings [n, D], rows [n])."""
    best = queries.new_empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long, device=queries.device)
    for embeddings, rows in blocks:
        with torch.autocast(queries.device.type, enabled=False):
            parts = queries.split(max(1, _SCORES_AT_ONCE // len(embeddings)))
            found = [(part @ embeddings.T).topk(min(depth, len(embeddings))) for part in parts]
        places = torch.cat([part_best.indices for part_best in found])
        best = _merge(
            [best, (torch.cat([part_best.values for part_best in found]), to_device(rows, queries.device)[places])],
            depth,
        )
    return best


def _merge(parts: Sequence[tuple[Tensor, Tensor]], depth: int) -> tuple[Tensor, Tensor]:
    scores, rows = (torch.cat(side, dim=1) for side in zip(*parts, strict=True))
    scores, places = scores.sort(dim=1, descending=True, stable=True)
    return scores[:, :depth], rows.gather(1, places[:, :depth])


def encode_queries(
    model: BiEncoder, queries: Sequence[np.ndarray], context: Context, width: int | None = None
) -> Tensor:
    share = model.encode([queries[index] for index in context.share(len(queries))], "query", width, progress="Encoding")
    return torch.cat(context.gather(share.cpu())).to(context.device)


def search_rows(
    encode: Callable[[np.ndarray], Tensor], queries: Tensor, rows: np.ndarray, depth: int, context: Context
) -> tuple[Tensor, Tensor]:
    """Search the corpus `rows`. Each process encodes its share, one block at a time, and keeps no embeddings."""
    share = rows[context.share(len(rows))]
    starts = range(0, len(share), _DOCUMENTS_AT_ONCE)
    parts = (share[start : start + _DOCUMENTS_AT_ONCE] for start in track(starts, "Searching", len(starts)))
    scores, found = top_k(queries, ((encode(part), torch.from_numpy(part)) for part in parts), depth)
    return _merge(context.gather((scores.cpu(), found.cpu())), depth)


def as_rankings(scores: Tensor, rows: Tensor) -> list[Ranking]:
    return [dict(zip(*pair, strict=True)) for pair in zip(rows.tolist(), scores.tolist(), strict=True)]


def top(ranking: Ranking, count: int) -> Ranking:
    return dict(itertools.islice(ranking.items(), count))


def is_itself(corpus: Dataset, row: int, query_id: str, query: str) -> bool:
    """Whether a document is the query, by its id and its text, as in ArguAna. BEIR leaves such a hit out."""
    return corpus.get("id", row) == query_id and corpus.get("text", row).endswith(query)  # after any title


FUSION_DEPTH = 100


def fuse(dense: Ranking, lexical: Ranking, weight: float) -> Ranking:
    """Mix the model's scores, times `weight`, with BM25's. Each is first scaled to [0, 1] over its candidates."""
    fused: Ranking = {}
    # BM25 is scaled from 0, which is the score of a document that has none of the words.
    for ranking, share, low in ((dense, weight, min(dense.values(), default=0.0)), (lexical, 1 - weight, 0.0)):
        spread = max(ranking.values(), default=0.0) - low
        for row, score in ranking.items():
            fused[row] = fused.get(row, 0.0) + share * ((score - low) / spread if spread else 1.0)
    return dict(sorted(fused.items(), key=lambda entry: -entry[1]))
