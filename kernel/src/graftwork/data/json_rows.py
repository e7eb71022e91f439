"""JSON records, streamed from one array, from lines, or from indented objects one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from graftwork.data.decoding import MAX_RECORD, TextFile
from graftwork.errors import UserError

MAX_DEPTH = 64
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")

Row = tuple[int, dict[str, Any] | str]
"""A record's first line, with its fields or the cause of its being unreadable."""


class Typed(float):
    """A number that remembers how it was written: the id 1.10 is not the id 1.1."""

    text: str

    def __new__(cls, text: str) -> Typed:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return Typed, (self.text,)


def read_json(file: TextFile) -> Iterator[Row]:
    # pandas writes NaN for a missing value.
    decoder = json.JSONDecoder(
        parse_float=Typed, parse_constant=lambda word: None if word == "NaN" else Typed(word), strict=False
    )
    with file.open() as text:
        start = text.read(4096).lstrip()
    # An indented object's first line ends before any value does.
    if start.startswith("[") or re.match(r"\{[ \t]*\n", start):
        yield from _stream(file, decoder)
        return
    for number, line in enumerate(file.lines(), start=1):
        if line := line.strip().removesuffix(","):
            try:
                yield number, _checked(decoder.decode(line), line)
            except (ValueError, RecursionError) as error:
                yield number, _cause(error)


def _stream(file: TextFile, decoder: json.JSONDecoder) -> Iterator[Row]:
    with file.open() as text:
        buffer, at, line, in_array = "", 0, 1, False
        while True:
            end = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
            line, at = line + buffer.count("\n", at, end), end
            if at == len(buffer):
                buffer, at = text.read(2**20), 0
                if buffer:
                    continue
                if in_array:
                    raise UserError(f"{file.path}:{line}: the JSON array is never closed. Copy the whole file again.")
                return
            if buffer[at] == "[]"[in_array]:
                in_array, at = not in_array, at + 1
                continue
            try:
                value, end = decoder.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                held = len(buffer) - at
                if held <= MAX_RECORD and (more := text.read(max(2**20, held))):
                    buffer, at = buffer[at:] + more, 0
                    continue
                position = getattr(error, "pos", at)
                if held > MAX_RECORD and (position > len(buffer) - 64 or "Unterminated" in str(error)):
                    cause = f"the record is longer than {MAX_RECORD:,} characters. Split it up."
                    raise UserError(f"{file.path}:{line}: {cause}") from error
                # Nothing says where the next record starts, so this cannot be skipped.
                line += buffer.count("\n", at, position)
                raise UserError(f"{file.path}:{line}: {_cause(error)}") from error
            yield line, _checked(value, buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"the record is nested more than {MAX_DEPTH} deep. Flatten it."
    return f"this is not valid JSON ({getattr(error, 'msg', str(error)[:60])}). Mend or remove the record."


def _checked(value: Any, written: str) -> dict[str, Any] | str:
    if not isinstance(value, dict):
        return 'a record must be a JSON object, such as {"text": "…"}.'
    if len(written) > MAX_RECORD:
        return f"the record is longer than {MAX_RECORD:,} characters. Split it up."
    if written.count("[") + written.count("{") > MAX_DEPTH:
        level: list[Any] = [value]
        for _ in range(MAX_DEPTH):
            inner = (v for held in level for v in (held.values() if isinstance(held, dict) else held))
            level = [v for v in inner if isinstance(v, dict | list)]
        if level:
            return _cause(RecursionError())
    if _SURROGATE.search(written):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return "the record holds half of a character (a lone \\ud800 to \\udfff escape). Remove it."
    return value
