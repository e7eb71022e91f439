"""JSON records, streamed from one array, from lines, or from indented objects one after another.

The standard library's decoder does the parsing. Streaming parsers (ijson) refuse the NaN that Python writes for a
missing value, and know no line numbers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from graftwork.errors import UserError
from graftwork.text import MAX_RECORD, TextFile

MAX_DEPTH = 64
MAX_DOCUMENT = 2**30
"""Characters in a file that is one JSON value, and so is held whole."""

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_LONG = f"the record is longer than {MAX_RECORD:,} characters. Split it up."
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep. Flatten it."

Row = tuple[int, dict[str, Any] | str]
"""A record's first line, with its fields or the cause of its being unreadable."""


class WrittenNumber(float):
    """A number that remembers how it was written: the id 1.10 is not the id 1.1."""

    text: str

    def __new__(cls, text: str) -> WrittenNumber:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return WrittenNumber, (self.text,)


def read_rows(file: TextFile, names: Sequence[str]) -> Iterator[Row]:
    """A record that is an array takes `names`."""
    with file.open() as text:
        start = text.read(4096).lstrip()
    is_indented_object = re.match(r"\{[ \t]*\n", start)
    is_line_of_values = re.match(r'\[[ \t]*["\d-]', start)
    if is_indented_object or (start.startswith("[") and not is_line_of_values):
        for line, value, written in _stream(file):
            yield line, _as_fields(value, written, names)
        return
    decoder = _decoder()
    for line, written in enumerate(file.lines(), start=1):
        if written := written.strip().removesuffix(","):
            try:
                yield line, _as_fields(decoder.decode(written), written, names)
            except (ValueError, RecursionError) as error:
                yield line, _cause(error)


def read_document(file: TextFile) -> Any:
    """The one object that a file is; `None` for JSON lines, an array or anything else."""
    if file.format() != "JSON":
        return None
    with file.open() as text:
        start = text.read(MAX_RECORD).lstrip()
        if not start.startswith("{") or re.match(r"[^\n]*\},?\s*\n\s*\{", start):
            return None
        written = file.check(start + text.read(MAX_DOCUMENT), 1)
    if len(written) > MAX_DOCUMENT:
        raise UserError(f"{file.path}:1: one JSON value has at most {MAX_DOCUMENT:,} characters. Write JSON lines.")
    try:
        value, end = _decoder().raw_decode(written)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.path}:{getattr(error, 'lineno', 1)}: {_cause(error)}") from error
    if written[end:].strip():
        return None
    if cause := _unfit(value, written):
        raise UserError(f"{file.path}:1: {cause}")
    return value


def _decoder() -> json.JSONDecoder:
    def constant(word: str) -> float | None:
        return None if word == "NaN" else WrittenNumber(word)

    return json.JSONDecoder(parse_float=WrittenNumber, parse_constant=constant, strict=False)


def _stream(file: TextFile) -> Iterator[tuple[int, Any, str]]:
    """Each value's first line, the value, and its text."""
    decoder = _decoder()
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
                    raise UserError(f"{file.path}:{line}: the JSON array is never closed. Copy the whole file again.")
                return
            if buffer[at] == ("]" if in_array else "["):
                in_array, at = not in_array, at + 1
                continue
            try:
                value, end = decoder.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                held = len(buffer) - at
                if held <= MAX_RECORD and (more := text.read(max(2**20, held))):
                    buffer, at = file.check(buffer[at:] + more, line), 0
                    continue
                position = getattr(error, "pos", at)
                if held > MAX_RECORD and (position > len(buffer) - 64 or "Unterminated" in str(error)):
                    raise UserError(f"{file.path}:{line}: {_TOO_LONG}") from error
                # Nothing says where the next record starts, so this cannot be skipped.
                line += buffer.count("\n", at, position)
                raise UserError(f"{file.path}:{line}: {_cause(error)}") from error
            yield line, value, buffer[at:end]
            line, at = line + buffer.count("\n", at, end), end


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return f"this is not valid JSON ({getattr(error, 'msg', str(error)[:60])}). Fix or remove the record."


def _as_fields(value: Any, written: str, names: Sequence[str]) -> dict[str, Any] | str:
    if isinstance(value, list) and names:
        if len(value) > len(names):
            return f"the row has {len(value)} values, for the columns {', '.join(names)}. Name each column."
        value = dict(zip(names, value, strict=False))
    if not isinstance(value, dict):
        return 'a record must be a JSON object, such as {"text": "…"}.'
    if len(written) > MAX_RECORD:
        return _TOO_LONG
    return _unfit(value, written) or value


def _unfit(value: Any, written: str) -> str | None:
    if written.count("[") + written.count("{") > MAX_DEPTH:
        level: list[Any] = [value]
        for _ in range(MAX_DEPTH):
            inner = (v for held in level for v in (held.values() if isinstance(held, dict) else held))
            level = [v for v in inner if isinstance(v, dict | list)]
        if level:
            return _TOO_DEEP
    if _SURROGATE.search(written):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return "the record holds half of a character (a lone \\ud800 to \\udfff escape). Remove it."
    return None
