"""One pass over the user's data: count, fingerprint and hold out, keeping the examples on disk."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graftwork.data.in_memory import NAMES, Data, InMemory, is_table
from graftwork.data.shards import SPLITS, find_shards
from graftwork.data.source import Example, Source
from graftwork.errors import Problem, UserError, report
from graftwork.progress import track
from graftwork.run.files import hash_json, writing

if TYPE_CHECKING:
    from graftwork.contracts.task import Task

MAX_HELD_OUT = 2000
_MOST_SPELT_OUT = 256


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "untyped_storage"):  # a row of a tensor would bring all the other rows with it
            return value.detach().cpu().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class _Spool:
    """The examples of one split, in a scratch file that only this process writes and reads."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path.open("wb")
        self.content, self.everything = hashlib.sha256(), hashlib.sha256()
        self.hashes, self.groups = array("Q"), array("Q")
        self.count = 0
        self.labels: set[str] = set()
        self.needed = array("Q")
        """The groups that first brought a label."""

    def add(self, example: Example, plain: Callable[[Any], Any]) -> None:
        values = _canonical(example.values, plain)
        content = values if example.content is None else _canonical(example.content, plain)
        self.everything.update(values + content + _canonical(example.group))
        self.count += 1
        if example.content != ():
            self.content.update(content)
            self.hashes.append(_hash(content))
        self.groups.append(_hash(content if example.group is None else _canonical(example.group)))
        if not self.labels.issuperset(example.labels):
            self.labels.update(example.labels)
            self.needed.append(self.groups[-1])
        _Pickler(self.file).dump(example)

    def __iter__(self) -> Iterator[Example]:
        with self.path.open("rb") as file:
            for _ in range(self.count):
                yield pickle.load(file)


class Examples:
    """A split that can be iterated any number of times."""

    def __init__(self, spool: _Spool, chosen: np.ndarray | None = None) -> None:
        self._spool, self._chosen = spool, chosen

    def __len__(self) -> int:
        return self._spool.count if self._chosen is None else int(self._chosen.sum())

    def __iter__(self) -> Iterator[Example]:
        return (example for index, example in enumerate(self._spool) if self._chosen is None or self._chosen[index])

    def hashes(self) -> np.ndarray:
        hashes = np.array(self._spool.hashes, np.uint64)
        return hashes if self._chosen is None else hashes[self._chosen]

    def groups(self) -> np.ndarray:
        groups = np.array(self._spool.groups, np.uint64)
        return groups if self._chosen is None else groups[self._chosen]


