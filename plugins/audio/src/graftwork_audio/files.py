"""Looking through a corpus's folders, and finding the file that a list means."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from graftwork import Source, UserError
from graftwork_audio.waves import SUFFIXES

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".parquet")
_USUAL_FOLDERS = ("wavs", "clips")
_OTHER_RECORDINGS = (
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".caf", ".oga", ".mka", ".3gp"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
)


def entries(folder: Path) -> list[Path]:
    """In order of name, without hidden files. Nothing for a path that is no folder."""
    if not os.path.isdir(folder):
        return []
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise UserError(f"{folder}: cannot read ({error.strerror}). Check the folder's permissions.") from error


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def walk(folder: Path, seen: set[str] | None = None) -> Iterator[tuple[Path, dict[str, Path]]]:
    """Each file below `folder`, with the files beside it by name, their endings in lower case."""
    seen = set() if seen is None else seen
    if (real := os.path.realpath(folder)) in seen:  # a loop of links
        return
    seen.add(real)
    found = entries(folder)
    beside = {entry.stem + entry.suffix.lower(): entry for entry in found}
    for entry in found:
        if entry.is_dir():
            yield from walk(entry, seen)
        else:
            yield entry, beside


def is_audio(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def is_recording(file: Path) -> bool:
    """Whether `graftwork cut` takes it, which decodes more than training does."""
    return is_audio(file) or file.suffix.lower() in _OTHER_RECORDINGS


def list_stem(file: Path, suffixes: tuple[str, ...] = LIST_SUFFIXES) -> str | None:
    """`train` for `Train.csv.gz`; `None` for a file that can be no list."""
    name = Path(file.name.lower().removesuffix(".gz"))
    return name.stem if name.suffix in suffixes else None


def split_within(name: str) -> str | None:
    """The split that a folder's name begins or ends with: `train-clean-100`, `dev_other`, `cv_test`."""
    words = re.split(r"[-_. ]", name)
    return Source.split_named(words[0]) or Source.split_named(words[-1])


class Finder:
    """Finds the files that lists name. It remembers what it saw of each folder, so one serves one reading."""

    def __init__(self, suffixes: tuple[str, ...] = SUFFIXES) -> None:
        self._suffixes = suffixes
        self._other_folders: dict[Path, list[Path]] = {}

    def find(self, name: str, folder: Path, speaker: str = "") -> str:
        """The file that a list in `folder` means by `name`; failing that, where it was expected."""
        if not name:
            raise UserError("the row names no audio file. Fill in the path, or remove the row.")
        names = list(dict.fromkeys([name, name.replace("\\", "/")]))
        expected = folder / names[-1]
        if not name.lower().endswith(self._suffixes):  # an id
            names = [f"{each}{suffix}" for suffix in ("", *self._suffixes) for each in names]
            if (folder / "wavs").is_dir() and not Path(name).suffix:
                expected = folder / "wavs" / f"{name}{self._suffixes[0]}"

        # Lists kept in a folder of their own name clips from the one above it, or from where the trainer is started.
        above = folder.absolute().parent
        for root in (folder, *(folder / usual for usual in _USUAL_FOLDERS), above, Path()):
            if path := _first_file(root, names):
                return path
        # In any other folder the clip must be the only one of its name: wav16/ and wav48/ hold different sound.
        roots = self._others(folder)
        if speaker:
            roots = [*roots, *(root / speaker for root in [*roots, folder / "wavs"])]
        found = sorted({path for root in roots if (path := _first_file(root, names))})
        if len(found) > 1:
            raise UserError(f"{name} could be {found[0]} or {found[1]}. Write its folder before it in the list.")
        return found[0] if found else str(expected)

    def finds(self, name: str, folder: Path) -> bool:
        try:
            path = self.find(name, folder)
        except UserError:
            return bool(name)  # more than once
        return path.lower().endswith(self._suffixes) and os.path.isfile(path)

    def _others(self, folder: Path) -> list[Path]:
        """Where else a list's clips may be. Nowhere if they are in a usual place: a missing one was set aside."""
        if folder not in self._other_folders:
            found = entries(folder)
            if any(entry.name in _USUAL_FOLDERS or entry.suffix.lower() in self._suffixes for entry in found):
                self._other_folders[folder] = []
            else:
                self._other_folders[folder] = subfolders(folder) or [folder.absolute().parent / "wavs"]
        return self._other_folders[folder]


def _first_file(root: Path, names: list[str]) -> str | None:
    paths = (os.path.join(root, name) for name in names)
    return next((os.path.realpath(path) for path in paths if os.path.isfile(path)), None)
