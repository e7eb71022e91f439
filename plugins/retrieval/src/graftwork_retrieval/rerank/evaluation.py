"""Reranking a retriever's candidates, beside their own order and the untrained reranker."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from graftwork import Context, Dataset, Evaluation
from graftwork_retrieval.cross_encoder.model import CrossEncoder, PairTokens
from graftwork_retrieval.cross_encoder.scoring import score_texts
from graftwork_retrieval.evaluation import query_details
from graftwork_retrieval.evaluation.measuring import HEADLINE, Query, Trial, mark_of
from graftwork_retrieval.evaluation.metrics import paired_interval
from graftwork_retrieval.evaluation.ranking import Ranking

log = logging.getLogger("graftwork")

SHALLOWEST = 10
"""The deepest measure. So many candidates are fetched even where fewer are reranked."""
_MEASURES = (HEADLINE, "mrr@10", "recall@1", "recall@10")


def rerank(
    model: CrossEncoder,
    tokens: PairTokens,
    trial: Trial,
    queries: Sequence[Query],
    found: Sequence[Ranking],
    depth: int,
) -> list[Ranking]:
    """The first `depth` of each ranking by the model's logits; the rest follow in their order."""
    pairs = [(query.text, row) for query, each in zip(queries, found, strict=True) for row in list(each)[:depth]]
    own = [pairs[index] for index in trial.context.share(len(pairs))]
    passages = [trial.links.corpus.get("text", row) for _, row in own]
    logits = score_texts(model, tokens, [text for text, _ in own], passages, "Reranking")
    parts = torch.cat(trial.context.gather(logits)).split([min(depth, len(each)) for each in found])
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
    found: Sequence[Ranking],
    depth: int,
    context: Context,
) -> Evaluation:
    trial, mark = Trial(dataset, context), mark_of(dataset)
    names = list(dict.fromkeys([*_MEASURES, f"recall@{depth}"])) if context.final else list(_MEASURES)
    reranked = rerank(model, tokens, trial, queries, found, depth)
    own = trial.measure(queries, reranked, names)
    metrics = {mark + name: values.mean() for name, values in own.items()}
    others = {"retriever": found}
    if context.untrained and context.options.baselines:
        untrained: Any = context.untrained()
        others["base"] = rerank(untrained, tokens, trial, queries, found, depth)
    measured = {system: trial.measure(queries, rankings, names) for system, rankings in others.items()}
    if not context.final:
        return Evaluation(metrics | {f"retriever/{mark}{HEADLINE}": measured["retriever"][HEADLINE].mean()})

    log.info("Reranked for %s queries, over %s passages.", f"{len(queries):,}", f"{len(trial.rows):,}")
    for system, theirs in measured.items():
        gain = own[HEADLINE] - theirs[HEADLINE]
        low, high = paired_interval(gain)
        metrics |= {f"{system}/{mark}{name}": values.mean() for name, values in theirs.items()}
        metrics |= {f"{system}/{mark}gain{end}": x for end, x in (("", gain.mean()), ("_low", low), ("_high", high))}
        if not context.seen_in_training and not mark:
            beside = "the retriever alone" if system == "retriever" else "the untrained reranker"
            log.info(
                "Compared with %s: %s %+.3f (95%% interval %+.3f to %+.3f).", beside, HEADLINE, gain.mean(), low, high
            )
    if mark:
        log.warning(
            "These queries are synthetic, and say little about real ones. Label a few dozen, and evaluate those."
        )
    after = query_details.describe(trial, queries, reranked, own[HEADLINE])
    before = query_details.describe(trial, queries, found, measured["retriever"][HEADLINE])
    return Evaluation(metrics, query_details.as_files(after, before, mark))
