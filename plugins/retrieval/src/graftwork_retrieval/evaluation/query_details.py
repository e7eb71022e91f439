"""The JSON lines files that show, for each query, what it should have found and what it did find."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graftwork_retrieval.evaluation.metrics import in_trec_order

if TYPE_CHECKING:
    from graftwork_retrieval.evaluation.measuring import CorpusSearcher, Query
    from graftwork_retrieval.evaluation.ranking import Ranking

_HITS_SHOWN = 5
_MOST_CHANGED = 20
_CHARACTERS_SHOWN = 300


def describe(
    searcher: CorpusSearcher, queries: Sequence[Query], found: Sequence[Ranking], ndcg: np.ndarray
) -> list[dict[str, Any]]:
    """One row per query. `rank` is the rank of the first relevant passage, or `None` if the search found none."""
    corpus = searcher.links.corpus
    rows = []
    relevant = {corpus.get("id", row): row for row in searcher.links.relevant}

    def shown(row: int | None) -> str:
        text = "(not in the corpus)" if row is None else corpus.get("text", row)
        return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 1]}…"

    for query, ranking, score in zip(queries, found, ndcg.tolist(), strict=True):
        row_of = {corpus.get("id", row): row for row in ranking}
        order = [name for name, _ in in_trec_order(searcher.by_id(ranking))]
        relevant_ids = [name for name, grade in query.judged.items() if grade > 0]
        ranks = (rank for rank, name in enumerate(order, start=1) if query.alike.get(name, name) in relevant_ids)
        rows.append(
            {
                "id": query.id,
                "query": query.text,
                "rank": next(ranks, None),
                "ndcg@10": round(score, 4),
                "relevant": [shown(relevant.get(name)) for name in relevant_ids],
                "found": [shown(row_of[name]) for name in order[:_HITS_SHOWN]],
                "relevant_ids": relevant_ids,
                "found_ids": order[:_HITS_SHOWN],
            }
        )
    return rows


def as_files(
    run_rows: list[dict[str, Any]],
    base: list[dict[str, Any]] | None,
    prefix: str,
    summary: list[dict[str, Any]],
) -> dict[str, bytes]:
    """The files of all queries, worst first, and of those that gained and lost most against `base`."""
    tables = {"summary": summary, "queries": run_rows}
    if base is not None:
        tables["queries"] = [
            {name: ours[name] for name in ("id", "query", "rank")}
            | {"base_rank": theirs["rank"], "gain": round(ours["ndcg@10"] - theirs["ndcg@10"], 4)}
            | ours
            for ours, theirs in zip(run_rows, base, strict=True)
        ]
        by_gain = sorted(tables["queries"], key=lambda row: row["gain"])
        tables["lost"] = [row for row in by_gain[:_MOST_CHANGED] if row["gain"] < 0]
        tables["gained"] = [row for row in by_gain[::-1][:_MOST_CHANGED] if row["gain"] > 0]
    tables["queries"].sort(key=lambda row: (row["ndcg@10"], -(row["rank"] or np.inf)))
    return {
        f"{prefix}{name}.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        for name, rows in tables.items()
        if rows
    }
