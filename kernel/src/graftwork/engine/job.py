"""From settings and paths to a task with its prepared data: all that comes before the model."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftwork.compose import Config
from graftwork.data import cache
from graftwork.data.batches import derive_seed
from graftwork.data.reading import Reading
from graftwork.device import Device
from graftwork.engine.base import BaseRecord, pretrained
from graftwork.errors import Problem, UserError, report
from graftwork.registry import get_registry
from graftwork.run import files
from graftwork.run.assets import Assets
from graftwork.task import Task

log = logging.getLogger("graftwork")


def make_device(config: Config) -> Device:
    return choose_device(config.names["device"], config.settings["device"])


def choose_device(name: str, settings: Any = None) -> Device:
    """For `auto`, the available device of the highest rank."""
    registry = get_registry()
    offers = [registry.find("device", name)]
    if name == "auto":
        ranked = sorted(registry.of_kind("device"), key=lambda offer: -offer.component.rank)
        offers = [offer for offer in ranked if offer.component.name != "auto"]
    cause = "no device is installed"
    for offer in offers:
        try:
            cls = offer.load()
            device: Device = cls(cls.Settings(**(settings.model_dump() if settings else {})))
            if (reason := device.unavailable()) is None:
                return device
            cause = reason
        except Exception as error:
            if name != "auto":
                raise
            log.warning("The device %s is passed over: %s", offer.component.name, error)
    raise UserError(f"device={name}: {cause}. Choose another; `graftwork doctor` shows which work here.")


@dataclass
class Job:
    config: Config
    base: BaseRecord | None
    assets: Path

    def task(self) -> Task:
        task: Task = self.config.make("task", Assets(self.assets), pretrained(self.base))
        return task

    def read(self, data: Path, val: Path | None, scratch: Path) -> Reading:
        reading = Reading(self.task(), data, val, scratch)
        reading.hold_out(self.config.train.holdout)
        log.info("%s", reading.summary())
        if leaked := reading.leaked():
            log.warning("%d validation examples are in the training data too, so its figures will flatter.", leaked)
        return reading

    def fit(self, reading: Reading, inherited: Path, device: Device) -> None:
        """Make the assets: what the base gave, with what the task learns from the data."""
        if "train" not in reading.tables:
            raise UserError(f"--data {reading.path}: it has no training examples, only {', '.join(reading.counts)}.")
        with files.atomic(self.assets) as partial:
            partial.mkdir()
            (partial / ".keep").touch()  # git and object stores drop an empty folder
            if inherited.exists():
                shutil.copytree(inherited, partial, dirs_exist_ok=True)
            device.seed(derive_seed(self.config.train.seed, "fit"))
            Job(self.config, self.base, partial).task().fit(reading.tables["train"])

    def prepare(self, task: Task, reading: Reading, root: Path | None = None) -> tuple[Path, list[Problem]]:
        """The prepared folder, and all rows that reading or preparing left out."""
        versions = get_registry().versions({"task": self.config.names["task"]})
        folder, problems = cache.prepare(task, reading, [files.hash_path(self.assets), self.base, versions], root)
        return folder, _in_file_order([*reading.problems, *problems])

    def prepare_for_training(
        self, reading: Reading, skip_bad: bool, root: Path | None = None
    ) -> tuple[Path, list[Problem]]:
        task = self.task()
        folder, problems = self.prepare(task, reading, root)
        tables = cache.open_prepared(folder)
        if "train" not in tables:
            raise UserError(f"{report(problems)} No training example is left.")
        settle(problems, skip_bad)
        task.validate(tables["train"], self.config.train.batch_size)
        for fact in task.describe(tables["train"]):
            log.info("%s", fact)
        if "val" not in tables and self.config.train.evaluate_every != 0:
            log.warning("There is no validation example, so the last checkpoint counts as the best.")
        return folder, problems


def settle(problems: Sequence[Problem], skip_bad: bool) -> None:
    """Bad rows stop the job, unless the user has allowed them."""
    if problems and not skip_bad:
        raise UserError(report(problems, skippable=True))
    if problems:
        log.warning("Leaving out:\n%s", report(problems))


def _in_file_order(problems: list[Problem]) -> list[Problem]:
    def position(problem: Problem) -> tuple[str, int]:
        file, _, line = problem.place.rpartition(":")
        return (os.fspath(file), int(line)) if line.isdecimal() else (problem.place, 0)

    return sorted(problems, key=position)
