"""JSON records that are streamed from one array, or from indented objects one after another.

The standard library's decoder does the parsing. Streaming parsers (ijson) refuse the NaN that Python writes for a
missing value, and know no line numbers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from graftwork import InputFile, JsonLines, UserError

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


class JsonArray(JsonLines):
    @classmethod
    def recognises(cls, file: InputFile) -> bool:
        return cls.layout_of(file) == "nested"

    def rows(self) -> Iterator[tuple[int, dict[str, Any] | str]]:
        file = self.file
        with file.open() as text:
            buffer, at, line, in_array = "", 0, 1, False
            while True:
                end = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
                line, at = line + buffer.count("\n", at, end), end
                if at == len(buffer):
                    buffer, at = file.check(text.read(2**20), line), 0
                    if buffer:
                        continue
                    if in_array:
                        raise UserError(
                            f"{file.path}:{line}: the JSON array is never closed. Copy the whole file again."
                        )
                    return
                if buffer[at] == ("]" if in_array else "["):
                    in_array, at = not in_array, at + 1
                    continue
                try:
                    value, end = self.decoder.raw_decode(buffer, at)
                except (ValueError, RecursionError) as error:
                    buffered = len(buffer) - at
                    if buffered <= file.max_record and (more := text.read(max(2**20, buffered))):
                        buffer, at = file.check(buffer[at:] + more, line), 0
                        continue
                    error_at = getattr(error, "pos", at)
                    if buffered > file.max_record and (error_at > len(buffer) - 64 or "Unterminated" in str(error)):
                        cause = f"the record is longer than {file.max_record:,} characters. Split it up."
                        raise UserError(cause, place=f"{file.path}:{line}") from error
                    # Nothing says where the next record starts, so this cannot be skipped.
                    line += buffer.count("\n", at, error_at)
                    raise UserError(f"{file.path}:{line}: {self.explain(error)}") from error
                yield line, self.fields(value, buffer[at:end])
                line, at = line + buffer.count("\n", at, end), end
