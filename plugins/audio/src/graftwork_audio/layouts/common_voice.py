"""A language's folder in Common Voice: clips/, with train.tsv, dev.tsv and test.tsv, or only validated.tsv."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from graftwork_audio.layouts import Layout, Reader, Row

_SPLITS = {"dev.tsv": "val", "test.tsv": "test", "train.tsv": "train"}


class CommonVoice(Layout):
    def recognises(self, path: Path) -> bool:
        return (path / "clips").is_dir() and bool(self._lists(path))

    def rows(self, path: Path) -> Iterator[Row]:
        lists, wanted = self._lists(path), self._wanted
        self.source.note(f"{path}: Common Voice, from {', '.join(file.name for file in lists)}")
        others = [file for file in self._tree.files(path) if file.suffix == ".tsv" and file not in lists]
        if unused := [file.name for file in others if self._has_rows(file)]:
            self.source.warn(f"{path}: unused lists: {', '.join(unused)}. To use one, give it as --data.")
        if wanted.speakers and "speaker" not in self.settings.columns and (unseen := self._unseen_speakers(lists)):
            wanted = replace(wanted, speakers=False)
            self.source.warn(
                f"{path}: dev.tsv and test.tsv have speakers that train.tsv lacks ({len(unseen):,}), so speakers are "
                f"ignored. To learn each voice, give {path / 'train.tsv'} as --data: validation is held out from it."
            )
        reader = Reader(self.source, self.settings, wanted, self._tree)
        for file, split in lists.items():
            yield from (row.in_split(split) for row in reader.rows(file))

    def _lists(self, folder: Path) -> dict[Path, str | None]:
        """Small releases leave train.tsv out, or empty."""
        if self._has_rows(folder / "train.tsv"):
            return {folder / name: split for name, split in _SPLITS.items() if self._has_rows(folder / name)}
        if self._has_rows(folder / "validated.tsv"):
            return {folder / "validated.tsv": None}
        return {}

    def _has_rows(self, file: Path) -> bool:
        lines = self.source.head(file) if self._tree.has(file) else []
        return len(lines) > 1 and "client_id" in lines[0]

    def _unseen_speakers(self, lists: dict[Path, str | None]) -> set[str]:
        trained: set[str] = set()
        held_out: set[str] = set()
        for file, split in lists.items():
            speakers = held_out if split in ("val", "test") else trained
            speakers.update(record.text("client_id") for record in self.source.records(file, known=["client_id"]))
        return held_out - trained
