"""`graftwork check`: a dry run of `train` up to a real step, without a run folder."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.world import World
from graftwork.errors import UserError
from graftwork.model.job import Job, make_device
from graftwork.prepared import cache
from graftwork.prepared.batches import Plan
from graftwork.prepared.reading import Reading
from graftwork.registry import get_registry
from graftwork.run.files import scratch_folder
from graftwork.training import preparation
from graftwork.training.outline import Outline
from graftwork.training.request import Request, resolve, strategy_of

SHOWN = 3


def check(request: Request, data_only: bool) -> dict[str, Any]:
    config = request.config()
    request.require_paths()
    with scratch_folder() as scratch:
        if data_only:
            (scratch / "assets").mkdir()
            reading = preparation.read(Job(config, None, scratch / "assets"), request.data, request.val, scratch)
            preparation.report_bad_rows(reading.problems, request.skip_bad)
            return _about(reading) | {"skipped": len(reading.problems)}

        device = make_device(config)
        settings = resolve(config, device).train
        job = request.job(scratch / "inherited")
        reading = preparation.read(job, request.data, request.val, scratch)
        job = Job(request.final_config(job, reading, settings, device), job.base, scratch / "assets")
        with device.session(0, 1, settings.precision), keeping_generators(device):
            with preparation.listing_bad_rows(reading, request.skip_bad):
                preparation.fit(job, reading, scratch / "inherited", device)
                estimate = _estimate(job, device)
                prepared, problems = preparation.prepare_for_training(job, reading, request.skip_bad, device)
            return _about(reading) | {"skipped": len(problems)} | estimate | _try_steps(job, prepared, device, estimate)


def _estimate(job: Job, device: Device) -> dict[str, int | None]:
    total = device.memory()
    return {
        "needed_memory_bytes": get_registry().hook.graftwork_estimate_memory(job=Outline(job, device)),
        "device_memory_bytes": total and int(total * (device.settings.memory_fraction or 1)),
    }


def _about(reading: Reading) -> dict[str, Any]:
    return {
        "examples": reading.counts | {"total": sum(reading.counts.values())},
        "fingerprint": reading.fingerprint,
        "duplicates": reading.duplicates(),
        "in_train_and_val": reading.leaked(),
    }


def _try_steps(job: Job, prepared: Path, device: Device, estimate: dict[str, Any]) -> dict[str, Any]:
    """Take one process's part of two steps: the longest batch to measure memory, and a typical one for the time."""
    # These import Fabric, which takes longer than a whole check with --data-only.
    from graftwork.training.learner import Learner, total_steps
    from graftwork.training.step import take_step
    from graftwork.training.validation import require_monitor

    settings, task = job.config.train, job.task()
    dataset = cache.open_prepared(prepared)["train"]
    lengths = np.asarray(task.lengths(dataset), np.int64)
    processes = settings.processes * settings.nodes
    plan = Plan.of(dataset, settings, lengths, task.shared_work(dataset))
    found = {
        "lengths": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "facts": list(task.describe(dataset)),
        "shown": [task.render(dataset[index], dataset) for index in range(min(SHOWN, len(dataset)))],
        "steps": (steps := total_steps(settings, plan.steps_per_epoch)),
    }
    needs, has = estimate["needed_memory_bytes"], estimate["device_memory_bytes"]
    if needs and has and needs / min(strategy_of(settings).shares(settings)) > has:  # it fits only sharded
        return found | dict.fromkeys(("loss", "peak_memory_bytes", "estimated_seconds"))

    alone = Job(job.config.with_train(processes=1, nodes=1), job.base, job.assets)
    learner = Learner(alone, device, dataset, World(device.torch_device(0)))
    longest = take_step(learner, 1, np.argsort(-lengths, kind="stable")[: settings.batch_size : processes], 0.0)
    if longest.not_finite and not learner.scaler:
        raise UserError(f"Step 1: {longest.not_finite} is not finite. Look for extreme values in the data.")
    began = time.perf_counter()
    take_step(learner, 2, plan.batch(0)[::processes], 0.0)
    seconds = (time.perf_counter() - began) * steps
    if "val" in dataset.tables and settings.evaluate_every != 0:
        require_monitor(learner, dataset.tables["val"])
    loss = longest.totals.means()["loss"]
    return found | {"loss": loss, "peak_memory_bytes": device.peak_memory(), "estimated_seconds": seconds}
