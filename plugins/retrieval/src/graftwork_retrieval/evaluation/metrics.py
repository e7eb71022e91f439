"""trec_eval's measures, through pytrec_eval, and confidence intervals for the difference between two systems."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

_TREC_NAMES = {"ndcg": "ndcg_cut", "map": "map_cut", "recall": "recall", "precision": "P"}


def in_trec_order(scores: Mapping[str, float]) -> list[tuple[str, float]]:
    """Sort hits as trec_eval does: by single-precision score and then by id, both descending."""
    return sorted(scores.items(), key=lambda hit: (float(np.float32(hit[1])), hit[0].encode()), reverse=True)


def per_query(
    judgments: Sequence[Mapping[str, int]], rankings: Sequence[Mapping[str, float]], names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Compute each metric in `names`, such as `ndcg@10`, for each query. A query without hits scores 0."""
    import pytrec_eval

    qrels = {str(number): dict(judged) for number, judged in enumerate(judgments)}
    ordered = [in_trec_order(ranking) for ranking in rankings]
    metrics = {}
    for name in names:
        measure, depth = name.split("@")
        trec_name = "recip_rank" if measure == "mrr" else f"{_TREC_NAMES[measure]}.{depth}"  # recip_rank has no depth
        run = {str(number): dict(hits[: int(depth)]) for number, hits in enumerate(ordered) if hits}
        results = pytrec_eval.RelevanceEvaluator(qrels, {trec_name}).evaluate(run)
        metrics[name] = np.array([results.get(query, {}).get(trec_name.replace(".", "_"), 0.0) for query in qrels])
    return metrics


def once_per_label(ranking: Mapping[str, float], labels: Mapping[str, str]) -> dict[str, float]:
    """Rename each label's best passage to the label, so that a label counts once. `labels` maps passages to labels."""
    renamed: dict[str, float] = {}
    for name, score in in_trec_order(ranking):
        label = labels.get(name, name)
        renamed[f"{name} again" if label in renamed else label] = score
    return renamed


def describe_gain(gains: np.ndarray) -> tuple[str, str]:
    """From the gain on each query, return a phrase such as "better than", and the mean gain with its interval."""
    low, high = paired_interval(gains)
    comparison = "not significantly different from"
    if low > 0:
        comparison = "better than"
    if high < 0:
        comparison = "worse than"
    return comparison, f"{gains.mean():+.3f} (95% interval {low:+.3f} to {high:+.3f})"


def paired_interval(differences: np.ndarray, resamples: int = 2000) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean difference per query."""
    generator = np.random.default_rng(0)
    means = [generator.choice(differences, len(differences)).mean() for _ in range(resamples)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
