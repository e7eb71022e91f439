"""A run, opened for use: predict, evaluate, export."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from graftwork.contracts.adapter import Adapter
from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.step import Context
from graftwork.contracts.task import Task
from graftwork.contracts.values import Evaluation, Output
from graftwork.contracts.weights import place
from graftwork.contracts.world import World
from graftwork.data import in_memory
from graftwork.data.in_memory import Given
from graftwork.data.records import Record
from graftwork.data.store import Dataset
from graftwork.errors import Problem, UserError, suggest
from graftwork.host import as_guest
from graftwork.model.assembly import Assembly, make_plain
from graftwork.model.inference import Inference, model_loaded
from graftwork.model.job import choose_device, make_storage
from graftwork.model.references import References
from graftwork.model.stored import StoredModel
from graftwork.run import files
from graftwork.run.folder import RunFolder
from graftwork.run.outputs import OutputFolder, write_output
from graftwork.settings.compose import read_options
from graftwork.settings.layers import Overrides
from graftwork.training import evaluation
from graftwork.training.objective import Objective, overrides
from graftwork.training.split_reader import SplitReader

log = logging.getLogger("graftwork")

PathLike = str | os.PathLike[str]
Row = str | Mapping[str, Any]
_ROWS_AT_ONCE = 1024


class Run(RunFolder):
    """One checkpoint of a run. The model is loaded on first use, in eval mode, and needs no data."""

    def __init__(
        self, path: Path, checkpoint: str | int, device: Device, precision: str = "auto", base: Path | None = None
    ) -> None:
        super().__init__(path)
        self._stored, self._device = StoredModel(self.path, checkpoint, base), device
        trained = self._stored.job.config.train
        is_cpu = device.torch_device(0).type == "cpu"
        if precision == "auto" and not is_cpu and trained.precision in device.inference_precisions():
            precision = trained.precision
        self._inference = Inference(device, "fp32" if precision == "auto" else precision)
        self.device: torch.device = self._inference.device
        self._frozen = trained.frozen
        if is_cpu and self._precision in ("fp32", "int8") and trained.frozen == trained.precision:
            self._frozen = "fp32"  # autocast would have rounded these weights to bf16 anyway
        self.step = self._stored.checkpoint.step
        self.task: Task = self._stored.job.task(self.device, make_storage(self._frozen).defer)
        self.adapter: Adapter | None = self._stored.job.config.make("adapter")

    @property
    def _precision(self) -> str:
        return self._inference.precision

    @functools.cached_property
    def model(self) -> nn.Module:
        """The trained model, with its adapter unmerged. With `train.average`, it has the averaged weights."""
        return self._load(trained=True)

    @functools.cached_property
    def predictor(self) -> nn.Module:
        """What `predict` runs: a faster copy of `model`, with the adapter merged where that is exact.

        If `model` is loaded already, it is used instead, to save the memory.
        """
        merges = self.adapter is not None and self._frozen == "fp32" and self._precision in ("fp32", "int8")
        if "model" in vars(self) or not (merges or overrides(self.task, "speed_up_predict")):
            return self.model
        return self._load(trained=True, merged=merges, for_predict=True)

    @functools.cached_property
    def identity(self) -> str:
        """A hash that identifies the model, wherever its run is stored."""
        job, sums = self._stored.job, self._stored.checkpoint.sums
        origin = [(job.base or {}).get("revision"), (job.base or {}).get("sha256"), files.hash_path(job.assets)]
        stored = self._stored.manifest["settings"]  # a later release may add settings, with defaults
        settings = [stored[group] for group in ("task", "adapter") if stored[group]]
        if job.config.train.frozen == "nf4":
            settings.append("nf4")
        return files.hash_json([[sums[name] for name in sorted(sums)], origin, *settings])

    @as_guest()
    def merged(self) -> nn.Module:
        """A copy on the CPU with the adapter merged into the original weights, in the layers that `build` makes."""
        return self._stored.merged()

    @contextmanager
    def inferring(self) -> Iterator[Context]:
        """A context that sets up the device, the precision and `no_grad`, for calling `model` directly."""
        with self._inference.inferring():
            yield Context(World(self.device))

    def options(self, options: Overrides | None = None) -> Any:
        """Validate the options of `predict`."""
        return read_options(self.task.PredictOptions, options)

    @as_guest()
    def predict(self, rows: Row | Iterable[Row] | Given, options: Overrides | None = None) -> list[Output]:
        """One output per row, of a list, a DataFrame or a Dataset. A row is a text, or a mapping of fields."""
        return [output for _, output in self._predictions(_each_row(rows), options)]

    @as_guest()
    def dataset(
        self,
        data: Given,
        split: str | None = None,
        options: Overrides | None = None,
        *,
        skip_bad: bool = False,
        follow_links: bool = False,
    ) -> Dataset:
        """A split of `data`, prepared as in training. By default it is test, then val, then the whole dataset."""
        return self._splits.read(data, split, options, skip_bad, follow_links)[0]

    @as_guest()
    def evaluate(
        self,
        data: Given,
        split: str | None = None,
        options: Overrides | None = None,
        *,
        skip_bad: bool = False,
        out: PathLike | None = None,
        follow_links: bool = False,
    ) -> dict[str, float]:
        """The losses and the task's metrics on a split of `data`; see `dataset`. It warns of overlap with training.

        The folder `out` gets the task's details, such as a line for each example.
        """
        if out is not None:
            OutputFolder(out, "evaluate").check()
        dataset, groups = self._splits.read(data, split, options, skip_bad, follow_links)
        context = self._context(options, final=True)
        context.seen_in_training = seen = int(np.isin(groups, self._splits.groups.get("train", ())).sum())
        is_best = (self.best() or [None])[0] == self.step
        context.chose_checkpoint = is_best and bool(np.isin(groups, self._splits.groups.get("val", ())).any())
        if seen:
            log.warning(
                "The run has trained on %s of these %s, so the metrics will be too optimistic.",
                f"{seen:,}",
                f"{len(groups):,}",
            )
        elif context.chose_checkpoint:
            log.info("These examples chose the checkpoint, so the metrics will be a little too optimistic.")
        result = self._measure(self.model, dataset, context)
        if out is not None and result.media:
            with write_output(out, "evaluate") as partial:
                evaluation.write_files(partial, result)
            log.info("Details: %s", out)
        elif out is not None:
            log.warning("--out %s: the task gives no details beyond its metrics, so nothing was written.", out)
        return dict(result.metrics)

    @as_guest()
    def export(self, format: str, out: PathLike, options: Overrides | None = None) -> float:
        """Write, reload with the target library, compare, and only then move into place. Returns the difference."""
        exact = self._in_fp32("fp32")
        exporters = {**(exact.adapter.exporters() if exact.adapter else {}), **exact.task.exporters()}
        if format not in exporters:
            raise UserError(
                f"--format {format}: this run's task and adapter do not offer it. {suggest(format, exporters)}"
            )
        out, exporter = Path(os.path.abspath(out)), exporters[format]
        exporter.out, exporter.options = out, read_options(exporter.Options, options)
        with write_output(out, f"export {format}") as partial, keeping_generators(exact._device):
            exporter.write(exact, partial)
            difference = exporter.verify(exact, partial)
            if not difference <= exporter.tolerance:
                raise UserError(
                    f"--format {format}: the reloaded export differs from the trained model by {difference:.2g}, "
                    f"over the limit of {exporter.tolerance:g}, so nothing was written. "
                    "Try the library versions in the run's run.json."
                )
            if (form := self._stored.job.config.train.frozen) != "fp32":
                log.info(
                    "The export has the original weights. With those in %s, as in training, outputs differ by %.1e.",
                    form,
                    exporter.verify(self._in_fp32(form), partial),
                )
        return difference

    def _in_fp32(self, form: str) -> Run:
        """The same checkpoint, computing in fp32 with its frozen weights in `form`. A copy runs on the CPU."""
        if (self._precision, self._frozen) == ("fp32", form):
            return self
        other = copy.copy(self)
        for loaded in ("model", "predictor"):
            vars(other).pop(loaded, None)
        other._device, other.device = choose_device("cpu"), torch.device("cpu")
        other._inference, other._frozen, other.task = Inference(other._device), form, self._stored.job.task()
        return other

    @as_guest()
    def _load(self, trained: bool, merged: bool = False, for_predict: bool = False) -> nn.Module:
        with self._device.session(0, 1, self._precision), torch.autocast(self.device.type, enabled=False):
            model = self._stored.assemble(self.task, self._device, trained)
            if merged:
                model = make_plain(model, self.adapter).eval()
            make_storage(self._frozen).compress(model, list(self.task.blocks(model)), self.device)
            self._device.tune(place(model, self.device))
        if for_predict:
            with self._inference.inferring():
                self.task.speed_up_predict(model)
        return model_loaded(model)

    @functools.cached_property
    def _splits(self) -> SplitReader:
        return SplitReader(self.path, self._stored, self.task, self._device, self._precision)

    def _predictions(
        self, rows: Iterable[Row], options: Overrides | None, skipped: list[Problem] | None = None
    ) -> Iterator[tuple[Record, Output]]:
        """If `skipped` is a list, rows that the task refuses are added to it instead of raising an error."""
        chosen = self.options(options)
        records = (_as_record(row, number) for number, row in enumerate(rows, start=1))
        while chunk := list(itertools.islice(records, _ROWS_AT_ONCE)):
            yield from self._predict_chunk(chunk, chosen, skipped)

    def _predict_chunk(
        self, rows: list[Record], options: Any, skipped: list[Problem] | None
    ) -> Iterable[tuple[Record, Output]]:
        model = self.predictor
        try:
            with self.inferring():
                return zip(rows, list(self.task.predict(model, rows, options)), strict=True)
        except UserError as error:
            # An error that names no row is about the options or the run, and would come for every row.
            if skipped is None or not any(str(error).startswith(f"{row.place}:") for row in rows):
                raise
            if len(rows) == 1:
                skipped.append(Problem(rows[0].place, str(error).removeprefix(f"{rows[0].place}:").strip()))
                return ()
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]  # so that good rows still share batches
        return [result for half in halves for result in self._predict_chunk(half, options, skipped)]

    def _context(self, options: Overrides | None, final: bool) -> Context:
        untrained = functools.partial(self._load, trained=False) if final else None
        chosen = read_options(self.task.EvaluateOptions, options)
        return Context(World(self.device), options=chosen, untrained=untrained, final=final)

    def _measure(self, model: nn.Module, dataset: Dataset, context: Context) -> Evaluation:
        settings = self._stored.job.config.train
        assembly = Assembly(model, [], self.adapter, self._stored.originals)
        objective = Objective(References(self.task, assembly, self._device, self.device, settings))
        with self.inferring(), keeping_generators(self._device):
            return evaluation.evaluate(objective, dataset, settings, context)


def _each_row(rows: Any) -> Iterable[Any]:
    if isinstance(rows, os.PathLike):
        raise UserError(f"{rows}: predict takes rows. Read the file first, or use `graftwork predict --input`.")
    if isinstance(rows, Mapping) and any(map(in_memory.is_table, rows.values())):
        raise UserError(f"These are several splits ({', '.join(rows)}). Give the one to predict.")
    if isinstance(rows, str | Mapping):
        return [rows]
    if isinstance(rows, Sequence) or in_memory.is_stream(rows) or not hasattr(rows, "__getitem__"):
        return iter(rows)
    return in_memory.rows_of(rows)


def _as_record(row: Row, number: int) -> Record:
    record = row if isinstance(row, Record) else Record(in_memory.fields_of(row))
    record = Record(record, record.place or f"row {number}")
    return record if record.text("id") else Record({**record, "id": record.text("_id") or str(number)}, record.place)
