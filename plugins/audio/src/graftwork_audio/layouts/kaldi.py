"""A Kaldi data folder: wav.scp and text, with utt2spk and segments where it has them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from graftwork import UserError
from graftwork_audio.layouts import Layout, Row
from graftwork_audio.layouts.fields import seconds

_Table = dict[str, tuple[str, str]]
"""For each id, its line's place and the rest of that line."""


class Kaldi(Layout):
    def recognises(self, path: Path) -> bool:
        folder = _folder(path)
        return self._has(folder / "wav.scp") and self._has(folder / "text")

    def rows(self, path: Path) -> Iterator[Row]:
        folder = _folder(path)
        texts, recordings, segments = (self._table(folder / name) for name in ("text", "wav.scp", "segments"))
        speakers = self._speakers(folder)
        used = [name for name in ("wav.scp", "text", "segments", "utt2spk") if self._has(folder / name)]
        self.source.note(f"{folder}: a Kaldi folder, from {', '.join(used)}")
        if without_text := [name for name in segments or recordings if name not in texts]:
            self.source.warn(
                f"{folder}: clips without a line in text ({len(without_text):,}, such as {without_text[0]}) are unused."
            )

        root = _root(folder, [audio for _, audio in recordings.values()])
        for name, (place, text) in texts.items():
            try:
                if speakers and not speakers.get(name):
                    raise UserError(f"{name} has no speaker in utt2spk. Add its line there.")
                recording, start, end = name, 0.0, None
                if segments:
                    recording, start, end = _segment(_look_up(name, segments, "segments"))
                audio = _look_up(recording, recordings, "wav.scp")
                if audio.endswith("|"):
                    raise UserError(f"wav.scp gives a command for {recording}, which is never run. Name an audio file.")
            except UserError as error:
                self.source.reject(place, str(error))
            else:
                yield Row(place, root, audio, text, speakers.get(name, ""), start=start, end=end)

    def _has(self, file: Path) -> bool:
        """Where the user names wav.scp or text, there is no folder to walk."""
        return self._tree.has(file) if self.source.path.is_dir() else file.is_file()

    def _speakers(self, folder: Path) -> dict[str, str]:
        speakers = {name: speaker for name, (_, speaker) in self._table(folder / "utt2spk").items()}
        if not speakers:
            listed = self._table(folder / "spk2utt")
            speakers = {name: speaker for speaker, (_, names) in listed.items() for name in names.split()}
        # By Kaldi's convention, using each utterance's id as its speaker means that the speakers are unknown.
        if not self._wanted.speakers or all(name == speaker for name, speaker in speakers.items()):
            return {}
        return speakers

    def _table(self, file: Path) -> _Table:
        table: _Table = {}
        for place, line in self.source.lines(file) if self._has(file) else ():
            name, *rest = line.split(maxsplit=1)
            if name in table:
                self.source.reject(place, f"{name} is also at {table[name][0]}. Keep one of the two lines.")
            else:
                table[name] = place, "".join(rest).strip()
        return table


def _folder(path: Path) -> Path:
    return path.parent if path.name in ("wav.scp", "text") and path.is_file() else path


def _look_up(name: str, table: _Table, file: str) -> str:
    if name not in table:
        raise UserError(f"{name} is not in {file}. Add its line there, or remove this one.")
    return table[name][1]


def _segment(line: str) -> tuple[str, float, float | None]:
    fields = line.split()
    if len(fields) != 3:
        raise UserError(f'its line in segments has "{line[:40]}", not a recording, a start and an end. Write those.')
    recording, start, end = fields
    return recording, seconds(start, "start") or 0.0, None if end == "-1" else seconds(end, "end")


def _root(folder: Path, paths: list[str]) -> Path:
    """Paths are from the recipe's folder, which holds data/train. The nearest folder with any of them is the root."""
    relative = [path for path in paths if not os.path.isabs(path)]
    roots = [folder, *folder.absolute().parents[:2]]
    return next((root for root in roots if any(os.path.isfile(root / path) for path in relative)), folder)
