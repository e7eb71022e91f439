"""Prefetching: a thread collates the next step's micro-batches while the current step runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import torch

from graftwork.training.objective import MicroBatch

_QUICK = 1e-3
"""Seconds. On a CPU, handing over to a thread costs about as much as a `collate` below this."""

Collate = Callable[[np.ndarray], list[MicroBatch]]


class Feed:
    """`collate` is passed to each call and not stored, because it would keep a finished run's model in memory."""

    def __init__(self, device: torch.device, augments: bool) -> None:
        self._device, self.augments = device, augments
        self._is_quick = False
        self._thread = ThreadPoolExecutor(1, "graftwork-collate")  # it ends when this is collected
        self._ready: tuple[np.ndarray, Future[list[MicroBatch]]] | None = None

    def take(self, collate: Collate, batch: np.ndarray) -> list[MicroBatch]:
        """Return the batch's micro-batches. An error in the thread is raised here, in the step that it belongs to."""
        ready, self._ready = self._ready, None
        if ready and np.array_equal(ready[0], batch):
            return ready[1].result()
        return self._thread.submit(collate, batch).result() if self.augments else self._make(collate, batch)

    @contextmanager
    def working_ahead(self, collate: Collate, batch: np.ndarray | None) -> Iterator[None]:
        """Collate `batch` during this block. Its end waits for that, so `collate` never runs twice at once."""
        if batch is not None and not self._is_quick:
            self._ready = batch, self._thread.submit(self._make, collate, batch)
        try:
            yield
        finally:
            if self._ready:
                wait([self._ready[1]])

    def upload(self) -> None:
        """If `working_ahead` has collated a batch, queue its upload behind the work that the device is doing now."""
        if self._ready and self._device.type != "cpu" and not self._ready[1].exception():
            self._ready[1].result()[0].on(self._device)

    def _make(self, collate: Collate, batch: np.ndarray) -> list[MicroBatch]:
        began = time.perf_counter()
        micros = collate(batch)
        self._is_quick = self._device.type == "cpu" and time.perf_counter() - began < _QUICK
        return micros
