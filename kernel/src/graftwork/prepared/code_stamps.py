"""Recording which code produced a result, so that a change to that code is noticed."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graftwork.data.walking import walk
from graftwork.run.files import hash_path

_first_seen: dict[str, list[int] | None] = {}
"""A module that is edited while this process runs keeps running as it was, so its first stamp is the true one."""


def source_of(task_class: type) -> dict[str, str] | None:
    """The hash of each source file in a task's package, which changes without a new version while it is being written.

    `None` for a class of a notebook, a script or a function: it may depend on anything in memory.
    """
    if any("<locals>" in cls.__qualname__ for cls in task_class.__mro__):
        return None
    packages = {cls.__module__.partition(".")[0] for cls in task_class.__mro__}
    hashes: dict[str, str] = {}
    for name in sorted(packages - {"graftwork", *sys.stdlib_module_names}):
        sources = [(label, file) for label, file in _files_of(name) if file.suffix == ".py"]
        if name == "__main__" or not sources:
            return None
        hashes |= {label: hash_path(file) for label, file in sources}
    return hashes


def own_code(task_class: type) -> dict[str, str]:
    """`source_of`, and the other loaded modules that are neither installed nor the kernel's: a plugin's helpers."""
    hashes = {}
    for name, file in _loaded_modules().items():
        if not _is_installed(file) and name.partition(".")[0] != "graftwork" and os.path.isfile(file):
            depth = 1 + name.count(".") + file.endswith("__init__.py")
            hashes[os.path.join(*Path(file).parts[-depth:])] = hash_path(Path(file))
    return hashes | (source_of(task_class) or {})


def stamps(task_class: type) -> dict[str, Any]:
    """The size and time of every loaded module and of the files in the task's package, and where each package lies.

    Whatever a task has called is among the loaded modules, wherever and whenever it was imported.
    """
    modules = _loaded_modules()
    times = {str(file): _stamp(file) for _, file in _files_of(task_class.__module__.partition(".")[0])}
    for file in modules.values():
        times[file] = _first_seen.setdefault(file, _stamp(file))
    return {"files": times, "packages": {name: file for name, file in modules.items() if "." not in name}}


def are_current(noted: Mapping[str, Any]) -> bool:
    """Whether this process runs the code of `stamps`: the same files, unchanged."""
    for file, stamp in noted["files"].items():
        if _stamp(file) != stamp or _first_seen.get(file, stamp) != stamp:
            return False
    return all(_location(name) in (file, None) for name, file in noted["packages"].items())


def _loaded_modules() -> dict[str, str]:
    """The file of each loaded module, except for the standard library and the user's script.

    An installed library's thousands of submodules are left out too, since an upgrade also rewrites its top module.
    """
    modules = {}
    skipped = {*sys.stdlib_module_names, "__main__", "__mp_main__"}
    for name in sorted(sys.modules):  # a package comes before its submodules
        if name in skipped or name.rpartition(".")[0] in skipped:
            skipped.add(name)
        elif file := _file_of(name):
            modules[name] = file
            if _is_installed(file) and not name.startswith("graftwork"):
                skipped.add(name)
    return modules


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")  # asking a lazy module would import more
    return file if isinstance(file, str) else None


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _files_of(package: str) -> Iterator[tuple[str, Path]]:
    """Each file of a top-level package or module, with a name that does not depend on where that lies."""
    module = sys.modules.get(package)
    roots = [Path(root) for root in getattr(module, "__path__", ())]
    for root in roots:
        found = walk(root, follow_links=True, skip=lambda path: "a run" if os.path.exists(path / "run.json") else None)
        yield from ((str(file.relative_to(root.parent)), file) for file in found.files)
    if not roots and os.path.isfile(file := getattr(module, "__file__", None) or ""):
        yield os.path.basename(file), Path(file)


def _location(package: str) -> str | None:
    if package in sys.modules:
        return _file_of(package)
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None


def _stamp(file: str | Path) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
