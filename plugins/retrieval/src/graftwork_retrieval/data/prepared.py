"""Look-ups in the prepared data: a document by its key, and all positives of a query."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import Dataset, Item, Packing, pack
from graftwork_retrieval.data.collections import CORPUS, key


class Links:
    """How one split's examples refer to the corpus.

    Queries and documents with equal tokens are the same to the model, so both have a hash of those, `same`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.corpus = dataset.tables[CORPUS]
        # --val may bring a document a second time; `rows` lists each once.
        self._keys, self._rows = np.unique(self.corpus.column("key"), return_index=True)
        self.rows = np.sort(self._rows)
        self.same = self.corpus.column("same")
        self.positives = self.find(dataset.column("positive"))
        """The corpus row of each example's positive."""
        # The passage that a synthetic query is taken from answers it too.
        quotes = np.flatnonzero(dataset.column("quoted") != dataset.column("positive"))
        asked = dataset.column("same")
        queries = np.concatenate([asked, asked[quotes], asked.repeat(dataset.lengths("alike"))])
        order = np.argsort(queries, kind="stable")
        self._queries = queries[order]
        others = self.find(np.append(dataset.column("quoted")[quotes], dataset.column("alike")))
        self._answers = np.append(self.positives, others)[order]
        self.relevant = np.unique(self._answers)
        origins, lengths = dataset.origins(), dataset.lengths("negatives")
        listings = dataset.column("listing") * (origins[-1] + 1) + origins  # each --data numbers its own
        longest_first = np.lexsort((-lengths, listings))
        self.holders = longest_first[np.searchsorted(listings[longest_first], listings)]
        """For each example, the one whose field `negatives` has its list."""
        self.listed = lengths[self.holders]
        """How many negatives each example lists."""
        self.is_scored = ~np.isnan(dataset.column("similarity"))
        """Whether each example is a scored pair, whose passage need not be relevant."""
        self.is_made_up = dataset.column("made_up")
        self.has_scores = bool(self.is_scored.any())
        self.has_teacher = bool(len(dataset.column("negative_scores")))

    def find(self, keys: np.ndarray) -> np.ndarray:
        return self._rows[np.searchsorted(self._keys, keys)]

    def known(self, query: int) -> np.ndarray:
        """The corpus rows of every positive of the query whose `same` is given."""
        return self._answers[np.searchsorted(self._queries, query) : np.searchsorted(self._queries, query, "right")]

    def tokens(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [self.corpus.get("tokens", row) for row in rows]


@functools.lru_cache(maxsize=16)
def links_of(dataset: Dataset) -> Links:
    return Links(dataset)


@dataclass
class Texts:
    """Packed token ids, which `step.chunked` can slice by text."""

    ids: Tensor
    packing: Packing

    @classmethod
    def of(cls, texts: Sequence[np.ndarray]) -> Texts:
        ids, packing = pack(texts)
        return cls(ids.long(), packing)

    def __len__(self) -> int:
        return len(self.packing)

    def __getitem__(self, chosen: slice) -> Texts:
        start = sum(self.packing.lengths[: chosen.start])
        packing = Packing(self.packing.lengths[chosen], self.packing.device)
        return Texts(self.ids[start : start + packing.total], packing)


@dataclass
class Batch:
    """B pairs over P different passages."""

    queries: Texts
    passages: Texts
    passage_keys: Tensor  # [P]
    variants: Tensor  # [P]: like the keys, but different for each quotation that was cut out of a passage
    positives: Tensor  # [B]: each pair's passage
    known: Tensor  # [B, K]: the sorted keys of all positives of each pair's query, the last repeated to fill the row
    similarities: Tensor | None = None  # [B]: of scored pairs, NaN for the others; None if the data has none
    groups: Tensor | None = None  # [B, G]: each pair's positive and then its own negatives; None without a teacher
    teacher: Tensor | None = None  # [B, G]: their scores, NaN where there is none


def group_of(index: int, dataset: Dataset, shared: Mapping[str, Any], limit: int | None) -> tuple[np.ndarray, Any]:
    """The corpus rows of an example's positive and its negatives of this epoch, and the data's scores of the first."""
    links = links_of(dataset)
    listed, scores = (dataset.get(name, links.holders[index]) for name in ("negatives", "negative_scores"))
    if limit is not None and len(listed) > limit:
        listed, scores = (np.roll(each, -int(shared.get("epoch", 0)) * limit)[:limit] for each in (listed, scores))
    mined = shared["mined"][index].numpy() if "mined" in shared else listed[:0]
    rows = np.append(links.positives[index], links.find(np.append(listed, mined[mined != 0])))
    return rows, np.append(dataset.get("score", index), scores)


def _padded(rows: Sequence[np.ndarray], width: int, filling: float) -> Tensor:
    return torch.from_numpy(np.stack([np.pad(row, (0, width - len(row)), constant_values=filling) for row in rows]))


def collate(items: Sequence[Item], dataset: Dataset, listed_limit: int | None) -> Batch:
    links, shared = links_of(dataset), dataset.shared
    indices = [item.index for item in items]
    groups, scores = zip(*(group_of(index, dataset, shared, listed_limit) for index in indices), strict=True)
    sizes = [len(group) for group in groups]
    rows, starts = np.concatenate(groups), np.cumsum([0, *sizes[:-1]])  # each group starts with its positive
    # A passage without a query's quotation is a variant of its own, whichever other queries this process has.
    clozes = {start: item["rest"] for start, item in zip(starts, items, strict=True) if item.step and len(item["rest"])}
    keys, variants = links.same[rows], links.same[rows]
    for start, tokens in clozes.items():
        variants[start] = key(str(keys[start]), tokens.tobytes())
    _, first, place = np.unique(variants, return_index=True, return_inverse=True)
    passages = [clozes[at] if at in clozes else links.corpus.get("tokens", rows[at]) for at in first]
    order = np.argsort([-len(tokens) for tokens in passages], kind="stable")  # equal lengths share a call of attention
    known = [np.sort(links.same[links.known(item["same"])]) for item in items]
    widest = max(map(len, known))
    places = np.argsort(order)[place]
    batch = Batch(
        Texts.of([item["tokens"] for item in items]),
        Texts.of([passages[index] for index in order]),
        torch.from_numpy(keys[first[order]]),
        torch.from_numpy(variants[first[order]]),
        torch.from_numpy(places[starts]),
        torch.from_numpy(np.stack([row.take(range(widest), mode="clip") for row in known])),
    )
    if links.has_scores:
        batch.similarities = torch.from_numpy(dataset.column("similarity")[indices])
    if "teacher" in shared or links.has_teacher:
        batch.groups = _padded(np.split(places, starts[1:]), max(sizes), 0)
        if "teacher" in shared:
            batch.teacher = shared["teacher"][indices, : max(sizes)]
        else:
            batch.teacher = _padded(scores, max(sizes), np.nan)
    return batch
