"""Finding plugins and what they offer. One bad plugin never takes the others down. Imports no torch."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from graftwork import hookspecs
from graftwork.errors import UserError, first_line, suggest
from graftwork.events import Event
from graftwork.hookspecs import Component

log = logging.getLogger("graftwork")

_BASES = {
    "task": "graftwork.task:Task",
    "adapter": "graftwork.adapter:Adapter",
    "optimizer": "graftwork.optimizer:Optimizer",
    "schedule": "graftwork.optimizer:Schedule",
    "device": "graftwork.device:Device",
}


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    module: ModuleType | None = None
    problems: list[str] = field(default_factory=list)
    disabled: bool = False


@dataclass(frozen=True)
class Offer:
    kind: str
    component: Component
    plugin: Plugin
    ready: type | None = None
    """The class itself, where it was handed over instead of named."""

    def load(self) -> Any:
        whose = f'The {self.kind} "{self.component.name}" of {self.plugin.distribution}'
        try:
            loaded = self.ready or pkgutil.resolve_name(self.component.target)
        except Exception as error:
            raise UserError(f"{whose} cannot be imported ({first_line(error)}). Reinstall or update it.") from error
        if self.kind in _BASES:
            base = pkgutil.resolve_name(_BASES[self.kind])
            if not (isinstance(loaded, type) and issubclass(loaded, base)):
                raise UserError(f"{whose} is not a subclass of graftwork.{base.__name__}. Update the plugin.")
            if inspect.isabstract(loaded):
                missing = ", ".join(sorted(getattr(loaded, "__abstractmethods__", ())))
                raise UserError(f"{whose} lacks the methods {missing}. Write them.")
        return loaded


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("graftwork")
        self.manager.add_hookspecs(hookspecs)
        self.plugins: list[Plugin] = []
        self.offers: list[Offer] = []
        self.unpackaged: list[str] = []
        """The files and classes given to `register`, which worker processes must register too."""
        disabled = {_canonical(name) for name in os.environ.get("GRAFTWORK_DISABLE", "").split(",")}
        for point in sorted(importlib.metadata.entry_points(group="graftwork"), key=lambda p: (p.name, p.value)):
            assert point.dist is not None
            plugin = Plugin(point.name, point.dist.name, point.dist.version)
            plugin.disabled = bool(disabled & {_canonical(point.name), _canonical(point.dist.name)})
            self.plugins.append(plugin)
            if plugin.disabled:
                continue
            if unmet := _unmet_kernel(point.dist):
                plugin.problems.append(unmet)
                continue
            try:
                plugin.module = point.load()
            except (Exception, SystemExit) as error:
                plugin.problems.append(f"it cannot be imported ({first_line(error)})")
        self._admit(self.plugins)

    @property
    def kinds(self) -> list[str]:
        """task, adapter, … and the kinds that plugins added."""
        hooks = vars(self.manager.hook).items()
        return [name[10:-1] for name, hook in hooks if re.fullmatch(r"graftwork_\w+s", name) and _offers(hook)]

    def of_kind(self, kind: str) -> list[Offer]:
        """What users are shown: a name that starts with `_` works, and is not listed."""
        shown = (offer for offer in self.offers if offer.kind == kind and not offer.component.name.startswith("_"))
        return sorted(shown, key=lambda offer: offer.component.name)

    def find(self, kind: str, name: str) -> Offer:
        offers = self.of_kind(kind)
        found = [offer for offer in self.offers if (offer.kind, offer.component.name) == (kind, name)]
        if len(found) > 1:
            raise UserError(
                f'The {kind} "{name}" is offered by {" and ".join(offer.plugin.distribution for offer in found)}. '
                f"Uninstall one, or turn it off with GRAFTWORK_DISABLE={found[-1].plugin.distribution}."
            )
        if not found:
            broken = [f"\nThe plugin {p.distribution} is broken: {p.problems[0]}." for p in self.plugins if p.problems]
            raise UserError(
                f'There is no {kind} "{name}". {suggest(name, (offer.component.name for offer in offers))} '
                f"Others come with plugins: install one, or pass its file with --plugin.{''.join(broken)}"
            )
        return found[0]

    def versions(self, chosen: Mapping[str, str]) -> dict[str, str]:
        """Of the plugins that offer the `chosen` component of each kind, and of the libraries that they ask for."""
        from packaging.requirements import Requirement

        plugins = [self.find(kind, name).plugin for kind, name in chosen.items()]
        pending = [plugin.distribution for plugin in plugins if plugin.version != "0"]
        own, versions = set(pending), dict[str, str]()
        while pending:
            if (name := pending.pop()) not in versions:
                with suppress(importlib.metadata.PackageNotFoundError):
                    found = importlib.metadata.distribution(name)
                    versions[name] = found.version
                    needs = found.requires if name in own or name.startswith("graftwork") else None
                    pending += [need.name for need in map(Requirement, needs or []) if need.marker is None]
        return dict(sorted(versions.items()))

    def add(self, plugin: Plugin, classes: dict[str, type]) -> None:
        """Take a plugin that is not installed. Its classes replace earlier ones that came this way."""
        self.plugins.append(plugin)
        self._admit([plugin])
        if plugin.problems:
            self.plugins.remove(plugin)
            raise UserError(f"--plugin {plugin.distribution}: {plugin.problems[0]}.")
        for name, cls in classes.items():
            if kind := _kind_of(cls):
                summary = (cls.__doc__ or "").strip().partition("\n")[0]
                self.offers = [o for o in self.offers if not (o.ready and (o.kind, o.component.name) == (kind, name))]
                self.offers.append(Offer(kind, Component(name, summary, ""), plugin, cls))

    def tell(self, event: Event, dropped: set[str]) -> None:
        """Pass an event to each observer that is not among this run's `dropped`."""
        for observer in self.manager.hook.graftwork_event.get_hookimpls():
            if observer.plugin_name not in dropped:
                try:
                    observer.function(*[event][: len(observer.argnames)])
                except Exception as error:
                    dropped.add(observer.plugin_name)
                    log.warning("The observer %s failed and is dropped: %s", observer.plugin_name, first_line(error))

    def _admit(self, plugins: list[Plugin]) -> None:
        # All hooks must be declared before any implementation is judged unknown.
        for stage in (self._register, self._check_hooks, self._collect):
            for plugin in plugins:
                if plugin.module is None or plugin.problems:
                    continue
                try:
                    stage(plugin, plugin.module)
                except Exception as error:
                    explained = isinstance(error, UserError | pluggy.PluginValidationError)
                    plugin.problems.append(" ".join(str(error).split()) if explained else first_line(error))
                    if self.manager.is_registered(plugin.module):
                        self.manager.unregister(plugin.module)

    def _register(self, plugin: Plugin, module: ModuleType) -> None:
        self.manager.register(module, f"{plugin.distribution}:{plugin.name}")
        for hook in self.manager.hook.graftwork_addhooks.get_hookimpls():
            if hook.plugin is module:
                hook.function(*[self.manager][: len(hook.argnames)])

    def _check_hooks(self, plugin: Plugin, module: ModuleType) -> None:
        declared = [name for name, hook in vars(self.manager.hook).items() if hook.has_spec()]
        for name, member in vars(module).items():
            if not inspect.isfunction(member) or hasattr(member, "graftwork_spec"):
                continue
            options = getattr(member, "graftwork_impl", None)
            if options is None and name in declared:
                raise UserError(f"{name} lacks the decorator @graftwork.hookimpl")
        for caller in self.manager.get_hookcallers(module) or []:
            optional = all(hook.optionalhook for hook in caller.get_hookimpls() if hook.plugin is module)
            if caller.name not in declared and not optional:
                raise UserError(f"it implements the unknown hook {caller.name}. {suggest(caller.name, declared)[:-1]}")

    def _collect(self, plugin: Plugin, module: ModuleType) -> None:
        offers: list[Offer] = []
        for kind in self.kinds:
            for hook in getattr(self.manager.hook, f"graftwork_{kind}s").get_hookimpls():
                if hook.plugin is module:
                    offered = hook.function()
                    if not isinstance(offered, list | tuple) or not all(map(_is_component, offered)):
                        raise UserError(f'graftwork_{kind}s must return [Component(name, summary, "module:Class")]')
                    offers += [Offer(kind, component, plugin) for component in offered]
        self.offers += offers


