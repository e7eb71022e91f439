"""Parquet and Arrow files, a few rows at a time, since a row may hold a recording."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import IO, Any

from graftwork import Format, InputFile, UserError, first_line

_BATCH_ROWS = 256


class Arrow(Format):
    name = "Arrow"

    @classmethod
    def recognises(cls, file: InputFile) -> bool:
        return file.start.startswith((b"ARROW1", b"\xff\xff\xff\xff"))

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        import pyarrow

        with self.file.open_bytes() as raw:
            try:
                yield from enumerate(_rows_of(self._batches(raw)), start=1)
            except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
                cause = f"the {self.name} file is damaged ({first_line(error)}). Copy it again."
                raise UserError(cause, place=f"{self.file.path}:1") from error

    def _batches(self, raw: IO[bytes]) -> Any:
        import pyarrow.ipc

        if raw.read(8) != b"ARROW1\0\0":  # Arrow's file format is its stream behind this signature
            raw.seek(0)
        return pyarrow.ipc.open_stream(raw)


class Parquet(Arrow):
    name = "Parquet"

    @classmethod
    def recognises(cls, file: InputFile) -> bool:
        return file.start.startswith(b"PAR1")

    def _batches(self, raw: IO[bytes]) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(raw, buffer_size=2**20).iter_batches(batch_size=_BATCH_ROWS)


def _rows_of(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch[start : start + _BATCH_ROWS].to_pylist()
