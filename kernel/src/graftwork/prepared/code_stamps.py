"""Which code a result was made with, so that a change to it is noticed."""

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
    hashes: dict[str, str] = {}
    for cls in task_class.__mro__:
        name = cls.__module__.partition(".")[0]
        if name == "graftwork" or name in sys.stdlib_module_names:
            continue
        sources = [(label, file) for label, file in _files_of(name) if file.suffix == ".py"]
        if name == "__main__" or "<locals>" in cls.__qualname__ or not sources:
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
    times = {}
    for name, file in modules.items():
        # Upgrading a library rewrites its top module too, which saves thousands of stamps.
        is_inside_a_library = _is_installed(file) and name.rpartition(".")[0] in modules
        if name.startswith("graftwork") or not is_inside_a_library:
            times[file] = _first_seen.setdefault(file, _stamp(file))
    resources = _files_of(task_class.__module__.partition(".")[0])
    times = {str(file): _stamp(file) for _, file in resources} | times
    return {"files": times, "packages": {name: file for name, file in modules.items() if "." not in name}}


def are_current(noted: Mapping[str, Any]) -> bool:
    """Whether this process runs the code of `stamps`: the same files, unchanged."""
    for file, stamp in noted["files"].items():
        if _stamp(file) != stamp or _first_seen.get(file, stamp) != stamp:
            return False
    return all(_location(name) in (file, None) for name, file in noted["packages"].items())


def _loaded_modules() -> dict[str, str]:
    """Their files, by name. The standard library and the user's script are left out."""
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # asking a lazy module itself would import more
        is_left_out = name.partition(".")[0] in sys.stdlib_module_names or name in ("__main__", "__mp_main__")
        if isinstance(file, str) and not is_left_out:
            modules[name] = file
    return modules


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
        return getattr(sys.modules[package], "__dict__", {}).get("__file__")
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None


def _stamp(file: str | Path) -> list[int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
