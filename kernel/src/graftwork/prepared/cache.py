"""The cache of prepared data. An entry's key covers everything that affects its content."""

from __future__ import annotations

import itertools
import json
import logging
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from graftwork.contracts.task import Task
from graftwork.data.source import Example
from graftwork.data.store import Dataset, DatasetWriter
from graftwork.data.unpacked import cache_root
from graftwork.errors import Problem, UserError
from graftwork.prepared import code_stamps
from graftwork.prepared.reading import Reading
from graftwork.progress import track
from graftwork.run import files
from graftwork.run.outputs import OutputFolder

log = logging.getLogger("graftwork")

FORMAT_VERSION = 2
CHUNK = 256
DEFAULT_GIGABYTES = 50
_CODE = "code.json"
_HEX = "[0-9a-f]"


def prepare(
    task: Task, reading: Reading, context: Any, reuse: bool, root: Path | None = None
) -> tuple[Path, list[Problem]]:
    """The prepared folder, and the examples left out of it.

    `context` identifies assets, base model and plugin version.
    """
    shaping = None if task.prepared_by is None else set(task.prepared_by)
    settings = task.settings.model_dump(mode="json", include=shaping)
    source = (reuse and code_stamps.source_of(type(task))) or uuid.uuid4().hex
    key = [FORMAT_VERSION, reading.digest, settings, context, type(task).__qualname__, source, sys.prefix]
    root = (root or cache_root()).absolute()
    home = root / "prepared" / files.hash_json(key)[:32]
    folder = home / "data"
    with ExitStack() as stack:
        try:
            stack.enter_context(OutputFolder(home, "cache", shared=True, wait=True))
        except UserError as error:
            cause = f"cannot write the cache ({error.__cause__ or error.cause}). Set GRAFTWORK_CACHE to a folder."
            raise UserError(cause, place=str(home)) from error
        code_stamps.stamps(type(task))  # noted now, since a file may be edited while the data is being prepared
        if is_current(folder):
            log.info("Reusing the prepared data from the cache; train.cache=false prepares it again.")
        else:
            files.sweep(home)
            with files.atomic(folder) as partial:
                _write(task, reading, partial)
                if folder.exists():
                    files.remove(folder)
            _evict(root, home)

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
        try:
            for item in track(_prepared_items(task, table), f"Preparing {name}", len(table)):
                if isinstance(item, Problem):
                    causes[writer.count + len(causes)] = item.cause
                else:
                    writer.add(item)
        finally:
            writer.close()
        if reading.names:
            writer.note_origins(reading.names, np.delete(table.origins(), list(causes)))
    index = {"tables": list(reading.tables), "problems": problems, "checksums": _checksums(folder)}
    (folder / _CODE).write_text(json.dumps(code_stamps.stamps(type(task))), encoding="utf-8")
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


def _prepared_items(task: Task, table: Iterable[Example]) -> Iterator[Mapping[str, Any] | Problem]:
    examples = iter(table)
    while chunk := list(itertools.islice(examples, CHUNK)):
        count = 0
        for item in task.prepare(chunk):
            count += 1
            yield item
        if count != len(chunk):
            raise TypeError(f"prepare gave {count} results for {len(chunk)} examples; it must give one each")


def _index(folder: Path) -> Any:
    return json.loads((folder / "index.json").read_text(encoding="utf-8"))


def is_current(folder: Path) -> bool:
    """Whether an entry is intact, and the code that made it is unchanged. This also marks it as recently used."""
    try:
        os.utime(folder / "index.json")
        return code_stamps.are_current(json.loads((folder / _CODE).read_bytes())) and is_intact(folder)
    except (OSError, ValueError, KeyError):
        return False


def is_intact(folder: Path) -> bool:
    """Whether an entry is as it was written. Cleaners delete single files, and a crash may leave zeros."""
    try:
        checksums = _index(folder)["checksums"]
        return {*os.listdir(folder)} <= {*checksums, "index.json", _CODE} and checksums == _checksums(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    return {table.name: files.hash_path(table) for table in folder.iterdir() if table.is_dir()}


def _evict(root: Path, in_use: Path) -> None:
    """Delete the least recently used entries beyond the size limit. A run that has one memory-mapped is unaffected."""
    try:
        room = 1e9 * float(os.environ.get("GRAFTWORK_CACHE_GB") or DEFAULT_GIGABYTES)
    except ValueError:
        raise UserError("give a number of gigabytes, such as 50.", place="GRAFTWORK_CACHE_GB") from None
    entries = []
    for path in [*root.glob(f"prepared/{_HEX * 32}/data"), *root.glob(f"unpacked/{_HEX * 2}/{_HEX * 64}*")]:
        with suppress(OSError):  # another process may be evicting too
            held = [file.stat() for file in (path, *path.rglob("*"))]
            entries.append((max(each.st_mtime for each in held), sum(each.st_size for each in held), path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0 and path.parent != in_use:
            # Every entry carries its own hashes, so only what graftwork wrote and nobody has changed is deleted.
            with suppress(UserError, OSError), OutputFolder(path.parent, "cache", shared=True):
                if is_intact(path) if path.is_dir() else path.name.startswith(files.hash_path(path)):
                    files.remove(path)
