"""Parses Hydra's sweep syntax. Single values bypass Hydra's grammar. All values are returned as text for `train`."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, QuotedString
from hydra.errors import HydraException

from graftwork import UserError, components

COMPONENTS = ("adapter", "optimizer", "schedule", "device")
_MAX_VALUES = 10_000
_CALL = re.compile(r"\s*(choice|range|interval|tag|sort|shuffle|glob|int|float|str|bool)\s*\(")


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]
    ordered: bool = False
    """True for a range, whose neighbouring values a search may assume to give similar results."""


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool
    whole: bool

    def text(self, value: float) -> str:
        """The value as text, rounded to as few digits as the interval's width allows, so that it is easy to retype."""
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
            return typed  # a single value, which the kernel may accept even though Hydra does not
        raise UserError(
            f"{key}={typed}: this is not Hydra's sweep syntax ({str(error).splitlines()[0]}). Write a,b or "
            f"range(1,5) or interval(0,1). Text with commas, brackets or accents goes in quotes: \"{key}='a, b','ç'\"."
        ) from error
    if not parsed.is_sweep_override():
        return typed if typed.startswith(("[", "{")) else _text(parsed.value())
    if parsed.is_interval_sweep():
        return _interval(key, typed, parsed.value())
    values = _values(key, typed, parsed)
    if not values or len(values) > _MAX_VALUES:
        cause = f"over {_MAX_VALUES:,} values. Use interval(LOW,HIGH)" if values else "no value. Widen it"
        raise UserError(f"{key}={typed}: this gives {cause}.")
    return Choices(tuple(dict.fromkeys(values)), ordered=parsed.is_range_sweep())


def _interval(key: str, typed: str, sweep: Any) -> Interval:
    log = "log" in sweep.tags
    if sweep.tags - {"log"}:
        raise UserError(f"{key}={typed}: the only tag is log. Write tag(log,interval(LOW,HIGH)).")
    if not (0 if log else -math.inf) < sweep.start < sweep.end < math.inf:
        raise UserError(f"{key}={typed}: give the lower end first, then a higher one{', both above 0' if log else ''}.")
    return Interval(sweep.start, sweep.end, log, whole=isinstance(sweep.start, int))


def _values(key: str, typed: str, parsed: Override) -> list[str]:
    if isinstance(pattern := parsed.value(), Glob):
        if key not in COMPONENTS:
            raise UserError(
                f"{key}: glob() chooses among components, so it is for {', '.join(COMPONENTS)}. List the values."
            )
        return pattern.filter(sorted(components(key)))
    try:
        values = list(itertools.islice(parsed.sweep_iterator(), _MAX_VALUES + 1))
    except (HydraException, ValueError, ArithmeticError) as error:
        raise UserError(f"{key}={typed}: this range cannot be enumerated. Write range(START,STOP,STEP).") from error
    if parsed.is_range_sweep():  # 0.1 + 0.2 is meant to be 0.3
        return [_text(float(f"{value:.12g}") if isinstance(value, float) else value) for value in values]
    # Numbers stay as they were typed: 1e-4 is not spelt 0.0001, and the text 1.10 does not become 1.1.
    pieces = [piece.strip() for piece in re.sub(r"^\s*choice\s*\((.*)\)\s*$", r"\1", typed).split(",")]
    plain = len(pieces) == len(values) and not any("(" in piece for piece in pieces)
    return [pieces[n] if plain and isinstance(value, int | float) else _text(value) for n, value in enumerate(values)]


def _text(value: Any) -> str:
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=_text)
