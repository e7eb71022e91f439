"""Prepared items on disk: one memory-mapped file per field, ragged on the first axis."""

from __future__ import annotations

import copy
import functools
import json
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from graftwork.seeds import example_seed

if TYPE_CHECKING:
    import torch

_ORIGINS = "origins.json"


class Item(dict[str, Any]):
    """One prepared example: NumPy arrays and scalars, and text. `index` is its place in the dataset."""

    index: int
    step: int = 0
    """In `collate`, the number of the step that the batch is for; 0 in evaluation."""
    _seed: int = 0

    def generator(self) -> torch.Generator:
        """For draws in `collate`: a new CPU generator, which starts as this example's in `step.generators()`."""
        import torch

        return torch.Generator().manual_seed(example_seed(self._seed, self.step, self.index))


class Dataset:
    """The prepared items of one split."""

    def __init__(self, folder: Path, split: str, tables: Mapping[str, Dataset] | None = None) -> None:
        layout = json.loads((folder / "layout.json").read_text(encoding="utf-8"))
        self.split = split
        self.tables: Mapping[str, Dataset] = {} if tables is None else tables
        """Every split and side table that was read, by name."""
        self.shared: Mapping[str, Any] = {}
        """What `Task.before_epoch` returned for this epoch; empty outside training."""
        self._count: int = layout["count"]
        several = json.loads((folder / _ORIGINS).read_text("utf-8")) if (folder / _ORIGINS).exists() else {}
        self._names: list[str] = several.get("names", [])
        self._sizes: list[int] = several.get("sizes", [self._count])
        self._kinds: dict[str, str] = {}
        self._values: dict[str, np.ndarray] = {}
        self._offsets: dict[str, np.ndarray] = {}
        for number, field in enumerate(layout["fields"]):
            name = field["name"]
            self._kinds[name] = field["kind"]
            self._values[name] = _mapped(folder / f"{number}.values", field["dtype"], (field["rows"], *field["shape"]))
            if field["kind"] != "scalar":
                self._offsets[name] = _mapped(folder / f"{number}.offsets", "int64", (self._count + 1,))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(self._count))

    def __getitem__(self, index: int) -> Item:
        return self._take([range(self._count)[index]])[0]

    def get(self, field: str, index: int) -> Any:
        """One field of one item, as a copy."""
        values = self._values[field]
        if self._kinds[field] == "scalar":
            return values[index]
        offsets = self._offsets[field]
        rows = values[offsets[index] : offsets[index + 1]]
        return rows.tobytes().decode() if self._kinds[field] == "text" else rows.copy()

    def column(self, field: str) -> np.ndarray:
        """A field of all items, end to end, read-only and without a copy."""
        return self._values[field]

    def lengths(self, field: str | None = None) -> np.ndarray:
        """The length of `field` in each item; by default that of its longest array."""
        if field is not None:
            return np.diff(self._offsets[field])
        arrays = [self.lengths(name) for name, kind in self._kinds.items() if kind == "array"]
        return np.max([np.ones(self._count, np.int64), *arrays], axis=0)

    def origins(self) -> np.ndarray:
        """For each item, the number of the `--data` that it came from, counting from 0."""
        return np.repeat(np.arange(len(self._sizes)), self._sizes)

    @functools.cached_property
    def _parts(self) -> dict[str, Dataset]:
        """If `--data` was given several times, each dataset's part of this split by name, with its own tables."""
        parts = {}
        for origin, name in enumerate(self._names):
            if self._sizes[origin]:
                tables: dict[str, Dataset] = {}
                tables |= {key: t._only(origin, tables) for key, t in self.tables.items() if t._sizes[origin]}
                parts[name] = tables[self.split]
        return parts

    def _only(self, origin: int, tables: Mapping[str, Dataset]) -> Dataset:
        part, start, count = copy.copy(self), sum(self._sizes[:origin]), self._sizes[origin]
        vars(part).pop("_parts", None)
        part.tables, part.shared, part._count, part._names, part._sizes = tables, {}, count, [], [count]
        bounds = {name: offsets[start : start + count + 1] for name, offsets in self._offsets.items()}
        part._offsets = {name: own - own[0] for name, own in bounds.items()}
        part._values = {
            name: values[bounds[name][0] : bounds[name][-1]] if name in bounds else values[start : start + count]
            for name, values in self._values.items()
        }
        return part

    def _take(self, indices: Sequence[int], seed: int = 0, step: int = 0) -> list[Item]:
        """Read several items one field at a time, which is several times faster than calling `get` for each."""
        items, places = [Item() for _ in indices], np.asarray(indices, np.int64)
        for name, kind in self._kinds.items():
            values: Any = self._values[name]
            if kind == "scalar":
                values = values[places]
            else:
                bounds = zip(*(self._offsets[name][at].tolist() for at in (places, places + 1)), strict=True)
                values = [values[a:b].tobytes().decode() if kind == "text" else values[a:b].copy() for a, b in bounds]
            for item, value in zip(items, values, strict=True):
                item[name] = value
        for item, index in zip(items, indices, strict=True):
            item.index, item.step, item._seed = index, step, seed
        return items


