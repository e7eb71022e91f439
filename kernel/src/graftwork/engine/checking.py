"""`graftwork check`: all that `train` does up to a real step, without a run folder."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from graftwork.data import cache
from graftwork.data.batches import Plan
from graftwork.engine import cluster
from graftwork.engine.job import Job, make_device, settle
from graftwork.engine.loop import total_steps
from graftwork.engine.parent import Request, listing_problems
from graftwork.engine.step import Learner
from graftwork.errors import UserError
from graftwork.run.files import scratch_folder

SHOWN = 3


def check(request: Request, data_only: bool) -> dict[str, Any]:
    config = request.config()
    request.require_paths()
    with scratch_folder() as scratch:
        if data_only:
            (scratch / "inherited").mkdir()
        job = Job(config, None, scratch / "inherited") if data_only else request.job(scratch / "inherited")
        reading = job.read(request.data, request.val, scratch)
        result: dict[str, Any] = {
            "examples": reading.counts | {"total": sum(reading.counts.values())},
            "fingerprint": reading.fingerprint,
            "duplicates": reading.duplicates(),
            "in_train_and_val": reading.leaked(),
        }
        if data_only:
            settle(reading.problems, request.skip_bad)
            return result | {"skipped": len(reading.problems)}
        job = Job(job.config.with_train(processes=1, nodes=1, strategy="auto"), job.base, scratch / "assets")
        with listing_problems(reading, request.skip_bad):
            job.fit(reading, scratch / "inherited", make_device(config))
            prepared, problems = job.prepare_for_training(reading, request.skip_bad)
        return (
            result | {"skipped": len(problems)} | _try_steps(job, prepared, config.train.processes * config.train.nodes)
        )


def _try_steps(job: Job, prepared: Path, processes: int) -> dict[str, Any]:
    """One process's share of the longest batch for the memory, then of an ordinary one for the time."""
    task, dataset, settings = job.task(), cache.open_prepared(prepared)["train"], job.config.train
    device = make_device(job.config)
    with cluster.join(cluster.Seat(), device, job.config) as world:
        learner = Learner(job.config, task, device, dataset, cluster.Seat(), world)
        lengths = learner.lengths
        plan = Plan(lengths, settings.batch_size, settings.seed)
        longest = learner.step(1, np.argsort(-lengths, kind="stable")[: settings.batch_size : processes], 0.0)
        if longest.not_finite and not learner.strategy.scaler:
            raise UserError(f"Step 1: {longest.not_finite} is not finite. Look for extreme values in the data.")
        began = time.perf_counter()
        learner.step(2, plan.batch(0)[::processes], 0.0)
        seconds = time.perf_counter() - began
        steps = total_steps(settings, plan.steps_per_epoch)
        return {
            "lengths": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
            "facts": list(task.describe(dataset)),
            "shown": [task.render(dataset[index], dataset) for index in range(min(SHOWN, len(dataset)))],
            "loss": longest.totals.means()["loss"],
            "peak_memory_bytes": device.peak_memory(),
            "steps": steps,
            "estimated_seconds": seconds * steps,
        }
