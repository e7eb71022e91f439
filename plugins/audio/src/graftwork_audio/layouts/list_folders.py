"""Folders that hold their lists under usual names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from graftwork import Source, UserError
from graftwork_audio.layouts import Layout, Row
from graftwork_audio.layouts.files import is_audio, list_stem, split_within


class ListFolder(Layout):
    """A metadata file; or else train, val and test lists."""

    def recognises(self, path: Path) -> bool:
        return bool(self._lists(path))

    def rows(self, path: Path) -> Iterator[Row]:
        lists = self._lists(path)
        if len(set(lists.values())) < len(lists):
            raise UserError(f"{path}: it holds {', '.join(file.name for file in lists)}. Name the list that you mean.")
        stems = _stems(self._tree.files(path))
        if unused := [file.name for file, stem in stems.items() if split_within(stem) and file not in lists]:
            self.source.warn(f"{path}: unused lists: {', '.join(unused)}. To use them, give them as --data and --val.")
        for file, split in lists.items():
            yield from self.rows_of(file, split)

    def _lists(self, folder: Path) -> dict[Path, str | None]:
        stems = _stems(self._tree.files(folder))
        if "metadata" in stems.values():
            return {file: None for file, stem in stems.items() if stem == "metadata"}
        if "train" in stems.values():
            return {file: split for file, stem in stems.items() if (split := Source.split_named(stem))}
        return {}


class SplitFolders(Layout):
    """A subfolder for each split, in any layout: train/metadata.csv, or Kaldi's data/train and data/dev."""

    def recognises(self, path: Path) -> bool:
        return "train" in self._parts(path).values()

    def rows(self, path: Path) -> Iterator[Row]:
        parts = self._parts(path)
        self.source.note(f"{path}: {', '.join(f'{part.name} is {split}' for part, split in parts.items())}")
        if unused := [folder.name for folder in self._tree.subfolders(path) if folder not in parts]:
            self.source.warn(f"{path}: folders that are not read as a split: {', '.join(unused[:10])}.")
        for part, split in parts.items():
            yield from self.rows_of(part, split)

    def _parts(self, folder: Path) -> dict[Path, str]:
        named = {part: split for part in self._tree.subfolders(folder) if (split := split_within(part.name))}
        # Kaldi's recipes keep subsets and perturbed copies, such as train_5k and train_sp, beside train.
        exact = {Source.split_named(part.name) for part in named}
        parts = {part: split for part, split in named.items() if Source.split_named(part.name) or split not in exact}
        return {part: split for part, split in parts.items() if self._reader.layout_of(part)}


class OuterFolder(Layout):
    """The folder that an archive was unpacked into, with the corpus as its only subfolder."""

    def recognises(self, path: Path) -> bool:
        inner = self._tree.subfolders(path)
        return len(inner) == 1 and self._reader.layout_of(inner[0]) is not None

    def rows(self, path: Path) -> Iterator[Row]:
        return self.rows_of(self._tree.subfolders(path)[0])


def _stems(files: list[Path]) -> dict[Path, str]:
    """The files that may be lists. The transcript of a clip named train.wav is not one."""
    clips = {file.stem for file in files if is_audio(file)}
    return {file: stem for file in files if file.stem not in clips and (stem := list_stem(file))}
