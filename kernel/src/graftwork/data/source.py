"""What `Task.read` is given, and what it yields."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.data import json_lines, unpacked, walking
from graftwork.data.format import Format, Hints
from graftwork.data.in_memory import Data, Given, InMemory, as_data
from graftwork.data.records import Record, Records, RowsInMemory
from graftwork.data.splits import find_shards, split_named
from graftwork.errors import Problem, UserError, report
from graftwork.input_file import InputFile
from graftwork.registry import components, get_registry
from graftwork.run import outputs

log = logging.getLogger("graftwork")

_MAX_LISTED = 10
"""How many skipped paths a message lists."""
_COLUMNS_TO_PREDICT = ("id", "text", "speaker", "query", "document")


@dataclass(frozen=True)
class Example:
    """One example as read, before any tokenizer or feature."""

    values: Mapping[str, Any]
    """JSON values. Arrays, tensors and PIL images may be among them."""
    place: str = ""
    """`FILE:LINE`, for messages."""
    split: str | None = None
    """train, val or test where the data says so. Any other name makes a side table (a corpus):
    prepared like the rest, never batched, and found in `dataset.tables`. One named `NAME:val`
    belongs to that split, and is replaced with it by `--val`."""
    group: str | None = None
    """Examples of one group are held out together. By default equal examples are a group."""
    content: Any = None
    """What the fingerprint covers, where that is not `values`: a hash of the audio in place of its path.
    `()` leaves a side table's row out of it."""
    labels: Collection[str] = ()
    """Labels that must occur in the training split, such as a class or a speaker.

    The first example with each is never held out.
    """


