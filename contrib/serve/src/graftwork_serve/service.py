"""A loaded run, and the way from a request to its task."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from starlette.requests import Request

from graftwork import Output, Run, Task, UserError
from graftwork_serve.batcher import Batcher
from graftwork_serve.calls import Calls
from graftwork_serve.limits import Limits, Refusal
from graftwork_serve.options import Options
from graftwork_serve.rows import check_rows


class Service:
    """Use it in a `with`, which loads the model on a thread that runs it."""

    def __init__(self, run: Run, options: Sequence[str], limits: Limits) -> None:
        self.run, self.limits, self.options = run, limits, Options(run, options)
        self.name = run.path.resolve().name.encode(errors="replace").decode()
        self.task_name: str = run.manifest()["settings"]["task"]["name"]
        if type(run.task).predict is Task.predict:
            raise UserError(f'{run.path}: the task "{self.task_name}" does not predict, so there is nothing to serve.')
        self.has_sides = run.task.output == "embedding" and self.options.accepts("side", "query", "document")
        self._session = ExitStack()

    def __enter__(self) -> Self:
        self._calls = Calls(self.run.device)
        self.batcher = Batcher(self.run.predict, self._calls, self.limits)
        try:
            self._calls.first_thread.submit(self._load).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.close(self._session.close)

    def _load(self) -> None:
        model, options = self.run.model, self.options.merge({})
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
        records, characters = check_rows(rows, self.run.task.file_fields, self.limits)
        options = self.options.merge(options)
        if max(characters) > self.limits.batch_characters and self.run.device.type == "cpu":
            options = self.options.for_long_rows(options)
        answer = self.batcher.submit(records, characters, options)
        client_gone = asyncio.ensure_future(request.receive())  # the body is read, so nothing else can arrive
        client_gone.add_done_callback(lambda _: answer.cancel())
        try:
            await asyncio.wait([answer])
        finally:
            client_gone.cancel()
        if answer.cancelled():
            raise Refusal("The client closed the connection.", 400)
        return answer.result()
