"""How an index remembers where its documents and its model are, without revealing the machine's folders."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def located(path: PathLike, folder: Path) -> dict[str, Any]:
    """Describe a path for the manifest of the index in `folder`. `relative` is `None` if it would reveal too much."""
    target = _real(path)
    start = folder.resolve()
    shared = next((parent for parent in (start, *start.parents) if target.is_relative_to(parent)), None)
    home = Path(os.path.realpath(os.path.expanduser("~")))
    is_private = (
        shared is None  # another drive
        or shared == shared.parent  # a relative path through the root contains the absolute path
        or shared.name in ("home", "Users")
        or (target.is_relative_to(home) and not shared.is_relative_to(home))
    )
    relative = None if is_private else Path(os.path.relpath(target, start)).as_posix()
    return {"relative": relative, "place": _fingerprint(path)}


def is_unrecorded(location: dict[str, Any]) -> bool:
    """Whether this is a local path that was not recorded, so that the user has to give it again."""
    return "relative" in location and location["relative"] is None


def places(location: dict[str, Any], folder: Path) -> list[Path]:
    """Where to look: relative to the index, and then at the absolute path that formats 1 and 2 hold."""
    found = [folder.resolve() / location["relative"]] if location.get("relative") else []
    found += [location["path"]] if "path" in location else []
    return [Path(os.path.abspath(place)) for place in found]


def is_at(location: dict[str, Any], path: PathLike) -> bool:
    """Whether `path` is exactly the recorded place, and not just at the same relative path from a moved index."""
    recorded = _fingerprint(location["path"]) if "path" in location else location.get("place")
    return recorded == _fingerprint(path)


def _real(path: PathLike) -> Path:
    """Resolve links, except in the last part, since the user may point that link at something newer."""
    absolute = Path(os.path.abspath(path))
    return Path(os.path.realpath(absolute.parent), absolute.name)


def _fingerprint(path: PathLike) -> str:
    """A hash that is long enough to tell two paths apart, but too short to reveal one."""
    return hashlib.sha256(os.fsencode(_real(path))).hexdigest()[:6]
