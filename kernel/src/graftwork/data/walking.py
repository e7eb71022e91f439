"""Walking a folder: stay inside it, visit each file once, and report what was skipped."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

HIDDEN = "hidden, or a folder of the system or a tool"
OUTSIDE = "a link that leads out of the folder, or to a hidden file. Pass --follow-links to read it"
REPEATED = "a link to something that is read anyway"
BROKEN = "a link to something that is not there"
SPECIAL = "not a plain file"

_NOT_CONTENT = {
    *("node_modules", "__pycache__", "site-packages", "__macosx", "thumbs.db", "desktop.ini"),
    *("$recycle.bin", "#recycle", "@eadir", "system volume information", "lost+found"),
}

Skip = Callable[[Path], str | None]
"""Given a file or folder, returns why it is to be left out, or `None`."""


@dataclass
class Walk:
    files: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """Each file or folder that was left out, with the reason."""
    unreadable: dict[Path, str] = field(default_factory=dict)
    """The folders that could not be listed, with the system's reason."""


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _NOT_CONTENT  # ~$ is Office's lock on an open file


def walk(top: Path, follow_links: bool = False, skip: Skip | None = None, only: Collection[Path] | None = None) -> Walk:
    """Links are visited last, so a file that has several paths is met under its real one.

    With `only`, nothing is looked at but those files and the folders above them.
    """
    wanted = None if only is None else {step for file in only for step in (file, *file.parents)}
    result, real_top = Walk(), Path(os.path.realpath(top))
    seen: set[Path] = set()
    plain: list[tuple[Path, Path]] = [(top, real_top)]  # each path, with where it really is
    links: deque[tuple[Path, Path]] = deque()
    while plain or links:
        path, real = plain.pop() if plain else links.popleft()
        if real in seen:
            result.skipped[path] = REPEATED
        elif path != top and skip and (reason := skip(path)):
            result.skipped[path] = reason
        elif os.path.isfile(real):
            result.files.append(path)
        elif not os.path.isdir(real):
            result.skipped[path] = SPECIAL if os.path.lexists(real) else BROKEN
        else:
            for entry in _entries(path, result):
                child = path / entry.name
                if wanted is not None and child not in wanted:
                    continue
                if is_hidden(entry.name):
                    result.skipped[child] = HIDDEN
                elif not _is_link(entry):
                    plain.append((child, real / entry.name))
                elif _is_visible_in(real_top, target := Path(os.path.realpath(child))) or follow_links:
                    links.append((child, target))
                else:
                    result.skipped[child] = OUTSIDE
        seen.add(real)
    result.files.sort()
    return result


def _entries(folder: Path, result: Walk) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        result.unreadable[folder] = error.strerror or str(error)
        return []


def _is_link(entry: os.DirEntry[str]) -> bool:
    """Windows' junctions lead elsewhere too, and do not count as symbolic links."""
    if os.name == "nt":
        return bool(getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0))
    return entry.is_symlink()


def _is_visible_in(folder: Path, target: Path) -> bool:
    return target.is_relative_to(folder) and not any(map(is_hidden, target.relative_to(folder).parts))
