"""The layouts of speech corpora, each a small reader. Plugins add theirs through `graftwork_speech_layouts`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graftwork import Source, UserError, components
from graftwork_audio.layouts.files import LIST_SUFFIXES, Tree, is_recording, list_stem
from graftwork_audio.layouts.settings import CorpusSettings
from graftwork_audio.waves import CUT_IT

__all__ = ["Layout", "Row"]

_MAX_DEPTH = 20
"""How many folders below `--data` a layout is looked for."""


@dataclass(frozen=True)
class Row:
    """One clip as the corpus lists it. The audio is found, cut, decoded and checked afterwards."""

    place: str
    """`FILE:LINE`."""
    folder: Path
    audio: str | bytes
    """A path or an id as typed; or an audio file's content. All paths of one list start from one root."""
    text: str
    speaker: str = ""
    split: str | None = None
    start: float = 0.0
    end: float | None = None
    """`start` and `end` cut the clip from a longer recording, in seconds."""
    codes: Any = None
    """In place of the audio, for a task that takes them: a list, or the path of a .npy file."""
    voice_description: str = ""

    def in_split(self, split: str | None) -> Row:
        """Put the row in the split of its file or folder. If that is train, the row's own split wins."""
        return replace(self, split=(self.split or split) if split in (None, "train") else split)


@dataclass(frozen=True)
class Wanted:
    """Which parts of a corpus the task uses; see `read_corpus`."""

    speakers: bool
    codes: bool
    prefers_codes: bool
    descriptions: bool


class Layout(ABC):
    """Reads one way of arranging a corpus. The highest-ranked layout that recognises a path reads it."""

    def __init__(self, reader: Reader) -> None:
        self.source, self.settings = reader.source, reader.settings
        self._reader, self._wanted, self._tree = reader, reader.wanted, reader.tree

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether this file or folder clearly has this layout."""

    @abstractmethod
    def rows(self, path: Path) -> Iterator[Row]:
        """Yield the clips. Report bad rows with `self.source.reject`, and unused input with `self.source.warn`."""

    def rows_of(self, path: Path, split: str | None = None) -> Iterator[Row]:
        """The rows of a list or a subfolder, in whichever layout it has, as part of `split`."""
        return (row.in_split(split) for row in self._reader.rows(path))


class Reader:
    """The state of one pass over a corpus. It caches the layout of each file or folder."""

    def __init__(self, source: Source, settings: CorpusSettings, wanted: Wanted, tree: Tree) -> None:
        self.source, self.settings, self.wanted, self.tree = source, settings, wanted, tree
        self._layouts: dict[Path, Layout | None] = {}

    def layout_of(self, path: Path) -> Layout | None:
        if path not in self._layouts and len(path.parts) <= len(self.source.path.parts) + _MAX_DEPTH:
            layouts = (kind(self) for kind in components("speech_layout").values())
            self._layouts[path] = next((layout for layout in layouts if layout.recognises(path)), None)
        return self._layouts.get(path)

    def rows(self, path: Path) -> Iterator[Row]:
        if is_recording(path) and path.is_file():
            raise UserError(
                f"{path}:1: this is one recording. Give its folder, or a list with lines of path|text. {CUT_IT}"
            )
        layout = self.layout_of(path)
        if layout is None:
            raise self._unknown_layout(path)
        for row in layout.rows(path):
            yield row if self.wanted.speakers else replace(row, speaker="")

    def _unknown_layout(self, folder: Path) -> UserError:
        lists = [file.name for file in self.tree.files(folder) if list_stem(file, (*LIST_SUFFIXES, ".list"))]
        holds = f" (it holds {', '.join(lists[:5])})" if lists else ""
        cut_it = f" {CUT_IT}" if any(is_recording(file) for file, _ in self.tree.below(folder)) else ""
        return UserError(
            f"{folder}: the folder has no metadata.csv, no train.txt, and no audio with a .txt or .lab beside it. "
            f"Name the list of your clips{holds}, or see `graftwork show` for the formats.{cut_it}"
        )
