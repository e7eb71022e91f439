"""Which trials there are, and whether their settings are valid."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import graftwork
from graftwork import Source, UserError, component, resolve_settings, track
from graftwork_sweep.axes import COMPONENTS, Axis, Choices, Interval

Point = dict[str, str]
"""The values that one trial gives to the settings that vary."""

MAX_TRIALS = 1000
_MAX_NAME_LENGTH = 100
_MAY_CHANGE = ("train.minutes", "train.follow_links")


@dataclass(frozen=True)
class Plan:
    task: str
    data: Path
    val: Path | None
    base: str | None
    preset: str | None
    config: list[Path]
    skip_bad: bool
    fixed: Mapping[str, str]
    axes: Mapping[str, Axis]
    search_seed: int | None
    """`None` for a grid."""

    def settings(self, point: Point) -> list[str]:
        return [f"{key}={value}" for key, value in self._applicable({**self.fixed, **point}).items()]

    def resolve(self, point: Point) -> dict[str, Any]:
        return resolve_settings(self.task, preset=self.preset, config=self.config, settings=self.settings(point))

    def trial(self, point: Point, run: Path) -> Callable[[], object]:
        return functools.partial(
            graftwork.train,
            self.task,
            self.data,
            val=self.val,
            out=run,
            base=self.base,
            preset=self.preset,
            config=self.config,
            settings=self.settings(point),
            skip_bad=self.skip_bad,
        )

    def grid(self) -> dict[str, Point]:
        """The trials by name, validated."""
        values = []
        for key, axis in self.axes.items():
            if isinstance(axis, Interval):
                raise UserError(f"{key}: an interval has no grid. Add --trials N to search it, or list values: a,b,c.")
            values.append(axis.values)
        if (size := math.prod(map(len, values))) > MAX_TRIALS:
            raise UserError(f"The grid has {size:,} trials, over {MAX_TRIALS:,}. Narrow it, or add --trials N.")
        points = [self.effective(dict(zip(self.axes, each, strict=True))) for each in itertools.product(*values)]
        named = {_name(point): point for point in points}
        for point in track(named.values(), "Checking settings", len(named)):
            self._validate(point)
        return named

    def for_search(self) -> Plan:
        """Validate each choice and interval end with each component, and mark the intervals of integer settings."""
        axes = dict(self.axes)
        first = {key: _extremes(axis)[0] for key, axis in axes.items()}
        for key, axis in self.axes.items():
            group = key.partition(".")[0]
            for chosen in [{group: name} for name in self._swept_components(group) if group != key] or [{}]:
                for value in _extremes(axis):
                    self._validate(first | chosen | {key: value})
            if isinstance(axis, Interval) and self._is_an_integer_setting(key, axis, first):
                axes[key] = replace(axis, whole=True)
        return replace(self, axes=axes)

    def effective(self, point: Point) -> Point:
        """The point without the settings that do not apply to its components."""
        applicable = self._applicable({**self.fixed, **point})
        return {key: value for key, value in point.items() if key in applicable}

    def require_inputs(self) -> None:
        if self.base is None and component("task", self.task).needs_base:
            raise UserError(f'--base is missing: "{self.task}" starts from a pretrained model. Name one.')
        for option, path in (("--data", self.data), ("--val", self.val)):
            if path and not os.path.exists(path) and not Source(path).is_sharded():
                raise UserError(f"{option} {path}: there is no such file or folder. Check the path.")

    def identity(self) -> dict[str, Any]:
        """What must stay the same for trials of different invocations to be comparable. A grid may grow."""
        searching = self.search_seed is not None
        config = b"".join(map(Path.read_bytes, self.config))
        return {
            "the task": self.task,
            "--data": os.path.abspath(self.data),
            "--val": self.val and os.path.abspath(self.val),
            "--base": os.path.abspath(self.base) if self.base and os.path.exists(self.base) else self.base,
            "--preset": self.preset,
            "--config": hashlib.sha256(config).hexdigest() if self.config else None,
            "--trials": searching,
            "--seed": self.search_seed,
            **{key: value for key, value in self.fixed.items() if key not in _MAY_CHANGE},
            **{key: _described(axis) if searching else True for key, axis in self.axes.items()},
        }

    def _validate(self, point: Point) -> None:
        try:
            self.resolve(point)
        except UserError as error:
            trial = " ".join(f"{key}={value}" for key, value in self.effective(point).items())
            raise UserError(f"{error}\nThis concerns the trial {trial}. Nothing was trained.") from error

    def _is_an_integer_setting(self, key: str, interval: Interval, first: Point) -> bool:
        """Compare the resolved settings at the interval's two ends, since a Hydra variable has no type of its own."""
        # Which settings a variable reaches may depend on another axis, such as `experiment=short,long`.
        points = [first]
        for other, axis in self.axes.items():
            if isinstance(axis, Choices):
                points += [first | {other: value} for value in _extremes(axis) if value != first[other]]
        for point in points:
            with suppress(UserError):  # two values may each be valid, but not together
                low, high = (self.resolve(point | {key: end}) for end in _extremes(interval))
                if _differ_in_an_integer(low, high):
                    return True
        return False

    def _swept_components(self, group: str) -> Sequence[str]:
        axis = self.axes.get(group)
        return axis.values if group in COMPONENTS and isinstance(axis, Choices) else ()

    def _applicable(self, settings: Point) -> Point:
        """Drop other components' settings: with `adapter=none,lora adapter.rank=8,16`, only LoRA trials get a rank."""

        def belongs_to_another(key: str) -> bool:
            group, field, *_ = *key.split("."), ""
            owners = [name for name in self._swept_components(group) if field in _fields(group, name)]
            return bool(owners) and settings[group] not in owners and _is_component(group, settings[group])

        return {key: value for key, value in settings.items() if not belongs_to_another(key)}


@functools.cache
def _fields(group: str, name: str) -> frozenset[str]:
    offered = graftwork.components(group)
    return frozenset(offered[name].Settings.model_fields if name in offered else ())


def _is_component(group: str, name: str) -> bool:
    """False if `name` is instead an option of a Hydra config group that has the same name."""
    return bool(_fields(group, name)) or name in ("none", "null")


def _extremes(axis: Axis) -> Sequence[str]:
    """The values to validate: both ends of an interval or a range, or else every choice."""
    if isinstance(axis, Interval):
        return axis.text(axis.low), axis.text(axis.high)
    return (axis.values[0], axis.values[-1]) if axis.ordered else axis.values


def _differ_in_an_integer(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return any(_differ_in_an_integer(one[key], other.get(key)) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return any(map(_differ_in_an_integer, one, other))
    return isinstance(one, int) and isinstance(other, int) and one != other


def _described(axis: Axis) -> Any:
    return asdict(axis) if isinstance(axis, Interval) else sorted(axis.values)  # shuffle() has a new order each time


def spelt_out(point: Point) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(point.items()))


def _name(point: Point) -> str:
    """The trial's folder name: its settings, or where those are not a safe name, a simplified form and a hash."""
    pairs = sorted(point.items())
    plain = ",".join("=".join(re.sub(r"[^a-z0-9._+-]+", "_", part.lower()) for part in pair) for pair in pairs)
    plain = plain[:_MAX_NAME_LENGTH].strip(".")
    if plain == spelt_out(point):
        return plain
    return f"{plain}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:8]}"
