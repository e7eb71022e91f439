"""A static model's batches and losses.

It learns from the teacher's embeddings of passages and of spans of them, and from labelled pairs. B examples, G
passages in a group, D width.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Dataset, Example, Item
from graftwork_retrieval.data.collections import key
from graftwork_retrieval.data.prepared import Texts, links_of
from graftwork_retrieval.layouts.unlabelled import span_of
from graftwork_retrieval.static.model import StaticEncoder

SPANS = "spans"
"""The name of the side table in which each passage is followed by its spans."""
GROUP = 32
_MOST_SPANS_OF_A_PASSAGE = 64
_TEMPERATURE = 0.05


def passages_and_spans(texts: Mapping[int, str], passages: int, spans: int, place: str) -> Iterator[Example]:
    """Sample passages and spans of them. The keys of `texts` are hashes, so the sample ignores the corpus's order."""
    chosen = sorted(texts)[:passages]
    count = min(max(1, spans // max(1, len(chosen))), _MOST_SPANS_OF_A_PASSAGE)
    for passage_key in chosen:
        rng = random.Random(key(texts[passage_key]))
        yield Example({"text": texts[passage_key], "key": passage_key, "side": "document"}, place, SPANS, content=())
        for span in dict.fromkeys(span_of(texts[passage_key], rng) for _ in range(count)):
            yield Example({"text": span, "key": passage_key, "side": "query"}, place, SPANS, content=())


@dataclass
class Batch:
    """Each example has a group of random passages, with a span of each. The passages are also its query's negatives."""

    texts: Texts
    """For each example: its query, its positive, G passages and their G spans."""
    targets: Tensor  # [B, 1 + 2 G, D]: the teacher's embeddings of all those but the positive
    is_negative: Tensor  # [B, G]
    is_labelled: Tensor  # [B]


@functools.lru_cache(maxsize=2)
def _passage_rows(table: Dataset) -> np.ndarray:
    """The row of each passage, followed by the table's length."""
    return np.append(np.flatnonzero(table.column("is_passage")), len(table))


def collate(items: Sequence[Item], dataset: Dataset) -> Batch:
    links = links_of(dataset)
    table = dataset.tables.get(SPANS)
    texts = []
    targets = []
    is_negative = []
    for item in items:
        texts += [item["tokens"], links.corpus.get("tokens", links.positives[item.index])]
        if table is None:  # under `evaluate`
            targets.append(item["target"][None])
            is_negative.append(np.zeros(0, bool))
            continue
        starts = _passage_rows(table)
        rng = np.random.default_rng(item.generator().initial_seed())
        chosen = rng.choice(len(starts) - 1, min(GROUP, len(starts) - 1), replace=False)
        rows = [*starts[chosen], *rng.integers(starts[chosen] + 1, starts[chosen + 1])]
        texts += [table.get("tokens", row) for row in rows]
        targets.append(np.stack([item["target"], *(table.get("target", row) for row in rows)]))
        is_negative.append(~np.isin(links.find(table.column("key")[starts[chosen]]), links.positives_of(item["same"])))
    is_labelled = torch.tensor([not item["made_up"] or bool(item["generated"]) for item in items])
    return Batch(
        Texts.of(texts), torch.from_numpy(np.stack(targets)), torch.from_numpy(np.stack(is_negative)), is_labelled
    )


def losses(model: StaticEncoder, batch: Batch) -> dict[str, Tensor]:
    """Return the losses, each [B].

    `cosine` keeps the student in the teacher's space, and `ranking` teaches its order.
    """
    size = batch.is_negative.shape[1]
    query, positive, passages, spans = model(batch.texts).unflatten(0, (-1, 2 + 2 * size)).split([1, 1, size, size], 1)
    with torch.autocast(query.device.type, enabled=False):
        cosine = 1 - (torch.cat([query, passages, spans], 1) * batch.targets).sum(2).mean(1)

        _, teacher_passages, teacher_spans = batch.targets.split([1, size, size], 1)
        teacher_log_probs = (teacher_spans @ teacher_passages.mT / _TEMPERATURE).log_softmax(2)  # [B, G, G]
        log_probs = (spans @ passages.mT / _TEMPERATURE).log_softmax(2)
        ranking = F.kl_div(log_probs, teacher_log_probs, reduction="none", log_target=True).sum((1, 2)) / max(1, size)

        negatives = (query @ passages.mT)[:, 0].masked_fill(~batch.is_negative, -torch.inf)
        scores = torch.cat([(query * positive).sum(2), negatives], 1) / _TEMPERATURE
        pairs = -scores.log_softmax(1)[:, 0] * batch.is_labelled
    return {"cosine": cosine, "ranking": ranking, "pairs": pairs}