def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


class _FieldWriter:
    def __init__(self, stem: Path, name: str, kind: str) -> None:
        self.stem, self.name, self.kind = stem, name, kind
        self.dtype = np.dtype(np.int64)
        self.shape: tuple[int, ...] = ()
        self.offsets = array("q", [0])
        self.file: BinaryIO = stem.with_suffix(".values").open("wb")

    def add(self, kind: str, rows: np.ndarray) -> None:
        stored = self.offsets[-1]
        if not stored and (len(rows) or len(self.offsets) == 1):  # an empty list does not tell its type
            self.dtype, self.shape = rows.dtype, rows.shape[1:]
        if kind != self.kind or (len(rows) and rows.shape[1:] != self.shape):
            raise TypeError(f'prepare: the field "{self.name}" may differ between items only on its first axis')
        if len(rows) and not np.can_cast(rows.dtype, self.dtype):
            self._widen(np.promote_types(rows.dtype, self.dtype))
        self.file.write(rows.astype(self.dtype, copy=False).tobytes())
        self.offsets.append(stored + len(rows))

    def _widen(self, dtype: np.dtype) -> None:
        """A 2.5 after a 2 must not be stored as 2."""
        path = self.stem.with_suffix(".values")
        self.file.close()
        np.fromfile(path, self.dtype).astype(dtype).tofile(path)
        self.dtype, self.file = dtype, path.open("ab")

    def close(self) -> dict[str, Any]:
        self.file.close()
        if self.kind != "scalar":
            self.stem.with_suffix(".offsets").write_bytes(self.offsets.tobytes())
        layout = {"name": self.name, "kind": self.kind, "dtype": self.dtype.name}
        return layout | {"shape": self.shape, "rows": self.offsets[-1]}


class DatasetWriter:
    """Appends items to a new folder that `Dataset` then opens."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.folder, self.count = folder, 0
        self._fields: dict[str, _FieldWriter] = {}

    def add(self, item: Mapping[str, Any]) -> None:
        if self.count and item.keys() != self._fields.keys():
            raise TypeError(f"prepare: one item has the fields {list(self._fields)}, another {list(item)}")
        for name, value in item.items():
            if isinstance(value, str):
                kind, rows = "text", np.frombuffer(value.encode(), np.uint8)
            else:
                rows = np.asarray(value)
                if rows.dtype.kind not in "biuf":
                    raise TypeError(f'prepare: the field "{name}" must be text, a number or an array of numbers')
                kind, rows = ("array", rows) if rows.ndim else ("scalar", rows[None])
            if name not in self._fields:
                self._fields[name] = _FieldWriter(self.folder / str(len(self._fields)), name, kind)
            self._fields[name].add(kind, rows)
        self.count += 1

    def note_origins(self, names: Sequence[str], origins: np.ndarray) -> None:
        """Record how many items came from each dataset. The datasets' items are stored one after another."""
        sizes = np.bincount(origins, minlength=len(names)).tolist()
        (self.folder / _ORIGINS).write_text(json.dumps({"names": names, "sizes": sizes}), encoding="utf-8")

    def close(self) -> None:
        layout = {"count": self.count, "fields": [field.close() for field in self._fields.values()]}
        (self.folder / "layout.json").write_text(json.dumps(layout), encoding="utf-8")
