"""The one folder that a list's relative paths start from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graftwork import UserError
from graftwork_audio.layouts.files import look_into

_USUAL_FOLDERS = ("wavs", "clips")
_TRIED_ELSEWHERE = 32
"""How many of a list's names are tried in each of the other candidate folders. There may be thousands of those."""


@dataclass(frozen=True)
class Root:
    folder: Path
    suffixes: tuple[str, ...]
    """The extensions that the files can have. The list may leave them out."""
    by_speaker: bool = False
    """Whether each speaker's files are in a subfolder of that name."""

    def find(self, name: str, speaker: str = "") -> str | None:
        names = list(dict.fromkeys([name, name.replace("\\", "/")]))
        if not name.lower().endswith(self.suffixes):  # an id
            names = [f"{each}{suffix}" for suffix in ("", *self.suffixes) for each in names]
        paths = (os.path.join(self.folder, speaker if self.by_speaker else "", each) for each in names)
        return next(filter(os.path.isfile, paths), None)

    def expected(self, name: str, speaker: str = "") -> str:
        """Where a missing file should be, for the message."""
        path = self.folder / (speaker if self.by_speaker else "") / name.replace("\\", "/")
        return str(path) if path.suffix else f"{path}{self.suffixes[0]}"


def choose_root(folder: Path, clips: Sequence[tuple[str, str]], suffixes: tuple[str, ...]) -> Root:
    """The root of a list in `folder`, from the names and speakers of its first clips."""
    clips = [(name, speaker) for name, speaker in clips if name and not os.path.isabs(name)]
    usual = [Root(folder / name, suffixes) for name in _USUAL_FOLDERS if os.path.isdir(folder / name)]
    beside = Root(folder, suffixes)
    # One clip beside the list is enough: a fuller copy elsewhere may be another version of the corpus.
    if roots := _with_most_clips([beside, *usual], clips):
        return roots[0]
    if not clips:
        return beside

    # A list in a folder of its own often has paths relative to the parent folder, or to the working directory.
    outside = [Root(folder.absolute().parent, suffixes), Root(Path(), suffixes)]
    inner = _other_folders(folder, suffixes)
    others = [Root(each, suffixes) for each in inner]
    if any(speaker for _, speaker in clips):
        others += [Root(each, suffixes, by_speaker=True) for each in dict.fromkeys([folder, folder / "wavs", *inner])]
    tried = clips[:: 1 + len(clips) // _TRIED_ELSEWHERE]
    roots = _with_most_clips([*outside, *others], tried)
    if not roots:
        return usual[0] if usual and not Path(clips[0][0]).suffix else beside
    if roots[0] in outside:
        return roots[0]
    for name, speaker in tried:  # wav16/ and wav48/ have the same names but different audio
        paths = sorted({path for root in roots if (path := root.find(name, speaker))})
        if len(paths) > 1:
            raise UserError(f"{name} could be {paths[0]} or {paths[1]}. Write the folder before each name in the list.")
    # With one speaker in the first rows, that speaker's own folder fits them as well.
    return max(roots, key=lambda root: root.by_speaker)


def _with_most_clips(roots: Sequence[Root], clips: Sequence[tuple[str, str]]) -> list[Root]:
    counts = [sum(root.find(*clip) is not None for clip in clips) for root in roots]
    most = max(counts)
    return [root for root, count in zip(roots, counts, strict=True) if count == most > 0]


def _other_folders(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Other folders that may hold a list's clips. If a usual place has clips, any others were set aside on purpose."""
    entries, _ = look_into(folder, follow_links=True)  # what a list names is followed wherever it leads
    if any(entry.name in _USUAL_FOLDERS or entry.suffix.lower() in suffixes for entry in entries):
        return []
    return [entry for entry in entries if entry.is_dir()] or [folder.absolute().parent / "wavs"]
