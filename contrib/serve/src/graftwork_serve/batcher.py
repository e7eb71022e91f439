"""Rows of concurrent requests, gathered into batches that take turns with the model."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from graftwork import Output, Record, UserError, first_line
from graftwork_serve.calls import MOST_CALLS, Call, Calls
from graftwork_serve.limits import Limits, Refusal, TaskRefusal, Usage

log = logging.getLogger("graftwork")

_LULL_SECONDS = 0.002

Predict = Callable[[Sequence[Record], Mapping[str, Any]], list[Output]]


@dataclass(eq=False)
class _Job:
    """One request. Its rows are predicted in order, in one batch at a time."""

    rows: Sequence[Record]
    characters: Sequence[int]
    options: Mapping[str, Any]
    batch_key: tuple[str, int]
    """Only jobs with equal options and of similar size share a batch, so a short one never waits for a long one."""
    usage: Usage
    answer: asyncio.Future[list[Output]]
    batch_rows: int
    """The most rows in its next batch. A failure halves it, until the row at fault stands alone."""
    own_predict: Predict | None
    """Replaces the task's `predict`. Such a job shares no batch."""
    outputs: list[Output] = field(default_factory=list)
    running: int = 0
    """How many of its rows are in a batch now."""
    was_displaced: bool = False

    def refuse(self, refusal: Refusal) -> None:
        if not self.answer.done():
            self.answer.set_exception(refusal)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """A `Refusal` raised in the block becomes this job's answer."""
        try:
            yield
        except Refusal as refusal:
            self.refuse(refusal)


@dataclass(eq=False)
class _Batch:
    jobs: list[_Job]
    call: Call


