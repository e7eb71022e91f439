"""The bounds on what clients may ask, and the answer to a request that is refused."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    batch: int = 64
    queue: int = 2048
    chars: int = 32_768
    body: int = 2 * 2**20

    @classmethod
    def of(cls, output: str, **chosen: int | None) -> Limits:
        """A row of speech costs seconds, and its answer megabytes."""
        usual = cls(batch=8, queue=64, chars=4096) if output == "audio" else cls()
        return replace(usual, **{name: value for name, value in chosen.items() if value is not None})


class Refusal(Exception):
    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status