class Source:
    """The `--data` path, with methods that read it in any supported format and encoding."""

    def __init__(self, path: Given | Data, options: Any = None, *, follow_links: bool = False) -> None:
        given = as_data(path)
        self.path = Path(str(given))
        """For in-memory data, this is only a name for messages, such as `<data>`."""
        self.data: Any = given.content if isinstance(given, InMemory) else None
        """What was given from Python in place of a path: a list, a DataFrame, a Dataset. `records` reads it too."""
        self.options = options
        """The task's options under `evaluate` and `predict`, which may say how to read; else `None`."""
        self.follow_links = follow_links
        """Whether `walk` follows links that lead out of the folder: the user's `--follow-links`."""
        self.training_data: Sequence[Path] = ()
        """The paths of the run's `--data`, for a file that refers to them, as questions do to a folder of documents."""
        self.problems: list[Problem] = []
        self.skipped: dict[Path, str] = {}
        """The files and folders that `walk` has left out, each with the reason."""
        self._said: set[str] = set()
        self._files: dict[tuple[Path, bool], InputFile] = {}
        self._formats: list[type[Format]] | None = None

    def records(
        self,
        path: Path | None = None,
        *,
        known: Iterable[str] = (),
        headerless: Sequence[str] = (),
        columns: Sequence[str] = (),
    ) -> Records:
        """The rows of a CSV, TSV, JSON, Parquet or Arrow file, of shards or of `data`; broken ones are rejected.

        `known` column names help to find the header under a title. A table whose first row is plainly
        data takes the names in `headerless`. With `columns`, it is known to have no header;
        they also name the values of JSON arrays and of tuples.
        """
        path = path or self.path
        parts = self._parts() if self._is_in_memory(path) else {}
        found = {name: split_named(name.name[len(path.name) :].strip("[]")) for name in parts}
        found = found or self._shards(path) or {path: None}
        if any(found.values()) and (others := [file for file, split in found.items() if not split]):
            self.warn(f"{others[0]}: left out, because its split is not train, dev or test ({len(others):,} in all)")
            found = {file: split for file, split in found.items() if split}
        if parts:
            return Records(path, {name: RowsInMemory(name, parts[name], columns) for name in found}, found, self)
        hints = Hints(list(known), headerless, columns)
        return Records(path, {file: self._reader(file, hints) for file in found}, found, self)

    def walk(self, folder: Path | None = None, *, skip: walking.Skip | None = None) -> list[Path]:
        """Every file in a folder and its subfolders, once each and sorted. Use this, and not `rglob` or `os.walk`.

        Hidden files, folders such as `node_modules`, and links that lead outside are left out and named.
        `skip` is asked about each file and subfolder, and returns a reason to leave that out too, or `None`.
        A subfolder that cannot be listed is rejected.
        """
        return self._files_of(walking.walk(folder or self.path, self.follow_links, skip))

    def is_sharded(self, path: Path | None = None) -> bool:
        """Whether this is a Hugging Face dataset or a glob, which `records` reads as one table with a field `split`."""
        if self._is_in_memory(path):
            return isinstance(self.data, Mapping)
        return bool(find_shards(path or self.path))

    def json(self, path: Path | None = None) -> Any:
        """The content of a file that is one JSON object; `None` for JSON lines, an array or a table."""
        if self._is_in_memory(path) or not issubclass(
            self._format_of(path) or json_lines.JsonLines, json_lines.JsonLines
        ):
            return None
        return json_lines.read_document(self._file(path))

    def as_file(self, content: bytes, suffix: str) -> Path:
        """A cell's bytes (a recording, a picture) as a file in the cache, so that an `Example` can name it."""
        return unpacked.keep_bytes(content, suffix)

    def lines(self, path: Path | None = None) -> Iterator[tuple[str, str]]:
        """The place and text of each line that is not blank, in any usual encoding, gzipped or not."""
        file = self._file(path)
        for number, line in enumerate(file.lines(), start=1):
            if line.strip():
                yield f"{file.path}:{number}", line.rstrip("\r\n")

    def text(self, path: Path | None = None) -> str:
        """A whole file, read as `lines` does, with `\\n` for each line end. It may be HTML or XML."""
        return "".join(self._file(path, may_be_markup=True).lines())

    def head(self, path: Path | None = None) -> list[str]:
        """The first 50 of `lines`, for telling a list from a table.

        JSON and Parquet have none; use `records` for them.
        """
        if self._is_in_memory(path) or self.is_sharded(path):
            return []
        if (format := self._format_of(path)) and not format.is_plain_text:
            return []
        return [line for _, line in itertools.islice(self.lines(path), 50)]

    @staticmethod
    def split_named(name: str) -> str | None:
        """Map a split's name in a column or a file name, such as `dev` or `Validation`, to train, val or test."""
        return split_named(name)

    def reject(self, place: str, cause: str) -> None:
        """Report a bad row, with the cause and the fix. All are shown together, and `--skip-bad` skips them."""
        self.problems.append(Problem(place, cause))

    def raise_problems(self) -> None:
        """Raise `UserError` with the rejected rows, if any. For commands; under `read`, the kernel does it."""
        if self.problems:
            raise UserError(report(list(dict.fromkeys(self.problems))))

    def note(self, text: str) -> None:
        """Tell the user, once, how the data was understood. Nothing is shown for a run's own training data."""
        if self.options is None or Path(os.path.abspath(self.path)) not in self.training_data:
            self._say(logging.INFO, text)

    def warn(self, text: str) -> None:
        """Warn, once, of something that does not stop the run."""
        self._say(logging.WARNING, text)

    def _files_of(self, found: walking.Walk) -> list[Path]:
        """Tell the user what was left out."""
        for path, cause in found.unreadable.items():
            self.reject(str(path), f"cannot read this folder ({cause}). Check its permissions.")
        by_reason: dict[str, list[str]] = {}
        for path, reason in sorted(found.skipped.items()):
            if path not in self.skipped and not path.name.startswith(outputs.PREFIX):
                by_reason.setdefault(reason, []).append(str(path))
        self.skipped |= found.skipped
        for reason, paths in by_reason.items():
            more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
            say = self.note if reason in (walking.HIDDEN, walking.REPEATED) else self.warn
            say(f"Skipped {', '.join(paths[:_MAX_LISTED])}{more}: {reason}.")
        return found.files

    def _shards(self, path: Path) -> dict[Path, str | None]:
        splits = find_shards(path)
        if not splits:
            return {}
        folder = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # before any wildcard
        found = walking.walk(folder, self.follow_links, only=splits)
        if not (files := self._files_of(found)):
            raise UserError(f"all its files were skipped: {next(iter(found.skipped.values()), '')}.", place=str(path))
        return {file: splits[file] for file in files}

    def _format_of(self, path: Path | None) -> type[Format] | None:
        if self._formats is None:
            self._formats = list(components("format").values())
        return next((format for format in self._formats if format.recognises(self._file(path))), None)

    def _reader(self, path: Path, hints: Hints) -> Format:
        if (format := self._format_of(path)) is None:
            raise UserError(
                f"this is not a JSON lines file.{get_registry().hint('graftwork-formats')}", place=f"{path}:1"
            )
        reader = format(self._file(path), hints)
        if not format.is_plain_text and not any(isinstance(row, dict) and row for _, row in reader.rows()):
            broken = next(((line, row) for line, row in reader.rows() if isinstance(row, str)), None)
            line, cause = broken or (1, "the file holds no rows. Check that it is the right file, and complete.")
            raise UserError(cause, place=f"{path}:{line}")
        return reader

    def _rows_to_predict(self) -> Iterable[Record]:
        """Any record file; or a .txt without a header, in which each line is a text."""
        head = self.head() if ".txt" in self.path.suffixes else []
        if head and not _is_header(head[0]):
            return [Record({"text": line}, place) for place, line in self.lines()]
        records = self.records(known=_COLUMNS_TO_PREDICT)
        if not sum(1 for _ in records) and not self.problems:
            raise UserError(f"{self.path}:1: there is a header, but no row. Add the rows to predict.")
        return records

    def _is_in_memory(self, path: Path | None) -> bool:
        return self.data is not None and path in (None, self.path)

    def _parts(self) -> dict[Path, Any]:
        """The data in memory, or each of its splits, by its name in messages."""
        if not isinstance(self.data, Mapping):
            return {self.path: self.data}
        if not any(split_named(str(name)) for name in self.data):
            raise UserError(
                f"{self.path}: a dict is taken as splits, and none of its keys is train, val or test. "
                "If they are columns, give pandas.DataFrame(data)."
            )
        return {Path(f"{self.path}[{name}]"): part for name, part in self.data.items()}

    def _file(self, path: Path | None, may_be_markup: bool = False) -> InputFile:
        if self._is_in_memory(path):
            raise UserError(f"{self.path}: this task reads lines of text, which only a file has. Give a path.")
        path = path or self.path
        if (key := (path, may_be_markup)) not in self._files:
            self._files[key] = InputFile(path, self.note, self.warn, may_be_markup)
        return self._files[key]

    def _say(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)


def _is_header(line: str) -> bool:
    """Whether a .txt starts with a header. A sentence may contain ", text," too, but has a space after each comma."""
    names = [name.strip(' "') for name in re.split(r"[\t,;|]", line.strip().casefold())]
    is_prose = re.search(r"[,;] ", line) and not set(names) <= set(_COLUMNS_TO_PREDICT)
    return "text" in names and not is_prose
