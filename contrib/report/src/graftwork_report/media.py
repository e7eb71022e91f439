"""Chooses the pictures, audio and tables to show for each step, within a budget of bytes."""

from __future__ import annotations

import base64
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork_report.privacy import Folder, shareable, shareable_text

MAX_STEPS = 12
MAX_ROWS = 50
_TABLE = ".jsonl"
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".mp3": "audio/mpeg",
    ".ogg": "audio/ogg",
    ".txt": "text/plain",
    _TABLE: "application/jsonl",
}


@dataclass(frozen=True)
class MediaFile:
    name: str
    media_type: str
    content: bytes

    @property
    def kind(self) -> str:
        """image, audio or text."""
        return self.media_type.partition("/")[0]

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"

    @property
    def text(self) -> str:
        return shareable_text(self.content.decode(errors="replace"))


@dataclass(frozen=True)
class Table:
    """The start of a file of JSON lines. A cell that names an audio file beside it holds that `MediaFile`."""

    name: str
    columns: list[str]
    rows: list[dict[str, Any]]
    total: int


@dataclass(frozen=True)
class Contents:
    """What is shown of one folder: tables, and other files in a card for each example."""

    tables: list[Table]
    cards: list[list[MediaFile]]
    size: int
    left_out: int


@dataclass(frozen=True)
class Panel:
    step: int
    contents: Contents
    is_best: bool
    is_opened: bool


@dataclass(frozen=True)
class Gallery:
    panels: list[Panel]
    steps: int
    """How many steps have media, whether shown or not."""
    files_left_out: int


def media_folders(run: Folder) -> dict[int, Path]:
    found = (path for path in run.path.glob("media/step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found if run.may_read(path)))


def media_files(run: Folder, folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in _TYPES)
    return [file for file in files if run.may_read(file) and file.is_file()]


def read_gallery(run: Folder, best_step: int | None, budget: int) -> Gallery | None:
    folders = media_folders(run)
    if not folders:
        return None
    panels: list[Panel] = []
    left_out = 0
    for step in _by_priority(list(folders), best_step):
        with suppress(OSError):  # a run in progress may be replacing this folder
            contents = _read_folder(run, folders[step], budget)
            # A step that does not fit whole is shown only if it is the first choice.
            if (contents.tables or contents.cards) and not (panels and contents.left_out):
                panels.append(Panel(step, contents, is_best=step == best_step, is_opened=not panels))
                budget, left_out = budget - contents.size, left_out + contents.left_out
    return Gallery(sorted(panels, key=lambda panel: panel.step), len(folders), left_out)


def read_evaluations(run: Folder, budget: int) -> dict[str, Contents]:
    """What `graftwork evaluate --out RUN/evaluations/NAME` wrote, by name."""
    folders = sorted(
        folder for folder in run.path.glob("evaluations/[!.]*") if run.may_read(folder) and folder.is_dir()
    )
    found = {}
    for folder in folders:
        with suppress(OSError):
            found[folder.name] = _read_folder(run, folder, budget // len(folders))
    return found


def _read_folder(run: Folder, folder: Path, budget: int) -> Contents:
    files = {file.name: file for file in media_files(run, folder)}
    size = left_out = 0

    def fits(more: int) -> bool:
        nonlocal size, left_out
        if size + more > budget:
            left_out += 1
            return False
        size += more
        return True

    def take(name: str) -> MediaFile | None:
        file = files.pop(name)
        if not fits(file.stat().st_size):
            return None
        return MediaFile(file.stem, _TYPES[file.suffix.lower()], file.read_bytes())

    tables = []
    table_files = [files.pop(name) for name in list(files) if name.lower().endswith(_TABLE)]
    for file in sorted(table_files, key=lambda file: "summary" not in file.name):
        rows = _read_rows(file)
        shown = rows[:MAX_ROWS] if fits(len(json.dumps(rows[:MAX_ROWS]))) else []
        for number, row in enumerate(rows):
            for column, value in row.items():
                if isinstance(value, str) and value in files and _TYPES[files[value].suffix.lower()][:5] == "audio":
                    if number < len(shown):
                        row[column] = take(value) or value
                    else:
                        del files[value]
        if shown:
            shown = shareable(shown)
            tables.append(Table(file.stem, list(dict.fromkeys(key for row in shown for key in row)), shown, len(rows)))
    others = [taken for name in list(files) if (taken := take(name))]
    return Contents(tables, _cards(others), size, left_out)


def _read_rows(file: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file, or none at all if any line is not an object."""
    try:
        rows = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    except (ValueError, RecursionError):
        return []
    return rows if all(isinstance(row, dict) for row in rows) else []


def _by_priority(steps: list[int], best_step: int | None) -> list[int]:
    """The best step, the last, the first, and then ever finer midpoints, so that any prefix is evenly spread."""
    shares = [1.0, 0.0, *(odd / parts for parts in (2, 4, 8, 16, 32) for odd in range(1, parts, 2))]
    spread = [steps[round(share * (len(steps) - 1))] for share in shares]
    return list(dict.fromkeys([step for step in steps if step == best_step] + spread))[:MAX_STEPS]


def _cards(files: list[MediaFile]) -> list[list[MediaFile]]:
    """`mel-0.png` and `said-0.wav` are about the same example, and share a card, with pictures last."""
    unnumbered: list[list[MediaFile]] = []
    by_example: dict[int, list[MediaFile]] = {}
    for file in sorted(files, key=lambda file: file.kind == "image"):
        if example := re.search(r"\d+$", file.name):
            by_example.setdefault(int(example[0]), []).append(file)
        else:
            unnumbered.append([file])
    return unnumbered + [by_example[example] for example in sorted(by_example)]
