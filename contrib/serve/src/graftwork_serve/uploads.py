"""Audio and images in requests. A task gets each as a temporary file, as it would from `graftwork predict`."""

from __future__ import annotations

import base64
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import filetype

from graftwork import Record
from graftwork_serve.limits import Refusal

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


class Upload(str):
    """The path of a file that the server wrote. A client cannot make one, so it cannot name the server's files."""


class Uploads:
    """The files of one request, which are deleted at the end of the `with`."""

    def __init__(self, file_fields: Collection[str]) -> None:
        self._fields = {Record.normalise(name) for name in file_fields}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._count = 0

    def __enter__(self) -> Uploads:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()

    def in_rows(self, rows: Sequence[str | Mapping[str, Any]]) -> list[str | Mapping[str, Any]]:
        """The rows, with each data URL in a file field replaced by a file."""
        return [self._in_row(row, number) if self._fields else row for number, row in enumerate(rows, start=1)]

    def _in_row(self, row: str | Mapping[str, Any], number: int) -> str | Mapping[str, Any]:
        if isinstance(row, str):
            return row
        fields = dict(row)
        for name, value in row.items():
            if isinstance(value, str) and (start := _DATA_URL.match(value)) and Record.normalise(name) in self._fields:
                place = f'row {number}: "{name}"'
                try:
                    content = base64.b64decode(value[start.end() :])
                except ValueError:
                    raise Refusal(f"{place}: the data URL is not valid base64. Encode the whole file again.") from None
                fields[name] = self.store(content, place)
        return fields

    def store(self, content: bytes, place: str) -> Upload:
        """The content decides the type, so that no task is handed a pickle or an archive."""
        kind = filetype.audio_match(content) or filetype.image_match(content)
        if kind is None:
            raise Refusal(f"{place}: this is not an audio or image file. Send WAV, FLAC, MP3, Ogg, PNG or JPEG.")
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="graftwork-", ignore_cleanup_errors=True)
        self._count += 1
        path = Path(self._folder.name, f"upload-{self._count}.{kind.extension}")
        path.write_bytes(content)
        return Upload(path)
