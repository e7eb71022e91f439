"""Reading gzip files."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from graftwork import InputFile, UserError

MAX_EXPANSION = 200
"""The largest compression ratio allowed. A file that unpacks to less than the record size limit is always allowed."""


@contextmanager
def gunzipped(path: Path, raw: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(raw) as unpacked:
            yield cast(IO[bytes], unpacked)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}:1: the gzip file is damaged or cut short ({error}). Copy it again.") from error


def refuse_gzip_bomb(file: InputFile) -> None:
    with file.open_bytes() as content:
        if not isinstance(content, gzip.GzipFile):
            return
        content.seek(max(file.max_record, MAX_EXPANSION * file.path.stat().st_size))
        if content.read(1):
            raise UserError(
                f"{file.path}:1: it unpacks to over {MAX_EXPANSION} times its size, which is implausible for data. "
                "If it is the right file, unpack it first."
            )
