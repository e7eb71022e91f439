"""One table in several files: a Hugging Face data set on disk, or a glob."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graftwork.errors import UserError, first_line
from graftwork.text import open_bytes

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(name.strip().lower())


def find_shards(path: Path) -> dict[Path, str | None]:
    """The files, each with the split that its name or its folder's gives. Empty where `path` is no such table."""
    if not os.path.exists(path):
        try:
            return _matches(path) if glob.has_magic(str(path)) else {}
        except (OSError, ValueError):  # too long for a path, say
            return {}
    if not path.is_dir() or any(file.suffix in (".jsonl", ".csv", ".tsv") for file in path.glob("[!.]*")):
        return {}
    patterns = (f"{depth}*.{suffix}" for depth in ("", "*/", "*/*/") for suffix in ("parquet", "arrow"))
    files = sorted(file for pattern in patterns for file in path.glob(pattern))
    files = [file for file in files if not file.name.startswith(("cache-", "."))]  # `datasets.map` leaves these
    if len({_table_of(file) for file in files}) != 1:
        return {}
    return {file: _split_of(file.relative_to(path)) for file in files}


def folder_of(path: Path) -> Path:
    """The folder that holds all shards: `path` itself, or a pattern's part before its first wildcard."""
    if os.path.exists(path):
        return path
    return next(folder for folder in path.parents if os.path.exists(folder) or not glob.has_magic(str(folder)))


def _matches(pattern: Path) -> dict[Path, str | None]:
    """Only what a wildcard matched can give a split: the rest is how the user named this data."""
    folder = folder_of(pattern)
    rest = pattern.relative_to(folder)
    wildcards = re.sub(r"\*\*+(?=[^/\\*])|(?<=[^/\\*])\*\*+", "*", str(rest))  # pathlib takes ** only as a whole name
    files = sorted(file for file in folder.glob(wildcards + "/*" * (rest.name == "**")) if file.is_file())
    files = [file for file in files if not file.name.startswith(".")]
    return {file: None if _split_of(rest) else _split_of(file.relative_to(folder)) for file in files}


def _split_of(file: Path) -> str | None:
    """`train-00000-of-00002.parquet`, `test.clean/0000.parquet`"""
    own, folders = (split_named(re.split(r"[-_.*]", name)[0]) for name in (file.name, file.parent.name))
    return own or folders


def _table_of(file: Path) -> tuple[Path, str]:
    """Equal for the files of one table: their path, less the split and the shard's number."""
    if (file.parent / "state.json").exists() or file.stem.isdecimal():  # a folder for each split
        if split_named(re.split(r"[-_.]", file.parent.name)[0]) or (file.parent.parent / "dataset_dict.json").exists():
            return file.parent.parent, ""
        return file.parent, ""
    name = re.sub(r"[-_.]?\d{4,}.*", "", file.stem)
    in_split_folder = split_named(file.parent.name) is not None
    is_hub_split = name != file.stem and file.parent.name == "data"
    return file.parent.parent if in_split_folder else file.parent, "" if _split_of(file) or is_hub_split else name


def read_rows(path: Path, format: str) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Of a Parquet or Arrow file, a few at a time: a row may hold a recording."""
    import pyarrow.ipc
    import pyarrow.parquet

    with open_bytes(path) as raw:
        try:
            if format == "Parquet":
                batches = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20).iter_batches(batch_size=256)
            else:
                if raw.read(8) != b"ARROW1\0\0":  # Arrow's file format is its stream behind this signature
                    raw.seek(0)
                batches = pyarrow.ipc.open_stream(raw)
            parts = (batch[start : start + 256] for batch in batches for start in range(0, len(batch), 256))
            yield from enumerate((row for part in parts for row in part.to_pylist()), start=1)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = f"the {format} file is damaged ({first_line(error)}). Copy it again."
            raise UserError(f"{path}:1: {cause}") from error
