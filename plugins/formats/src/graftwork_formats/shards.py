"""One table in several files: a Hugging Face dataset on disk, or a glob."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from graftwork import Source


def find_shards(path: Path) -> dict[Path, str | None]:
    """The files, each with the split that its name or its folder's gives. Empty where `path` is not such a table."""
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


def _matches(pattern: Path) -> dict[Path, str | None]:
    """Only what a wildcard matched can give a split: the rest is how the user named this data."""
    folder = next(folder for folder in pattern.parents if os.path.exists(folder) or not glob.has_magic(str(folder)))
    rest = pattern.relative_to(folder)
    wildcards = re.sub(r"\*\*+(?=[^/\\*])|(?<=[^/\\*])\*\*+", "*", str(rest))  # pathlib takes ** only as a whole name
    files = sorted(file for file in folder.glob(wildcards + "/*" * (rest.name == "**")) if file.is_file())
    files = [file for file in files if not file.name.startswith(".")]
    return {file: None if _split_of(rest) else _split_of(file.relative_to(folder)) for file in files}


def _split_of(file: Path) -> str | None:
    """The split that the file's or its folder's name starts with: `train-00000.parquet`, `test.clean/0000.parquet`."""
    return _leading_split(file.name) or _leading_split(file.parent.name)


def _leading_split(name: str) -> str | None:
    return Source.split_named(re.split(r"[-_.*]", name)[0])


def _table_of(file: Path) -> tuple[Path, str]:
    """A key that is equal for the files of one table: their path without the split and the shard's number."""
    folder = file.parent
    if (folder / "state.json").exists() or file.stem.isdecimal():  # a folder for each split
        is_split = _leading_split(folder.name) or (folder.parent / "dataset_dict.json").exists()
        return folder.parent if is_split else folder, ""
    name = re.sub(r"[-_.]?\d{4,}.*", "", file.stem)
    if _split_of(file) or (name != file.stem and folder.name == "data"):  # on the hub, data/NAME-00000 is a split
        name = ""
    return folder.parent if Source.split_named(folder.name) else folder, name
