"""The first stage: a retriever's best passages for each query, and the negatives that are drawn from them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork import Dataset
from graftwork_retrieval.data.prepared import links_of
from graftwork_retrieval.evaluation.measuring import CorpusSearcher, Query
from graftwork_retrieval.evaluation.ranking import Ranking
from graftwork_retrieval.index.retriever import Retriever
from graftwork_retrieval.rerank.settings import BM25


def retrieve(name: str, searcher: CorpusSearcher, queries: Sequence[Query], depth: int) -> list[Ranking]:
    """Rank the corpus for each query with the retriever `name`: BM25, a run or a pretrained bi-encoder."""
    if name == BM25:
        return searcher.lexical(queries, depth)
    retriever = Retriever.open(name, device=searcher.context.device.type, place="retriever")
    embeddings = retriever.embed([query.text for query in queries], "query")
    return searcher.search(
        embeddings, lambda rows: retriever.embed(searcher.links.texts(rows), "document"), queries, depth
    )


def draw_negatives(dataset: Dataset, queries: Sequence[Query], found: Sequence[Ranking], count: int) -> Tensor:
    """Sample negatives with probability 1 / rank, as document keys [examples, count], padded with 0.

    Always taking the hardest would teach the reranker to reverse the retriever's order.
    """
    links = links_of(dataset)
    mined = np.zeros((len(dataset), count), np.int64)
    keys = links.corpus.column("key")
    by_query = {(query.id, query.text): np.array([*each], np.int64) for query, each in zip(queries, found, strict=True)}
    for item in dataset:
        rows = by_query[item["query_id"], item["text"]]
        rows = rows[links.usable_as_negative(rows, item["same"])]
        if len(rows):
            chosen = torch.multinomial(1 / torch.arange(1.0, len(rows) + 1), min(count, len(rows))).numpy()
            mined[item.index, : len(chosen)] = keys[rows[chosen]]
    return torch.from_numpy(mined)
