"""Nearest neighbours among memory-mapped embeddings: exact, or through FAISS with its recall measured."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import UserError
from graftwork_retrieval.evaluation.ranking import Ranking, as_rankings, top_k

_BLOCK = 65_536
_GATHERED = 4096
"""How many filtered rows are copied at a time, few enough to stay in the processor's cache."""
_FEW = 20_000
_WANTED_RECALL = 0.95
_TRIAL_QUERIES = 200
_RESCORED = 3
"""FAISS stores one byte per dimension, so this many times the depth are fetched and then scored exactly."""


def exact(embeddings: np.ndarray, queries: Tensor, depth: int, among: np.ndarray | None = None) -> list[Ranking]:
    """Exact search. `among` restricts it to those rows."""
    blocks: Iterable[tuple[Tensor, Tensor]]
    if among is None:
        blocks = zip(
            torch.from_numpy(embeddings).split(_BLOCK), torch.arange(len(embeddings)).split(_BLOCK), strict=True
        )
    else:
        parts = (among[start : start + _GATHERED] for start in range(0, len(among), _GATHERED))
        blocks = ((torch.from_numpy(embeddings.take(rows, 0)), torch.from_numpy(rows)) for rows in parts)
    return as_rankings(*top_k(queries.cpu(), blocks, depth))


def approximate(
    index: Any, embeddings: np.ndarray, queries: Tensor, depth: int, among: np.ndarray | None = None
) -> list[Ranking]:
    """Search with FAISS.

    A filter leaves fewer rows in each list, so more lists are probed. If it leaves very few, they are scored exactly.
    """
    parameters = None
    if among is not None:
        if len(among) <= _FEW:
            return exact(embeddings, queries, depth, among)
        faiss = import_faiss()
        is_allowed = np.zeros(len(embeddings), bool)
        is_allowed[among] = True
        selector = faiss.IDSelectorBitmap(np.packbits(is_allowed, bitorder="little"))
        lists = min(index.nlist, math.ceil(index.nprobe * len(embeddings) / len(among)))
        parameters = faiss.SearchParametersIVF(sel=selector, nprobe=lists)
    query_embeddings = queries.cpu().numpy()
    rankings = []
    candidates = index.search(query_embeddings, min(_RESCORED * depth, len(embeddings)), params=parameters)[1]
    for query, rows in zip(query_embeddings, candidates, strict=True):
        rows = rows[rows >= 0]
        if among is not None and len(rows) < _RESCORED * depth:  # the allowed rows are far from the query
            rankings += exact(embeddings, torch.from_numpy(query[None]), depth, among)
            continue
        scores = embeddings[rows] @ query
        best = np.argsort(-scores, kind="stable")[:depth]
        rankings.append(dict(zip(rows[best].tolist(), scores[best].tolist(), strict=True)))
    return rankings


def faiss_conflicts() -> bool:
    """On macOS, FAISS's wheel and torch each bring an OpenMP library, and a process that loads both can crash."""
    if sys.platform != "darwin":
        return False
    found = importlib.util.find_spec("faiss")
    return found is None or any(Path(found.origin or "").parent.glob(".dylibs/libomp*"))


def import_faiss() -> Any:
    if faiss_conflicts():
        raise UserError(
            "--faiss: on macOS, PyPI's FAISS crashes beside torch. "
            "Build the index without --faiss, or install both FAISS and torch from conda-forge."
        )
    try:
        import faiss
    except ImportError:
        raise UserError('--faiss: FAISS is not installed. Run `graftwork install "retrieval[faiss]"`.') from None
    return faiss


def build_faiss(embeddings: np.ndarray, queries: Tensor | None, earlier: Any = None) -> tuple[Any, float]:
    """Build an inverted file that probes as few lists as reach the wanted recall@10.

    Also return its recall on queries that were not used for that tuning. Without real `queries`, documents are used,
    and each is left out of its own results. An `earlier` index is emptied and keeps its centroids, unless the size of
    the corpus has changed too much.
    """
    faiss = import_faiss()
    generator = np.random.default_rng(0)
    count, width = embeddings.shape
    lists = max(1, min(round(math.sqrt(count)), count // 40))
    if earlier is not None and 0.8 <= earlier.nlist / lists <= 1.25:
        index = earlier
        lists = earlier.nlist
        index.reset()
    else:
        index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1
        index.cp.niter = 10
        index.nprobe = 1
        index.train(embeddings[np.sort(generator.choice(count, min(count, 64 * lists), replace=False))])
    for start in range(0, count, _BLOCK):
        index.add(embeddings[start : start + _BLOCK])

    query_rows = generator.choice(count, min(count, 2 * _TRIAL_QUERIES), replace=False)
    if queries is not None:
        queries = queries[: 2 * _TRIAL_QUERIES]
        query_rows = np.full(len(queries), -1)
    query_embeddings = torch.from_numpy(embeddings[query_rows]) if queries is None else queries

    def nearest(rankings: list[Ranking]) -> list[set[int]]:
        return [
            set([row for row in each if row != itself][:10]) for each, itself in zip(rankings, query_rows, strict=True)
        ]

    truth = nearest(exact(embeddings, query_embeddings, 11))
    while True:
        found = nearest(approximate(index, embeddings, query_embeddings, 11))
        recalls = np.array([len(a & b) / len(b) if b else 1.0 for a, b in zip(found, truth, strict=True)])
        if recalls[0::2].mean() >= _WANTED_RECALL or index.nprobe >= lists:
            return index, float(recalls[1::2].mean() if len(recalls) > 1 else recalls[0])
        index.nprobe = min(lists, 2 * index.nprobe)
