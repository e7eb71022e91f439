"""Prepared data, made once and kept under a key of everything that shaped it."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import platformdirs

from graftwork.data.store import Dataset, DatasetWriter
from graftwork.errors import Problem, UserError
from graftwork.progress import track
from graftwork.run import files

if TYPE_CHECKING:
    from graftwork.data.reading import Reading
    from graftwork.task import Task

FORMAT_VERSION = 1
CHUNK = 256


def cache_root() -> Path:
    return Path(os.environ.get("GRAFTWORK_CACHE") or platformdirs.user_cache_dir("graftwork"))


def keep_bytes(content: bytes, suffix: str) -> Path:
    name = hashlib.sha256(content).hexdigest()
    path = cache_root().absolute() / "unpacked" / name[:2] / (name + re.sub(r"[^\w.]", "", suffix)[:16])
    if not path.is_file() or files.hash_path(path) != name:
        with files.atomic(path) as partial:
            partial.write_bytes(content)
    return path


def prepare(task: Task, reading: Reading, context: Any, root: Path | None = None) -> tuple[Path, list[Problem]]:
    """The prepared folder, and the examples left out of it. `context` identifies assets, base and plugin version."""
    shaping = None if task.prepared_by is None else set(task.prepared_by)
    settings = task.settings.model_dump(mode="json", include=shaping)
    key = files.hash_json([FORMAT_VERSION, reading.digest, settings, context, _code(type(task))])
    home = (root or cache_root()).absolute() / "prepared" / key[:32]
    folder = home / "data"
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{home}: cannot write the cache ({error.strerror}). Set GRAFTWORK_CACHE to a folder."
        ) from error
    with filelock.FileLock(home / "lock"):
        if folder.exists() and not _is_whole(folder):
            files.remove(folder)
        if not folder.exists():
            files.sweep(home)
            with files.atomic(folder) as partial:
                _write(task, reading, partial)

    # Places come from this reading: the same content may have been cached from another file.
    problems = []
    for name, causes in _index(folder)["problems"].items():
        for position, example in enumerate(reading.tables[name] if causes else ()):
            if str(position) in causes:
                problems.append(Problem(example.place or f"{name} example {position + 1}", causes[str(position)]))
    return folder, problems


def open_prepared(folder: Path) -> dict[str, Dataset]:
    tables: dict[str, Dataset] = {}
    for number, name in enumerate(_index(folder)["tables"]):
        if len(dataset := Dataset(folder / str(number), name, tables)):
            tables[name] = dataset
    return tables


def _write(task: Task, reading: Reading, folder: Path) -> None:
    problems: dict[str, dict[int, str]] = {}
    for number, (name, table) in enumerate(reading.tables.items()):
        writer, causes = DatasetWriter(folder / str(number)), problems.setdefault(name, {})
        examples = track(table, f"Preparing {name}", len(table))
        try:
            while chunk := list(itertools.islice(examples, CHUNK)):
                items = list(task.prepare(chunk))
                if len(items) != len(chunk):
                    raise TypeError(f"prepare gave {len(items)} results for {len(chunk)} examples; it owes one each")
                for item in items:
                    if isinstance(item, Problem):
                        causes[writer.count + len(causes)] = item.cause
                    else:
                        writer.add(item)
        finally:
            writer.close()
    index = {"tables": list(reading.tables), "problems": problems, "sizes": _sizes(folder)}
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


def _index(folder: Path) -> Any:
    return json.loads((folder / "index.json").read_text(encoding="utf-8"))


def _sizes(folder: Path) -> dict[str, int]:
    return {f"{file.parent.name}/{file.name}": file.stat().st_size for file in folder.glob("*/*")}


def _is_whole(folder: Path) -> bool:
    """Cleaners of cache folders delete single files."""
    try:
        return bool(_index(folder)["sizes"] == _sizes(folder))
    except (OSError, ValueError, KeyError):
        return False


def _code(task_class: type) -> list[str]:
    """A plugin under development changes without a new version, so its source is part of the key."""
    identity = [task_class.__qualname__]
    for cls in task_class.__mro__:
        package = sys.modules.get(cls.__module__.partition(".")[0])
        if package is None or package.__name__ in ("graftwork", "abc", "builtins"):
            continue
        sources: Iterable[Path] = (
            file for root in getattr(package, "__path__", ()) for file in Path(root).rglob("*.py")
        )
        if not hasattr(package, "__path__"):
            sources = [Path(file)] if (file := getattr(package, "__file__", None)) and os.path.isfile(file) else []
        hashes = sorted(map(files.hash_path, sources))
        methods = [method for method in vars(cls).values() if inspect.isfunction(method)]  # as in a notebook
        identity += hashes or [repr((method.__code__.co_code, method.__code__.co_consts)) for method in methods]
    return identity
