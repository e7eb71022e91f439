"""Evaluating a model by searching the corpus with a split's queries, and comparing it with the base model and BM25."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from graftwork import Context, Dataset, Evaluation, UserError, write_output
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.prepared import links_of
from graftwork_retrieval.data.reading import UNMATCHED
from graftwork_retrieval.evaluation import query_details, ranking
from graftwork_retrieval.evaluation.metrics import (
    describe_gain,
    in_trec_order,
    once_per_label,
    paired_interval,
    per_query,
)
from graftwork_retrieval.evaluation.ranking import FUSION_DEPTH, Ranking, is_itself
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.settings import MEASURES, EncoderSettings

log = logging.getLogger("graftwork")

PRIMARY_METRIC = "ndcg@10"
SYNTHETIC_PREFIX = "made_up_"
"""The prefix of the metrics and files that come from synthetic queries."""
MAIN_METRICS = (PRIMARY_METRIC, "mrr@10", "recall@1", "recall@10", "recall@100")
_DOCUMENTS_FOR_SYNTHETIC_QUERIES = 500
_EXTRA_FOR_TIES = 10
"""Extra hits beyond the deepest cutoff, so that ties at the cutoff are broken as trec_eval breaks them."""


@dataclass
class Query:
    id: str
    text: str
    tokens: np.ndarray
    judged: dict[str, int] = field(default_factory=dict)
    alike: dict[str, str] = field(default_factory=dict)
    """Maps each passage that is as correct as a judged one to the id of that judged passage."""


def queries_of(dataset: Dataset) -> list[Query]:
    links = links_of(dataset)
    queries = dict[tuple[str, str], Query]()
    judged = [(item, links.corpus.get("id", links.positives[item.index])) for item in dataset]
    judged += [(item, links.corpus.get("id", int(links.find(item["quoted"])))) for item, _ in judged if item["made_up"]]
    judged += [(item, item["document"]) for item in dataset.tables.get(f"{UNMATCHED}:{dataset.split}") or ()]
    if dataset.split == "val":  # the validation queries may have been held out from train
        held_out = {(item["query_id"], item["text"]) for item, _ in judged}
        others = dataset.tables.get(f"{UNMATCHED}:train") or ()
        judged += [(item, item["document"]) for item in others if (item["query_id"], item["text"]) in held_out]
    for item, document in judged:
        query = queries.setdefault(
            (item["query_id"], item["text"]), Query(item["query_id"], item["text"], item["tokens"])
        )
        query.judged[document] = int(item["grade"])
        if len(item.get("alike", ())):
            query.alike |= {links.corpus.get("id", row): document for row in links.find(item["alike"])}
    return list(queries.values())


class CorpusSearcher:
    """Searches a dataset's corpus, and computes metrics for the rankings."""

    def __init__(self, dataset: Dataset, context: Context, others: int | None = None, width: int | None = None) -> None:
        """`others` limits how many documents are searched besides the relevant ones. `width` truncates embeddings."""
        self.links = links_of(dataset)
        self.context = context
        self.width = width
        self.metric_prefix = metric_prefix_of(dataset)
        self.rows = self.links.rows
        """The corpus rows that are searched."""
        if others is not None and len(self.rows) > others:
            # Keys are hashes, so the lowest ones are a fixed sample that does not depend on the file's order.
            rest = np.setdiff1d(self.rows, self.links.relevant)
            self.rows = np.union1d(
                self.links.relevant, rest[np.argsort(self.links.corpus.column("key")[rest])[:others]]
            )

    def dense(self, model: Any, queries: Sequence[Query], depth: int) -> list[Ranking]:
        embeddings = ranking.encode_queries(model, [query.tokens for query in queries], self.context, self.width)
        return self.search(
            embeddings, lambda rows: model.encode(self.links.tokens(rows), "document", self.width), queries, depth
        )

    def search(
        self, embeddings: Tensor, encode_rows: Callable[[np.ndarray], Tensor], queries: Sequence[Query], depth: int
    ) -> list[Ranking]:
        found = ranking.as_rankings(*ranking.search_rows(encode_rows, embeddings, self.rows, depth + 1, self.context))
        return self._without_itself(queries, found, depth)

    @functools.cached_property
    def _bm25(self) -> Bm25:
        return Bm25.of(self.links.corpus.get("text", row) for row in self.rows)

    def lexical(self, queries: Sequence[Query], depth: int) -> list[Ranking]:
        found = self._bm25.search([query.text for query in queries], depth + 1)
        found = [{int(self.rows[place]): score for place, score in each.items()} for each in found]
        return self._without_itself(queries, found, depth)

    def _without_itself(self, queries: Sequence[Query], found: Sequence[Ranking], depth: int) -> list[Ranking]:
        """Drop a document that is the query itself, unless it is judged relevant, and keep the top `depth`."""
        rankings = []
        for query, scores in zip(queries, found, strict=True):
            if query.judged.get(query.id, 0) <= 0:
                scores = {
                    row: scores[row] for row in scores if not is_itself(self.links.corpus, row, query.id, query.text)
                }
            rankings.append(ranking.top(scores, depth))
        return rankings

    def by_id(self, found: Ranking) -> dict[str, float]:
        """Key a ranking by document id.

        Copies of a text get the same score, even if their batches rounded differently.
        """
        corpus = self.links.corpus
        first = dict[str, float]()
        return {corpus.get("id", row): first.setdefault(corpus.get("text", row), score) for row, score in found.items()}

    def measure(
        self, queries: Sequence[Query], found: Sequence[Ranking], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        by_id = [once_per_label(self.by_id(each), query.alike) for query, each in zip(queries, found, strict=True)]
        return per_query([query.judged for query in queries], by_id, names)

    def best_weight(self, queries: Sequence[Query], dense: Sequence[Ranking]) -> float:
        """The model's weight in hybrid search that is best for these queries. Ties go to the weight nearest 0.5."""
        lexical = self.lexical(queries, FUSION_DEPTH)

        def quality(weight: float) -> float:
            return self.measure(queries, _hybrid(dense, lexical, weight), [PRIMARY_METRIC])[PRIMARY_METRIC].mean()

        return max(sorted((tenths / 10 for tenths in range(11)), key=lambda weight: abs(weight - 0.5)), key=quality)


def _hybrid(dense: Sequence[Ranking], lexical: Sequence[Ranking], weight: float) -> list[Ranking]:
    return [
        ranking.fuse(ranking.top(by_model, FUSION_DEPTH), ranking.top(by_bm25, FUSION_DEPTH), weight)
        for by_model, by_bm25 in zip(dense, lexical, strict=True)
    ]


def metric_prefix_of(dataset: Dataset) -> str:
    return SYNTHETIC_PREFIX if links_of(dataset).is_synthetic.any() else ""


def correlations(model: BiEncoder, dataset: Dataset, context: Context) -> dict[str, float]:
    """For scored pairs, correlate the model's similarities with the scores in the data."""
    from scipy import stats

    links = links_of(dataset)
    width = context.options.dimensions
    share = np.flatnonzero(links.is_scored)[context.share(int(links.is_scored.sum()))]
    targets = dataset.column("similarity")[links.is_scored]
    models: dict[str, Any] = {"": model}
    if context.untrained and context.options.baselines:
        models["base/"] = context.untrained()
    metrics = {}
    for column, each in models.items():
        queries = each.encode([dataset.get("tokens", index) for index in share], "query", width)
        products = queries * each.encode(links.tokens(links.positives[share]), "document", width)
        similarities = np.concatenate(context.gather(products.sum(1).cpu().numpy()))
        varies = np.ptp(similarities) and np.ptp(targets)  # otherwise, the correlation is undefined
        for name, correlate in {"spearman": stats.spearmanr, "pearson": stats.pearsonr}.items():
            metrics[column + name] = correlate(similarities, targets).statistic if varies else 0.0
    return metrics


def validation_metrics(
    search: Callable[[CorpusSearcher, Sequence[Query], int], list[Ranking]],
    dataset: Dataset,
    context: Context,
    settings: EncoderSettings,
) -> dict[str, float]:
    """The quick validation between steps. `search` ranks a sample of the corpus for each query, to a given depth."""
    names = [name for name in dict.fromkeys((*MAIN_METRICS, settings.monitor)) if "@" in name]
    others = settings.validation_documents
    if metric_prefix_of(dataset):
        others = min(others, _DOCUMENTS_FOR_SYNTHETIC_QUERIES)
    searcher = CorpusSearcher(dataset, context, others)
    queries = queries_of(dataset)
    found = search(searcher, queries, _depth(names))
    return means(searcher.measure(queries, found, names), searcher.metric_prefix)


def means(measured: dict[str, np.ndarray], prefix: str) -> dict[str, float]:
    return {prefix + name: values.mean() for name, values in measured.items()}


Baselines = Callable[[CorpusSearcher, Sequence[Query], int], dict[str, list[Ranking]]]


def untrained_base(searcher: CorpusSearcher, queries: Sequence[Query], depth: int) -> dict[str, list[Ranking]]:
    assert searcher.context.untrained
    return {"base": searcher.dense(searcher.context.untrained(), queries, depth)}


def final_evaluation(
    model: Any, dataset: Dataset, context: Context, baselines: Baselines = untrained_base
) -> Evaluation:
    """What the command `evaluate` does: search the whole corpus, and compare with the `baselines` and with BM25."""
    options = context.options
    at_each_cutoff = [f"{measure}@{cutoff}" for measure in MEASURES for cutoff in options.depths]
    names = list(dict.fromkeys([PRIMARY_METRIC, *at_each_cutoff]))
    depth = _depth(names)
    searcher = CorpusSearcher(dataset, context, width=options.dimensions)
    queries = queries_of(dataset)
    validation = dataset.tables.get("val") if options.baselines and dataset.split == "test" else None
    tuning_queries = queries_of(validation) if validation else []

    log.info("Searching %s passages with %s queries.", f"{len(searcher.rows):,}", f"{len(queries):,}")
    # The file is opened before the search, so that a path that is already taken is refused at once.
    with write_output(options.trec_run, "trec_run") if options.trec_run else nullcontext() as trec_run:
        # Both sets of queries are searched together, so that the corpus is encoded only once.
        rankings = searcher.dense(model, queries + tuning_queries, max(depth, FUSION_DEPTH))
        found = rankings[: len(queries)]
        if trec_run:
            _write_trec_run(trec_run, queries, [searcher.by_id(each) for each in found], depth - _EXTRA_FOR_TIES)

    others = {}
    if options.baselines and context.untrained:
        others = baselines(searcher, queries, depth) | {"bm25": searcher.lexical(queries, max(depth, FUSION_DEPTH))}
    weight = None
    if others and tuning_queries:
        weight = searcher.best_weight(tuning_queries, rankings[len(queries) :])
        others["hybrid"] = _hybrid(found, others["bm25"], weight)
    return compare(searcher, queries, found, others, names, weight)


def compare(
    searcher: CorpusSearcher,
    queries: Sequence[Query],
    found: Sequence[Ranking],
    others: dict[str, list[Ranking]],
    names: Sequence[str],
    hybrid_weight: float | None = None,
) -> Evaluation:
    """Measure the run's rankings and those of `others`, and say whether the run's gain over each is significant.

    The files of details show each query beside its result in the first of `others`.
    """
    context = searcher.context
    metric_prefix = searcher.metric_prefix
    ours = searcher.measure(queries, found, names)
    metrics = means(ours, metric_prefix)
    summary = [_summary_row("run", ours)]
    if metric_prefix:
        log.warning(
            "These queries are synthetic, and say little about real ones. Label a few dozen, and evaluate those."
        )
    elif others and context.seen_in_training:
        log.info("There is no verdict against the baselines. For one, evaluate on queries that training never saw.")
    base_rows = None
    for system, rankings in others.items():
        prefix = f"{system}/{metric_prefix}"
        theirs = searcher.measure(queries, rankings, names)
        metrics |= means(theirs, prefix)
        summary.append(_summary_row(system, theirs))
        base_rows = base_rows or query_details.describe(searcher, queries, rankings, theirs[PRIMARY_METRIC])
        if system == "hybrid" and hybrid_weight is not None:
            metrics[prefix + "model_weight"] = hybrid_weight
            continue
        gains = ours[PRIMARY_METRIC] - theirs[PRIMARY_METRIC]
        metrics[prefix + "gain"] = gains.mean()
        metrics[prefix + "gain_low"], metrics[prefix + "gain_high"] = paired_interval(gains)
        if not context.seen_in_training and not metric_prefix and system != "teacher_index":
            comparison, gain = describe_gain(gains)
            subject = "On the queries that chose its checkpoint, the run" if context.chose_checkpoint else "The run"
            summary[-1]["verdict"] = verdict = f"{subject} is {comparison} {system}: {PRIMARY_METRIC} {gain}."
            log.info("%s", verdict)
    rows = query_details.describe(searcher, queries, found, ours[PRIMARY_METRIC])
    return Evaluation(metrics, query_details.as_files(rows, base_rows, metric_prefix, summary))


def _summary_row(system: str, measured: dict[str, np.ndarray]) -> dict[str, Any]:
    return {"system": system} | {name: round(measured[name].mean(), 4) for name in MAIN_METRICS if name in measured}


def _depth(names: Sequence[str]) -> int:
    return max(int(name.split("@")[1]) for name in names) + _EXTRA_FOR_TIES


def _write_trec_run(path: Path, queries: Sequence[Query], found: Sequence[dict[str, float]], depth: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for query, scores in zip(queries, found, strict=True):
            for rank, (document, score) in enumerate(in_trec_order(scores)[:depth], start=1):
                if spaced := [name for name in (query.id, document) if len(name.split()) != 1]:
                    raise UserError(
                        f'trec_run: the id "{spaced[0]}" holds white space, which the format forbids. Rename it.'
                    )
                file.write(f"{query.id} Q0 {document} {rank} {score:.9g} graftwork\n")
