"""Looking up documents and positives in the prepared data, and collating batches from it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork import Dataset, Item, Packing, pack
from graftwork_retrieval.data.collections import CORPUS, key


class Links:
    """How one split's examples refer to the corpus.

    Texts with equal tokens look the same to the model, so each query and document has a hash of its tokens, in the
    column `same`. The methods below identify a query by that hash.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.corpus = dataset.tables[CORPUS]
        # --val may contain a document a second time. `rows` lists each document once.
        self._keys, self._rows = np.unique(self.corpus.column("key"), return_index=True)
        self.rows = np.sort(self._rows)
        self.token_hashes = self.corpus.column("same")
        self.positives = self.find(dataset.column("positive"))
        """The corpus row of each example's positive."""
        # The passage that a synthetic query was quoted from also counts as a positive.
        quotes = np.flatnonzero(dataset.column("quoted") != dataset.column("positive"))
        query_hashes = dataset.column("same")
        queries = np.concatenate([query_hashes, query_hashes[quotes], query_hashes.repeat(dataset.lengths("alike"))])
        order = np.argsort(queries, kind="stable")
        self._queries = queries[order]
        others = self.find(np.append(dataset.column("quoted")[quotes], dataset.column("alike")))
        self._all_positives = np.append(self.positives, others)[order]
        self.relevant = np.unique(self._all_positives)
        origins = dataset.origins()
        lengths = dataset.lengths("negatives")
        listings = dataset.column("listing") * (origins[-1] + 1) + origins  # unique across datasets
        longest_first = np.lexsort((-lengths, listings))
        self.list_owners = longest_first[np.searchsorted(listings[longest_first], listings)]
        """For each example, the example that stores its list of negatives. A shared list is stored only once."""
        self.listed = lengths[self.list_owners]
        """How many negatives each example lists."""
        self.is_scored = ~np.isnan(dataset.column("similarity"))
        """Whether each example is a scored pair, whose passage need not be relevant."""
        self.is_synthetic = dataset.column("made_up")
        self.has_scores = bool(self.is_scored.any())
        self.has_teacher = bool(len(dataset.column("negative_scores")))

    def find(self, keys: np.ndarray) -> np.ndarray:
        return self._rows[np.searchsorted(self._keys, keys)]

    def positives_of(self, query: int) -> np.ndarray:
        """The corpus rows of all positives of a query."""
        return self._all_positives[
            np.searchsorted(self._queries, query) : np.searchsorted(self._queries, query, "right")
        ]

    def tokens(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [self.corpus.get("tokens", row) for row in rows]

    def texts(self, rows: Iterable[int]) -> list[str]:
        return [self.corpus.get("text", row) for row in rows]

    def is_positive(self, rows: np.ndarray, query: int) -> np.ndarray:
        """Whether each of the corpus `rows` is a positive of the query, or has the same tokens as one."""
        return np.isin(self.token_hashes[rows], self.token_hashes[self.positives_of(query)])

    def usable_as_negative(self, rows: np.ndarray, query: int) -> np.ndarray:
        """Whether each of the corpus `rows` is neither a positive of the query nor a copy of an earlier row."""
        is_first = np.zeros(len(rows), bool)
        is_first[np.unique(self.token_hashes[rows], return_index=True)[1]] = True
        return is_first & ~self.is_positive(rows, query)

    def has_negative(self, rows: np.ndarray) -> bool:
        """Whether any of the corpus `rows` could be a negative for some query."""
        distinct = len(np.unique(self.token_hashes[rows]))
        return any(
            len(np.unique(self.token_hashes[self.positives_of(query)])) < distinct for query in np.unique(self._queries)
        )

    def listed_per_epoch(self, limit: int | None) -> np.ndarray:
        """How many of its listed negatives each example uses in one epoch."""
        return self.listed if limit is None else np.minimum(self.listed, limit)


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
    """A batch of B (query, positive) pairs, with P distinct passages."""

    queries: Texts
    passages: Texts
    passage_keys: Tensor  # [P]
    variants: Tensor  # [P]: like the keys, but distinct for each quotation that was removed from a passage
    positives: Tensor  # [B]: the index of each pair's positive among the passages
    known: Tensor  # [B, K]: the sorted keys of all positives of each query, padded by repeating the last
    similarities: Tensor | None = None  # [B]: the scores of scored pairs, NaN for others; None if there are none
    groups: Tensor | None = None  # [B, G]: each pair's positive and then its own negatives; None without a teacher
    teacher: Tensor | None = None  # [B, G]: their scores, NaN where there is none


def group_of(index: int, dataset: Dataset, shared: Mapping[str, Any], limit: int | None) -> tuple[np.ndarray, Any]:
    """Return the corpus rows of an example's positive and of its negatives in this epoch.

    Also return the data's teacher scores for the positive and the listed negatives.
    """
    links = links_of(dataset)
    listed, scores = (dataset.get(name, links.list_owners[index]) for name in ("negatives", "negative_scores"))
    if limit is not None and len(listed) > limit:
        listed, scores = (np.roll(each, -int(shared.get("epoch", 0)) * limit)[:limit] for each in (listed, scores))
    mined = shared["mined"][index].numpy() if "mined" in shared else listed[:0]
    rows = np.append(links.positives[index], links.find(np.append(listed, mined[mined != 0])))
    return rows, np.append(dataset.get("score", index), scores)


def _padded(rows: Sequence[np.ndarray], width: int, filling: float) -> Tensor:
    return torch.from_numpy(np.stack([np.pad(row, (0, width - len(row)), constant_values=filling) for row in rows]))


def collate(items: Sequence[Item], dataset: Dataset, listed_limit: int | None) -> Batch:
    links = links_of(dataset)
    shared = dataset.shared
    indices = [item.index for item in items]
    groups, scores = zip(*(group_of(index, dataset, shared, listed_limit) for index in indices), strict=True)
    sizes = [len(group) for group in groups]
    rows = np.concatenate(groups)
    starts = np.cumsum([0, *sizes[:-1]])  # each group starts with its positive
    # A passage with a query's quotation removed gets its own key, which does not depend on the rest of the batch.
    clozes = {start: item["rest"] for start, item in zip(starts, items, strict=True) if item.step and len(item["rest"])}
    keys = links.token_hashes[rows]
    variants = links.token_hashes[rows]
    for start, tokens in clozes.items():
        variants[start] = key(str(keys[start]), tokens.tobytes())
    _, first, place = np.unique(variants, return_index=True, return_inverse=True)
    passages = [clozes[at] if at in clozes else links.corpus.get("tokens", rows[at]) for at in first]
    # Sort by length, so that passages of equal length share one attention call.
    order = np.argsort([-len(tokens) for tokens in passages], kind="stable")
    known = [np.sort(links.token_hashes[links.positives_of(item["same"])]) for item in items]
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
            batch.teacher = _padded(scores, max(sizes), np.nan)  # mined negatives have no score
    return batch
