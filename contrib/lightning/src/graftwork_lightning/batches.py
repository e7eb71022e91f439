"""A DataLoader's batches. Each depends only on the seed, the epoch and its index, so a run can resume at any batch."""

from __future__ import annotations

import functools
import itertools
import random
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from graftwork import UserError, track
from graftwork_lightning.values import digest


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Seed the CPU's global generators from `parts`, and restore them afterwards."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed = int(digest(parts), 16)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


class Loading(Dataset[Any]):
    """A dataset whose items are the loader's batches. An index holds the batch's seed and the keys of its examples."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.is_batched = loader.batch_sampler is not None

    def __getitem__(self, index: tuple[tuple[int | str, ...], Any]) -> Any:
        seed, keys = index
        with seeded(*seed):
            if not self.is_batched:
                return self.collate(self.dataset[keys])
            if load_many := getattr(self.dataset, "__getitems__", None):
                return self.collate(load_many(keys))
            return self.collate([self.dataset[key] for key in keys])


class Batches:
    def __init__(self, name: str, loader: DataLoader[Any], seed: int) -> None:
        self.name, self.loader, self._seed = name, loader, seed
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._samplers = [self._sampler, getattr(self._sampler, "sampler", None)]
        own = (getattr(holder, "generator", None) for holder in (loader, *self._samplers))
        self._generators = [generator for generator in own if isinstance(generator, torch.Generator)]
        self._first_states = [generator.get_state() for generator in self._generators]
        self._epoch = -1
        self._order: list[Any] = []
        self._upcoming: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def take(self, epoch: int, index: int) -> Any:
        """The next batch. An epoch may be entered at any `index`, but is then read in order."""
        if epoch != self._epoch:
            self._sample(epoch)
        if self._upcoming is None:
            self._upcoming = self._load(index)
        return next(self._upcoming)

    def __iter__(self) -> Iterator[Any]:
        """For validation: the same batches every time, without advancing the loader's generator."""
        before = [generator.get_state() for generator in self._generators]
        self._sample(0)
        self._set_generators(before)
        return iter(track(self._load(0), "Validating", len(self)))

    def close(self) -> None:
        """Stop the loader's workers, by dropping the iterator that owns them."""
        self._upcoming = None

    def checkpoint_state(self) -> dict[str, Any]:
        return {"generators": self._first_states, "epoch": self._epoch, "order": self._order_digest()}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Replay the sampling of all epochs so far, because a sampler may have its own counter or generator."""
        self._first_states = [first.clone() for first in state["generators"]]
        self._set_generators(self._first_states)
        for epoch in range(state["epoch"] + 1):
            self._sample(epoch)
        if self._order_digest() != state["order"]:
            raise UserError(
                f"its sampler gives other batches for epoch {self._epoch} than before the run was stopped. Make the "
                "loader again, as it was then. A sampler with a generator of its own needs the same seed.",
                place=self.name,
            )

    def _order_digest(self) -> str:
        return digest(repr(self._order))

    def _set_generators(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def _sample(self, epoch: int) -> None:
        self.close()
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        with seeded(self._seed, self.name, epoch):
            # A DataLoader first draws a seed for its workers. Doing the same keeps the order that its generator gives.
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
            # A sampler may draw more after its last batch. Under Lightning, only workers read far enough for that.
            drawn = list(self._sampler) if self.loader.num_workers else self._sampler
            self._epoch, self._order = epoch, list(itertools.islice(drawn, len(self)))
        if len(self._order) < len(self):
            raise UserError(
                f"its sampler gives {len(self._order)} batches in epoch {epoch}, but its length is {len(self)}. "
                "Give every epoch as many batches as `__len__` says.",
                place=self.name,
            )

    def _load(self, first: int) -> Iterator[Any]:
        loader = self.loader
        work = [((self._seed, self.name, self._epoch, index), keys) for index, keys in enumerate(self._order)]
        kept = ("num_workers", "pin_memory", "prefetch_factor", "timeout", "multiprocessing_context")
        remaining = DataLoader(
            Loading(loader),
            batch_size=None,
            sampler=work[first:],
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator().manual_seed(self._seed + self._epoch),
            **{name: getattr(loader, name) for name in kept},
        )
        return iter(remaining)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(user_init: Any, number: int) -> None:
    # Terminals and job schedulers signal every process. A worker must survive that, so that the step can be saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker: Any = get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)  # users' code expects its own dataset there
    if user_init:
        user_init(number)
