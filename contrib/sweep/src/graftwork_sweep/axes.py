"""Hydra's sweep syntax. Only a sweep meets its grammar; every value leaves here as text, as `train` takes it."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, QuotedString
from hydra.errors import HydraException

from graftwork import UserError, components

COMPONENTS = ("adapter", "optimizer", "schedule", "device")
_MOST_VALUES = 10_000
_CALL = re.compile(r"\s*(choice|range|interval|tag|sort|shuffle|glob|int|float|str|bool)\s*\(")


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]
    ordered: bool = False
    """A range: a search may take neighbours to be alike."""


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool
    whole: bool

    def text(self, value: float) -> str:
        """Rounded, to be read and typed again, as far as the interval's width allows."""
        if self.whole:
            return str(round(value))
        digits = 4 + max(0, round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return _text(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


Axis = Choices | Interval


def read_arguments(arguments: Iterable[str]) -> tuple[dict[str, str], dict[str, Axis]]:
    """The settings that all trials share, and those that vary."""
    read: dict[str, str | Axis] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        key = key.strip().lstrip("+")
        if not equals or not key:
            raise UserError(
                f'"{argument}" is not a setting. Write KEY=VALUE,VALUE without spaces: optimizer.lr=1e-4,3e-4.'
            )
        key = key.removesuffix(".name") if key.removesuffix(".name") in COMPONENTS else key
        if key in read:
            raise UserError(f"{key}: it is given twice. Give it once, with commas between the values to try.")
        read[key] = _read_value(key, value)
    fixed = {key: value for key, value in read.items() if isinstance(value, str)}
    return fixed, {key: value for key, value in read.items() if not isinstance(value, str)}


def _read_value(key: str, typed: str) -> str | Axis:
    is_call, is_quoted = _CALL.match(typed), typed.startswith(("'", '"'))
    if not (is_call or is_quoted or "," in typed):
        return typed
    try:
        parsed = OverridesParser.create().parse_override(f"key={typed}")
    except (HydraException, RecursionError) as error:
        if not is_call and ("," not in typed or re.fullmatch(r"\[[^][]*\]|\{[^{}]*\}", typed)):
            return typed  # one value, and the kernel reads more than Hydra's grammar does
        raise UserError(
            f"{key}={typed}: this is not Hydra's sweep syntax ({str(error).splitlines()[0]}). Write a,b or "
            f"range(1,5) or interval(0,1). Text with commas, brackets or accents goes in quotes: \"{key}='a, b','ç'\"."
        ) from error
    if not parsed.is_sweep_override():
        return typed if typed.startswith(("[", "{")) else _text(parsed.value())
    if parsed.is_interval_sweep():
        return _interval(key, typed, parsed.value())
    choices = _choices(key, typed, parsed)
    if not choices.values or len(choices.values) > _MOST_VALUES:
        cause = f"over {_MOST_VALUES:,} values. Use interval(LOW,HIGH)" if choices.values else "no value. Widen it"
        raise UserError(f"{key}={typed}: this gives {cause}.")
    return replace(choices, values=tuple(dict.fromkeys(choices.values)))


def _interval(key: str, typed: str, sweep: Any) -> Interval:
    log = "log" in sweep.tags
    if sweep.tags - {"log"}:
        raise UserError(f"{key}={typed}: the only tag is log. Write tag(log,interval(LOW,HIGH)).")
    if not (0 if log else -math.inf) < sweep.start < sweep.end < math.inf:
        raise UserError(f"{key}={typed}: give the lower end first, then a higher one{', both above 0' if log else ''}.")
    return Interval(sweep.start, sweep.end, log, whole=isinstance(sweep.start, int))


def _choices(key: str, typed: str, parsed: Override) -> Choices:
    if isinstance(pattern := parsed.value(), Glob):
        return Choices(tuple(pattern.filter(_component_names(key))))
    try:
        values = list(itertools.islice(parsed.sweep_iterator(), _MOST_VALUES + 1))
    except (HydraException, ValueError, ArithmeticError) as error:
        raise UserError(f"{key}={typed}: this range cannot be enumerated. Write range(START,STOP,STEP).") from error
    if parsed.is_range_sweep():  # 0.1 + 0.2 is meant to be 0.3
        return Choices(tuple(_text(float(f"{v:.12g}") if isinstance(v, float) else v) for v in values), ordered=True)
    # Numbers stay as they were typed: 1e-4 is not spelt 0.0001, and the text 1.10 does not become 1.1.
    pieces = [piece.strip() for piece in re.sub(r"^\s*choice\s*\((.*)\)\s*$", r"\1", typed).split(",")]
    plain = len(pieces) == len(values) and not any("(" in piece for piece in pieces)
    return Choices(tuple(pieces[n] if plain and isinstance(v, int | float) else _text(v) for n, v in enumerate(values)))


def _component_names(key: str) -> list[str]:
    if key not in COMPONENTS:
        raise UserError(
            f"{key}: glob() chooses among components, so it is for {', '.join(COMPONENTS)}. List the values."
        )
    return sorted(components(key))


def _text(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=lambda quoted: quoted.text)
    )
