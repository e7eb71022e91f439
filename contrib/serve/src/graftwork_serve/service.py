"""What a server serves, and the path from a request to the model."""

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
from graftwork_serve.rows import checked_rows


def usage_of(request: Request) -> Usage:
    usage: Usage = request.scope.setdefault("graftwork.usage", Usage())
    return usage


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass  # part of a body that the route did not read


class BaseService(ABC):
    """A run or an index. Entering it with `with` loads the model, on one of the threads that will run it."""

    about: dict[str, Any]
    """What `/health` reports."""
    description: str
    """What `/docs` shows."""
    embeds = reranks = False
    """Whether it gets the routes for embeddings, and those for reranking."""
    has_sides = takes_dimensions = False
    """Whether embeddings take the options `side` and `dimensions`."""

    def __init__(self, path: Path, device: torch.device, limits: Limits) -> None:
        self.name = path.resolve().name.encode(errors="replace").decode()
        self.created = round(path.stat().st_mtime)
        self.limits, self._device, self._session = limits, device, ExitStack()

    def __enter__(self) -> Self:
        self._calls = Calls(self._device)
        self.batcher = Batcher(self._calls, self.limits)
        try:
            self._calls.first_thread.submit(self._load).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.close(self._session.close)

    @abstractmethod
    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        """Check a request's rows, and wait for their outputs."""

    async def fault(self) -> str | None:
        """Why no request can be answered at the moment, or `None` if all is well."""
        return None

    def _load(self) -> None:
        """Runs on a model thread before the first request."""

    async def _answer(
        self,
        request: Request,
        predict: Predict,
        records: Sequence[Record],
        characters: Sequence[int],
        options: Mapping[str, Any],
    ) -> list[Output]:
        """Queue the rows and wait for their outputs. They are withdrawn if the client disconnects."""
        answer = self.batcher.submit(predict, records, characters, options, usage_of(request))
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
        self.embeds, self.reranks = run.task.output == "embedding", run.task.output == "score"
        self.has_sides = self.embeds and self.options.choices("side") >= {"query", "document"}
        self.takes_dimensions = "dimensions" in self.options.allowed
        self.created = round(datetime.fromisoformat(run.manifest()["created"]).timestamp())
        self.about = {"task": self.task_name, "output": run.task.output, "step": run.step}
        listed = "".join(f"\n- `{name}`: {field.description or ''}" for name, field in self.options.allowed.items())
        self.description = f"A run of the task `{self.task_name}`.\n\nOptions that a request may set:"
        self.description += listed or " none."

    def _load(self) -> None:
        model, options = self.run.predictor, self.options.merge({})
        self._session.enter_context(self.run.inferring())  # once, instead of setting the device up for every batch
        if self.run.task.output == "values":
            return
        try:
            # With no rows, a UserError must be about the options, such as a vocoder's weights. No request could work.
            list(self.run.task.predict(model, [], self.run.options(options)))
        except UserError:
            raise
        except Exception:
            pass  # a task need not expect to be called without rows
        with suppress(Exception):  # a warm-up for the first request; the task may well refuse this text
            self.run.predict("one", options)

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        with checked_rows(rows, self.limits, self.run.task.file_fields) as (records, characters):
            options = self.options.merge(options)
            if max(characters) > self.limits.batch_characters and self.run.device.type == "cpu":
                options = self.options.for_long_rows(options)
            return await self._answer(request, self.run.predict, records, characters, options)

    async def stream(
        self, request: Request, work: Work, row: Mapping[str, Any], options: Mapping[str, Any]
    ) -> AsyncIterator[Any]:
        chosen = self.run.options(self.options.merge(options))
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[tuple[int, Any] | None] = asyncio.Queue()

        def attempt(records: Sequence[Record], _: object) -> list[Output]:
            numbers = itertools.count()

            def send(piece: Any) -> None:
                loop.call_soon_threadsafe(pieces.put_nowait, (next(numbers), piece))

            with self.run.inferring():
                work(records[0], chosen, send)
            return [Output({})]

        with checked_rows([row], self.limits, self.run.task.file_fields) as (records, characters):
            answer = asyncio.ensure_future(self._answer(request, attempt, records, characters, {}))
            answer.add_done_callback(lambda _: pieces.put_nowait(None))
            expected = 0
            try:
                while numbered := await pieces.get():
                    number, piece = numbered
                    if number == expected:  # a restarted call sends its first pieces again
                        expected += 1
                        yield piece
                answer.result()
            finally:
                answer.cancel()
