"""Which options of `predict` a request may set. None of them can name a file."""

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
_MAX_WITHOUT_DEFAULT = 10_000
_OPERATOR_ONLY = ("compile",)
"""Options of a harmless type that a request may still not set. Compiling would block the server for minutes."""


class Options:
    def __init__(self, run: Run, given: Sequence[str]) -> None:
        """`given` holds the KEY=VALUE arguments of the command line, which may set any option."""
        self._run, self._defaults = run, run.options(list(given))
        self._given = {key.strip().lstrip("+"): value for key, _, value in (text.partition("=") for text in given)}
        self._fields = run.task.PredictOptions.model_fields
        self.allowed = {
            name: field
            for name, field in self._fields.items()
            if name not in _OPERATOR_ONLY and all(_is_harmless(kind, name) for kind in _alternatives(field.annotation))
        }

    def choices(self, name: str) -> set[Any]:
        """The literal values that a request may give the option `name`."""
        kinds = _alternatives(self.allowed[name].annotation) if name in self.allowed else []
        return {value for kind in kinds for value in typing.get_args(kind)}

    def merge(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Validate a request's options, and let them override those of the command line."""
        if not asked:
            return self._given
        for name in asked:
            if name in self._fields and name not in self.allowed:
                raise Refusal(f"options.{name}: a request cannot set this. It is given when the server is started.")
            if name not in self.allowed:
                raise Refusal(f"options.{name}: there is no such option. {suggest(name, self.allowed)}")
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
        """Lower `batch_size`. A task may split a long row and run that many sentences at once, using much memory."""
        if "batch_size" not in self.allowed:
            return merged
        most = self._defaults.batch_size if "batch_size" in self._given else _SENTENCES_AT_ONCE
        return {**merged, "batch_size": most}

    def _largest(self, name: str) -> float | None:
        """Our own cap where the task declares none, or a request for a billion solver steps would block the server."""
        field, usual = self._fields[name], getattr(self._defaults, name)
        if name in ("seed", "speaker") or any(hasattr(limit, "le") or hasattr(limit, "lt") for limit in field.metadata):
            return None
        if usual and isinstance(usual, int | float) and not self.choices(name):
            return _HEADROOM * max(1, abs(usual))
        return _MAX_WITHOUT_DEFAULT if {int, float}.intersection(_alternatives(field.annotation)) else None


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The types in a union, without their `Annotated` wrappers."""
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
    return kind in (bool, int, float, type(None)) or typing.get_origin(kind) is Literal