@functools.cache
def get_registry() -> Registry:
    return Registry()


def component(kind: str, name: str) -> Any:
    """Import the component that a plugin offers as `name` through the hook `graftwork_KINDs`."""
    return get_registry().find(kind, name).load()


def components(kind: str) -> dict[str, Any]:
    """Import every component of a kind, the highest rank first. One that is broken is warned about and left out."""
    loaded = {}
    for offer in sorted(get_registry().of_kind(kind), key=lambda offer: -offer.component.rank):
        try:
            loaded[offer.component.name] = component(kind, offer.component.name)
        except UserError as error:
            log.warning("%s", error)
    return loaded


def register(plugin: type | str | os.PathLike[str]) -> str:
    """Offer a class, or what a Python file defines, in this process without packaging it; return its name.

    A class `MyTask` is named `my_task`. A file's only component is also named as the file is.
    """
    registry = get_registry()
    if isinstance(plugin, type):
        if _kind_of(plugin) is None:
            raise UserError(f"{plugin.__name__} is no Task, Adapter, Optimizer, Schedule or Device. Subclass one.")
        target = f"{plugin.__module__}:{plugin.__qualname__}"
        for offer in registry.offers:
            if offer.ready is plugin or offer.component.target == target:
                return offer.component.name
        registry.add(Plugin(_snake(plugin.__name__), target, "0"), {_snake(plugin.__name__): plugin})
        # A worker has another __main__, and may not find the module by its name.
        file = getattr(sys.modules.get(plugin.__module__), "__file__", None)
        if file and plugin.__qualname__ == plugin.__name__:
            registry.unpackaged.append(target if "." in plugin.__module__ else os.path.abspath(file))
        return _snake(plugin.__name__)

    path = Path(plugin).resolve()
    if str(path) not in registry.unpackaged:
        module = _import_file(path)
        defined = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == module.__name__]
        classes = {_snake(cls.__name__): cls for cls in defined if _kind_of(cls)}
        if any(hasattr(member, "graftwork_impl") for member in vars(module).values() if inspect.isfunction(member)):
            hooked = {kind for kind in registry.kinds if hasattr(module, f"graftwork_{kind}s")}
            classes = {name: cls for name, cls in classes.items() if _kind_of(cls) not in hooked}
        elif not classes:
            raise UserError(f"--plugin {plugin}: it defines no hook, and no subclass of graftwork.Task or its like.")
        if len(classes) == 1:
            classes[path.stem] = next(iter(classes.values()))
        registry.add(Plugin(path.stem, str(path), "0", module), classes)
        registry.unpackaged.append(str(path))
    return path.stem


