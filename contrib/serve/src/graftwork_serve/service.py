"""A loaded run, and the checks between a request and its task."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Self

from starlette.requests import Request

from graftwork import Output, Record, Run, Task, UserError
from graftwork_serve.batcher import Batcher
from graftwork_serve.limits import Limits, Refusal
from graftwork_serve.options import Options

_DEEPEST = 16


class Service:
    """Use it in a `with`, which loads the model on the thread that runs it."""

    def __init__(self, run: Run, options: Sequence[str], limits: Limits) -> None:
        self.run, self.limits, self.options = run, limits, Options(run, options)
        self.name = run.path.resolve().name.encode(errors="replace").decode()
        self.task_name: str = run.manifest()["settings"]["task"]["name"]
        if type(run.task).predict is Task.predict:
            raise UserError(f'{run.path}: the task "{self.task_name}" does not predict, so there is nothing to serve.')
        self._thread = ThreadPoolExecutor(1, "graftwork-predict")
        self._session = ExitStack()
        self.batcher = Batcher(run.predict, self._thread, limits)

    def __enter__(self) -> Self:
        try:
            self._thread.submit(self._load).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.submit(self._session.close)
        self._thread.shutdown()

    def _load(self) -> None:
        _ = self.run.model
        self._session.enter_context(self.run.inferring())  # held, so that the device is not set up for every batch
        if self.run.task.output != "values":
            with suppress(Exception):  # only to load tokenizers and vocoders now; the task need not know the word
                self.run.predict("one", self.options.merge({}))

    async def predict(
        self, request: Request, rows: Sequence[str | Mapping[str, Any]], options: Mapping[str, Any]
    ) -> list[Output]:
        if not 1 <= len(rows) <= self.limits.queue:
            raise Refusal(f"A request holds 1 to {self.limits.queue:,} rows, and this one has {len(rows):,}.")
        records = [self._record(row, number) for number, row in enumerate(rows, start=1)]
        answer = self.batcher.submit(records, self.options.merge(options))
        client_gone = asyncio.ensure_future(request.receive())  # the body is read, so nothing else can arrive
        client_gone.add_done_callback(lambda _: answer.cancel())
        try:
            await asyncio.wait([answer])
        finally:
            client_gone.cancel()
        if answer.cancelled():
            raise Refusal("The client closed the connection.", 400)
        return answer.result()

    def _record(self, row: str | Mapping[str, Any], number: int) -> Record:
        place, fields = f"row {number}", {"text": row} if isinstance(row, str) else row
        record = Record(fields, place)
        if len(record) < len(fields):
            raise Refusal(f"{place}: two fields differ only in letter case or spacing. Keep one.")
        for name in self.run.task.file_fields:
            if name in record:
                raise Refusal(f'{place}: "{name}" names a file, which a request cannot do. Leave it out.')
        for name, value in fields.items():
            if (length := _characters(value, place)) > self.limits.chars:
                cause = f"has {length:,} characters, over the limit of {self.limits.chars:,}"
                raise Refusal(f'{place}: "{name}" {cause}. Shorten it.')
        if not fields or (fields.keys() == {"text"} and not str(fields["text"] or "").strip()):
            raise Refusal(f"{place}: it is empty. Fill it in.")
        # Numbered within the request, never the batch: a task may seed its draws from the id.
        has_id = any(record.get(name) not in (None, "") for name in ("id", "_id"))
        return record if has_id else Record({**record, "id": str(number)}, place)


def _characters(value: Any, place: str, depth: int = 0) -> int:
    if isinstance(value, str):
        return len(value)
    if depth > _DEEPEST or (isinstance(value, float) and not math.isfinite(value)):
        raise Refusal(f"{place}: it holds a number that is too large, or is nested too deeply.")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return sum(max(1, _characters(part, place, depth + 1)) for part in value)
    return 1