class Batcher:
    def __init__(self, predict: Predict, calls: Calls, limits: Limits) -> None:
        self._predict, self._calls, self._limits = predict, calls, limits
        self._jobs: list[_Job] = []
        self._paused: deque[_Batch] = deque()
        self._newest: _Batch | None = None
        self._worker: asyncio.Task[None] | None = None
        self._turn_began: float | None = None

    @property
    def waiting(self) -> int:
        return sum(len(job.rows) - len(job.outputs) - job.running for job in self._unanswered())

    @property
    def running(self) -> int:
        return sum(job.running for job in self._jobs)

    @property
    def seconds_of_this_turn(self) -> float:
        return 0.0 if self._turn_began is None else time.monotonic() - self._turn_began

    def submit(
        self,
        rows: Sequence[Record],
        characters: Sequence[int],
        options: Mapping[str, Any],
        usage: Usage,
        own_predict: Predict | None = None,
    ) -> asyncio.Future[list[Output]]:
        """Cancelling the result withdraws the rows, also those that are being predicted."""
        self._limits.check_seconds(usage.seconds)
        if self.waiting + len(rows) > self._limits.queue:
            raise Refusal(f"The queue of {self._limits.queue:,} rows is full. Try again shortly.", 429)
        answer: asyncio.Future[list[Output]] = asyncio.get_running_loop().create_future()
        # Compared as JSON, because in Python True == 1 == 1.0, while a filter or a task may tell them apart.
        batch_key = json.dumps(options, sort_keys=True, default=repr), self._limits.size_class(sum(characters))
        self._forget_answered()
        self._jobs.append(_Job(rows, characters, options, batch_key, usage, answer, self._limits.batch, own_predict))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return answer

    def refuse_all(self, message: str, status: int) -> None:
        for job in self._jobs:
            job.refuse(Refusal(message, status))

    def _unanswered(self) -> list[_Job]:
        return [job for job in self._jobs if not job.answer.done()]

    def _forget_answered(self) -> None:
        self._jobs = [job for job in self._jobs if job.running or not job.answer.done()]

    async def _work(self) -> None:
        """A new batch and a paused one alternate, so neither short requests nor long ones can starve the others."""
        while self._jobs:
            if first := await self._next_job():
                self._newest = self._make_batch(first)
                await self._give_turn(self._newest)
            if self._paused:
                await self._give_turn(self._paused.popleft())
            self._forget_answered()
        self._newest = None

    async def _next_job(self) -> _Job | None:
        """The one that has waited longest, if there is a thread for it."""
        ready = [job for job in self._unanswered() if not job.running]
        if len(self._paused) < MOST_CALLS:
            return ready[0] if ready else None
        # Long calls hold every thread. The newest has the least to lose, and starts again when a thread is free.
        newest = self._newest
        assert newest is not None
        for job in ready:
            if not job.was_displaced and job.batch_key != newest.jobs[0].batch_key:
                self._paused.remove(newest)
                await newest.call.drop()
                for displaced in newest.jobs:
                    displaced.running, displaced.was_displaced = 0, True
                return None if job.answer.done() else job
        return None

    def _make_batch(self, first: _Job) -> _Batch:
        rows: list[Record] = []
        room = self._limits.batch_characters
        alike = [job for job in self._unanswered() if job.batch_key == first.batch_key]
        jobs = [job for job in alike if job is not first and not job.running and job.own_predict is first.own_predict]
        for job in [first, *jobs]:
            for index in range(len(job.outputs), len(job.rows)):
                if rows and (len(rows) == first.batch_rows or job.characters[index] > room):
                    break
                rows.append(job.rows[index])
                room -= job.characters[index]
                job.running += 1
        taken = [job for job in [first, *jobs] if job.running]
        self._jobs.sort(key=lambda job: job.running > 0)  # to the back of the queue
        predict = first.own_predict or self._predict
        return _Batch(taken, self._calls.new(lambda: self._try(predict, rows, first.options)))

    async def _give_turn(self, batch: _Batch) -> None:
        self._turn_began = time.monotonic()
        if all(job.answer.done() for job in batch.jobs):
            await batch.call.drop()
        else:
            await batch.call.take_turn()
        seconds, self._turn_began = self.seconds_of_this_turn, None

        if not batch.call.finished:
            self._paused.append(batch)
        elif isinstance(batch.call.result, list):
            self._deliver(batch.jobs, batch.call.result)
        else:
            self._retry_in_halves(batch.jobs, batch.call.result)
        batch.call.result = None
        for job in batch.jobs:
            job.usage.seconds += seconds
            with job.refusing():
                self._limits.check_seconds(job.usage.seconds)
        if len(batch.jobs) > 1 and not self._paused:
            await self._let_others_arrive()

    def _deliver(self, jobs: list[_Job], outputs: list[Output]) -> None:
        for job in jobs:
            own, outputs = outputs[: job.running], outputs[job.running :]
            job.outputs += own
            job.running = 0
            job.batch_rows = min(2 * job.batch_rows, self._limits.batch)
            job.usage.file_bytes += sum(len(content) for output in own for content in output.files.values())
            with job.refusing():
                self._limits.check_answer(job.usage.file_bytes)
            if len(job.outputs) == len(job.rows) and not job.answer.done():
                job.answer.set_result(job.outputs)

    def _retry_in_halves(self, jobs: list[_Job], refusal: Refusal | None) -> None:
        """`refusal` is `None` for a call that was dropped."""
        rows = sum(job.running for job in jobs)
        for job in jobs:
            job.running = 0
            if rows > 1:
                job.batch_rows = min(job.batch_rows, rows // 2)
            else:
                job.refuse(refusal or Refusal("The model gave no answer.", 500))

    async def _let_others_arrive(self) -> None:
        """Clients that were answered together ask again together. A lone client never waits here."""
        before = -1
        while before < self.waiting < self._limits.batch:
            before = self.waiting
            await asyncio.sleep(_LULL_SECONDS)

    def _try(self, predict: Predict, rows: list[Record], options: Mapping[str, Any]) -> list[Output] | Refusal:
        """The error is not passed on: its traceback would hold the batch's tensors while the halves run."""
        try:
            return predict(rows, options)
        except UserError as error:
            return TaskRefusal(str(error))
        except (Exception, SystemExit) as error:
            # Whether the input or the task is at fault cannot be told. The text may hold paths, so it is only logged.
            if len(rows) == 1:
                log.warning("The task failed on a row: %r", first_line(error))
            return TaskRefusal(f"{rows[0].place}: the model cannot take this input ({type(error).__name__}).")
