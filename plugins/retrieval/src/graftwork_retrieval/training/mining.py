"""Hard negatives: what the model ranks high and nobody has judged relevant."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import Context, Dataset
from graftwork_retrieval.data.prepared import links_of
from graftwork_retrieval.evaluation import ranking
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.settings import RetrievalSettings


def candidates(dataset: Dataset, held_out_too: bool) -> np.ndarray:
    """The corpus rows that may be mined. Training against a test query's document would skew the test."""
    links = links_of(dataset)
    if held_out_too:
        return links.rows
    others = [
        links_of(table).positives
        for name, table in dataset.tables.items()
        if name in ("val", "test") and table is not dataset
    ]
    held_out = np.setdiff1d(links.same[np.concatenate([links.positives[:0], *others])], links.same[links.positives])
    return links.rows[~np.isin(links.same[links.rows], held_out)]


def mine(model: BiEncoder, dataset: Dataset, context: Context, settings: RetrievalSettings) -> Tensor:
    """[examples, settings.mine]: document keys, hardest first; 0 where there are too few."""
    links = links_of(dataset)
    queries, first, query_of = np.unique(dataset.column("same"), return_index=True, return_inverse=True)
    vectors = ranking.encode_queries(model, [dataset.get("tokens", index) for index in first], context)
    rows = candidates(dataset, settings.mine_held_out)
    scores, found = (each.numpy() for each in ranking.search(model, vectors, links, rows, settings.mine_depth, context))

    keys, mined = links.corpus.column("key"), np.zeros((len(queries), settings.mine), np.int64)
    for number, query in enumerate(queries):
        same = links.same[found[number]]
        is_positive = np.isin(same, links.same[links.known(query)])
        usable = np.zeros(len(same), bool)
        usable[np.unique(same, return_index=True)[1]] = True  # copies of a document count once
        usable &= ~is_positive
        if settings.mine_margin is not None:
            if is_positive.any():
                best = scores[number][is_positive].max()
            else:  # below the depth that was searched
                best = (
                    (model.encode(links.tokens(links.known(query)), "document") * vectors[number]).sum(1).max().item()
                )
            usable &= scores[number] <= best - settings.mine_margin
        name, text = dataset.get("query_id", first[number]), dataset.get("text", first[number])
        hardest = found[number][usable][: settings.mine + 1]
        chosen = keys[[row for row in hardest if not ranking.is_itself(links.corpus, row, name, text)][: settings.mine]]
        mined[number, : len(chosen)] = chosen
    mined[(torch.rand(len(queries)) >= settings.mine_probability).numpy()] = 0
    return torch.from_numpy(mined[query_of])


def as_rows(dataset: Dataset, mined: Tensor) -> Iterator[dict[str, Any]]:
    """A row per query in Tevatron's inline format: the mined negatives, then those that the data listed."""
    links = links_of(dataset)
    examples: dict[tuple[str, str], list[int]] = {}
    for index in range(len(dataset)):
        examples.setdefault((dataset.get("query_id", index), dataset.get("text", index)), []).append(index)

    def passages(rows: np.ndarray) -> list[dict[str, str]]:
        return [
            {"docid": links.corpus.get("id", row), "text": links.corpus.get("text", row)} for row in dict.fromkeys(rows)
        ]

    for (name, text), indices in examples.items():
        keys = np.concatenate([mined[indices[0]].numpy(), *(dataset.get("negatives", index) for index in indices)])
        negatives = links.find(keys[keys != 0])
        known = links.same[links.known(dataset.get("same", indices[0]))]
        yield {
            "query_id": name,
            "query": text,
            "positive_passages": passages(links.positives[indices]),
            "negative_passages": passages(negatives[~np.isin(links.same[negatives], known)]),
        }
