"""Hydra configs: a file with a `defaults:` list, or the config that `@hydra.main` passes."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from graftwork.errors import UserError, first_line
from graftwork.settings.files import MAX_CHARACTERS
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
        merged = GlobalHydra.instance().config_loader().compute_defaults_list(file.name, overrides, RunMode.RUN)
        included = [file, *(file.parent / f"{entry.config_path}.yaml" for entry in merged.defaults)]

        # The other overrides are a layer of their own. Here they only feed interpolations, as text.
        others = {name: value for name, value in given.items() if name not in taken and value != "???"}
        names = [*config, *others, *(name.partition(".")[0] for name in others)]
        variables = _variables(names, _sources(config, included, file.parent))
        written = OmegaConf.to_yaml(config)
        for name, value in others.items():
            if _has(config, name) or name in variables or _refers_to(written, name):
                OmegaConf.update(config, name, _escaped(value), merge=False, force_add=True)
                if name.partition(".")[0] in variables:
                    taken.append(name)
        return _settings(config, variables), taken


def resolve(config: Any, place: str) -> Any:
    """Plain values of a config that the caller composed, without its variables."""
    with _explaining(place):
        if not isinstance(config, DictConfig):
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        folder = _folder_of_the_application()
        included = folder.glob("*.yaml") if folder else []
        variables = _variables(config, _sources(config, included, folder))
        return _settings(config, variables)


def _settings(config: DictConfig, variables: set[str]) -> dict[Any, Any]:
    """A variable that no setting uses is never evaluated, so it may be missing (`???`)."""
    values = {key: config[key] for key in config if key not in variables}
    return {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


def _folder_of_the_application() -> Path | None:
    """Where the configs are, under `@hydra.main` or `hydra.initialize`."""
    if not GlobalHydra.instance().is_initialized():
        return None
    sources = GlobalHydra.instance().config_loader().get_sources()
    return next((Path(each.path) for each in sources if each.provider == "main" and each.scheme() == "file"), None)


def _is_option(folder: Path, name: str, value: Any) -> bool:
    """`optimizer=sgd` chooses a component, unless the folder has such an option."""
    group = folder / name.partition("@")[0]
    return os.path.isdir(group) and (name not in GROUPS or os.path.isfile(group / f"{value}.yaml"))


def _sources(config: DictConfig, included: Iterable[Path], folder: Path | None) -> Iterator[str]:
    """The composed config, then the files: an interpolation may be overridden, or in an option that was not chosen."""
    yield OmegaConf.to_yaml(config)
    options = [folder.glob("*/*.yaml"), folder.glob("*/*/*.yaml")] if folder else []
    for file in filter(os.path.isfile, itertools.chain(included, *options)):
        with suppress(OSError), file.open(encoding="utf-8", errors="replace") as opened:
            yield re.sub(r"(?m)(^|\s)#.*", "", opened.read(MAX_CHARACTERS))


def _variables(keys: Iterable[Any], sources: Iterable[str]) -> set[str]:
    """Those of the keys that are outside the groups of settings, and that an interpolation refers to."""
    candidates = {str(key) for key in keys if str(key).partition(".")[0] not in GROUPS}
    variables: set[str] = set()
    for text in sources:
        variables |= {key for key in candidates if _refers_to(text, key)}
        if variables == candidates:
            break
    return variables


def _refers_to(text: str, name: str) -> bool:
    resolver = r"(oc\.(select|dict\.keys|dict\.values)\s*:\s*)?"  # those that take a key
    return bool(re.search(rf"\$\{{\s*{resolver}\.*{re.escape(name)}\s*[.,\[}}]", text))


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
