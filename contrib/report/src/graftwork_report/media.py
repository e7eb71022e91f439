"""Pictures and audio by step, within a budget of bytes."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MOST_STEPS = 12
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".mp3": "audio/mpeg",
    ".ogg": "audio/ogg",
    ".txt": "text/plain",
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
        return self.content.decode(errors="replace")


@dataclass(frozen=True)
class Panel:
    """One step's files, in a card for each example."""

    step: int
    cards: list[list[MediaFile]]
    is_best: bool
    is_opened: bool


@dataclass(frozen=True)
class Gallery:
    panels: list[Panel]
    steps: int
    """How many have media, shown or not."""
    files_left_out: int


def media_folders(run: Path) -> dict[int, Path]:
    found = (path for path in (run / "media").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def media_files(folder: Path) -> list[Path]:
    """No links are followed: a run from elsewhere must not pull this machine's files into a page that is passed on."""
    if folder.is_symlink() or folder.parent.is_symlink():
        return []
    files = (file for file in folder.glob("*") if file.suffix.lower() in _TYPES)
    return sorted(file for file in files if file.is_file() and not file.is_symlink())


def read_gallery(run: Path, best_step: int | None, budget: int) -> Gallery | None:
    folders = media_folders(run)
    if not folders:
        return None
    panels: list[Panel] = []
    left_out = 0
    for step in _by_interest(list(folders), best_step):
        with suppress(OSError):  # a run in progress may be replacing this folder
            sizes = {file: file.stat().st_size for file in media_files(folders[step])}
            if panels and sum(sizes.values()) > budget:
                continue  # only the first step is worth showing in part
            shown = []
            for file, size in sizes.items():
                if size <= budget:
                    shown.append(MediaFile(file.stem, _TYPES[file.suffix.lower()], file.read_bytes()))
                    budget -= size
            if shown:
                panels.append(Panel(step, _cards(shown), is_best=step == best_step, is_opened=not panels))
                left_out += len(sizes) - len(shown)
    return Gallery(sorted(panels, key=lambda panel: panel.step), len(folders), left_out)


def _by_interest(steps: list[int], best_step: int | None) -> list[int]:
    """The best, the last, the first, then ever finer between them, so that any beginning of the list is spread out."""
    shares = [1.0, 0.0, *(odd / parts for parts in (2, 4, 8, 16, 32) for odd in range(1, parts, 2))]
    spread = [steps[round(share * (len(steps) - 1))] for share in shares]
    return list(dict.fromkeys([step for step in steps if step == best_step] + spread))[:MOST_STEPS]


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
