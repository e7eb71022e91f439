"""Each query of an evaluation, as files of JSON lines: what it should have found, and what it did."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graftwork_retrieval.evaluation.metrics import in_trec_order

if TYPE_CHECKING:
    from graftwork_retrieval.evaluation.measuring import Query, Trial
    from graftwork_retrieval.evaluation.ranking import Ranking

_FOUND, _MOVED, _CHARACTERS = 5, 20, 300


def describe(
    trial: Trial, queries: Sequence[Query], found: Sequence[Ranking], ndcg: np.ndarray
) -> list[dict[str, Any]]:
    """`rank` is that of the first relevant passage, or `None` if the search did not reach one."""
    corpus, rows = trial.links.corpus, []
    relevant = {corpus.get("id", row): row for row in trial.links.relevant}

    def shown(row: int | None) -> str:
        text = "(not in the corpus)" if row is None else str(corpus.get("text", row))
        return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 1]}…"

    for query, ranking, score in zip(queries, found, ndcg.tolist(), strict=True):
        row_of = {corpus.get("id", row): row for row in ranking}
        order = [name for name, _ in in_trec_order(trial.named(ranking))]
        wanted = [name for name, grade in query.judged.items() if grade > 0]
        rows.append(
            {
                "id": query.id,
                "query": query.text,
                "rank": next(
                    (rank for rank, name in enumerate(order, start=1) if query.alike.get(name, name) in wanted), None
                ),
                "ndcg@10": round(score, 4),
                "relevant": [shown(relevant.get(name)) for name in wanted],
                "found": [shown(row_of[name]) for name in order[:_FOUND]],
                "relevant_ids": wanted,
                "found_ids": order[:_FOUND],
            }
        )
    return rows


def as_files(
    own: Sequence[Mapping[str, Any]],
    base: Sequence[Mapping[str, Any]] | None,
    mark: str,
    summary: Sequence[Mapping[str, Any]] = (),
) -> dict[str, bytes]:
    """All queries, the worst first; and beside a `base`, those that gained and lost most."""
    tables = {"summary": list(summary), "queries": list(own)}
    if base is not None:
        tables["queries"] = [
            {name: ours[name] for name in ("id", "query", "rank")}
            | {"base_rank": theirs["rank"], "gain": round(ours["ndcg@10"] - theirs["ndcg@10"], 4)}
            | dict(ours)
            for ours, theirs in zip(own, base, strict=True)
        ]
        by_gain = sorted(tables["queries"], key=lambda row: row["gain"])
        tables["lost"] = [row for row in by_gain[:_MOVED] if row["gain"] < 0]
        tables["gained"] = [row for row in by_gain[::-1][:_MOVED] if row["gain"] > 0]
    tables["queries"].sort(key=lambda row: (row["ndcg@10"], -(row["rank"] or np.inf)))
    return {
        f"{mark}{name}.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        for name, rows in tables.items()
        if rows
    }
