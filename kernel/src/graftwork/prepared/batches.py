"""The batch plan. A batch depends only on the lengths, the seed and the step, so there is no loader state to save."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from graftwork.seeds import derive_seed

if TYPE_CHECKING:
    from graftwork.data.store import Dataset
    from graftwork.settings.schema import TrainSettings


class Plan:
    """Which examples make each step. An epoch has each example once, or as its dataset's weight says.

    Its short last batch is kept. `origins` gives each example's place in `weights`.
    Examples with equal `keys` come in runs of up to `group_size`.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        seed: int,
        limit: int | None = None,
        weights: Sequence[float] = (),
        origins: np.ndarray | None = None,
        keys: np.ndarray | None = None,
        group_size: int = 1,
    ) -> None:
        self._keys, self._group_size = keys, group_size
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        examples = np.arange(len(lengths))
        if limit and limit < len(lengths):  # not the first ones: a file is often sorted by label
            examples = np.random.RandomState(0).permutation(len(lengths))[:limit]
        self._pools, self.drawn = [examples], [len(examples)]
        """How many examples of each dataset an epoch has."""
        if weights and origins is not None:
            self._pools = [examples[origins[examples] == origin] for origin in range(len(weights))]
            self.drawn = [math.ceil(round(w * len(pool), 6)) for w, pool in zip(weights, self._pools, strict=True)]
        self.steps_per_epoch = math.ceil(sum(self.drawn) / batch_size)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        settings: TrainSettings,
        lengths: np.ndarray | None = None,
        keys: np.ndarray | None = None,
    ) -> Plan:
        """The plan for a dataset. Without `lengths`, it is good only for counting steps and examples."""
        lengths = np.zeros(len(dataset), np.int8) if lengths is None else lengths
        weights = settings.data_weights or [1.0] * len(dataset._names)
        origins = dataset.origins() if weights else None
        return cls(
            lengths,
            settings.batch_size,
            settings.seed,
            settings.max_examples,
            weights,
            origins,
            keys,
            settings.group_size,
        )

    def _of_epoch(self, epoch: int) -> np.ndarray:
        """Each dataset is cycled across epochs, so that every example is eventually used even with a weight below 1."""
        parts = []
        for origin, (pool, count) in enumerate(zip(self._pools, self.drawn, strict=True)):
            if count != len(pool):
                cycle = np.random.RandomState(derive_seed(self.seed, "ring", origin) % 2**32).permutation(pool)
                pool = cycle[np.arange(epoch * count, (epoch + 1) * count) % len(cycle)]
            parts.append(pool)
        return np.concatenate(parts)

    def batch(self, step: int) -> np.ndarray:
        """The examples of the update that follows `step` finished ones, longest first."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            # NumPy keeps this generator's stream fixed between releases, so old runs resume in their order.
            generator = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
            self._epoch, self._order = epoch, generator.permutation(self._of_epoch(epoch))
            if self._keys is not None and self._group_size > 1:
                self._order = _in_groups(self._order, self._keys, self._group_size, generator)
        indices = self._order[place * self.batch_size : (place + 1) * self.batch_size]
        return indices[np.argsort(-self.lengths[indices], kind="stable")]


def _in_groups(order: np.ndarray, keys: np.ndarray, size: int, generator: np.random.RandomState) -> np.ndarray:
    by_key = order[np.argsort(keys[order], kind="stable")]
    place_in_key = np.arange(len(order)) - np.searchsorted(keys[by_key], keys[by_key])
    group = np.cumsum(place_in_key % size == 0) - 1
    return by_key[np.argsort(generator.permutation(group[-1] + 1)[group], kind="stable")]


def divide(batch: np.ndarray, rank: int, processes: int, micro_batch_size: int | None) -> list[np.ndarray]:
    """One process's micro-batches. The sorted batch is dealt out in snake order (0, 1, 1, 0, …) to balance the work."""
    share = batch
    if processes > 1:
        turn = np.arange(len(batch)) % (2 * processes)
        share = batch[np.minimum(turn, 2 * processes - 1 - turn) == rank]
    size = micro_batch_size or max(1, len(share))
    return [share[start : start + size] for start in range(0, len(share), size)]


def within_tokens(batch: np.ndarray, lengths: np.ndarray, most: int) -> list[np.ndarray]:
    """Consecutive parts, each of one example or of at most `most` tokens."""
    starts, tokens = [], 0
    for place, length in enumerate(lengths[batch].tolist()):
        if place and tokens + length > most:
            starts.append(place)
            tokens = 0
        tokens += length
    return np.split(batch, starts)
