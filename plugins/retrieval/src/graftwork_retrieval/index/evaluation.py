"""Measuring how well an index answers labelled questions, in each of its search modes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from graftwork import Source, UserError
from graftwork_retrieval.data import names
from graftwork_retrieval.data.labels import LABEL_COLUMNS, Labels, read_questions
from graftwork_retrieval.evaluation.metrics import describe_gain, once_per_label, paired_interval, per_query
from graftwork_retrieval.index.searching import Hit, Index
from graftwork_retrieval.index.stored import Generation

PRIMARY_METRIC = "mrr@10"
METRICS = (PRIMARY_METRIC, "ndcg@10", "recall@1", "recall@10")
_DEPTH = 10

Answers = dict[str, str]
"""Maps each passage that answers a question to the label that refers to it."""


@dataclass
class Results:
    questions: dict[str, Answers]
    passages: int
    hits: dict[str, list[list[Hit]]]
    """The hits in each mode. The last mode is the one that `search` uses."""

    def __post_init__(self) -> None:
        self.deployed = list(self.hits)[-1]
        self.by_question = {mode: self._measure(found) for mode, found in self.hits.items()}

    def _measure(self, found: Sequence[Sequence[Hit]]) -> dict[str, np.ndarray]:
        judged = [dict.fromkeys(answers.values(), 1) for answers in self.questions.values()]
        rankings = [
            once_per_label({hit.id: -rank for rank, hit in enumerate(hits)}, answers)
            for hits, answers in zip(found, self.questions.values(), strict=True)
        ]
        return per_query(judged, rankings, METRICS)

    def metrics(self) -> dict[str, float]:
        return {
            f"{mode}/{name}": float(values[name].mean())
            for mode, values in self.by_question.items()
            for name in METRICS
        }

    def verdict(self) -> Iterator[str]:
        scores = self.by_question[self.deployed][PRIMARY_METRIC]
        low, high = paired_interval(scores)
        yield (
            f"On {len(scores):,} questions over {self.passages:,} passages, {self.deployed} has an MRR@10 of "
            f"{scores.mean():.3f} (95% interval {low:.3f} to {high:.3f})."
        )
        for mode in list(self.hits)[:-1]:
            comparison, gain = describe_gain(scores - self.by_question[mode][PRIMARY_METRIC])
            yield f"It is {comparison} {mode}: {gain}."

    def details(self) -> list[dict[str, Any]]:
        """One row per question, worst first.

        A rank is that of the first correct hit, or `None` if the top 10 has none.
        """
        rows = []
        for number, (text, answers) in enumerate(self.questions.items()):
            ranks = {}
            for mode, metrics in self.by_question.items():
                reciprocal = metrics[PRIMARY_METRIC][number]
                ranks[mode] = round(1 / reciprocal) if reciprocal else None
            found = [hit.id for hit in self.hits[self.deployed][number]]
            labels = sorted(set(answers.values()))
            rows.append({"query": text, "rank": ranks[self.deployed], "ranks": ranks, "labels": labels, "found": found})
        return sorted(rows, key=lambda row: -(row["rank"] or _DEPTH + 1))


def read_labelled(generation: Generation, source: Source, columns: dict[str, str]) -> dict[str, Answers]:
    """Read the questions, and merge rows that repeat one. Bad rows are left in `source.problems`."""
    ids: list[str] = []

    def passages() -> Iterator[tuple[str, dict[str, Any]]]:
        for document in generation.documents(range(len(generation))):
            ids.append(document["id"])
            yield document["id"], document["fields"]

    folder = PurePosixPath((generation.manifest["data"] or {}).get("relative") or "").name
    labels = Labels(passages(), filter(None, [folder]))
    if source.path.is_dir() and not source.is_sharded():
        raise UserError(f"--data {source.path}: this is a folder. Give a table with the columns question and source.")
    known = [*names.QUERY, *LABEL_COLUMNS, *columns.values()]
    records = source.records(known=known, headerless=("question", "source"))
    questions: dict[str, Answers] = {}
    for question in read_questions(source, records, labels, columns, "columns"):
        answers = questions.setdefault(question.text, {})
        answers |= {ids[row]: label for label, rows in question.answers.items() for row in rows}
    return questions


def search_each_way(index: Index, generation: Generation, questions: dict[str, Answers], **reranking: Any) -> Results:
    modes = ["dense"] if generation.manifest["faiss_recall"] is None else ["exact", "dense"]
    if generation.manifest["hybrid_weight"] is not None:
        modes += ["bm25", "hybrid"]
    hits = {mode: index.search_many(list(questions), _DEPTH, mode) for mode in modes}
    if reranking["rerank"]:
        hits["rerank"] = index.search_many(list(questions), _DEPTH, **reranking)
    return Results(questions, len(generation), hits)
