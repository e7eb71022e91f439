"""Pictures and audio by step, within a budget of bytes."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from pathlib import Path

from graftwork_report.markup import Markup, tag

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


def media_folders(run: Path) -> dict[int, Path]:
    found = (path for path in (run / "media").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in found))


def media_files(folder: Path) -> list[Path]:
    """No links are followed: a run from elsewhere must not pull this machine's files into a page that is passed on."""
    if folder.is_symlink() or folder.parent.is_symlink():
        return []
    files = (file for file in folder.glob("*") if file.suffix.lower() in _TYPES)
    return sorted(file for file in files if file.is_file() and not file.is_symlink())


def gallery(run: Path, best_step: int | None, budget: int) -> Markup | None:
    folders = media_folders(run)
    shown: dict[int, dict[Path, bytes]] = {}
    left_out = 0
    for step in _by_interest(list(folders), best_step):
        with suppress(OSError):  # a run in progress may be replacing this folder
            sizes = {file: file.stat().st_size for file in media_files(folders[step])}
            if shown and sum(sizes.values()) > budget:
                continue  # only the first step is worth showing in part
            contents = {}
            for file, size in sizes.items():
                if size <= budget:
                    contents[file] = file.read_bytes()
                    budget -= size
            if contents:
                shown[step] = contents
                left_out += len(sizes) - len(contents)
    if not folders:
        return None
    note = None
    if len(shown) < len(folders) or left_out:
        files = f", without {left_out} of the files" if left_out else ""
        note = tag("p", f"Showing {len(shown)} of {len(folders):,} steps{files}. All are in the run's media folder.")
    panels = (_panel(step, shown[step], step == best_step, step == next(iter(shown))) for step in sorted(shown))
    return tag("div", panels, note, class_="gallery")


def _by_interest(steps: list[int], best_step: int | None) -> list[int]:
    """The best, the last, the first, then ever finer between them, so that any beginning of the list is spread out."""
    shares = [1.0, 0.0, *(odd / parts for parts in (2, 4, 8, 16, 32) for odd in range(1, parts, 2))]
    spread = [steps[round(share * (len(steps) - 1))] for share in shares] if steps else []
    return list(dict.fromkeys([step for step in steps if step == best_step] + spread))[:MOST_STEPS]


def _panel(step: int, contents: dict[Path, bytes], best: bool, opened: bool) -> Markup:
    """`mel-0.png` and `said-0.wav` are about the same example, and share a card."""
    cards: dict[int, list[Markup]] = {}
    pictures_last = sorted(contents.items(), key=lambda entry: _TYPES[entry[0].suffix.lower()].startswith("image"))
    for position, (file, content) in enumerate(pictures_last, start=1):
        example = re.search(r"\d+$", file.stem)
        cards.setdefault(int(example[0]) if example else -position, []).append(_figure(file, content))
    order = sorted(cards, key=lambda example: (example >= 0, abs(example)))
    return tag(
        "section",
        tag("h4", f"step {step:,}{' (best)' if best else ''}"),
        tag("div", (tag("div", cards[example], class_="card") for example in order), class_="cards"),
        data_opened="" if opened else None,
    )


def _figure(file: Path, content: bytes) -> Markup:
    kind = _TYPES[file.suffix.lower()]
    source = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    if kind.startswith("image"):
        shown = tag("img", src=source, alt=file.stem)
    elif kind.startswith("audio"):
        shown = tag("audio", src=source, controls="", preload="metadata")
    else:
        shown = tag("pre", content.decode(errors="replace"))
    return tag("figure", tag("figcaption", file.stem), shown)
