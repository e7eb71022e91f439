"""Atomic writes, so that a killed process or a full disk never leaves a partial file in place."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError

from graftwork.errors import UserError

PARTIAL = ".partial-"
_SCRATCH = "graftwork-"
_WAITS = (0.01, 0.05, 0.2, 0.5, 1, 2, 4) if os.name == "nt" else ()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message that names it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UserError(
            f"{path}: cannot write ({cause}). Free some space, or make the folder writable; what was saved is intact."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to create, file or folder. It is synced and renamed to `path` if the block ends well.

    This replaces whatever is there. For a path that the user names, use `write_output`.
    """
    with unfinished(path) as partial:
        yield partial
        move_into_place(partial, path)


@contextmanager
def unfinished(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. What is still there when the block ends is deleted."""
    partial = path.with_name(f"{_own_name(PARTIAL)}{path.suffix}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _clear_orphans(path.parent.absolute(), PARTIAL)
            yield partial
    finally:
        _delete(partial)


def move_into_place(partial: Path, path: Path) -> None:
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    if partial.is_dir() and path.is_dir():
        path.rmdir()  # refuses one that is not empty. Windows does not rename onto an empty one
    rename(partial, path)
    sync(path.parent)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while any program has one of the files open, as a reader or a virus scanner briefly does."""
    for seconds in _WAITS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(seconds)
    source.replace(target)


def remove(path: Path) -> None:
    """Delete atomically, by renaming first. A kill leaves only a hidden partial file, which `sweep` clears."""
    hidden = path.with_name(_own_name(PARTIAL))
    with writing(path):
        rename(path, hidden)
    _delete(hidden)


def sweep(folder: Path) -> None:
    """Clear what killed writers left in a folder that the caller holds."""
    for leftover in folder.glob(f"{PARTIAL}*"):
        _delete(leftover)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    _clear_orphans(Path(tempfile.gettempdir()), _SCRATCH)
    with tempfile.TemporaryDirectory(prefix=_own_name(_SCRATCH), ignore_cleanup_errors=True) as name:
        yield Path(name)


def _own_name(prefix: str) -> str:
    return f"{prefix}{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


@functools.cache
def _machine() -> str:
    """Identifies the host and its process id namespace, since containers may share a host name and a folder."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.islink("/proc/self/ns/pid") else ""
    return hash_json([socket.gethostname(), namespace])[:8]


@functools.lru_cache(maxsize=256)
def _clear_orphans(folder: Path, prefix: str) -> None:
    """Delete what this machine's killed processes left behind. A folder may be large, so each is searched once."""
    for path in folder.glob(f"{prefix}{_machine()}-*"):
        if (owner := re.search(r"-(\d+)-[^-]*$", path.name)) and not psutil.pid_exists(int(owner[1])):
            with suppress(OSError):
                _delete(path)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_path(path: Path) -> str:
    """The SHA-256 of a file, or of a folder's visible files and their names."""
    if path.is_dir():
        return hash_json({name: hash_path(path / name) for name in visible_files(path)})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path) -> list[str]:
    names = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return [name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts)]


def _delete(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
