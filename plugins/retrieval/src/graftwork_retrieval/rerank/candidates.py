"""The first stage: a retriever's best passages for each query, and the negatives that are drawn from them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork import Context, Dataset
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.prepared import links_of
from graftwork_retrieval.evaluation import ranking
from graftwork_retrieval.evaluation.measuring import Query
from graftwork_retrieval.evaluation.ranking import Ranking
from graftwork_retrieval.index.retriever import Retriever
from graftwork_retrieval.rerank.settings import BM25


def retrieve(
    name: str, dataset: Dataset, queries: Sequence[Query], rows: np.ndarray, depth: int, context: Context
) -> list[Ranking]:
    """Among the corpus `rows`. A document that is the query itself is left out, as in every evaluation."""
    corpus, texts = links_of(dataset).corpus, [query.text for query in queries]
    if name == BM25:
        found = Bm25.of(corpus.get("text", row) for row in rows).search(texts, depth + 1)
        found = [{int(rows[place]): score for place, score in each.items()} for each in found]
    else:
        retriever = Retriever.open(name, device=context.device.type, place="retriever")

        def encode(part: np.ndarray) -> Tensor:
            return retriever.embed([corpus.get("text", row) for row in part], "document")

        asked = retriever.embed(texts, "query")
        found = ranking.as_rankings(*ranking.search_rows(encode, asked, rows, depth + 1, context))

    def is_kept(query: Query, row: int) -> bool:
        return query.judged.get(query.id, 0) > 0 or not ranking.is_itself(corpus, row, query.id, query.text)

    return [
        dict([hit for hit in each.items() if is_kept(query, hit[0])][:depth])
        for query, each in zip(queries, found, strict=True)
    ]


def draw_negatives(dataset: Dataset, queries: Sequence[Query], found: Sequence[Ranking], count: int) -> Tensor:
    """[examples, count]: document keys, 0 where there are too few. The chance falls with the rank, as 1 / rank.

    Always the very hardest would teach the reranker to reverse the retriever's order.
    """
    links, mined = links_of(dataset), np.zeros((len(dataset), count), np.int64)
    keys = links.corpus.column("key")
    by_query = {(query.id, query.text): np.array([*each], np.int64) for query, each in zip(queries, found, strict=True)}
    for item in dataset:
        rows = by_query[item["query_id"], item["text"]]
        rows = rows[np.sort(np.unique(links.same[rows], return_index=True)[1])]  # copies of a document count once
        rows = rows[~np.isin(links.same[rows], links.same[links.known(item["same"])])]
        if len(rows):
            chosen = torch.multinomial(1 / torch.arange(1.0, len(rows) + 1), min(count, len(rows))).numpy()
            mined[item.index, : len(chosen)] = keys[rows[chosen]]
    return torch.from_numpy(mined)
