"""What a corpus's folders hold, and what the names of its files mean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from graftwork import Source
from graftwork_audio.waves import SUFFIXES

CUT_STATE = ".cut"
"""The hidden folder in which `graftwork cut` keeps its progress."""
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet")
_OTHER_RECORDINGS = (
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".caf", ".oga", ".mka", ".3gp"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
)


class _QuietSource(Source):
    """Walks a folder without reporting what it skips, because it is not yet known whether that matters."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass


class Tree:
    """The result of `Source.walk`, by folder. A folder is walked once, when it is first asked about."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._quiet = _QuietSource(source.path, follow_links=source.follow_links)
        self._roots: list[Path] = []
        self._files: dict[Path, set[Path]] = {}
        self._subfolders: dict[Path, set[Path]] = {}
        self._repeated: set[Path] = set()

    def files(self, folder: Path) -> list[Path]:
        """The files directly in `folder`, sorted. A second link to a file counts: clips may share a transcript."""
        self._walk(folder)
        return sorted(self._files.get(folder, ()))

    def has(self, file: Path) -> bool:
        self._walk(file.parent)
        return file in self._files.get(file.parent, ())

    def subfolders(self, folder: Path) -> list[Path]:
        """The subfolders that contain a file at any depth, sorted."""
        self._walk(folder)
        return sorted(self._subfolders.get(folder, ()))

    def below(self, folder: Path) -> Iterator[tuple[Path, dict[str, Path]]]:
        """Yield each file at any depth once, with its folder's files by name. The names have lower-case extensions."""
        waiting: list[tuple[Path, dict[str, Path]]] = [(folder, {})] if os.path.isdir(folder) else []
        while waiting:
            path, beside = waiting.pop()
            if path == folder or path in self._subfolders:
                files = self.files(path)
                beside = {file.stem + file.suffix.lower(): file for file in files}
                waiting += [(entry, beside) for entry in sorted([*files, *self.subfolders(path)], reverse=True)]
            elif path not in self._repeated:
                yield path, beside

    def mark_as_read(self, file: Path) -> None:
        """A path that a list names is followed, so the links on its way must not be reported as skipped."""
        if self._quiet.skipped:
            for path in (file, *file.parents):
                if reason := self._quiet.skipped.pop(path, None):
                    self._source.skipped[path] = reason

    def report_skipped(self) -> None:
        if self._quiet.skipped or self._quiet.problems:
            for top in self._roots:
                self._source.walk(top)

    def _walk(self, top: Path) -> None:
        if top in self._subfolders or any(map(top.is_relative_to, self._roots)) or not os.path.isdir(top):
            return
        self._roots.append(top)
        self._subfolders[top] = set()
        files = self._quiet.walk(top)
        for path in [path for path in self._quiet.skipped if path.name == CUT_STATE]:
            self.mark_as_read(path)  # graftwork's own folder is not worth a message
        if links := [path for path in self._quiet.skipped if path.is_relative_to(top) and os.path.islink(path)]:
            targets = set(map(os.path.realpath, files))
            repeated = [link for link in links if os.path.realpath(link) in targets and not link.name.startswith(".")]
            self._repeated.update(repeated)
            files += repeated
        for file in files:
            self._files.setdefault(file.parent, set()).add(file)
        for folder in {file.parent for file in files}:
            self._subfolders.setdefault(folder, set())
            while folder != top:
                self._subfolders.setdefault(folder.parent, set()).add(folder)
                folder = folder.parent


def look_into(folder: Path, follow_links: bool) -> tuple[list[Path], dict[Path, str]]:
    """List a folder without going into its subfolders. Returns its entries, and the reason for each skipped one."""
    entries: list[Path] = []

    def list_only(path: Path) -> str:
        entries.append(path)
        return "listed"

    source = _QuietSource(folder, follow_links=follow_links)
    source.walk(skip=list_only)
    return sorted(entries), {path: reason for path, reason in source.skipped.items() if reason != "listed"}


def is_audio(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def is_recording(file: Path) -> bool:
    """Whether `graftwork cut` can read the file. It decodes more formats than training does."""
    return is_audio(file) or file.suffix.lower() in _OTHER_RECORDINGS


def list_stem(file: Path, suffixes: tuple[str, ...] = LIST_SUFFIXES) -> str | None:
    """`train` for `Train.csv.gz`; `None` for a file that cannot be a list."""
    name = Path(file.name.lower().removesuffix(".gz"))
    return name.stem if name.suffix in suffixes else None


def split_within(name: str) -> str | None:
    """The split that a name begins or ends with: `train-clean-100`, `dev_other`, `cv_test`."""
    words = re.split(r"[-_. ]", name)
    return Source.split_named(words[0]) or Source.split_named(words[-1])
