"""metadata.jsonl, which both cut and the user edit."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from graftwork import Source, UserError

Row = dict[str, Any]


class Metadata:
    """The file as it is now. `given` has the rows that cut last wrote to it, so any difference is the user's edit."""

    def __init__(self, path: Path, given: Mapping[str, Row]) -> None:
        self.digest = ""
        """The SHA-256 of the file when it was read; empty if there is none."""
        self.lines: list[tuple[str, Row]] = []
        self._given = given if path.exists() else {}  # a deleted list is written again from scratch
        if path.exists():
            content = path.read_bytes()
            self.digest = hashlib.sha256(content).hexdigest()
            if content.strip():
                self.lines = [(line, _parse(line, place)) for place, line in Source(path).lines()]
        self.rows_by_audio: dict[str, list[Row]] = {}
        for _, row in self.lines:
            self.rows_by_audio.setdefault(_audio(row), []).append(row)

    def is_edited(self, audio: str) -> bool:
        """Whether the user has changed, repeated or removed this clip's row."""
        return audio in self._given and self.rows_by_audio.get(audio) != [self._given[audio]]

    def merged(self, wanted: Mapping[str, Row]) -> list[tuple[str, Row]]:
        """The lines and their rows after cut's changes. Where both sides changed a value, the user's stays."""
        # A new row goes after the one before it in cut's order, wherever the user has put that.
        following: dict[str | None, list[Row]] = {}
        previous = None
        for audio, row in wanted.items():
            if audio in self.rows_by_audio:
                previous = audio
            elif audio not in self._given:
                following.setdefault(previous, []).append(row)

        lines = [(as_line(new), new) for new in following.pop(None, [])]
        for line, row in self.lines:
            audio = _audio(row)
            if audio in self._given and audio in wanted:
                given = self._given[audio]
                updated = row | {key: wanted[audio][key] for key in given if row.get(key) == given[key]}
                lines.append((line if updated == row else as_line(updated), updated))
            elif audio not in self._given or self.is_edited(audio):
                lines.append((line, row))
            lines += [(as_line(new), new) for new in following.pop(audio, [])]
        return lines


def as_line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False)


def as_bytes(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _audio(row: Row) -> str:
    return str(row.get("audio"))


def _parse(line: str, place: str) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        cause = "this line is not a JSON object, so the list cannot be updated. Correct or remove the line."
        raise UserError(cause, place=place)
    return row
