"""Settings as people write them, flattened into entries that remember their place."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.errors import UserError, first_line
from graftwork.settings.files import Unquoted, read_config

Key = tuple[str, ...]
Overrides = Mapping[str, Any] | Sequence[str]
"""`{"optimizer.lr": 1e-4}`, the same nested or as Hydra's config, or `["optimizer.lr=1e-4"]`."""
ConfigFiles = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

GROUPS = ("task", "adapter", "optimizer", "schedule", "device", "train")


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
        from omegaconf import OmegaConf

        return to_layer(OmegaConf.to_container(overrides, resolve=True), place)  # type: ignore[arg-type]
    if isinstance(overrides, Mapping):
        return list(flatten(overrides, (), ()))
    layer = []
    for text in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = text.partition("=")
        if not equals or not key.strip("+ "):
            raise UserError(f'"{text}" is no setting. Write KEY=VALUE without spaces, such as train.epochs=3.')
        layer.append(Entry(tuple(key.strip().lstrip("+").split(".")), Unquoted(value), place))
    return layer


def user_layers(config: ConfigFiles | None, overrides: Overrides | None) -> list[Layer]:
    """A layer for each config file, in order, then one for the overrides."""
    files = [config] if isinstance(config, str | os.PathLike) else config or []
    layers, given, taken = [], to_layer(overrides), list[Entry]()
    for file in map(Path, files):
        values, lines = read_config(file)
        if "defaults" in values:
            values, for_hydra = _compose_with_hydra(file, given)
            lines, taken = {}, taken + for_hydra
        layers.append(to_layer(values, str(file), lines))
    return [*layers, [entry for entry in given if entry not in taken]]


def _compose_with_hydra(file: Path, given: Layer) -> tuple[Any, Layer]:
    """The file's settings, and those of the `given` entries that were meant for its groups and variables."""
    import hydra
    from hydra.core.global_hydra import GlobalHydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    def chooses_option(entry: Entry) -> bool:
        """`optimizer=sgd` is ours, unless the folder has such an option."""
        group = file.parent / entry.name
        return group.is_dir() and (entry.name not in GROUPS or (group / f"{entry.value}.yaml").is_file())

    # Hydra's context is global and cannot nest, and the caller may be a Hydra application.
    outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with hydra.initialize_config_dir(os.path.abspath(file.parent), job_name="graftwork", version_base="1.3"):
            taken, choices = [entry for entry in given if chooses_option(entry)], list[str]()
            for entry in taken:  # one at a time, since an option may bring further groups
                listed = hydra.compose(file.name, choices, return_hydra_config=True).hydra.runtime.choices
                choices.append(f"{'' if entry.name in listed else '+'}{entry.name}={entry.value}")
            composed = hydra.compose(file.name, choices)
            # A key of the file's own, which others refer to, is a variable and no setting.
            written = OmegaConf.to_yaml(composed)
            variables = [key for key in map(str, composed) if key not in GROUPS and f"${{{key}" in written]
            present = {entry.key for entry in to_layer(OmegaConf.to_container(composed))}  # type: ignore[arg-type]
            for entry in given:
                if entry not in taken and entry.key in present:  # so that interpolations see it; as text
                    text = entry.value.replace("${", "\\${") if isinstance(entry.value, str) else entry.value
                    OmegaConf.update(composed, entry.name, text, merge=False)
                    if entry.key[0] in variables:
                        taken.append(entry)
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("Config search path")[0].strip() or first_line(error)
        raise UserError(f"Hydra cannot compose this. {cause}", place=str(file)) from error
    finally:
        GlobalHydra.instance().hydra = outer
    return {key: value for key, value in values.items() if key not in variables}, taken
