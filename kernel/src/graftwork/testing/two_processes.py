"""`Task.evaluate` as two processes would run it. Here they are threads that take turns, which starts far sooner."""

from __future__ import annotations

import math
import pickle
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import graftwork
from graftwork.contracts.step import Context
from graftwork.contracts.world import World
from graftwork.settings.compose import read_options
from graftwork.testing.rules import Broken


class _OneOfTwo(World):
    def __init__(self, rank: int, inboxes: list[queue.Queue[bytes | None]], turn: threading.Lock) -> None:
        super().__init__(torch.device("cpu"), rank, size=2)
        self._own, self._other, self._turn = inboxes[rank], inboxes[1 - rank], turn

    def gather(self, value: Any) -> list[Any]:
        self._other.put(pickle.dumps(value))
        with torch.random.fork_rng([]):
            self._turn.release()
            received = self._own.get()
            self._turn.acquire()
        if received is None:
            raise Broken(f"process {self.rank} would wait in `context.gather` for ever, since the other has returned")
        return [value, pickle.loads(received)] if self.rank == 0 else [pickle.loads(received), value]

    def evaluate(self, run: graftwork.Run, dataset: graftwork.Dataset) -> Mapping[str, float]:
        try:
            with self._turn:
                return _metrics(run, dataset, self)
        finally:
            self._other.put(None)


def check_evaluate(path: Path, data: str) -> None:
    alone, *pair = (graftwork.load(path, device="cpu") for _ in range(3))  # each process has a task of its own
    dataset = alone.dataset(data)
    inboxes, turn = [queue.Queue[bytes | None]() for _ in pair], threading.Lock()
    with alone.inferring(), ThreadPoolExecutor(2) as pool:
        expected = _metrics(alone, dataset, World(alone.device))
        calls = [pool.submit(_OneOfTwo(rank, inboxes, turn).evaluate, run, dataset) for rank, run in enumerate(pair)]
        errors = [error for call in calls if (error := call.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Broken))  # a crash in one leaves the other waiting
    for name, value in expected.items():
        on_two = calls[0].result().get(name, math.nan)
        if not math.isclose(value, on_two, rel_tol=1e-3, abs_tol=1e-6) and not math.isnan(value):
            raise Broken(f"{name} is {value:.4g} on one process, and {on_two:.4g} on two")


@torch.no_grad()
def _metrics(run: graftwork.Run, dataset: graftwork.Dataset, world: World) -> Mapping[str, float]:
    model, options = run.model, read_options(run.task.EvaluateOptions, None)
    torch.manual_seed(0)
    return run.task.evaluate(model, dataset, Context(world, options=options)).metrics
