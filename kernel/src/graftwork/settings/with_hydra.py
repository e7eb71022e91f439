"""Configs that are Hydra's: a file with a `defaults:` list, or what `@hydra.main` hands over."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from graftwork.errors import UserError, first_line
from graftwork.settings.schema import GROUPS


def compose_file(file: Path, given: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The file's settings, and which of the `given` overrides were meant for its groups and variables."""
    if file.suffix != ".yaml":
        raise UserError(f"it has `defaults:`, and Hydra reads only .yaml. Name it {file.stem}.yaml.", place=str(file))
    with _explaining(str(file)), _context_of(file.parent):
        taken = [name for name, value in given.items() if name.startswith("~") or _is_option(file.parent, name, value)]
        overrides: list[str] = []
        for name in taken:  # one at a time, since an option may bring further groups
            listed = hydra.compose(file.name, overrides, return_hydra_config=True).hydra.runtime.choices
            if name.startswith("~"):
                overrides.append(name)
            else:
                overrides.append(f"{'' if name in listed else '+'}{name}={given[name]}")
        config = hydra.compose(file.name, overrides)

        # The other overrides are a layer of their own. Here they only feed interpolations, as text.
        written = OmegaConf.to_yaml(config)
        for name, value in given.items():
            if name not in taken and value != "???" and (_has(config, name) or _refers_to(written, name)):
                OmegaConf.update(config, name, _escaped(value), merge=False, force_add=True)
                if _is_variable(written, name.partition(".")[0]):
                    taken.append(name)
        return resolve(config, str(file), written), taken


def resolve(config: Any, place: str, written: str = "") -> Any:
    """Plain values, without the variables. `written` is its text before overrides replaced any reference."""
    written = written or OmegaConf.to_yaml(config)
    with _explaining(place):
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if not isinstance(values, dict):
        return values
    return {key: value for key, value in values.items() if not _is_variable(written, str(key))}


def _is_option(folder: Path, name: str, value: Any) -> bool:
    """`optimizer=sgd` chooses a component, unless the folder has such an option."""
    group = folder / name.partition("@")[0]
    return os.path.isdir(group) and (name not in GROUPS or os.path.isfile(group / f"{value}.yaml"))


def _is_variable(written: str, key: str) -> bool:
    """A key of the config's own, which others refer to."""
    return key.partition(".")[0] not in GROUPS and _refers_to(written, key)


def _refers_to(written: str, name: str) -> bool:
    return bool(re.search(rf"\$\{{\s*\.*{re.escape(name)}\s*[.\[}}]", written))


def _has(config: DictConfig, name: str) -> bool:
    """Whether it holds one value under this name, even a missing one (`???`)."""
    value: Any = OmegaConf.to_container(config)
    for key in name.split("."):
        if not isinstance(value, dict) or key not in value:
            return False
        value = value[key]
    return not isinstance(value, dict)


def _escaped(value: Any) -> Any:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value)) if isinstance(value, str) else value


@contextmanager
def _context_of(folder: Path) -> Iterator[None]:
    """Hydra's context is global and cannot nest, and the caller may be a Hydra application."""
    outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with hydra.initialize_config_dir(os.path.abspath(folder), job_name="graftwork", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


@contextmanager
def _explaining(place: str) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, RecursionError) as error:
        cause = re.split(r"Config search path|\s*object_type=", str(error))[0].strip() or first_line(error)
        raise UserError(f"Hydra cannot compose this. {cause}", place=place) from error
