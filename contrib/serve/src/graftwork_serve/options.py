"""The options of `predict` that a request may set: those that cannot name a file."""

from __future__ import annotations

import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from graftwork import UserError, suggest
from graftwork_serve.limits import Refusal
from graftwork_serve.privacy import without_folders

if TYPE_CHECKING:
    from graftwork import Run

_HEADROOM = 10
_SENTENCES_AT_ONCE = 2
_LARGEST_WITHOUT_DEFAULT = 10_000


class Options:
    def __init__(self, run: Run, given: Sequence[str]) -> None:
        """`given` is the operator's KEY=VALUE, which may be any option."""
        self._run, self._defaults = run, run.options(list(given))
        self._given = {key.strip().lstrip("+"): value for key, _, value in (text.partition("=") for text in given)}
        self._fields = run.task.PredictOptions.model_fields
        self.open = {
            name: field.description or ""
            for name, field in self._fields.items()
            if all(_is_harmless(kind, name) for kind in _alternatives(field.annotation))
        }
        """Their descriptions by name."""

    def accepts(self, name: str, *values: str) -> bool:
        """Whether a request may set the option `name` to each of these words."""
        if name not in self.open:
            return False
        words = [word for kind in _alternatives(self._fields[name].annotation) for word in typing.get_args(kind)]
        return all(value in words for value in values)

    def merge(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        if not asked:
            return self._given
        for name in asked:
            if name in self._fields and name not in self.open:
                raise Refusal(f"options.{name}: a request cannot set this. It is given when the server is started.")
            if name not in self.open:
                raise Refusal(f"options.{name}: there is no such option. {suggest(name, self.open)}")
        try:
            chosen = self._run.options(self._given | dict(asked))
        except UserError as error:
            raise Refusal(without_folders(f"options.{error}")) from error
        values = {name: getattr(chosen, name) for name in asked}
        for name, value in values.items():
            if isinstance(value, int | float) and (largest := self._largest(name)) and abs(value) > largest:
                raise Refusal(f"options.{name}: a request may set this to at most {largest:g}.")
        return self._given | values

    def for_long_rows(self, merged: Mapping[str, Any]) -> Mapping[str, Any]:
        """A task may split a long row, and work on `batch_size` of its sentences at once. That takes much memory."""
        if "batch_size" not in self.open:
            return merged
        most = self._defaults.batch_size if "batch_size" in self._given else _SENTENCES_AT_ONCE
        return {**merged, "batch_size": most}

    def _largest(self, name: str) -> float | None:
        """Where the task sets no upper limit, one request for a billion solver steps would hold the server for good."""
        limits, usual = self._fields[name].metadata, getattr(self._defaults, name)
        if name in ("seed", "speaker") or any(hasattr(limit, "le") or hasattr(limit, "lt") for limit in limits):
            return None
        kinds = list(_alternatives(self._fields[name].annotation))
        literal = any(typing.get_origin(kind) is Literal for kind in kinds)
        if usual and isinstance(usual, int | float) and not literal:
            return _HEADROOM * max(1, abs(usual))
        return _LARGEST_WITHOUT_DEFAULT if int in kinds or float in kinds else None


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    else:
        yield annotation


def _is_harmless(kind: Any, name: str) -> bool:
    if kind is str:
        return name == "speaker"
    if name == "compile":  # it would hold the server for minutes
        return False
    return kind in (bool, int, float, type(None)) or typing.get_origin(kind) is Literal
