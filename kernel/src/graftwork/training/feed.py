"""A step's micro-batches, collated in a thread while the step before it runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from graftwork.training.objective import MicroBatch

_QUICK = 1e-3
"""Seconds. On a CPU, handing over to a thread costs about as much as a `collate` below this."""

Collate = Callable[[np.ndarray], list[MicroBatch]]


class Feed:
    """It is handed `collate` in each call: holding its owner would keep a finished run's model in memory."""

    def __init__(self, device: torch.device, augments: bool) -> None:
        self._device, self._is_quick, self.augments = device, False, augments
        self._thread = ThreadPoolExecutor(1, "graftwork-collate")  # it ends when this is collected
        self._ready: tuple[np.ndarray, Future[list[MicroBatch]]] | None = None

    def take(self, collate: Collate, batch: np.ndarray) -> list[MicroBatch]:
        """What went wrong in the thread is raised here, in the step that it belongs to."""
        ready, self._ready = self._ready, None
        if ready and np.array_equal(ready[0], batch):
            return ready[1].result()
        return self._thread.submit(collate, batch).result() if self.augments else self._make(collate, batch)

    @contextmanager
    def working_ahead(self, collate: Collate, batch: np.ndarray | None) -> Iterator[None]:
        """The thread is idle again afterwards, so an evaluation never calls the task's `collate` beside it."""
        ahead = None if batch is None or self._is_quick else self._thread.submit(self._make, collate, batch)
        self._ready = (batch, ahead) if batch is not None and ahead else None
        try:
            yield
        finally:
            if ahead:
                ahead.exception()

    def upload(self) -> None:
        """Queue the copy of the next batch behind the work that the device is doing now, if it has been collated."""
        if self._ready and self._device.type != "cpu" and not self._ready[1].exception():
            self._ready[1].result()[0].on(self._device)

    def _make(self, collate: Collate, batch: np.ndarray) -> list[MicroBatch]:
        began = time.perf_counter()
        micros = collate(batch)
        self._is_quick = self._device.type == "cpu" and time.perf_counter() - began < _QUICK
        return micros
