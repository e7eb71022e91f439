"""Evaluating a reranker against the retriever's own order and against the untrained reranker."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from graftwork import Context, Dataset, Evaluation
from graftwork_retrieval.cross_encoder.model import CrossEncoder, PairTokens
from graftwork_retrieval.cross_encoder.scoring import score_texts
from graftwork_retrieval.evaluation.measuring import PRIMARY_METRIC, CorpusSearcher, Query, compare, means
from graftwork_retrieval.evaluation.ranking import Ranking

log = logging.getLogger("graftwork")

MIN_CANDIDATES = 10
"""The deepest metric's cutoff. At least this many candidates are fetched, even if fewer are reranked."""
_MEASURES = (PRIMARY_METRIC, "mrr@10", "recall@1", "recall@10")


def rerank(
    model: Any,
    tokens: PairTokens,
    searcher: CorpusSearcher,
    queries: Sequence[Query],
    found: Sequence[Ranking],
    depth: int,
) -> list[Ranking]:
    """Reorder the top `depth` of each ranking by the model's logits. The rest follow in their original order."""
    pairs = [(query.text, row) for query, each in zip(queries, found, strict=True) for row in list(each)[:depth]]
    share = [pairs[index] for index in searcher.context.share(len(pairs))]
    passages = searcher.links.texts(row for _, row in share)
    logits = score_texts(model, tokens, [text for text, _ in share], passages, "Reranking")
    parts = torch.cat(searcher.context.gather(logits)).split([min(depth, len(each)) for each in found])
    rankings = []
    for each, part in zip(found, parts, strict=True):
        scores = part.tolist()
        scores += [min(scores) - 1 - place for place in range(len(each) - len(scores))]
        rankings.append(dict(sorted(zip(each, scores, strict=True), key=lambda hit: -hit[1])))
    return rankings


def evaluate(
    model: CrossEncoder,
    tokens: PairTokens,
    dataset: Dataset,
    queries: Sequence[Query],
    found: list[Ranking],
    depth: int,
    context: Context,
) -> Evaluation:
    """Rerank what the retriever has `found`, and compare the result with the retriever's own order."""
    searcher = CorpusSearcher(dataset, context)
    reranked = rerank(model, tokens, searcher, queries, found, depth)
    if not context.final:
        metrics = means(searcher.measure(queries, reranked, _MEASURES), searcher.metric_prefix)
        return Evaluation(
            metrics | means(searcher.measure(queries, found, [PRIMARY_METRIC]), f"retriever/{searcher.metric_prefix}")
        )

    others = {"retriever": found}
    if context.untrained and context.options.baselines:
        others["base"] = rerank(context.untrained(), tokens, searcher, queries, found, depth)
    log.info("Reranked for %s queries, over %s passages.", f"{len(queries):,}", f"{len(searcher.rows):,}")
    names = list(dict.fromkeys([*_MEASURES, f"recall@{depth}"]))
    return compare(searcher, queries, reranked, others, names)
