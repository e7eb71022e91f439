"""Rows of concurrent requests, gathered into batches for the one thread that runs the model."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from graftwork import Output, Record, UserError, first_line
from graftwork_serve.limits import Limits, Refusal

log = logging.getLogger("graftwork")

_LULL_SECONDS = 0.002

Predict = Callable[[Sequence[Record], Mapping[str, Any]], list[Output]]


@dataclass(eq=False)
class _Job:
    rows: Sequence[Record]
    options: Mapping[str, Any]
    answer: asyncio.Future[list[Output]]
    outputs: list[Output] = field(default_factory=list)
    taken: int = 0


class Batcher:
    def __init__(self, predict: Predict, thread: Executor, limits: Limits) -> None:
        self._predict, self._thread, self._limits = predict, thread, limits
        self._jobs: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return sum(len(job.rows) - job.taken for job in self._jobs if not job.answer.done())

    def submit(self, rows: Sequence[Record], options: Mapping[str, Any]) -> asyncio.Future[list[Output]]:
        """Cancelling the result withdraws the rows that still wait."""
        if self.waiting + len(rows) > self._limits.queue:
            raise Refusal(f"The queue of {self._limits.queue:,} rows is full. Try again shortly.", 429)
        job = _Job(rows, options, asyncio.get_running_loop().create_future())
        self._jobs = [*self._unanswered(), job]
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return job.answer

    def _unanswered(self) -> list[_Job]:
        return [job for job in self._jobs if not job.answer.done()]

    async def _work(self) -> None:
        while batch := self._take():
            await self._run(batch)
            if len({job for job, _ in batch}) > 1:
                await self._let_others_arrive()

    async def _let_others_arrive(self) -> None:
        """Clients that were answered together ask again together. A lone client never waits here."""
        before = -1
        while before < (before := self.waiting) < self._limits.batch:
            await asyncio.sleep(_LULL_SECONDS)

    def _take(self) -> list[tuple[_Job, Record]]:
        """Rows with the options of the job that has waited longest. A long job takes turns with the others."""
        batch: list[tuple[_Job, Record]] = []
        jobs = self._unanswered()
        for job in jobs:
            if job.options == jobs[0].options:
                rows = job.rows[job.taken : job.taken + self._limits.batch - len(batch)]
                job.taken += len(rows)
                batch += [(job, row) for row in rows]
        self._jobs = jobs
        return batch

    async def _run(self, batch: list[tuple[_Job, Record]]) -> None:
        """A batch that fails is halved until the row at fault stands alone, so only its request is refused."""
        if not (batch := [(job, row) for job, row in batch if not job.answer.done()]):
            return
        rows, first = [row for _, row in batch], batch[0][0]
        outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._try, rows, first.options)
        if not isinstance(outputs, Refusal):
            for (job, _), output in zip(batch, outputs, strict=True):
                job.outputs.append(output)
                if len(job.outputs) == len(job.rows) and not job.answer.done():
                    job.answer.set_result(job.outputs)
        elif len(batch) > 1:
            await self._run(batch[: len(batch) // 2])
            await self._run(batch[len(batch) // 2 :])
        elif not first.answer.done():
            first.answer.set_exception(outputs)
        self._jobs.sort(key=lambda job: job is first or job is batch[-1][0])

    def _try(self, rows: list[Record], options: Mapping[str, Any]) -> list[Output] | Refusal:
        """The error is not passed on: its traceback would hold the batch's tensors while the halves run."""
        try:
            return self._predict(rows, options)
        except UserError as error:
            return Refusal(str(error))
        except (Exception, SystemExit) as error:
            # Whether the input or the task is at fault cannot be told. The text may hold paths, so it is only logged.
            if len(rows) == 1:
                log.warning("The task failed on a row: %r", first_line(error))
            return Refusal(f"{rows[0].place}: the model cannot take this input ({type(error).__name__}).")
