"""One pass over the user's data: count, fingerprint and hold out, keeping the examples on disk."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import pickle
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graftwork.contracts.task import Task
from graftwork.data.in_memory import NAMES, Data, InMemory, Several, each, is_table
from graftwork.data.source import Example, Source
from graftwork.data.splits import SPLITS, find_shards
from graftwork.errors import Problem, UserError, report
from graftwork.progress import track
from graftwork.registry import get_registry
from graftwork.run.files import hash_json, writing

MAX_HELD_OUT = 2000
_MAX_UNHASHED_VALUES = 256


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
        """For each label, the first group that has it. These groups are never held out."""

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

    def __init__(self, parts: Mapping[int, tuple[_Spool, np.ndarray]]) -> None:
        self.parts = dict(sorted(parts.items()))
        """By the number of the `--data`: a spool, and which of its examples belong here."""

    def __len__(self) -> int:
        return sum(int(chosen.sum()) for _, chosen in self.parts.values())

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain.from_iterable(itertools.compress(*part) for part in self.parts.values())

    def hashes(self) -> np.ndarray:
        every = ((np.array(spool.hashes, np.uint64), chosen) for spool, chosen in self.parts.values())
        return np.concatenate([hashes if chosen.all() else hashes[chosen] for hashes, chosen in every])

    def groups(self) -> np.ndarray:
        return np.concatenate([np.array(spool.groups, np.uint64)[chosen] for spool, chosen in self.parts.values()])

    def origins(self) -> np.ndarray:
        return np.repeat(list(self.parts), [chosen.sum() for _, chosen in self.parts.values()])


class Reading:
    """The examples that `task.read` yields for `--data` and `--val`."""

    def __init__(
        self,
        task: Task,
        data: Data | Several,
        val: Data | None,
        scratch: Path,
        options: Any = None,
        follow_links: bool = False,
        trained_on: Sequence[Any] = (),
    ) -> None:
        paths = (own for own in trained_on or each(data) if isinstance(own, str | Path) and os.path.exists(own))
        self._training_data = [Path(os.path.abspath(path)) for path in paths]
        self.path, self.val, self._options, self._follow_links = data, val, options, follow_links
        self.names = data.names() if isinstance(data, Several) else []
        """The datasets' names, if `--data` is given several times. `--val` counts as one more dataset, with no name."""
        self.problems: list[Problem] = []
        self.has_named_splits = val is not None
        self._spools: list[dict[str, _Spool]] = [{} for _ in range(len(self.names) + 1)]
        self._scratch = scratch
        self.inputs: set[str] = set()
        """The files that were read, as far as that can be seen."""
        require_path("--data", data)
        try:
            for own, spools in zip(each(data), self._spools, strict=False):
                # --val replaces the data's own validation split.
                self._read(task, own, spools, lambda split: None if val and split == "val" else split)
                if self.names and "train" not in spools:
                    raise UserError(report(self.problems) or f"--data {own}: it has no training example. Leave it out.")
            if val:
                require_path("--val", val)
                self._read_validation(task, val)
        finally:
            with writing(scratch):
                for spool in (spool for spools in self._spools for spool in spools.values()):
                    spool.file.close()
        self.tables: dict[str, Examples] = {}
        for origin, spools in enumerate(self._spools):
            for name, spool in spools.items():
                self._set_part(name, origin, spool, np.ones(spool.count, bool))
        if not any(split in self.tables for split in SPLITS):
            raise UserError(
                report(self.problems) or f"{data}:1: there is no usable row. See `graftwork show` for formats."
            )
        contents = [{name: s.content.hexdigest() for name, s in spools.items() if s.hashes} for spools in self._spools]
        self.fingerprint = hash_json(contents if self.names else contents[0])
        self._held_out = 0

    @property
    def digest(self) -> str:
        """Covers all that `prepare` can see; the fingerprint leaves out ids and paths."""
        spools = [{name: [s.everything.hexdigest(), s.needed.tolist()] for name, s in o.items()} for o in self._spools]
        return hash_json([self._held_out, self.names, spools])

    @property
    def counts(self) -> dict[str, int]:
        return {split: len(self.tables[split]) for split in SPLITS if split in self.tables}

    def hold_out(self, share: float) -> None:
        """For each dataset without a validation split, hold out the groups with the lowest hashes."""
        if self.val or self._held_out or not share:
            return
        lacking = {
            origin: spools["train"]
            for origin, spools in enumerate(self._spools)
            if "train" in spools and "val" not in spools
        }
        groups = {origin: np.array(spool.groups, np.uint64) for origin, spool in lacking.items()}
        # One group always trains.
        needed = np.array([g for n, spool in lacking.items() for g in spool.needed or [groups[n].max()]], np.uint64)
        lowest = [np.empty(0, np.uint64)]
        for own in groups.values():
            lowest.append(np.sort(own[~np.isin(own, needed)])[: min(max(1, round(share * len(own))), MAX_HELD_OUT)])
        for origin, spool in lacking.items():
            if (held := np.isin(groups[origin], np.concatenate(lowest))).any():  # a group may be in several datasets
                self._held_out += int(held.sum())
                self._set_part("train", origin, spool, ~held)
                self._set_part("val", origin, spool, held)

    def _set_part(self, name: str, origin: int, spool: _Spool, chosen: np.ndarray) -> None:
        others = self.tables[name].parts if name in self.tables else {}
        self.tables[name] = Examples(others | {origin: (spool, chosen)})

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

    def _source(self, data: Data) -> Source:
        source = Source(data, self._options, follow_links=self._follow_links)
        source.training_data = self._training_data
        return source

    def _read_validation(self, task: Task, val: Data) -> None:
        # A file without splits is all validation; of a folder with splits, only that one counts.
        named = {example.split for example in task.read(self._source(val))}
        wanted = next((split for split in ("val", "test") if split in named), "train")
        spools = self._spools[-1]
        self._read(task, val, spools, lambda name: name if name not in SPLITS else "val" if name == wanted else None)
        if "val" not in spools:
            raise UserError(report(self.problems) or f"{val}:1: there is no usable row. Leave --val out, or fix it.")

    def _read(self, task: Task, data: Data, spools: dict[str, _Spool], route: Callable[[str], str | None]) -> None:
        source = self._source(data)
        # A table must have the same fingerprint as its file. Other in-memory data has no file, so it can be hashed.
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
                    if split not in spools:
                        spools[split] = _Spool(self._scratch / f"{sum(map(len, self._spools))}.spool")
                    spools[split].add(example, plain)
                except OSError:
                    with writing(self._scratch):
                        raise
        self.problems += dict.fromkeys(source.problems)
        self.inputs.update(str(path) for path, _ in source._files)


def require_path(option: str, data: Data | Several) -> None:
    for path in (own for own in each(data) if not isinstance(own, InMemory)):
        if str(path) in NAMES:
            cause = "the run was given this from Python, and holds no copy. Give it again, or its file."
            raise UserError(f"{path}: {cause}")
        if not os.path.exists(path) and not find_shards(path):
            hint = get_registry().hint("graftwork-formats") if "*" in str(path) else ""
            raise UserError(f"{option} {path}: there is no such file or folder. Check the path.{hint}")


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
    """Hash large arrays, such as images, because writing them as JSON takes a hundred times as long."""
    if getattr(value, "ndim", 0) and np.prod(value.shape) > _MAX_UNHASHED_VALUES:
        numbers = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        if numbers.dtype.kind in "biuf":
            return [numbers.dtype.str, numbers.shape, _hash(numbers.tobytes())]
    return _plain(value)


def _canonical(value: Any, plain: Callable[[Any], Any] = _plain) -> bytes:
    return json.dumps(value, sort_keys=True, default=plain).encode() + b"\n"


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
