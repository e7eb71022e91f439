"""Finding plugins and what they offer. One bad plugin never takes the others down. Imports no torch."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from types import ModuleType
from typing import Any

import pluggy
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from graftwork import hookspecs
from graftwork.errors import UserError, first_line, suggest
from graftwork.events import Event
from graftwork.first_party import installed, package_offering, packages
from graftwork.hookspecs import Component

log = logging.getLogger("graftwork")

_BASES = {
    "task": "graftwork.contracts.task:Task",
    "adapter": "graftwork.contracts.adapter:Adapter",
    "optimizer": "graftwork.contracts.optimizer:Optimizer",
    "schedule": "graftwork.contracts.optimizer:Schedule",
    "device": "graftwork.contracts.device:Device",
    "strategy": "graftwork.contracts.strategy:Strategy",
    "storage": "graftwork.contracts.storage:Storage",
    "format": "graftwork.data.format:Format",
}


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    """Empty for a file or class that was passed to `register`."""
    module: ModuleType | None = None
    problems: list[str] = field(default_factory=list)
    disabled: bool = False


@dataclass(frozen=True)
class Offer:
    kind: str
    component: Component
    plugin: Plugin
    ready: type | None = None
    """The class itself, if it was passed to `register` and need not be imported."""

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
        self.hook = self.manager.hook
        self.hook.graftwork_addhooks.call_historic(kwargs={"manager": self.manager})
        self._owners: dict[int, Plugin] = {}
        """The plugin that offered each component, by the component's id. pluggy does not report that."""
        self._failures: list[tuple[Plugin, Exception]] = []
        self.plugins: list[Plugin] = []
        self.offers: list[Offer] = []
        self._metadata = functools.cache(_version_and_requirements)  # reading them all takes a tenth of a second
        self.unpackaged: list[str] = []
        """The files and classes given to `register`, which worker processes must register too."""
        disabled = {canonicalize_name(name.strip()) for name in os.environ.get("GRAFTWORK_DISABLE", "").split(",")}
        for point in sorted(importlib.metadata.entry_points(group="graftwork"), key=lambda p: (p.name, p.value)):
            assert point.dist is not None
            plugin = Plugin(point.name, point.dist.name, point.dist.version)
            plugin.disabled = bool(disabled & {canonicalize_name(point.name), canonicalize_name(point.dist.name)})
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
        hooks = (name for name, hook in vars(self.hook).items() if hook.spec and not hook.spec.argnames)
        plurals = (found[1] for name in hooks if (found := re.fullmatch(r"graftwork_(\w+s)", name)))
        return ["strategy" if name == "strategies" else name[:-1] for name in plurals]

    def of_kind(self, kind: str) -> list[Offer]:
        """The components that users are shown. One whose name starts with `_` works, but is not listed."""
        shown = (offer for offer in self.offers if offer.kind == kind and not offer.component.name.startswith("_"))
        return sorted(shown, key=lambda offer: offer.component.name)

    def ranked(self, kind: str) -> list[Offer]:
        return sorted(self.of_kind(kind), key=lambda offer: -offer.component.rank)

    def find(self, kind: str, name: str) -> Offer:
        offers = self.of_kind(kind)
        found = [offer for offer in self.offers if (offer.kind, offer.component.name) == (kind, name)]
        found = [offer for offer in found if not offer.plugin.version] or found  # a file or class of the user's wins
        if len(found) > 1:
            found.sort(key=lambda offer: offer.plugin.distribution)
            raise UserError(
                f'The {kind} "{name}" is offered by {" and ".join(offer.plugin.distribution for offer in found)}. '
                f"Uninstall one, or turn it off with GRAFTWORK_DISABLE={found[-1].plugin.distribution}."
            )
        if not found and (package := package_offering(name, kind)):
            raise UserError(f'There is no {kind} "{name}".{self.hint(f"graftwork-{package}", certain=True)}')
        if not found:
            broken = [f"\nThe plugin {p.distribution} is broken: {p.problems[0]}." for p in self.plugins if p.problems]
            raise UserError(
                f'There is no {kind} "{name}". {suggest(name, (offer.component.name for offer in offers))} '
                "Others come with plugins: see `graftwork list --available`, or pass a file with --plugin."
                + "".join(broken)
            )
        return found[0]

    def hint(self, distribution: str, certain: bool = False) -> str:
        """A sentence for an error message if this first-party package is missing, disabled or broken, or else empty."""
        needs = f" This {'needs' if certain else 'may need'} the package {distribution}"
        plugin = next((plugin for plugin in self.plugins if plugin.distribution == distribution), None)
        if plugin is None:
            return f"{needs}. Run `graftwork install {distribution.removeprefix('graftwork-')}`."
        if plugin.disabled:
            return f"{needs}, which GRAFTWORK_DISABLE turns off."
        return f"{needs}, which is broken: {plugin.problems[0]}." if plugin.problems else ""

    def origins(self, chosen: Mapping[str, str]) -> dict[str, str]:
        """For the `chosen` component of each kind: its package, or the name of its file. Empty for a bare class."""
        plugins = {kind: self.find(kind, name).plugin for kind, name in chosen.items()}
        return {
            kind: os.path.basename(plugin.distribution) if plugin.module else "" for kind, plugin in plugins.items()
        }

    def require_origins(self, settings: Mapping[str, Any], origins: Mapping[str, str]) -> None:
        """Say where a run's component came from, if it is missing now. `find` does so for first-party ones."""
        offered = {(offer.kind, offer.component.name) for offer in self.offers}
        ours = {"graftwork", *packages()}
        for kind, origin in origins.items():
            name = (settings.get(kind) or {}).get("name")
            if name is None or (kind, name) in offered or origin.removeprefix("graftwork-") in ours:
                continue
            if origin.endswith(".py"):
                fix = f"came from the file {origin}. Pass that file with --plugin, or to graftwork.register()"
            elif origin:
                fix = f"came from the package {origin}. Install it; `graftwork doctor` shows whether it works"
            else:
                fix = "was a class in a program. Pass it to graftwork.register(), or its file with --plugin"
            raise UserError(f'This run\'s {kind} "{name}" {fix}.')

    def versions(self, chosen: Mapping[str, str]) -> dict[str, str]:
        """The versions of the plugins that offer the `chosen` components, and of their dependencies."""
        plugins = [self.find(kind, name).plugin for kind, name in chosen.items()]
        pending = [plugin.distribution for plugin in plugins if plugin.version]
        own, versions = set(pending), dict[str, str]()
        while pending:
            if (name := pending.pop()) not in versions and (found := self._metadata(name)):
                versions[name], requirements = found
                needs = requirements if name in own or name.startswith("graftwork") else []
                pending += [need.name for need in map(Requirement, needs) if need.marker is None]
        return dict(sorted(versions.items()))

    def add(self, plugin: Plugin, classes: dict[str, type]) -> None:
        """Add a plugin that is not installed. Its classes replace any of the same name that were added this way."""
        self.plugins.append(plugin)
        if plugin.module:
            self._admit([plugin])
        if plugin.problems:
            self.plugins.remove(plugin)
            raise UserError(f"--plugin {plugin.distribution}: {plugin.problems[0]}.")
        for name, cls in classes.items():
            if kind := kind_of(cls):
                summary = (cls.__doc__ or "").strip().partition("\n")[0]
                self.offers = [o for o in self.offers if not (o.ready and (o.kind, o.component.name) == (kind, name))]
                self.offers.append(Offer(kind, Component(name, summary, ""), plugin, cls))

    def tell(self, event: Event, dropped: list[ModuleType]) -> None:
        """Call the observers that are not among this run's `dropped`, and add those that fail."""
        self._call("graftwork_event", dropped, event=event)
        while self._failures:
            plugin, error = self._failures.pop()
            dropped.extend(filter(None, [plugin.module]))
            log.warning("The observer of %s failed and is dropped: %s", plugin.distribution, first_line(error))

    def _admit(self, plugins: list[Plugin]) -> None:
        # All hooks must be declared before any implementation is judged unknown.
        for stage in (self._register, self._check_hooks, self._isolate):
            for plugin in plugins:
                if plugin.module is not None and not plugin.problems:
                    try:
                        stage(plugin, plugin.module)
                    except Exception as error:
                        self._refuse(plugin, error)
        offers = [offer for kind in self.kinds for offer in self._collect(kind)]
        self.offers = [offer for offer in offers if not offer.plugin.problems] + [o for o in self.offers if o.ready]

    def _refuse(self, plugin: Plugin, error: Exception) -> None:
        explained = isinstance(error, UserError | pluggy.PluginValidationError)
        plugin.problems.append(" ".join(str(error).split()) if explained else first_line(error))
        if self.manager.is_registered(plugin.module):
            self.manager.unregister(plugin.module)

    def _register(self, plugin: Plugin, module: ModuleType) -> None:
        self.manager.register(module, f"{plugin.distribution}:{plugin.name}")

    def _check_hooks(self, plugin: Plugin, module: ModuleType) -> None:
        declared = [name for name, hook in vars(self.hook).items() if hook.has_spec()]
        for name, member in vars(module).items():
            is_marked = hasattr(member, "graftwork_spec") or hasattr(member, "graftwork_impl")
            if name in declared and inspect.isfunction(member) and not is_marked:
                raise UserError(f"{name} lacks the decorator @graftwork.hookimpl")
        for name, hook in self._hooks_of(module):
            if name not in declared and not hook.optionalhook:
                raise UserError(f"it implements the unknown hook {name}. {suggest(name, declared)[:-1]}")

    def _isolate(self, plugin: Plugin, module: ModuleType) -> None:
        """pluggy ends a call at the first exception. After this, a failing implementation only drops out."""

        def guarded(name: str, function: Any, *arguments: Any) -> Any:
            try:
                result = function(*arguments)
                if name != "graftwork_event":
                    _require_components(name, result)
                    self._owners |= dict.fromkeys(map(id, result), plugin)
                return result
            except Exception as error:
                self._failures.append((plugin, error))
                return None

        for name, hook in self._hooks_of(module):
            if name in ("graftwork_event", *map(hook_name, self.kinds)) and not (hook.wrapper or hook.hookwrapper):
                hook.function = functools.partial(guarded, name, hook.function)  # type: ignore[misc]

    def _call(self, name: str, without: list[ModuleType], **arguments: Any) -> Any:
        """Only a wrapper can make the call fail. Then each wrapper is tried alone, to find the one at fault."""

        def call(without: list[Any]) -> Any:
            caller = self.manager.subset_hook_caller(name, without) if without else getattr(self.hook, name)
            results = caller(**arguments)
            if name != "graftwork_event":
                for components in results if isinstance(results, list) else [None]:
                    _require_components(name, components)
            return results

        try:
            return call(without)
        except Exception:
            for plugin in self._wrapping(name):
                try:
                    call([*without, *(self.manager.get_plugins() - {plugin.module})])
                except Exception as error:
                    self._failures.append((plugin, error))
            if not self._failures:
                raise
            return []

    def _wrapping(self, name: str) -> list[Plugin]:
        wrappers = [
            hook.plugin for hook in getattr(self.hook, name).get_hookimpls() if hook.wrapper or hook.hookwrapper
        ]
        return [plugin for plugin in self.plugins if plugin.module in wrappers]

    def _hooks_of(self, module: ModuleType) -> list[tuple[str, pluggy.HookImpl]]:
        callers = self.manager.get_hookcallers(module) or []
        return [(caller.name, hook) for caller in callers for hook in caller.get_hookimpls() if hook.plugin is module]

    def _collect(self, kind: str) -> list[Offer]:
        name, self._owners = hook_name(kind), {}
        components = [component for offered in self._call(name, []) for component in offered]
        if self._failures:
            while self._failures:
                self._refuse(*self._failures.pop())
            return self._collect(kind)
        return [Offer(kind, component, self._owner(name, component)) for component in components]

    def _owner(self, name: str, component: Component) -> Plugin:
        """The plugin that offered a component. If a wrapper added it, prefer a wrapper from the component's package."""
        package = re.split(r"[.:]", component.target)[0]
        return self._owners.get(id(component)) or max(
            self._wrapping(name), key=lambda plugin: getattr(plugin.module, "__package__", "") == package
        )


