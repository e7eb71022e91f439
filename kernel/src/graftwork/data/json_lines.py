"""JSON lines, and a file that is one JSON object."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from graftwork.data.format import Format, Row
from graftwork.errors import UserError
from graftwork.input_file import MAX_RECORD, InputFile

MAX_DEPTH = 64
MAX_DOCUMENT = 2**30
"""Characters in a file that is one JSON value, and so is held whole."""

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep. Flatten it."


class WrittenNumber(float):
    """A number that remembers how it was written: the id 1.10 is not the id 1.1."""

    text: str

    def __new__(cls, text: str) -> WrittenNumber:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return WrittenNumber, (self.text,)


class JsonLines(Format):
    name = "JSON"
    has_fixed_columns = False
    decoder = json.JSONDecoder(
        parse_float=WrittenNumber,
        parse_constant=lambda word: None if word == "NaN" else WrittenNumber(word),
        strict=False,
    )

    @classmethod
    def recognises(cls, file: InputFile) -> bool:
        return cls.layout_of(file) == "lines"

    @staticmethod
    def layout_of(file: InputFile) -> str | None:
        """`lines` for a record on each line, `nested` for an array or indented objects, and `None` for other text."""
        with file.open() as text:
            start = text.read(4096).lstrip()
        # Look past comments and code fences. They are reported later, as broken lines.
        lines = (line for line in map(str.strip, start.splitlines()) if not line.startswith(("//", "#", "```")))
        first = next(filter(None, lines), "")
        starts_object = re.match(r"""\{\s*(["'}]|\w+\s*:|$)""", first)
        starts_array = re.match(r"""\[\s*([\[\]{"]|$|-?\d+\s*,.*\],?$)""", first)
        if not (starts_object or starts_array):
            return None
        return "nested" if re.match(r'\{[ \t]*\n|\[(?![ \t]*["\d-])', start) else "lines"

    def rows(self) -> Iterator[Row]:
        for line, written in enumerate(self.file.lines(), start=1):
            if written := written.strip().removesuffix(","):
                try:
                    yield line, self.fields(self.decoder.decode(written), written)
                except (ValueError, RecursionError) as error:
                    yield line, self.explain(error)

    def fields(self, value: Any, written: str) -> dict[str, Any] | str:
        """A decoded value as a row's fields, or the reason why it is not a row. An array takes the hinted names."""
        names = self.hints.columns or self.hints.headerless
        if isinstance(value, list) and names:
            if len(value) > len(names):
                return f"the row has {len(value)} values, for the columns {', '.join(names)}. Name each column."
            value = dict(zip(names, value, strict=False))
        if not isinstance(value, dict):
            return 'a record must be a JSON object, such as {"text": "…"}.'
        if len(written) > MAX_RECORD:
            return f"the record is longer than {MAX_RECORD:,} characters. Split it up."
        return _problem_with(value, written) or value

    @staticmethod
    def explain(error: Exception) -> str:
        """The decoder's error, in words for the user."""
        if isinstance(error, RecursionError):
            return _TOO_DEEP
        return f"this is not valid JSON ({getattr(error, 'msg', str(error)[:60])}). Fix or remove the record."


def read_document(file: InputFile) -> Any:
    """The one object that a file is; `None` for JSON lines, an array or anything else."""
    if not JsonLines.layout_of(file):
        return None
    with file.open() as text:
        start = text.read(MAX_RECORD).lstrip()
        if not start.startswith("{") or re.match(r"[^\n]*\},?\s*\n\s*\{", start):
            return None
        written = file.check(start + text.read(MAX_DOCUMENT), 1)
    if len(written) > MAX_DOCUMENT:
        raise UserError(f"{file.path}:1: one JSON value has at most {MAX_DOCUMENT:,} characters. Write JSON lines.")
    try:
        value, end = JsonLines.decoder.raw_decode(written)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.path}:{getattr(error, 'lineno', 1)}: {JsonLines.explain(error)}") from error
    if written[end:].strip():
        return None
    if cause := _problem_with(value, written):
        raise UserError(f"{file.path}:1: {cause}")
    return value


def _problem_with(value: Any, written: str) -> str | None:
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
