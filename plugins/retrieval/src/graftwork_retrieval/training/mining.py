"""Mining hard negatives: passages that the model ranks highly, but that are not labelled as relevant."""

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

NO_NEGATIVES = (
    "--data: every passage is a positive of every query, so there is no negative and nothing would be learned. "
    "Add other queries with their own passages, or list negatives."
)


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
    held_out = np.setdiff1d(
        links.token_hashes[np.concatenate([links.positives[:0], *others])], links.token_hashes[links.positives]
    )
    return links.rows[~np.isin(links.token_hashes[links.rows], held_out)]


def mine(model: BiEncoder, dataset: Dataset, context: Context, settings: RetrievalSettings) -> Tensor:
    """Return each example's hard negatives as document keys [examples, settings.mine], hardest first, padded with 0."""
    links = links_of(dataset)
    queries, first_example, query_of = np.unique(dataset.column("same"), return_index=True, return_inverse=True)
    embeddings = ranking.encode_queries(model, [dataset.get("tokens", index) for index in first_example], context)

    def encode(rows: np.ndarray) -> Tensor:
        return model.encode(links.tokens(rows), "document", model.width)

    pool = candidates(dataset, settings.mine_held_out)
    all_scores, all_rows = ranking.search_rows(encode, embeddings, pool, settings.mine_depth, context)

    keys = links.corpus.column("key")
    mined = np.zeros((len(queries), settings.mine), np.int64)
    for number, (query, scores, rows) in enumerate(zip(queries, all_scores.numpy(), all_rows.numpy(), strict=True)):
        usable = links.usable_as_negative(rows, query)
        if settings.mine_margin is not None:
            positive_scores = scores[links.is_positive(rows, query)]
            if not len(positive_scores):  # every positive ranks below the depth that was searched
                positive_scores = (encode(links.positives_of(query)) * embeddings[number]).sum(1).cpu().numpy()
            usable &= scores <= positive_scores.max() - settings.mine_margin
        query_id = dataset.get("query_id", first_example[number])
        text = dataset.get("text", first_example[number])
        hardest = rows[usable][: settings.mine + 1]
        hardest = [row for row in hardest if not ranking.is_itself(links.corpus, row, query_id, text)]
        chosen = keys[hardest[: settings.mine]]
        mined[number, : len(chosen)] = chosen
    mined[(torch.rand(len(queries)) >= settings.mine_probability).numpy()] = 0
    return torch.from_numpy(mined[query_of])


def as_rows(dataset: Dataset, mined: Tensor) -> Iterator[dict[str, Any]]:
    """Yield a row per query in Tevatron's inline format, with the mined negatives before the listed ones."""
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
        is_positive = links.is_positive(negatives, dataset.get("same", indices[0]))
        yield {
            "query_id": name,
            "query": text,
            "positive_passages": passages(links.positives[indices]),
            "negative_passages": passages(negatives[~is_positive]),
        }
