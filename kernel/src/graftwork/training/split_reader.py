"""Reading one split of a dataset for a trained run, with the validation split that the run held out."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.task import Task
from graftwork.data import in_memory
from graftwork.data.in_memory import Given
from graftwork.data.source import Source
from graftwork.data.store import Dataset
from graftwork.errors import UserError, counted, suggest
from graftwork.model.stored import StoredModel
from graftwork.prepared import cache
from graftwork.run import files
from graftwork.run.folder import GROUPS
from graftwork.settings.compose import read_options
from graftwork.settings.layers import Overrides
from graftwork.training import preparation

log = logging.getLogger("graftwork")


class SplitReader:
    def __init__(self, run: Path, stored: StoredModel, task: Task, device: Device, precision: str) -> None:
        self._stored, self._task, self._device, self._precision = stored, task, device, precision
        self.groups = safetensors.numpy.load_file(run / GROUPS) if (run / GROUPS).exists() else {}
        """Group hashes of the training and validation examples. Format 1 lacks them until its data is read again."""

    def read(
        self, given: Given, split: str | None, options: Overrides | None, skip_bad: bool, follow_links: bool
    ) -> tuple[Dataset, Any]:
        """The split, and the group of each of its examples."""
        stored, split = self._stored.manifest["data"], Source.split_named(split or "") or split
        data = in_memory.as_data(given)
        own_paths = stored["path"], *stored.get("others", ())
        is_own_path = isinstance(data, Path) and os.path.abspath(data) in own_paths
        has_own_val = is_own_path and stored["val"] and (split == "val" or os.path.exists(stored["val"]))
        val = Path(stored["val"]) if has_own_val else None
        with files.scratch_folder() as scratch, self._device.session(0, 1, self._precision):
            chosen = read_options(self._task.EvaluateOptions, options)
            follow_links |= is_own_path and self._stored.job.config.train.follow_links
            reading = preparation.read_seeded(self._task, data, val, scratch, chosen, follow_links, own_paths)
            name = split or next(s for s in ("test", "val", "train") if s in reading.tables)
            # Options may read the training file in another way, and then it is still the training file.
            is_training_data = reading.fingerprint == stored["fingerprint"]
            if is_own_path and not is_training_data and "train" in reading.tables:
                known = self.groups.get("train")
                is_training_data = known is None or bool(np.isin(reading.tables["train"].groups(), known).any())
            if name == "all" and not reading.has_named_splits:
                name, is_split = "train", False
            elif is_split := is_training_data and bool(split or name == "train"):
                reading.hold_out(self._stored.job.config.train.holdout)
                name = "val" if split is None and "val" in reading.tables else name
            elif not reading.has_named_splits and name in ("val", "test"):
                name = "train"  # a separate file without splits is evaluated whole
            if name not in reading.counts:
                splits = [*reading.counts] if reading.has_named_splits else [*reading.counts, "all"]
                raise UserError(f"--split {split}: {data} has no such split. {suggest(name, splits)}")
            if is_training_data and not self.groups:
                self.groups.update({n: reading.tables[n].groups() for n in ("train", "val") if n in reading.tables})
            with keeping_generators(self._device):
                prepared, problems = preparation.prepare(self._stored.job, self._task, reading)
        tables = cache.open_prepared(prepared)
        preparation.report_bad_rows(problems, skip_bad and name in tables)
        origin = f" of {name}" if reading.has_named_splits or is_split else ""
        log.info("Data: %s%s", counted(len(tables[name]), "example"), origin)
        return tables[name], reading.tables[name].groups()
