"""Settings as people write them, flattened into entries that remember their place."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.errors import UserError
from graftwork.settings.files import Unquoted, read_config

Key = tuple[str, ...]
Overrides = Mapping[str, Any] | Sequence[str]
"""`{"optimizer.lr": 1e-4}`, the same nested or as Hydra's config, or `["optimizer.lr=1e-4"]`."""
ConfigFiles = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Entry:
    key: Key
    value: Any
    place: str = ""

    @property
    def name(self) -> str:
        return ".".join(self.key)

    def __str__(self) -> str:
        return f"{self.place}: {self.name}" if self.place else self.name


Layer = list[Entry]


def to_layer(overrides: Overrides | None, place: str = "", lines: Mapping[Key, int] | None = None) -> Layer:
    """Flatten settings as a person or a task wrote them."""

    def flatten(values: Mapping[str, Any], written: Key, key: Key) -> Iterator[Entry]:
        for name, value in values.items():
            path = (*key, *(name.split(".") if len(key) < 2 else [name]))  # deeper keys are users' text
            if isinstance(value, Mapping):
                yield from flatten(value, (*written, name), path)
            else:
                line = (lines or {}).get((*written, name))
                yield Entry(path, value, f"{place}:{line}" if line else place)

    if type(overrides).__module__.startswith("omegaconf"):
        from graftwork.settings import with_hydra

        return to_layer(with_hydra.resolve(overrides, place or "settings"), place)
    if isinstance(overrides, Mapping):
        return list(flatten(overrides, (), ()))
    layer = []
    for text in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = text.partition("=")
        is_removal = key.startswith("~")  # of an entry of a Hydra config
        if not (equals or is_removal) or not key.strip("+ "):
            raise UserError(f'"{text}" is not a setting. Write KEY=VALUE without spaces, such as train.epochs=3.')
        layer.append(Entry(tuple(key.strip().lstrip("+").split(".")), Unquoted(value), place))
    return layer


def user_layers(config: ConfigFiles | None, overrides: Overrides | None) -> list[Layer]:
    """A layer for each config file, in order, then one for the overrides."""
    files = [config] if isinstance(config, str | os.PathLike) else config or []
    layers, given, taken = [], to_layer(overrides), list[str]()
    for file in map(Path, files):
        values, lines = read_config(file)
        if "defaults" in values:
            from graftwork.settings import with_hydra  # Hydra takes a while to import

            values, for_hydra = with_hydra.compose_file(file, {entry.name: entry.value for entry in given})
            lines, taken = {}, taken + for_hydra
        layers.append(to_layer(values, str(file), lines))
    return [*layers, [entry for entry in given if entry.name not in taken]]
