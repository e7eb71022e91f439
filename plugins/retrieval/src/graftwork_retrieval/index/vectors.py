"""Nearest neighbours among memory-mapped vectors: exact, or through FAISS with its recall measured."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import UserError
from graftwork_retrieval.ranking import Ranking, as_rankings, top_k

_BLOCK = 65_536
_WANTED_RECALL = 0.95
_TRIAL_QUERIES = 200
_RESCORED = 3
"""FAISS holds a byte per dimension. So many times the depth are fetched, then scored exactly."""


def exact(vectors: np.ndarray, queries: Tensor, depth: int) -> list[Ranking]:
    starts = range(0, len(vectors), _BLOCK)
    blocks = (
        (torch.from_numpy(vectors[s : s + _BLOCK]), torch.arange(s, min(s + _BLOCK, len(vectors)))) for s in starts
    )
    return as_rankings(*top_k(queries.cpu(), blocks, depth))


def approximate(index: Any, vectors: np.ndarray, queries: Tensor, depth: int) -> list[Ranking]:
    asked, rankings = queries.cpu().numpy(), []
    for query, rows in zip(asked, index.search(asked, min(_RESCORED * depth, len(vectors)))[1], strict=True):
        rows = rows[rows >= 0]
        scores = vectors[rows] @ query
        best = np.argsort(-scores, kind="stable")[:depth]
        rankings.append(dict(zip(rows[best].tolist(), scores[best].tolist(), strict=True)))
    return rankings


def import_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise UserError("--faiss: FAISS is not installed. Run `pip install 'graftwork-retrieval[faiss]'`.") from None
    return faiss


def build_faiss(vectors: np.ndarray, queries: Tensor | None) -> tuple[Any, float]:
    """An inverted file that probes as few lists as reach the wanted recall@10; and the recall, on other queries.

    Without real `queries`, documents stand in for them, each with itself left out.
    """
    faiss, generator = import_faiss(), np.random.default_rng(0)
    count, width = vectors.shape
    lists = max(1, min(round(math.sqrt(count)), count // 40))
    index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid, index.cp.niter = 1, 10
    index.train(vectors[np.sort(generator.choice(count, min(count, 64 * lists), replace=False))])
    for start in range(0, count, _BLOCK):
        index.add(vectors[start : start + _BLOCK])

    own = generator.choice(count, min(count, 2 * _TRIAL_QUERIES), replace=False)
    if queries is not None:
        queries = queries[: 2 * _TRIAL_QUERIES]
        own = np.full(len(queries), -1)
    asked = torch.from_numpy(vectors[own]) if queries is None else queries

    def nearest(rankings: list[Ranking]) -> list[set[int]]:
        return [set([row for row in each if row != itself][:10]) for each, itself in zip(rankings, own, strict=True)]

    truth = nearest(exact(vectors, asked, 11))
    index.nprobe = 1
    while True:
        found = nearest(approximate(index, vectors, asked, 11))
        recalls = np.array([len(a & b) / len(b) if b else 1.0 for a, b in zip(found, truth, strict=True)])
        if recalls[0::2].mean() >= _WANTED_RECALL or index.nprobe >= lists:
            return index, float(recalls[1::2].mean() if len(recalls) > 1 else recalls[0])
        index.nprobe = min(lists, 2 * index.nprobe)