@functools.cache
def get_registry() -> Registry:
    return Registry()


def component(kind: str, name: str) -> Any:
    """Import the component that a plugin offers as `name` through the hook `graftwork_KINDs`."""
    return get_registry().find(kind, name).load()


def components(kind: str) -> dict[str, Any]:
    """Import every component of a kind, the highest rank first. One that is broken is warned about and left out."""
    loaded = {}
    for offer in get_registry().ranked(kind):
        try:
            loaded[offer.component.name] = component(kind, offer.component.name)
        except UserError as error:
            log.warning("%s", error)
    return loaded


def kind_of(cls: type) -> str | None:
    return next((kind for kind, base in _BASES.items() if issubclass(cls, pkgutil.resolve_name(base))), None)


def plural(kind: str) -> str:
    return "strategies" if kind == "strategy" else f"{kind}s"


def hook_name(kind: str) -> str:
    return f"graftwork_{plural(kind)}"


def _require_components(hook: str, offered: Any) -> None:
    def is_component(value: Any) -> bool:
        return isinstance(value, Component) and all(isinstance(v, str) for v in astuple(value)[:3])

    if not isinstance(offered, list | tuple) or not all(map(is_component, offered)):
        raise UserError(f'{hook} must return [Component(name, summary, "module:Class")]')


def _version_and_requirements(distribution: str) -> tuple[str, list[str]] | None:
    found = installed(distribution)
    return (found.version, found.requires or []) if found else None


def _unmet_kernel(distribution: importlib.metadata.Distribution) -> str | None:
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
