"""Searching the whole corpus with a split's queries, compared with the base model and BM25."""

from __future__ import annotations

import functools
import itertools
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
from graftwork_retrieval.evaluation.metrics import compared, in_trec_order, once_per_label, paired_interval, per_query
from graftwork_retrieval.evaluation.ranking import FUSION_DEPTH, Ranking, is_itself
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.settings import MEASURES, EncoderSettings

log = logging.getLogger("graftwork")

HEADLINE = "ndcg@10"
MADE_UP = "made_up_"
"""Begins the name of each metric and file that comes from synthetic queries."""
MAIN_METRICS = (HEADLINE, "mrr@10", "recall@1", "recall@10", "recall@100")
_DOCUMENTS_FOR_SYNTHETIC_QUERIES = 500
_FOR_TIES = 10
"""Searched beyond the deepest measure, so that equal scores at its edge are ordered as trec_eval orders them."""


@dataclass
class Query:
    id: str
    text: str
    tokens: np.ndarray
    judged: dict[str, int] = field(default_factory=dict)
    alike: dict[str, str] = field(default_factory=dict)
    """For each passage that would do as well as a judged one, that one's id."""


def queries_of(dataset: Dataset) -> list[Query]:
    links, queries = links_of(dataset), dict[tuple[str, str], Query]()
    judged = [(item, links.corpus.get("id", links.positives[item.index])) for item in dataset]
    judged += [(item, links.corpus.get("id", int(links.find(item["quoted"])))) for item, _ in judged if item["made_up"]]
    judged += [(item, item["document"]) for item in dataset.tables.get(f"{UNMATCHED}:{dataset.split}") or ()]
    if dataset.split == "val":  # it may have been held out
        asked = {(item["query_id"], item["text"]) for item, _ in judged}
        others = dataset.tables.get(f"{UNMATCHED}:train") or ()
        judged += [(item, item["document"]) for item in others if (item["query_id"], item["text"]) in asked]
    for item, document in judged:
        query = queries.setdefault(
            (item["query_id"], item["text"]), Query(item["query_id"], item["text"], item["tokens"])
        )
        query.judged[document] = int(item["grade"])
        if len(item.get("alike", ())):
            query.alike |= {links.corpus.get("id", row): document for row in links.find(item["alike"])}
    return list(queries.values())


