"""A run, opened for use: predict, evaluate, export."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graftwork.adapter import Adapter
from graftwork.compose import Overrides, read_options, restore
from graftwork.data import cache
from graftwork.data.reading import Reading
from graftwork.data.records import Record
from graftwork.data.source import Source
from graftwork.data.store import Dataset
from graftwork.engine import evaluation
from graftwork.engine.assemble import assemble, make_plain
from graftwork.engine.base import require_unchanged
from graftwork.engine.context import Context
from graftwork.engine.job import Job, choose_device, settle
from graftwork.engine.objective import Objective
from graftwork.engine.world import World
from graftwork.errors import UserError, suggest
from graftwork.run import checkpoints, files
from graftwork.run.folder import RunFolder
from graftwork.task import Output, Task

log = logging.getLogger("graftwork")

PathLike = str | os.PathLike[str]
Row = str | Mapping[str, Any]
_ROWS_AT_ONCE = 1024


class Run(RunFolder):
    """One checkpoint of a run. The model is loaded on first use, in eval mode, and needs no data."""

    def __init__(
        self, path: PathLike, *, checkpoint: str | int = "best", device: str = "auto", precision: str = "fp32"
    ) -> None:
        super().__init__(path)
        manifest = self.manifest()
        # The machine that trained is not this one, and its optimizer's plugin need not be installed.
        used = {group: manifest["settings"][group] for group in ("task", "adapter", "train")}
        self._job = Job(restore(used), manifest["base"], self.path / "assets")
        self._checkpoint = checkpoints.choose(self.path, checkpoint)
        self._device = choose_device(device)
        precision = "fp32" if precision == "auto" else precision
        if precision not in self._device.precisions():
            raise UserError(f"precision {precision}: choose from {', '.join(self._device.precisions())}.")
        self._precision = precision
        self.device: torch.device = self._device.torch_device(0)
        self.step = int(self._checkpoint.name.removeprefix("step-"))
        self.task: Task = self._job.task()
        self.adapter: Adapter | None = self._job.config.make("adapter")

    @functools.cached_property
    def model(self) -> nn.Module:
        """As it was trained: the adapter is not merged. With `train.average`, the averaged weights."""
        return self._assemble(trained=True).to(self.device)

    @functools.cached_property
    def identity(self) -> str:
        """A hash that is equal for equal models, wherever their runs lie."""
        settings, base = self._job.config.to_json(), self._job.base or {}
        weights = [files.hash_path(file) for file in sorted(self._checkpoint.glob("[am]*.safetensors"))]
        origin = [base.get("revision"), base.get("sha256"), files.hash_path(self._job.assets)]
        stored = self.manifest()["settings"]  # a later release may add settings, with defaults
        return files.hash_json([weights, origin, *(stored[group] for group in ("task", "adapter") if settings[group])])

    def merged(self) -> nn.Module:
        """A copy on the CPU with the adapter folded in: the plain layers that `build` makes."""
        return make_plain(self._assemble(trained=True), self.adapter).eval()

    @contextmanager
    def inferring(self) -> Iterator[Context]:
        """The device's set-up, precision and `no_grad`, for calling `model` directly."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._precision)
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
        with self._device.session(0, 1, self._precision), torch.no_grad(), autocast:
            yield Context(World(self.device))

    def options(self, options: Overrides | None = None) -> Any:
        """Validate the options of `predict`."""
        return read_options(self.task.PredictOptions, options)

    def predict(self, rows: Row | Iterable[Row], options: Overrides | None = None) -> list[Output]:
        """One output per row. A row is a text, or a mapping of fields."""
        return [output for _, output in self._predictions([rows] if isinstance(rows, str | Mapping) else rows, options)]

    def dataset(
        self, data: PathLike, split: str | None = None, options: Overrides | None = None, *, skip_bad: bool = False
    ) -> Dataset:
        """A split of `data`, prepared as in training. By default test, else val, else all there is."""
        stored, split = self.manifest()["data"], Source.split_named(split or "") or split
        own_val = stored["val"] and os.path.abspath(data) == stored["path"]
        val = Path(stored["val"]) if own_val and (split == "val" or os.path.exists(stored["val"])) else None
        with files.scratch_folder() as scratch:
            reading = Reading(self.task, Path(data), val, scratch, read_options(self.task.EvaluateOptions, options))
            name = split or next(s for s in ("test", "val", "train") if s in reading.tables)
            trained_on = reading.fingerprint == stored["fingerprint"]
            if name == "all" and not reading.has_named_splits:
                name, trained_on = "train", False
            elif trained_on and (split or name == "train"):
                reading.hold_out(self._job.config.train.holdout)
                name = "val" if split is None and "val" in reading.tables else name
            elif not reading.has_named_splits and name in ("val", "test"):
                name = "train"  # a file of its own: all of it is meant
            if name not in reading.counts:
                known = [*reading.counts, *["all"] * (not reading.has_named_splits)]
                raise UserError(f"--split {split}: {data} has no such split. {suggest(name, known)}")
            prepared, problems = self._job.prepare(self.task, reading)
        tables = cache.open_prepared(prepared)
        settle(problems, skip_bad and name in tables)
        origin = f" of {name}" * (reading.has_named_splits or trained_on)
        log.info("Data: %s example%s%s", f"{len(tables[name]):,}", "s" * (len(tables[name]) > 1), origin)
        return tables[name]

    def evaluate(
        self, data: PathLike, split: str | None = None, options: Overrides | None = None, *, skip_bad: bool = False
    ) -> dict[str, float]:
        """The losses and the task's figures on a split of `data`; see `dataset`."""
        return self._measure(self.dataset(data, split, options, skip_bad=skip_bad), options, trained=True, final=True)

    def export(self, format: str, out: PathLike) -> float:
        """Write, reload with the target library, compare, and only then move into place. Returns the difference."""
        exporters = {**(self.adapter.exporters() if self.adapter else {}), **self.task.exporters()}
        if format not in exporters:
            raise UserError(
                f"--format {format}: this run's task and adapter do not offer it. {suggest(format, exporters)}"
            )
        out, exporter = Path(os.path.abspath(out)), exporters[format]
        if out.is_file() or (out.is_dir() and any(out.iterdir())):
            raise UserError(f"--out {out}: it exists, and nothing is overwritten. Name a new path.")
        with files.atomic(out) as partial:
            exporter.write(self, partial)
            difference = exporter.verify(self, partial)
            if not difference <= exporter.tolerance:
                raise UserError(
                    f"--format {format}: the reloaded export differs from the trained model by {difference:.2g}, "
                    f"over the limit of {exporter.tolerance:g}, so nothing was written. "
                    "Try the library versions in the run's run.json."
                )
            if out.is_dir():
                out.rmdir()
        return difference

    def _assemble(self, trained: bool) -> nn.Module:
        require_unchanged(self._job.base)
        with torch.random.fork_rng([]), torch.autocast(self.device.type, enabled=False):
            assembly = assemble(self.task, self.adapter, self._device, self._job.config.train.seed)
        if trained:
            checkpoints.require_whole(self._checkpoint)
            weights = checkpoints.read(self._checkpoint, "model") | checkpoints.read(self._checkpoint, "average")
            assembly.load(weights, self._checkpoint)
        return assembly.model.eval()

    def _predictions(self, rows: Iterable[Row], options: Overrides | None) -> Iterator[tuple[Record, Output]]:
        chosen = self.options(options)
        records = (_as_record(row, number) for number, row in enumerate(rows, start=1))
        while chunk := list(itertools.islice(records, _ROWS_AT_ONCE)):
            model = self.model
            with self.inferring():
                outputs = list(self.task.predict(model, chunk, chosen))
            yield from zip(chunk, outputs, strict=True)

    def _measure(self, dataset: Dataset, options: Overrides | None, trained: bool, final: bool) -> dict[str, float]:
        def untrained() -> nn.Module:
            return self._assemble(trained=False).to(self.device)

        world, chosen = World(self.device), read_options(self.task.EvaluateOptions, options)
        objective = Objective(self.task, self.model if trained else untrained())
        context = Context(world, options=chosen, untrained=untrained if final else None, final=final)
        with self.inferring():
            return dict(
                evaluation.evaluate(objective, dataset, self._job.config.train, self._device, world, context).metrics
            )


def _as_record(row: Row, number: int) -> Record:
    record = Record({"text": row} if isinstance(row, str) else row, getattr(row, "place", "") or f"row {number}")
    return record if record.text("id") else Record({**record, "id": record.text("_id") or str(number)}, record.place)
