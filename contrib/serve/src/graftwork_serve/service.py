"""What is served, and the way from a request to its model."""

from __future__ import annotations

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import torch
from starlette.requests import Request

from graftwork import Output, Record, Run, Task, UserError
from graftwork_serve.batcher import Batcher, Predict
from graftwork_serve.calls import Calls
from graftwork_serve.hookspecs import Work
from graftwork_serve.limits import Limits, Refusal, Usage
from graftwork_serve.options import Options
from graftwork_serve.rows import check_rows
from graftwork_serve.uploads import Uploads


def usage_of(request: Request) -> Usage:
    usage: Usage = request.scope.setdefault("graftwork.usage", Usage())
    return usage


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass  # a body that the route had no use for


class BaseService(ABC):
    """Use it in a `with`, which loads the model on a thread that runs it."""

    has_sides = takes_dimensions = False
    """Whether embeddings take the options `side` and `dimensions`."""

    def __init__(self, path: Path, device: torch.device, limits: Limits) -> None:
        self.name = path.resolve().name.encode(errors="replace").decode()
        self.created = round(path.stat().st_mtime)
        self.limits, self._device, self._session = limits, device, ExitStack()

    def __enter__(self) -> Self:
        self._calls = Calls(self._device)
        self.batcher = Batcher(self._run_batch, self._calls, self.limits)
        try:
            self._calls.first_thread.submit(self._load).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.close(self._session.close)

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """For `/health`."""

    @abstractmethod
    def describe(self) -> str:
        """For `/docs`."""

    @abstractmethod
    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        """Check a request's rows, and wait for their outputs."""

    @abstractmethod
    def _run_batch(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        """On one of the model's threads."""

    async def fault(self) -> str | None:
        """Why no request can be answered now, if that is so."""
        return None

    def _load(self) -> None:
        """What is to be done on such a thread before the first request."""

    async def _answer(
        self,
        request: Request,
        records: Sequence[Record],
        characters: Sequence[int],
        options: Mapping[str, Any],
        own_predict: Predict | None = None,
    ) -> list[Output]:
        answer = self.batcher.submit(records, characters, options, usage_of(request), own_predict)
        client_gone = asyncio.ensure_future(_disconnection(request))
        client_gone.add_done_callback(lambda _: answer.cancel())
        try:
            await asyncio.wait([answer])
        finally:
            client_gone.cancel()
        if answer.cancelled():
            raise Refusal("The client closed the connection.", 400)
        return answer.result()


class Service(BaseService):
    """A run. The routes of plugins get it as a `Served`."""

    def __init__(self, run: Run, options: Sequence[str], limits: Limits) -> None:
        super().__init__(run.path, run.device, limits)
        self.run, self.options = run, Options(run, options)
        self.task_name: str = run.manifest()["settings"]["task"]["name"]
        if type(run.task).predict is Task.predict:
            raise UserError(f'{run.path}: the task "{self.task_name}" does not predict, so there is nothing to serve.')
        self.has_sides = run.task.output == "embedding" and self.options.accepts("side", "query", "document")
        self.takes_dimensions = "dimensions" in self.options.open
        self.created = round(datetime.fromisoformat(run.manifest()["created"]).timestamp())

    def about(self) -> dict[str, Any]:
        return {"task": self.task_name, "output": self.run.task.output, "step": self.run.step}

    def describe(self) -> str:
        options = "".join(f"\n- `{name}`: {meaning}" for name, meaning in self.options.open.items()) or " none."
        return f"A run of the task `{self.task_name}`.\n\nOptions that a request may set:{options}"

    def _run_batch(self, rows: Sequence[Record], options: Mapping[str, Any]) -> list[Output]:
        return self.run.predict(rows, options)

    def _load(self) -> None:
        model, options = self.run.predictor, self.options.merge({})
        self._session.enter_context(self.run.inferring())  # held, so that the device is not set up for every batch
        if self.run.task.output == "values":
            return
        try:
            # Without a row to blame, a refusal is about the options: a vocoder's weights, say. No request could work.
            list(self.run.task.predict(model, [], self.run.options(options)))
        except UserError:
            raise
        except Exception:
            pass  # a task need not expect to be called without rows
        with suppress(Exception):  # only so that the first request is quick; the task need not know the word
            self.run.predict("one", options)

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        self.limits.check_rows(len(rows))
        with Uploads(self.run.task.file_fields) as uploads:
            records, characters = check_rows(uploads.in_rows(rows), self.run.task.file_fields, self.limits)
            options = self.options.merge(options)
            if max(characters) > self.limits.batch_characters and self.run.device.type == "cpu":
                options = self.options.for_long_rows(options)
            return await self._answer(request, records, characters, options)

    async def stream(
        self, request: Request, work: Work, row: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncIterator[Any]:
        records, characters = check_rows([row], self.run.task.file_fields, self.limits)
        chosen = self.run.options(self.options.merge(options))
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[tuple[int, Any] | None] = asyncio.Queue()

        def attempt(*_: object) -> list[Output]:
            numbers = itertools.count()

            def send(piece: Any) -> None:
                loop.call_soon_threadsafe(pieces.put_nowait, (next(numbers), piece))

            with self.run.inferring():
                work(records[0], chosen, send)
            return [Output({})]

        answer = asyncio.ensure_future(self._answer(request, records, characters, {}, attempt))
        answer.add_done_callback(lambda _: pieces.put_nowait(None))
        expected = 0
        try:
            while numbered := await pieces.get():
                number, piece = numbered
                if number == expected:  # a call that started again repeats its first pieces
                    expected += 1
                    yield piece
            answer.result()
        finally:
            answer.cancel()
