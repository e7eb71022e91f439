"""The batch plan: a pure function of lengths, seed and step, so no loader state is ever stored."""

from __future__ import annotations

import math

import numpy as np

from graftwork.seeds import derive_seed


def steps_per_epoch(examples: int, batch_size: int, limit: int | None) -> int:
    return math.ceil(min(examples, limit or examples) / batch_size)


class Plan:
    """Which examples make each step. Every epoch has each example once; its short last batch is kept."""

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int, limit: int | None = None) -> None:
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        self._examples = np.arange(len(lengths))
        if limit and limit < len(lengths):  # not the first ones: a file is often sorted by label
            self._examples = np.random.RandomState(0).permutation(len(lengths))[:limit]
        self.steps_per_epoch = steps_per_epoch(len(lengths), batch_size, limit)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def batch(self, step: int) -> np.ndarray:
        """The examples of the update that follows `step` finished ones, longest first."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            # NumPy keeps this generator's stream fixed between releases, so old runs resume in their order.
            generator = np.random.RandomState(derive_seed(self.seed, "order", epoch) % 2**32)
            self._epoch, self._order = epoch, generator.permutation(self._examples)
        indices = self._order[place * self.batch_size : (place + 1) * self.batch_size]
        return indices[np.argsort(-self.lengths[indices], kind="stable")]


def divide(batch: np.ndarray, rank: int, processes: int, micro_batch_size: int | None) -> list[np.ndarray]:
    """One process's micro-batches. Dealing a sorted batch to and fro evens out the work."""
    share = batch
    if processes > 1:
        turn = np.arange(len(batch)) % (2 * processes)
        share = batch[np.minimum(turn, 2 * processes - 1 - turn) == rank]
    size = micro_batch_size or max(1, len(share))
    return [share[start : start + size] for start in range(0, len(share), size)]
