"""The layouts of speech corpora, each a small reader. Plugins add theirs through `graftwork_speech_layouts`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork import Source, UserError, components
from graftwork_audio.files import LIST_SUFFIXES, entries, is_recording, list_stem, walk
from graftwork_audio.waves import CUT_IT

if TYPE_CHECKING:
    from graftwork_audio.corpus import CorpusSettings

__all__ = ["Layout", "Row"]


@dataclass(frozen=True)
class Row:
    """One clip as the corpus lists it. The audio is found, cut, decoded and checked afterwards."""

    place: str
    """`FILE:LINE`."""
    folder: Path
    audio: str | bytes
    """A path or an id as typed, relative to `folder`; or an audio file's content."""
    text: str
    speaker: str = ""
    split: str | None = None
    start: float = 0.0
    end: float | None = None
    """`start` and `end` cut the clip from a longer recording, in seconds."""
    codes: Any = None
    """In place of the audio, for a task that takes them: a list, or the path of a .npy file."""
    voice_description: str = ""


@dataclass(frozen=True)
class Wanted:
    """What the task uses of a corpus; see `read_corpus`."""

    speakers: bool
    codes: bool
    prefers_codes: bool
    descriptions: bool


class Layout(ABC):
    """Reads one way of arranging a corpus. The first that recognises a path, by rank, is given it."""

    def __init__(self, source: Source, settings: CorpusSettings, wanted: Wanted) -> None:
        self.source, self.settings, self._wanted = source, settings, wanted

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether this file or folder is plainly of this layout."""

    @abstractmethod
    def rows(self, path: Path) -> Iterator[Row]:
        """Give bad rows to `self.source.reject`, and name with `self.source.warn` whatever goes unused."""

    def rows_of(self, path: Path, split: str | None = None) -> Iterator[Row]:
        """The rows of a list or a subfolder, in whichever layout it has, as part of `split`."""
        for row in read_rows(path, self.source, self.settings, self._wanted):
            yield replace(row, split=split or row.split)


def find_layout(path: Path, source: Source, settings: CorpusSettings, wanted: Wanted) -> Layout | None:
    layouts = (cls(source, settings, wanted) for cls in components("speech_layout").values())
    return next((layout for layout in layouts if layout.recognises(path)), None)


def read_rows(path: Path, source: Source, settings: CorpusSettings, wanted: Wanted) -> Iterator[Row]:
    if is_recording(path) and path.is_file():
        raise UserError(
            f"{path}:1: this is one recording. Give its folder, or a list with lines of path|text. {CUT_IT}"
        )
    layout = find_layout(path, source, settings, wanted)
    if layout is None:
        has_recordings = any(is_recording(file) for file, _ in walk(path))
        raise UserError(
            f"{path}: the folder has no metadata.csv, no train.txt, and no audio with a .txt or .lab beside it. "
            f"{_what_to_give(path)}, or see `graftwork show` for the formats.{f' {CUT_IT}' if has_recordings else ''}"
        )
    for row in layout.rows(path):
        yield row if wanted.speakers else replace(row, speaker="")


def _what_to_give(folder: Path) -> str:
    lists = [file.name for file in entries(folder) if list_stem(file, (*LIST_SUFFIXES, ".list"))]
    if not lists:
        return "Name the list of your clips"
    return f"Name the list of your clips (it holds {', '.join(lists[:5])})"
