"""Detecting whether a run's data or code has changed since it was started."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from graftwork.data.in_memory import Data, Several, each
from graftwork.data.splits import find_shards
from graftwork.data.walking import walk
from graftwork.model.job import Job
from graftwork.prepared import cache, code_stamps
from graftwork.prepared.reading import Reading
from graftwork.registry import component, get_registry
from graftwork.run import files
from graftwork.run.folder import CODE, INPUTS


def remember_code(run: Path, job: Job) -> None:
    files.write_json(run / CODE, code_stamps.own_code(_task_class(job)))


def code_changes(run: Path, job: Job, manifest: dict[str, Any]) -> list[str]:
    """The packages and source files that differ from those that the run began with."""
    before, now = manifest.get("versions", {}), get_registry().versions(job.config.names)
    changes = [f"{name} ({before[name]} to {now[name]})" for name in now if before.get(name, now[name]) != now[name]]
    if not (run / CODE).exists():
        return changes or ["graftwork"]  # an older release has started this run
    before, now = _read_record(run / CODE), code_stamps.own_code(_task_class(job))
    return changes + [file for file in now if before.get(file, now[file]) != now[file]]


def remember_inputs(run: Path, job: Job, reading: Reading, prepared: Path) -> None:
    """Record the files that were read, so that resuming need not read them again if they are unchanged."""
    if roots := _on_disk(reading.path, reading.val):
        inputs = sorted(map(os.path.abspath, reading.inputs))
        record = {"prepared": str(prepared), "stamp": _stamp(run, job, roots, inputs), "files": inputs}
        files.write_json(run / INPUTS, record)


def prepared_if_unchanged(run: Path, job: Job, data: Data | Several, val: Data | None) -> Path | None:
    """The run's prepared folder, if it is intact and neither the files nor the code have changed."""
    roots, record = _on_disk(data, val), _read_record(run / INPUTS)
    if not (roots and record and job.config.train.cache):
        return None
    is_unchanged = record["stamp"] == _stamp(run, job, roots, record["files"])
    return Path(record["prepared"]) if is_unchanged and cache.is_current(Path(record["prepared"])) else None


def last_prepared(run: Path) -> Path | None:
    """The folder that the run has trained from so far, if the cache still has it whole."""
    folder = _read_record(run / INPUTS).get("prepared")
    return Path(folder) if folder and cache.is_intact(Path(folder)) else None


def are_inputs_as_old_as(run: Path, job: Job, reading: Reading, created: str) -> bool:
    """Whether the files that the run read are all still there, and no file of the data is newer than the run."""
    roots, inputs = _on_disk(reading.path, reading.val), _read_record(run / INPUTS).get("files", [])
    if not roots or not all(map(os.path.isfile, inputs)):
        return False
    began = datetime.fromisoformat(created).timestamp() + 1  # it is stated in whole seconds
    return all(status.st_mtime <= began for status in _statuses(run, job, roots, inputs).values())


def _read_record(file: Path) -> dict[str, Any]:
    """These files only save time or add a message, so a damaged one counts as missing."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _task_class(job: Job) -> Any:
    return component("task", job.config.names["task"])


def _on_disk(data: Data | Several, val: Data | None) -> list[Path] | None:
    """The data's paths. `None` if some of it is in memory, since a change there can be found only by reading it."""
    given = [*each(data), val] if val else each(data)
    paths = [path for path in given if isinstance(path, Path)]
    return paths if len(paths) == len(given) else None


def _statuses(run: Path, job: Job, roots: Sequence[Path], inputs: Sequence[str]) -> dict[str, os.stat_result]:
    paths = set(inputs)
    for root in (Path(os.path.abspath(root)) for root in roots):
        found = walk(root, job.config.train.follow_links).files if root.is_dir() else find_shards(root) or [root]
        paths.update(map(str, found))
    own = os.path.abspath(run) + os.sep  # the run may lie inside the data's folder
    return {path: os.stat(path) for path in paths if not path.startswith(own) and os.path.isfile(path)}


def _stamp(run: Path, job: Job, roots: Sequence[Path], inputs: Sequence[str]) -> str:
    statuses = _statuses(run, job, roots, inputs)
    times = {path: [status.st_size, status.st_mtime_ns, status.st_ctime_ns] for path, status in statuses.items()}
    settings = [job.config.to_json()["task"], job.config.train.follow_links]
    code = [get_registry().versions({"task": job.config.names["task"]}), code_stamps.source_of(_task_class(job))]
    return files.hash_json([times, list(map(os.path.abspath, roots)), settings, code])
