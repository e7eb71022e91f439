"""Files whose columns have names: tables with a header, JSON, Parquet, and Hugging Face datasets on disk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graftwork import Record, Records, UserError
from graftwork_audio.layouts import Layout, Row
from graftwork_audio.layouts.fields import USUAL_NAMES, make_row
from graftwork_audio.layouts.files import split_within

_TIMES = {
    "start": ["offset", "start", "start_time", "begin_time"],
    "end": ["end", "end_time"],
    "duration": ["duration"],
}
_SAMPLE = 2000


class RecordFile(Layout):
    def recognises(self, path: Path) -> bool:
        return not path.is_dir()

    def rows(self, path: Path) -> Iterator[Row]:
        usual = (name for groups in USUAL_NAMES.values() for names in groups for name in names)
        records = self.source.records(path, known=[*usual, "codes", *self.settings.columns.values()])
        column = self._match(records)
        records.report_unused([*column.values(), "id", *self._known_unused(records)])
        if self.settings.layout != "auto" and path == self.source.path:
            self.source.warn(f"{path}: its columns have names, so task.layout is not used. task.columns chooses them.")

        named = "speaker" in column and any(record.get(column["speaker"]) not in (None, "") for record in records)
        for record in records:
            try:
                row = self._row(record, column)
                if named and not row.speaker:
                    raise UserError("the speaker is empty, though other rows have one. Fill it in.")
            except UserError as error:
                self.source.reject(record.place, error.cause)
            else:
                yield row

    def _row(self, record: Record, column: dict[str, str]) -> Row:
        folder = Path(record.place.rpartition(":")[0]).parent  # the folder of the record's own shard
        audio = _audio(record, column.get("audio"))
        codes = record.get(column["codes"]) if "codes" in column else None
        cells = {role: record.text(name) for role, name in column.items() if role not in ("audio", "codes")}
        return make_row(record.place, folder, audio, None if codes == "" else codes, cells)

    def _match(self, records: Records) -> dict[str, str]:
        present, chosen = set(records.columns), dict(self.settings.columns)
        roles = {
            role: next((names for names in groups if present.intersection(names)), groups[0])
            for role, groups in USUAL_NAMES.items()
        }
        # In a table with codes, an id does not name an audio file.
        if "codes" in present or "codes" in chosen:
            roles["audio"] = USUAL_NAMES["audio"][0]
        # If a column contains the audio itself, a path column only says where that came from.
        first = next(iter(records), Record({}))
        candidates = present.intersection(USUAL_NAMES["audio"][0]) or present
        if embedded := [name for name in first if name in candidates and _content(first[name])]:
            roles["audio"] = embedded
        elif isinstance(first.get("audio"), Mapping):
            roles["audio"] = ["audio"]

        if not self._wanted.speakers:
            roles["speaker"] = []
            chosen.pop("speaker", None)
        if self._wanted.codes:
            roles["codes"] = ["codes"]
        if self._wanted.descriptions:
            roles["voice_description"] = ["voice_description"]
        roles["split"] = ["split"] if self._has_splits(records) else []
        is_cut = "start" in chosen or (not embedded and _lists_segments(records, roles["audio"], chosen))
        roles |= {role: names if is_cut else [] for role, names in _TIMES.items()}
        required = self._required(present)
        if is_cut and "duration" not in present and "duration" not in chosen:
            required.append("end")
        return records.match(roles, required=required, chosen=chosen)

    def _required(self, present: set[str]) -> list[str]:
        has_codes = self._wanted.codes and ("codes" in present or "codes" in self.settings.columns)
        return ["text"] if has_codes else ["audio", "text"]

    def _has_splits(self, records: Records) -> bool:
        """One value that names a split is enough: ignoring the column would train on the test rows."""
        return "split" in records.columns and any(split_within(str(record.get("split"))) for record in records)

    def _known_unused(self, records: Records) -> list[str]:
        """Columns that need no warning, as they were already reported or the user chose this."""
        if self._wanted.speakers or self._wanted.descriptions:
            return []
        return [name for name in records.columns if name in USUAL_NAMES["speaker"][0]]


class Shards(RecordFile):
    """A Hugging Face dataset on disk, or a pattern of files."""

    def recognises(self, path: Path) -> bool:
        return self.source.is_sharded(path)

    def _has_splits(self, records: Records) -> bool:
        return True


def _content(cell: Any) -> bytes | None:
    """An audio file's bytes, bare or in the object that the datasets library writes."""
    content = cell.get("bytes") if isinstance(cell, Mapping) else cell
    return content if isinstance(content, bytes) else None


def _audio(record: Record, name: str | None) -> str | bytes:
    cell = record.get(name) if name else None
    if isinstance(cell, Mapping) and "array" in cell and not cell.get("path"):
        raise UserError("the audio is a list of samples. Save it as a file, or cast the column to datasets.Audio.")
    return _content(cell) or record.as_text(cell.get("path") if isinstance(cell, Mapping) else cell, "audio")


def _lists_segments(records: Records, audio_names: list[str], chosen: Mapping[str, str]) -> bool:
    """Whether to cut files at the rows' times. Clips that are already cut often keep the times of their source."""
    present = set(records.columns)
    if {"audio_filepath", "offset"} <= present:  # a NeMo manifest, whose times always cut the file
        return True
    start = next((name for name in _TIMES["start"] if name in present), None)
    audio = chosen.get("audio") or next((name for name in audio_names if name in present), None)
    if not (start and audio):
        return False
    places = {(str(record.get(audio)), str(record.get(start))) for record in itertools.islice(records, _SAMPLE)}
    return len({file for file, _ in places}) < len(places)
