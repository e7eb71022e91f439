"""Gathers the rows of concurrent requests into batches, which take turns with the model."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graftwork import Output, Record, UserError, first_line
from graftwork_serve.calls import MAX_CALLS, Call, Calls
from graftwork_serve.limits import Limits, Refusal, TaskRefusal, Usage

log = logging.getLogger("graftwork")

_GATHER_SECONDS = 0.002

Predict = Callable[[Sequence[Record], Mapping[str, Any]], list[Output]]


@dataclass(eq=False)
class _Job:
    """One request. Its rows are predicted in order, in one batch at a time."""

    rows: Sequence[Record]
    characters: Sequence[int]
    options: Mapping[str, Any]
    predict: Predict
    batch_key: tuple[str, int]
    """The options and the size class. Jobs share a batch only if this and `predict` are equal."""
    usage: Usage
    answer: asyncio.Future[list[Output]]
    batch_rows: int
    """The size limit of its next batch. Each failure halves it, until the bad row is in a batch of its own."""
    outputs: list[Output] = field(default_factory=list)
    running: int = 0
    """How many of its rows are in a batch now."""
    was_displaced: bool = False
    """Whether its call was dropped to make room for another job. If so, it may not do the same to others."""

    def refuse(self, refusal: Refusal) -> None:
        if not self.answer.done():
            self.answer.set_exception(refusal)


@dataclass(eq=False)
class _Batch:
    jobs: list[_Job]
    call: Call


class Batcher:
    def __init__(self, calls: Calls, limits: Limits) -> None:
        self._calls, self._limits = calls, limits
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
        predict: Predict,
        rows: Sequence[Record],
        characters: Sequence[int],
        options: Mapping[str, Any],
        usage: Usage,
    ) -> asyncio.Future[list[Output]]:
        """Queue one request. Cancelling the returned future withdraws its rows, even those being predicted."""
        self._limits.check_seconds(usage.seconds)
        if self.waiting + len(rows) > self._limits.queue:
            raise Refusal(f"The queue of {self._limits.queue:,} rows is full. Try again shortly.", 429)
        answer: asyncio.Future[list[Output]] = asyncio.get_running_loop().create_future()
        # Compared as JSON, because in Python True == 1 == 1.0, while a filter or a task may tell them apart.
        batch_key = json.dumps(options, sort_keys=True, default=repr), self._limits.size_class(sum(characters))
        self._forget_answered()
        self._jobs.append(_Job(rows, characters, options, predict, batch_key, usage, answer, self._limits.batch))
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
        """The job that has waited longest, if a thread is free or can be freed for it."""
        ready = [job for job in self._unanswered() if not job.running]
        if len(self._paused) < MAX_CALLS:
            return ready[0] if ready else None
        # Long calls occupy every thread. Drop the newest, which has done the least work, and restart it later.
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
        """Fill a batch with the next rows of `first`, and then of the waiting jobs that are like it."""
        rows: list[Record] = []
        room = self._limits.batch_characters
        others = [job for job in self._unanswered() if job is not first and not job.running]
        jobs = [job for job in [first, *others] if job.batch_key == first.batch_key and job.predict == first.predict]
        for job in jobs:
            for index in range(len(job.outputs), len(job.rows)):
                if rows and (len(rows) == first.batch_rows or job.characters[index] > room):
                    break
                rows.append(job.rows[index])
                room -= job.characters[index]
                job.running += 1
        self._jobs.sort(key=lambda job: job.running > 0)  # running jobs go to the back of the queue
        call = self._calls.new(lambda: _outputs_or_refusal(first, rows))
        return _Batch([job for job in jobs if job.running], call)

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
            self._settle(job)
        if len(batch.jobs) > 1 and not self._paused:
            await self._let_others_arrive()

    def _deliver(self, jobs: list[_Job], outputs: list[Output]) -> None:
        for job in jobs:
            own, outputs = outputs[: job.running], outputs[job.running :]
            job.outputs += own
            job.running = 0
            job.batch_rows = min(2 * job.batch_rows, self._limits.batch)
            job.usage.file_bytes += sum(len(content) for output in own for content in output.files.values())

    def _settle(self, job: _Job) -> None:
        """Answer the job if it is complete, or refuse it if it is over a limit. The time limit spares complete jobs."""
        try:
            self._limits.check_answer(job.usage.file_bytes)
            if len(job.outputs) < len(job.rows):
                self._limits.check_seconds(job.usage.seconds)
            elif not job.answer.done():
                job.answer.set_result(job.outputs)
        except Refusal as refusal:
            job.refuse(refusal)

    def _retry_in_halves(self, jobs: list[_Job], refusal: Refusal | None) -> None:
        """Retry a failed batch at half its size, or refuse its only row. `refusal` is `None` for a dropped call."""
        rows = sum(job.running for job in jobs)
        for job in jobs:
            job.running = 0
            if rows > 1:
                job.batch_rows = min(job.batch_rows, rows // 2)
            else:
                job.refuse(refusal or Refusal("The model gave no answer.", 500))

    async def _let_others_arrive(self) -> None:
        """Wait briefly for a fuller batch: clients that were answered together tend to ask again together."""
        before = -1
        while before < self.waiting < self._limits.batch:
            before = self.waiting
            await asyncio.sleep(_GATHER_SECONDS)


def _outputs_or_refusal(job: _Job, rows: list[Record]) -> list[Output] | Refusal:
    """Return an error instead of raising it, since its traceback would keep the batch's tensors during the retry."""
    try:
        return job.predict(rows, job.options)
    except UserError as error:
        return TaskRefusal(str(error))
    except (Exception, SystemExit) as error:
        # We cannot tell whether the input or the task is at fault. The message may hold paths, so it is only logged.
        if len(rows) == 1:
            log.warning("The task failed on a row: %r", first_line(error))
        return TaskRefusal(f"{rows[0].place}: the model cannot take this input ({type(error).__name__}).")