def _import_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that its hooks can name "file:Class".
    taken = path.stem in sys.modules or not path.stem.isidentifier()
    if not taken and (found := importlib.util.find_spec(path.stem)):
        taken = found.origin != str(path)
    name = f"_graftwork_plugin_{len(sys.modules)}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--plugin {path}: there is no such Python file. Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise UserError(
            f"--plugin {path}: it cannot be imported ({first_line(error)}). --debug shows where."
        ) from error
    return module


def _kind_of(cls: type) -> str | None:
    return next((kind for kind, base in _BASES.items() if issubclass(cls, pkgutil.resolve_name(base))), None)


def _offers(hook: pluggy.HookCaller) -> bool:
    return hook.spec is not None and not hook.spec.argnames


def _is_component(value: object) -> bool:
    return isinstance(value, Component) and all(isinstance(v, str) for v in (value.name, value.summary, value.target))


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def _unmet_kernel(distribution: importlib.metadata.Distribution) -> str | None:
    from packaging.requirements import InvalidRequirement, Requirement

    for line in distribution.requires or []:
        if re.match(r"graftwork\s*[\[(<>=!~]", line):
            try:
                requirement = Requirement(line)
            except InvalidRequirement:
                continue
            if requirement.marker is None and not requirement.specifier.contains(kernel_version(), prereleases=True):
                return f"it needs graftwork{requirement.specifier}, and this is {kernel_version()}; upgrade one of them"
    return None


@functools.cache
def kernel_version() -> str:
    return importlib.metadata.version("graftwork")
