"""The output of Inworld's vectorizer. Each split has its samples, their concatenated codes, and each one's offset."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from graftwork import UserError
from graftwork_audio.layouts import Row
from graftwork_audio.layouts.records import RecordFile

_SAMPLES = re.compile(r"(train|val|test)_samples(_\d+)?\.jsonl")
"""Before they are merged, the files are numbered by the process that wrote them."""


class Inworld(RecordFile):
    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return bool(_sample_files(self._tree.files(path)))
        return self._wanted.prefers_codes and bool(_SAMPLES.fullmatch(path.name)) and _sibling(path, "codes").is_file()

    def rows(self, path: Path) -> Iterator[Row]:
        if not path.is_dir():
            yield from self._with_codes(path)
            return
        for file in _sample_files(self._tree.files(path)):
            rows = self._with_codes(file) if self._wanted.codes else super().rows(file)
            for row in rows:
                yield row.in_split(file.name.partition("_")[0])

    def _with_codes(self, file: Path) -> Iterator[Row]:
        positions = {place: position for position, (place, _) in enumerate(self.source.lines(file))}
        codes_file, index_file = _sibling(file, "codes"), _sibling(file, "codes_index")
        codes, starts = _integers(codes_file), _integers(index_file)
        bounds = np.append(starts.astype(np.int64), len(codes))
        if len(starts) != len(positions) or (len(starts) and bounds[0] != 0) or (np.diff(bounds) < 0).any():
            raise UserError(
                f"{index_file}: its {len(starts):,} starts do not fit the {len(positions):,} lines of {file.name} and "
                f"the {len(codes):,} codes of {codes_file.name}. The three must be as the vectorizer wrote them."
            )
        self.source.note(f"{file}: its codes are in {codes_file.name}")
        for row in super().rows(file):
            position = positions[row.place]
            yield replace(row, codes=codes[bounds[position] : bounds[position + 1]].tolist())

    def _required(self, present: set[str]) -> list[str]:
        return ["text"] if self._wanted.codes else ["audio", "text"]


def _sample_files(present: list[Path]) -> list[Path]:
    names = {file.name for file in present}
    files = [file for file in present if _SAMPLES.fullmatch(file.name) and _sibling(file, "codes").name in names]
    merged = [file for file in files if file.name.endswith("_samples.jsonl")]
    return merged or files


def _sibling(samples: Path, part: str) -> Path:
    return samples.with_name(samples.name.replace("samples", part)).with_suffix(".npy")


def _integers(file: Path) -> np.ndarray:
    """Despite its name, the file of codes has no header: it is bare int32."""
    try:
        with file.open("rb") as raw:
            has_header = raw.read(6) == np.lib.format.MAGIC_PREFIX
        array = np.load(file, mmap_mode="r", allow_pickle=False) if has_header else np.memmap(file, "<i4", "r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{file}: it is missing, empty or cut short. Copy it again.") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{file}: it is not one row of integers. Use the file that the vectorizer wrote.")
    return np.asarray(array)
