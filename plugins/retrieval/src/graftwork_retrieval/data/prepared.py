"""Look-ups in the prepared data: a document by its key, and all positives of a query."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftwork import Dataset, Item, Packing, pack
from graftwork_retrieval.data.collections import CORPUS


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
        order = np.argsort(dataset.column("same"), kind="stable")
        self._queries, self._answers = dataset.column("same")[order], self.positives[order]
        listings, lengths = dataset.column("listing"), dataset.lengths("negatives")
        longest_first = np.lexsort((-lengths, listings))
        self.holders = longest_first[np.searchsorted(listings[longest_first], listings)]
        """For each example, the one whose field `negatives` has its list."""
        self.listed = lengths[self.holders]
        """How many negatives each example lists."""

    def find(self, keys: np.ndarray) -> np.ndarray:
        return self._rows[np.searchsorted(self._keys, keys)]

    def known(self, query: int) -> np.ndarray:
        """The corpus rows of every positive of the query whose `same` is given."""
        return self._answers[np.searchsorted(self._queries, query) : np.searchsorted(self._queries, query, "right")]

    def tokens(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [self.corpus.get("tokens", row) for row in rows]


@functools.lru_cache(maxsize=4)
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
    positives: Tensor  # [B]: each pair's passage
    known: Tensor  # [B, K]: the sorted keys of all positives of each pair's query, the last repeated to fill the row


def collate(items: Sequence[Item], dataset: Dataset, listed_limit: int | None) -> Batch:
    links, shared = links_of(dataset), dataset.shared
    positives = links.positives[[item.index for item in items]]
    rows = [positives]
    for item in items:
        listed = dataset.get("negatives", links.holders[item.index])
        if listed_limit is not None and len(listed) > listed_limit:
            listed = np.roll(listed, -int(shared.get("epoch", 0)) * listed_limit)[:listed_limit]
        rows.append(links.find(listed))
        if "mined" in shared:
            mined = shared["mined"][item.index].numpy()
            rows.append(links.find(mined[mined != 0]))
    every = np.concatenate(rows)
    keys, first, place = np.unique(links.same[every], return_index=True, return_inverse=True)
    passages = links.tokens(every[first])
    order = np.argsort([-len(tokens) for tokens in passages], kind="stable")  # equal lengths share a call of attention
    known = [np.sort(links.same[links.known(item["same"])]) for item in items]
    widest = max(map(len, known))
    return Batch(
        Texts.of([item["tokens"] for item in items]),
        Texts.of([passages[index] for index in order]),
        torch.from_numpy(keys[order]),
        torch.from_numpy(np.argsort(order)[place[: len(items)]]),
        torch.from_numpy(np.stack([row.take(range(widest), mode="clip") for row in known])),
    )
