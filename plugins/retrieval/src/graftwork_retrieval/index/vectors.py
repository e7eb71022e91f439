"""Nearest neighbours among memory-mapped embeddings: exact, or through FAISS with its recall measured."""

from __future__ import annotations

import importlib.util
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import UserError
from graftwork_retrieval.evaluation.ranking import Ranking, as_rankings, top_k

_BLOCK = 65_536
_GATHERED = 4096
"""Rows of a filter that are copied together at a time, and then still in the cache."""
_FEW = 20_000
_WANTED_RECALL = 0.95
_TRIAL_QUERIES = 200
_RESCORED = 3
"""FAISS holds a byte per dimension. So many times the depth are fetched, then scored exactly."""


def exact(vectors: np.ndarray, queries: Tensor, depth: int, among: np.ndarray | None = None) -> list[Ranking]:
    """`among` are the rows that may be found; by default all."""
    if among is None:
        spans = ((start, min(start + _BLOCK, len(vectors))) for start in range(0, len(vectors), _BLOCK))
        blocks = ((torch.from_numpy(vectors[start:end]), torch.arange(start, end)) for start, end in spans)
    else:
        parts = (among[start : start + _GATHERED] for start in range(0, len(among), _GATHERED))
        blocks = ((torch.from_numpy(vectors.take(rows, 0)), torch.from_numpy(rows)) for rows in parts)
    return as_rankings(*top_k(queries.cpu(), blocks, depth))


def approximate(
    index: Any, vectors: np.ndarray, queries: Tensor, depth: int, among: np.ndarray | None = None
) -> list[Ranking]:
    """A filter leaves fewer rows in each list, so more lists are probed, until scoring its rows exactly is cheaper."""
    parameters = None
    if among is not None:
        if len(among) <= _FEW:
            return exact(vectors, queries, depth, among)
        faiss, is_allowed = import_faiss(), np.zeros(len(vectors), bool)
        is_allowed[among] = True
        selector = faiss.IDSelectorBitmap(np.packbits(is_allowed, bitorder="little"))
        lists = min(index.nlist, math.ceil(index.nprobe * len(vectors) / len(among)))
        parameters = faiss.SearchParametersIVF(sel=selector, nprobe=lists)
    asked, rankings = queries.cpu().numpy(), []
    candidates = index.search(asked, min(_RESCORED * depth, len(vectors)), params=parameters)[1]
    for query, rows in zip(asked, candidates, strict=True):
        rows = rows[rows >= 0]
        if among is not None and len(rows) < _RESCORED * depth:  # its rows lie far from the query
            rankings += exact(vectors, torch.from_numpy(query[None]), depth, among)
            continue
        scores = vectors[rows] @ query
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


def build_faiss(vectors: np.ndarray, queries: Tensor | None, earlier: Any = None) -> tuple[Any, float]:
    """An inverted file that probes as few lists as reach the wanted recall@10; and the recall, on other queries.

    Without real `queries`, documents stand in for them, each with itself left out. An `earlier` index is emptied
    and keeps its centroids, unless the corpus has outgrown them.
    """
    faiss, generator = import_faiss(), np.random.default_rng(0)
    count, width = vectors.shape
    lists = max(1, min(round(math.sqrt(count)), count // 40))
    if earlier is not None and 0.8 <= earlier.nlist / lists <= 1.25:
        index, lists = earlier, earlier.nlist
        index.reset()
    else:
        index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid, index.cp.niter, index.nprobe = 1, 10, 1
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
    while True:
        found = nearest(approximate(index, vectors, asked, 11))
        recalls = np.array([len(a & b) / len(b) if b else 1.0 for a, b in zip(found, truth, strict=True)])
        if recalls[0::2].mean() >= _WANTED_RECALL or index.nprobe >= lists:
            return index, float(recalls[1::2].mean() if len(recalls) > 1 else recalls[0])
        index.nprobe = min(lists, 2 * index.nprobe)