class Reading:
    """All that `task.read` made of `--data` and `--val`."""

    def __init__(self, task: Task, data: Data, val: Data | None, scratch: Path, options: Any = None) -> None:
        self.path, self.val, self._options = data, val, options
        self.problems: list[Problem] = []
        self.has_named_splits = val is not None
        self._spools: dict[str, _Spool] = {}
        self._scratch = scratch
        self.inputs: set[str] = set()
        """The files that were read, as far as that can be seen."""
        require_path("--data", data)
        try:
            # --val replaces the data's own validation split.
            self._read(task, data, lambda split: None if val and split == "val" else split)
            if val:
                require_path("--val", val)
                self._read_validation(task, val)
        finally:
            with writing(scratch):
                for spool in self._spools.values():
                    spool.file.close()
        self.tables = {name: Examples(spool) for name, spool in self._spools.items()}
        if not any(split in self.tables for split in SPLITS):
            raise UserError(
                report(self.problems) or f"{data}:1: there is no usable row. See `graftwork show` for formats."
            )
        self.fingerprint = hash_json({name: s.content.hexdigest() for name, s in self._spools.items() if s.hashes})
        self._held_out = 0

    @property
    def digest(self) -> str:
        """Covers all that `prepare` can see; the fingerprint leaves out ids and paths."""
        spools = {name: [s.everything.hexdigest(), s.needed.tolist()] for name, s in self._spools.items()}
        return hash_json([self._held_out, spools])

    @property
    def counts(self) -> dict[str, int]:
        return {split: len(self.tables[split]) for split in SPLITS if split in self.tables}

    def hold_out(self, share: float) -> None:
        """Where there is no validation split, make one of the groups with the lowest hashes."""
        if "val" in self.tables or "train" not in self.tables or not share:
            return
        spool = self._spools["train"]
        groups = np.array(spool.groups, np.uint64)
        free = ~np.isin(groups, np.array(spool.needed or [groups.max()], np.uint64))  # one group always trains
        lowest = np.sort(groups[free])[: min(max(1, round(share * len(groups))), MAX_HELD_OUT)]
        if len(lowest):
            held = free & (groups <= lowest[-1])
            self._held_out = int(held.sum())
            self.tables |= {"train": Examples(spool, ~held), "val": Examples(spool, held)}

    def summary(self) -> str:
        parts = [f"{count:,} {split}" for split, count in self.counts.items()]
        sides = [f"{name}: {len(table):,}" for name, table in self.tables.items() if name not in SPLITS]
        held = " (val held out from train)" if self._held_out else ""
        return f"Data: {', '.join(parts)} examples{held}{''.join(f'; {side}' for side in sides)}"

    def duplicates(self) -> int:
        """Training examples that repeat an earlier one."""
        hashes = self.tables["train"].hashes() if "train" in self.tables else np.empty(0)
        return len(hashes) - len(np.unique(hashes))

    def leaked(self) -> int:
        """Validation examples that are trained on too."""
        if "train" not in self.tables or "val" not in self.tables:
            return 0
        return int(np.isin(self.tables["val"].hashes(), self.tables["train"].hashes()).sum())

    def _read_validation(self, task: Task, val: Data) -> None:
        # A file without splits is all validation; of a folder with splits, only that one counts.
        named = {example.split for example in task.read(Source(val))}
        wanted = next((split for split in ("val", "test") if split in named), "train")
        self._read(task, val, lambda split: split if split not in SPLITS else "val" if split == wanted else None)
        if "val" not in self._spools:
            raise UserError(report(self.problems) or f"{val}:1: there is no usable row. Leave --val out, or fix it.")

    def _read(self, task: Task, data: Data, route: Callable[[str], str | None]) -> None:
        source = Source(data, self._options)
        # Where no file could give the same examples, arrays need not be spelt out to have the same fingerprint.
        plain = _plain if source.data is None or is_table(source.data) else _plain_or_hashed
        for example in track(task.read(source), "Reading"):
            if not isinstance(example, Example):
                raise UserError(
                    f"{type(task).__name__}.read yielded a {type(example).__name__}. Yield graftwork.Example."
                )
            self.has_named_splits |= example.split in SPLITS
            if example.content is not None:  # then its values may name a file
                self.inputs.update(v for v in example.values.values() if isinstance(v, str) and os.path.isfile(v))
            table, colon, owner = (example.split or "train").rpartition(":")
            if routed := route(owner):
                split = table + colon + routed
                try:
                    if split not in self._spools:
                        self._spools[split] = _Spool(self._scratch / f"{len(self._spools)}.spool")
                    self._spools[split].add(example, plain)
                except OSError:
                    with writing(self._scratch):
                        raise
        self.problems += dict.fromkeys(source.problems)
        self.inputs.update(map(str, source._files))


def require_path(option: str, path: Data) -> None:
    if isinstance(path, InMemory):
        return
    if str(path) in NAMES:
        raise UserError(f"{path}: the run was given this from Python, and holds no copy. Give it again, or its file.")
    if not os.path.exists(path) and not find_shards(path):
        raise UserError(f"{option} {path}: there is no such file or folder. Check the path.")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "getpalette"):  # a PIL image
        return [value.mode, value.size, value.getpalette(), _hash(value.tobytes())]
    if hasattr(value, "items"):
        return dict(value.items())
    raise UserError(f"An example holds a {type(value).__name__}. `read` must yield JSON values: text, numbers, lists.")


def _plain_or_hashed(value: Any) -> Any:
    """A picture's numbers take a hundred times as long to write as to hash."""
    if getattr(value, "ndim", 0) and np.prod(value.shape) > _MOST_SPELT_OUT:
        numbers = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        if numbers.dtype.kind in "biuf":
            return [numbers.dtype.str, numbers.shape, _hash(numbers.tobytes())]
    return _plain(value)


def _canonical(value: Any, plain: Callable[[Any], Any] = _plain) -> bytes:
    return json.dumps(value, sort_keys=True, default=plain).encode() + b"\n"


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