class Trial:
    """A corpus to search, and the metrics of rankings over it."""

    def __init__(self, dataset: Dataset, context: Context, others: int | None = None, width: int | None = None) -> None:
        """With `others`, only so many documents are searched besides the relevant ones."""
        self.links, self.context, self.width = links_of(dataset), context, width
        self.rows = self.links.rows
        if others is not None and len(self.rows) > others:
            # The lowest keys: a fixed sample that is unrelated to the file's order.
            rest = np.setdiff1d(self.rows, self.links.relevant)
            self.rows = np.union1d(
                self.links.relevant, rest[np.argsort(self.links.corpus.column("key")[rest])[:others]]
            )

    def dense(self, model: Any, queries: Sequence[Query], depth: int) -> list[Ranking]:
        vectors = ranking.encode_queries(model, [query.tokens for query in queries], self.context, self.width)
        return self.search(
            vectors, lambda rows: model.encode(self.links.tokens(rows), "document", self.width), queries, depth
        )

    def search(
        self, vectors: Tensor, encode_rows: Callable[[np.ndarray], Tensor], queries: Sequence[Query], depth: int
    ) -> list[Ranking]:
        found = ranking.as_rankings(*ranking.search_rows(encode_rows, vectors, self.rows, depth + 1, self.context))
        return [self._without_itself(query, each, depth) for query, each in zip(queries, found, strict=True)]

    @functools.cached_property
    def _bm25(self) -> Bm25:
        return Bm25.of(self.links.corpus.get("text", row) for row in self.rows)

    def lexical(self, queries: Sequence[Query], depth: int) -> list[Ranking]:
        found = self._bm25.search([query.text for query in queries], depth + 1)
        found = [{int(self.rows[place]): score for place, score in each.items()} for each in found]
        return [self._without_itself(query, each, depth) for query, each in zip(queries, found, strict=True)]

    def _without_itself(self, query: Query, found: Ranking, depth: int) -> Ranking:
        if query.judged.get(query.id, 0) <= 0:
            found = {row: found[row] for row in found if not is_itself(self.links.corpus, row, query.id, query.text)}
        return dict(itertools.islice(found.items(), depth))

    def named(self, found: Ranking) -> dict[str, float]:
        """By id. Copies of a document tie, although their blocks may have rounded differently."""
        corpus, first = self.links.corpus, dict[str, float]()
        return {corpus.get("id", row): first.setdefault(corpus.get("text", row), score) for row, score in found.items()}

    def measure(
        self, queries: Sequence[Query], found: Sequence[Ranking], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        named = [once_per_label(self.named(each), query.alike) for query, each in zip(queries, found, strict=True)]
        return per_query([query.judged for query in queries], named, names)

    def best_weight(self, queries: Sequence[Query], dense: Sequence[Ranking]) -> float:
        """The model's share in the hybrid that serves these queries best; of equals, the one nearest a half."""
        pairs = list(zip(dense, self.lexical(queries, FUSION_DEPTH), strict=True))

        def quality(weight: float) -> float:
            return float(self.measure(queries, [_hybrid(*pair, weight) for pair in pairs], [HEADLINE])[HEADLINE].mean())

        return max(sorted((tenths / 10 for tenths in range(11)), key=lambda weight: abs(weight - 0.5)), key=quality)


def _hybrid(dense: Ranking, lexical: Ranking, weight: float) -> Ranking:
    dense, lexical = (dict(list(each.items())[:FUSION_DEPTH]) for each in (dense, lexical))
    return ranking.fuse(dense, lexical, weight)


def mark_of(dataset: Dataset) -> str:
    return MADE_UP if links_of(dataset).is_made_up.any() else ""


def correlations(model: BiEncoder, dataset: Dataset, context: Context) -> dict[str, float]:
    """Of scored pairs: between the model's similarities and the data's."""
    from scipy import stats

    links, width = links_of(dataset), context.options.dimensions
    own = np.flatnonzero(links.is_scored)[context.share(int(links.is_scored.sum()))]
    wanted = dataset.column("similarity")[links.is_scored]
    models: dict[str, Any] = {"": model}
    if context.untrained and context.options.baselines:
        models["base/"] = context.untrained()
    metrics = {}
    for column, each in models.items():
        queries = each.encode([dataset.get("tokens", index) for index in own], "query", width)
        products = queries * each.encode(links.tokens(links.positives[own]), "document", width)
        found = np.concatenate(context.gather(products.sum(1).cpu().numpy()))
        varies = np.ptp(found) and np.ptp(wanted)  # else no order can be told
        metrics[f"{column}spearman"] = stats.spearmanr(found, wanted).statistic if varies else 0.0
        metrics[f"{column}pearson"] = stats.pearsonr(found, wanted).statistic if varies else 0.0
    return metrics


def during_training(
    search: Callable[[Trial, Sequence[Query], int], list[Ranking]],
    dataset: Dataset,
    context: Context,
    settings: EncoderSettings,
) -> dict[str, float]:
    names, mark = [name for name in dict.fromkeys((*MAIN_METRICS, settings.monitor)) if "@" in name], mark_of(dataset)
    others = (
        min(settings.validation_documents, _DOCUMENTS_FOR_SYNTHETIC_QUERIES) if mark else settings.validation_documents
    )
    trial, queries = Trial(dataset, context, others), queries_of(dataset)
    found = search(trial, queries, _depth(names))
    return {mark + name: values.mean() for name, values in trial.measure(queries, found, names).items()}


Baselines = Callable[[Trial, Sequence[Query], int], dict[str, list[Ranking]]]


def untrained_base(trial: Trial, queries: Sequence[Query], depth: int) -> dict[str, list[Ranking]]:
    assert trial.context.untrained
    base: Any = trial.context.untrained()
    return {"base": trial.dense(base, queries, depth)}


def in_full(model: Any, dataset: Dataset, context: Context, baselines: Baselines = untrained_base) -> Evaluation:
    """The details show each query beside the first of the `baselines`."""
    options, mark = context.options, mark_of(dataset)
    names = list(dict.fromkeys([HEADLINE, *(f"{measure}@{depth}" for measure in MEASURES for depth in options.depths)]))
    trial, queries, depth = Trial(dataset, context, width=options.dimensions), queries_of(dataset), _depth(names)
    validation = dataset.tables.get("val") if options.baselines and dataset.split == "test" else None
    tuning = queries_of(validation) if validation else []

    log.info("Searching %s passages with %s queries.", f"{len(trial.rows):,}", f"{len(queries):,}")
    # Opened before the search, so that a path that is taken is refused at once.
    with write_output(options.trec_run, "trec_run") if options.trec_run else nullcontext() as trec_run:
        found = trial.dense(model, queries + tuning, max(depth, FUSION_DEPTH))  # one pass over the corpus for both
        found, for_tuning = found[: len(queries)], found[len(queries) :]
        if trec_run:
            _write_trec_run(trec_run, queries, [trial.named(each) for each in found], depth - _FOR_TIES)
    own = trial.measure(queries, found, names)
    metrics = {name: values.mean() for name, values in own.items()}
    if mark:
        log.warning(
            "These queries are synthetic, and say little about real ones. Label a few dozen, and evaluate those."
        )
    rows = query_details.describe(trial, queries, found, own[HEADLINE])
    if not options.baselines or context.untrained is None:
        return Evaluation(_marked(metrics, mark), query_details.as_files(rows, None, mark))

    others = baselines(trial, queries, depth) | {"bm25": trial.lexical(queries, max(depth, FUSION_DEPTH))}
    summary = [_summary_row("run", own)]
    if tuning:
        weight = trial.best_weight(tuning, for_tuning)
        others["hybrid"] = [_hybrid(*pair, weight) for pair in zip(found, others["bm25"], strict=True)]
    for system, rankings in others.items():
        theirs = trial.measure(queries, rankings, names)
        metrics |= {f"{system}/{name}": values.mean() for name, values in theirs.items()}
        summary.append(_summary_row(system, theirs))
        if system == "hybrid":
            metrics["hybrid/model_weight"] = weight
            continue
        if system == next(iter(others)):
            base_rows = query_details.describe(trial, queries, rankings, theirs[HEADLINE])
        gain = own[HEADLINE] - theirs[HEADLINE]
        low, high = paired_interval(gain)
        metrics |= {f"{system}/gain": gain.mean(), f"{system}/gain_low": low, f"{system}/gain_high": high}
        if not context.seen_in_training and not mark and system != "teacher_index":
            summary[-1]["verdict"] = verdict = _verdict(system, gain, context.chose_checkpoint)
            log.info("%s", verdict)
    if context.seen_in_training and not mark:
        log.info("There is no verdict against the baselines. For one, evaluate on queries that training never saw.")
    return Evaluation(_marked(metrics, mark), query_details.as_files(rows, base_rows, mark, summary))


def _marked(metrics: dict[str, float], mark: str) -> dict[str, float]:
    """`base/ndcg@10` becomes `base/made_up_ndcg@10`."""
    parts = (name.rpartition("/") for name in metrics)
    return {column + slash + mark + name: metrics[column + slash + name] for column, slash, name in parts}


def _summary_row(system: str, measured: dict[str, np.ndarray]) -> dict[str, Any]:
    return {"system": system} | {name: round(measured[name].mean(), 4) for name in MAIN_METRICS if name in measured}


def _verdict(system: str, gains: np.ndarray, chose_checkpoint: bool) -> str:
    comparison, gain = compared(gains)
    opening = "On the queries that chose its checkpoint, the run" if chose_checkpoint else "The run"
    return f"{opening} is {comparison} {system}: {HEADLINE} {gain}."


def _depth(names: Sequence[str]) -> int:
    return max(int(name.split("@")[1]) for name in names) + _FOR_TIES


def _write_trec_run(path: Path, queries: Sequence[Query], found: Sequence[dict[str, float]], depth: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for query, scores in zip(queries, found, strict=True):
            for rank, (document, score) in enumerate(in_trec_order(scores)[:depth], start=1):
                if spaced := [name for name in (query.id, document) if len(name.split()) != 1]:
                    raise UserError(
                        f'trec_run: the id "{spaced[0]}" holds white space, which the format forbids. Rename it.'
                    )
                file.write(f"{query.id} Q0 {document} {rank} {score:.9g} graftwork\n")
