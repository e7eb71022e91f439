"""Plugins that are not installed: a class, or a Python file."""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

from graftwork.errors import UserError, first_line
from graftwork.registry import Plugin, get_registry, hook_name, kind_of


def register(plugin: type | str | os.PathLike[str]) -> str:
    """Register a class or a Python file as a plugin in this process, without packaging it, and return its name.

    A class `MyTask` is named `my_task`. If a file has only one component, the file's name works too.
    """
    registry = get_registry()
    if isinstance(plugin, type):
        if kind_of(plugin) is None:
            raise UserError(
                f"{plugin.__name__} is not a Task, Adapter, Optimizer, Schedule, Device or Strategy. Subclass one."
            )
        target = f"{plugin.__module__}:{plugin.__qualname__}"
        for offer in registry.offers:
            if offer.ready is plugin or offer.component.target == target:
                return offer.component.name
        registry.add(Plugin(_snake(plugin.__name__), target, ""), {_snake(plugin.__name__): plugin})
        # A worker has another __main__, and may not find the module by its name.
        if is_in_a_file(plugin):
            registry.unpackaged.append(target if "." in plugin.__module__ else os.path.abspath(inspect.getfile(plugin)))
        return _snake(plugin.__name__)

    path = Path(plugin).resolve()
    if str(path) not in registry.unpackaged:
        module = _import_file(path)
        defined = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == module.__name__]
        classes = {_snake(cls.__name__): cls for cls in defined if kind_of(cls)}
        if any(hasattr(member, "graftwork_impl") for member in vars(module).values() if inspect.isfunction(member)):
            hooked = {kind for kind in registry.kinds if hasattr(module, hook_name(kind))}
            classes = {name: cls for name, cls in classes.items() if kind_of(cls) not in hooked}
        elif not classes:
            raise UserError(
                f"--plugin {plugin}: it defines no hook, and no subclass of graftwork.Task or another component."
            )
        if len(classes) == 1:
            classes[path.stem] = next(iter(classes.values()))
        registry.add(Plugin(path.stem, str(path), "", module), classes)
        registry.unpackaged.append(str(path))
    return path.stem


def plugin_options() -> str:
    """The --plugin flags that a suggested command needs in order to load the same plugin files."""
    files = [plugin.distribution for plugin in get_registry().plugins if plugin.module and not plugin.version]
    return "".join(f" --plugin {shlex.quote(file)}" for file in files)


def is_in_a_file(cls: type) -> bool:
    """Whether the class is defined at the top level of a file, where another process can import it."""
    return bool(getattr(sys.modules.get(cls.__module__), "__file__", None)) and cls.__qualname__ == cls.__name__


def _import_file(path: Path) -> ModuleType:
    # Import it under its own name if no module has that name, so that its hooks can refer to "file:Class".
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


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
