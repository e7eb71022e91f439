"""The limits on requests, and the error that refuses one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from graftwork import UserError
from graftwork_serve.privacy import without_folders


@dataclass(frozen=True)
class Limits:
    batch: int = 64
    queue: int = 2048
    chars: int = 32_768
    body: int = 2 * 2**20
    answer: int = 128 * 2**20
    seconds: float = 600.0
    usual_chars: int = 256
    """The length of a typical row. A batch of longer rows holds fewer of them, which bounds its memory."""

    @classmethod
    def of(cls, output: str, takes_files: bool = False, /, **chosen: Any) -> Limits:
        """The defaults for a task, overridden by `chosen`. They are lower for speech and files, which cost more."""
        usual = cls(batch=8, queue=64, chars=4096, usual_chars=64) if output == "audio" else cls()
        if takes_files:
            usual = replace(usual, batch=8, queue=64, body=8 * 2**20)
        return replace(usual, **{name: value for name, value in chosen.items() if value is not None})

    @property
    def batch_characters(self) -> int:
        return self.batch * self.usual_chars

    @property
    def values(self) -> int:
        """How many fields and list elements the rows of one request may hold in all."""
        return max(self.queue, self.body // 8)

    @property
    def all_bodies(self) -> int:
        """The most bytes in bodies that are still arriving, and separately in those that wait for their answer."""
        return 24 * self.body

    def size_class(self, characters: int) -> int:
        """Only requests of one class share a batch, so that a short request never waits for a long one.

        The class is 0 up to half a typical row, and grows by one for each factor of four.
        """
        return math.ceil(math.log(max(1, 2 * characters / self.usual_chars), 4))

    @property
    def reranked_characters(self) -> int:
        """The limit on a query's length times its candidates, whose tokenization cannot be paused."""
        return self.body // 4

    def check_seconds(self, seconds: float) -> None:
        if seconds > self.seconds:
            cause = f"The request took over the limit of {self.seconds:g} seconds of the model's time"
            raise Refusal(f"{cause}. Ask for less at a time.")

    def check_answer(self, size: int) -> None:
        if size > self.answer:
            raise Refusal(f"The answer is over the limit of {self.answer:,} bytes. Ask for less at a time.")


@dataclass
class Usage:
    """What one request has cost so far. Streamed speech adds to it sentence by sentence."""

    seconds: float = 0.0
    file_bytes: int = 0


class Refusal(UserError):
    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


class TaskRefusal(Refusal):
    """The task, not the server, refused a row."""

    def __init__(self, message: str) -> None:
        super().__init__(without_folders(message))
