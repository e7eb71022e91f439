"""Starting a new run: lock its folder, read and prepare the data, and train."""

from __future__ import annotations

import functools
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from graftwork.contracts.device import Device
from graftwork.data.in_memory import Data, Several, each, recorded
from graftwork.errors import UserError
from graftwork.events import Callback
from graftwork.model.job import Job
from graftwork.prepared.reading import Reading
from graftwork.registry import get_registry
from graftwork.run import files, folder
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import Config
from graftwork.training import changes, preparation
from graftwork.training.launch import WorkerSpec, open_and_train
from graftwork.training.request import Request

log = logging.getLogger("graftwork")

_PREPARE_DESPITE_PROBLEMS = 10_000
"""With up to this many examples, `prepare` runs despite bad rows, so that all problems are reported together."""


def train(request: Request, out: Path | None, callbacks: Sequence[Callback] = ()) -> Path:
    config = request.config()
    stated = {key for key in ("processes", "nodes") if getattr(config.train, key) > 1}
    return open_and_train(config, stated, functools.partial(_new_run, request, out), callbacks)


@contextmanager
def _new_run(request: Request, out: Path | None, config: Config, device: Device) -> Iterator[WorkerSpec]:
    request.require_paths()
    run = out or _unused_name(request.task)
    folder.refuse_occupied(run)
    with folder.hold(run):
        folder.refuse_occupied(run)  # another process may have come first
        try:
            with files.scratch_folder() as scratch:
                prepared = _create(run, request, config, device, scratch)
            yield WorkerSpec(run, prepared)
        except BaseException as error:
            # A mistake found before step 1 must not leave --out occupied. A stopped preparation resumes.
            if isinstance(error, KeyboardInterrupt) and (run / "run.json").exists():
                say_how_to_resume(run)
            elif not (run / "metrics.jsonl").exists():
                RunFolder(run).discard()
            raise


def _create(run: Path, request: Request, resolved: Config, device: Device, scratch: Path) -> Path:
    job = request.job(scratch / "assets")
    if job.base and "sha256" in job.base and run.resolve().is_relative_to(Path(job.base["name"]).resolve()):
        raise UserError(f"--out {run}: it is inside the base model's folder, which must not change. Move it.")
    reading = preparation.read(job, request.data, request.val, scratch)
    if not request.skip_bad and sum(reading.counts.values()) > _PREPARE_DESPITE_PROBLEMS:
        preparation.report_bad_rows(reading.problems, skip_bad=False)
    if (run / folder.INHERITED).exists():
        files.remove(run / folder.INHERITED)
    with files.atomic(run / folder.INHERITED) as partial:
        shutil.copytree(job.assets, partial)
    config = request.final_config(job, reading, resolved.train, device)
    data = {"fingerprint": reading.fingerprint, "examples": reading.counts, "skip_bad": request.skip_bad}
    manifest = {
        "format_version": folder.FORMAT_VERSION,
        "status": "running",
        "created": datetime.now().astimezone().isoformat(timespec="seconds"),
        "settings": config.to_json(),
        "monitor": asdict(job.task().monitor),
        "base": job.base,
        "data": data_paths(request.data, request.val) | data,
        "plugins": get_registry().origins(config.names),
        "versions": get_registry().versions(config.names),
    }
    files.write_json(run / "run.json", manifest)
    changes.remember_code(run, job)
    with preparation.listing_bad_rows(reading, request.skip_bad):
        prepared = prepare_run(run, Job(config, job.base, run / "assets"), reading, manifest, device)
    changes.remember_code(run, job)  # again, with what `fit` and `prepare` have imported
    return prepared


def prepare_run(run: Path, job: Job, reading: Reading, manifest: dict[str, Any], device: Device) -> Path:
    """Each stage is atomic, and is skipped if an earlier invocation finished it."""
    if not job.assets.exists():
        preparation.fit(job, reading, run / folder.INHERITED, device)
    if "assets" not in manifest:
        folder.update_manifest(run, assets=files.hash_path(job.assets))
    if (run / folder.INHERITED).exists():
        files.remove(run / folder.INHERITED)
    # The run folder is the one place that all machines are sure to share.
    root = run / ".cache" if job.config.train.nodes > 1 and not os.environ.get("GRAFTWORK_CACHE") else None
    data = manifest["data"]
    with device.session(0, 1, job.config.train.precision):  # `prepare` may run a model, such as a codec
        prepared, problems = preparation.prepare_for_training(job, reading, data["skip_bad"], device, root)
    if problems:
        with files.atomic(run / folder.SKIPPED) as partial:
            partial.write_text("".join(f"{problem}\n" for problem in problems), encoding="utf-8", errors="replace")
    groups = {name: reading.tables[name].groups() for name in ("train", "val") if name in reading.tables}
    with files.atomic(run / folder.GROUPS) as partial:
        partial.write_bytes(safetensors.numpy.save({name: np.unique(hashes) for name, hashes in groups.items()}))
    changes.remember_inputs(run, job, reading, prepared)
    return prepared


def say_how_to_resume(run: Path) -> None:
    with suppress(UserError):
        if RunFolder(run).manifest()["status"] == "running":  # if the loop has paused, it has said so itself
            folder.update_manifest(run, status="paused")
            log.info("Stopped. Continue with: %s", folder.resume_command(run))


def data_paths(data: Data | Several, val: Data | None) -> dict[str, Any]:
    first, *others = map(recorded, each(data))
    return {"path": first, "val": recorded(val) if val else None} | ({"others": others} if others else {})


def _unused_name(task: str) -> Path:
    stem = f"{task}-{datetime.now():%Y%m%d-%H%M%S}"
    names = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in names if not path.exists())
