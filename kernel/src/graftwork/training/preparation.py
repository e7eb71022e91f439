"""From the user's data to prepared items: read, fit, prepare."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graftwork.contracts.device import Device, draw_from_host, keeping_generators
from graftwork.contracts.task import Task
from graftwork.data.in_memory import Data, InMemory, Several
from graftwork.errors import Problem, UserError, report
from graftwork.model.job import Job, choose_device
from graftwork.prepared import cache
from graftwork.prepared.batches import Plan
from graftwork.prepared.reading import Reading
from graftwork.registry import get_registry
from graftwork.run import files
from graftwork.seeds import derive_seed

log = logging.getLogger("graftwork")


def read(job: Job, data: Data | Several, val: Data | None, scratch: Path) -> Reading:
    reading = read_seeded(job.task(), data, val, scratch, follow_links=job.config.train.follow_links)
    reading.hold_out(job.config.train.holdout)
    log.info("%s", reading.summary())
    if leaked := reading.leaked():
        log.warning(
            "%d validation examples are in the training data too, so validation metrics will be too optimistic.", leaked
        )
    return reading


def read_seeded(
    task: Task,
    data: Data | Several,
    val: Data | None,
    scratch: Path,
    options: Any = None,
    follow_links: bool = False,
    trained_on: Sequence[str] = (),
) -> Reading:
    """A Dataset with random transforms must give the same examples when the run is resumed."""
    with keeping_generators(cpu := choose_device("cpu")):
        cpu.seed(0)
        first = draw_from_host()
        cpu.seed(0)
        reading = Reading(task, data, val, scratch, options, follow_links, trained_on)
        if isinstance(data, InMemory) and draw_from_host() != first:
            log.warning(
                "%s: reading it draws random numbers. It is read once, so every epoch gets the same draws. "
                "Move random transforms into the task's `augment`.",
                data,
            )
    return reading


def fit(job: Job, reading: Reading, inherited: Path, device: Device) -> None:
    """Create the run's assets: copy the base model's, and let the task add what it learns from the data."""
    if "train" not in reading.tables:
        raise UserError(f"--data {reading.path}: it has no training examples, only {', '.join(reading.counts)}.")
    with files.atomic(job.assets) as partial:
        partial.mkdir()
        (partial / ".keep").touch()  # git and object stores drop an empty folder
        if inherited.exists():
            shutil.copytree(inherited, partial, dirs_exist_ok=True)
        device.seed(derive_seed(job.config.train.seed, "fit"))
        Job(job.config, job.base, partial).task(device.torch_device(0)).fit(reading.tables["train"])


def prepare(job: Job, task: Task, reading: Reading, root: Path | None = None) -> tuple[Path, list[Problem]]:
    """The prepared folder, and all rows that reading or preparing left out."""
    context = [files.hash_path(job.assets), job.base, get_registry().versions({"task": job.config.names["task"]})]
    folder, problems = cache.prepare(task, reading, context, job.config.train.cache, root)
    return folder, sorted([*reading.problems, *problems], key=_position)


def prepare_for_training(
    job: Job, reading: Reading, skip_bad: bool, device: Device, root: Path | None = None
) -> tuple[Path, list[Problem]]:
    task = job.task(device.torch_device(0))
    folder, problems = prepare(job, task, reading, root)
    tables = cache.open_prepared(folder)
    if "train" not in tables:
        raise UserError(f"{report(problems)} No training example is left.", problems=problems)
    report_bad_rows(problems, skip_bad)
    task.validate(tables["train"], job.config.train.batch_size)
    if reading.names:
        drawn = Plan.of(tables["train"], job.config.train).drawn
        shares = (f"{name} {n:,} ({n / sum(drawn):.0%})" for name, n in zip(reading.names, drawn, strict=True))
        log.info("Examples in an epoch: %s", ", ".join(shares))
    for fact in task.describe(tables["train"]):
        log.info("%s", fact)
    if "val" not in tables and job.config.train.evaluate_every != 0:
        log.warning("There is no validation example, so the last checkpoint counts as the best.")
    return folder, problems


def report_bad_rows(problems: Sequence[Problem], skip_bad: bool) -> None:
    """Raise an error that lists the bad rows, or only warn if the user has passed --skip-bad."""
    if problems and not skip_bad:
        raise UserError(report(problems, skippable=True), problems=problems)
    if problems:
        log.warning("Leaving out:\n%s", report(problems))


@contextmanager
def listing_bad_rows(reading: Reading, skip_bad: bool) -> Iterator[None]:
    """Add the bad rows to any error from this block, since they may be its cause."""
    try:
        yield
    except UserError as error:
        if skip_bad or not reading.problems or error.problems:
            raise
        raise UserError(f"{report(reading.problems, skippable=True)}\n{error}", problems=reading.problems) from error


def _position(problem: Problem) -> tuple[str, int]:
    file, _, line = problem.place.rpartition(":")
    return (file, int(line)) if line.isdecimal() else (problem.place, 0)
