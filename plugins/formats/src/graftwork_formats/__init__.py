"""Tables, JSON arrays, Parquet, Arrow, shards, encodings and gzip, behind `Source.records`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from io import BufferedReader
from pathlib import Path
from typing import IO, TYPE_CHECKING

from graftwork import Component, hookimpl

if TYPE_CHECKING:
    from graftwork import InputFile

__all__: list[str] = []


@hookimpl
def graftwork_formats() -> list[Component]:
    return [
        Component("parquet", "Parquet files", "graftwork_formats.arrow:Parquet", rank=-10),
        Component("arrow", "Arrow files and streams", "graftwork_formats.arrow:Arrow", rank=-10),
        Component("json", "A JSON array, or indented objects", "graftwork_formats.json_arrays:JsonArray", rank=-20),
        Component("table", "CSV, TSV and other delimited text", "graftwork_formats.tables:Table", rank=-30),
    ]


@hookimpl(trylast=True)
def graftwork_unpack(path: Path, raw: BufferedReader) -> AbstractContextManager[IO[bytes]] | None:
    from graftwork_formats.compression import gunzipped

    return gunzipped(path, raw) if raw.peek(2).startswith(b"\x1f\x8b") else None


@hookimpl(trylast=True)
def graftwork_encoding(file: InputFile) -> str:
    from graftwork_formats.encodings import encoding_of

    return encoding_of(file)


@hookimpl(trylast=True)
def graftwork_shards(path: Path) -> dict[Path, str | None] | None:
    from graftwork_formats.shards import find_shards

    return find_shards(path) or None
