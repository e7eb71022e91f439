"""Resuming: check that the run can continue, and find its data again."""

from __future__ import annotations

import functools
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graftwork.contracts.device import Device
from graftwork.data.in_memory import NAMES, Data, Several, each
from graftwork.data.splits import find_shards
from graftwork.errors import UserError
from graftwork.events import Callback
from graftwork.model import base as bases
from graftwork.model.job import Job
from graftwork.prepared import cache
from graftwork.prepared.batches import Plan
from graftwork.registry import get_registry
from graftwork.run import checkpoints, files, folder
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import Config, restore
from graftwork.settings.layers import Layer
from graftwork.settings.schema import marked
from graftwork.training import changes, preparation
from graftwork.training.launch import WorkerSpec, open_and_train
from graftwork.training.learner import total_steps
from graftwork.training.start import data_paths, prepare_run, say_how_to_resume

log = logging.getLogger("graftwork")

_CHANGEABLE = (
    "steps",
    "epochs",
    "minutes",
    "micro_batch_size",
    "micro_batch_tokens",
    "precision",
    "recompute",
    "compile",
    "cache",
    "follow_links",
    "processes",
    "nodes",
    "strategy",
    "zero_stage",
    "keep",
    "patience",
    "checkpoint_every",
    "checkpoint_minutes",
    "evaluate_every",
    "log_every",
    "log_grad_norms",
)


def resume(
    run: Path,
    data: Data | Several | None,
    val: Data | None,
    base: Path | None,
    overrides: Layer,
    callbacks: Sequence[Callback] = (),
) -> Path:
    manifest = RunFolder(run).manifest()
    stored = manifest["settings"]
    stored["train"] |= {"minutes": None, "nodes": 1}  # these belong to one invocation
    get_registry().require_origins(stored, manifest.get("plugins", {}))
    before, config = restore(stored).to_json(), restore(stored, overrides)
    changeable = {"train": _CHANGEABLE, "task": marked(type(config.settings["task"]), "reading")}
    for group, values in config.to_json().items():
        old, new = before[group] or {}, values or {}
        for key in {**new, **old}:
            if new.get(key) != old.get(key) and group != "device" and key not in changeable.get(group, ()):
                raise UserError(
                    f"resume cannot change it. It may change device.* and train.{{{', '.join(_CHANGEABLE)}}}. "
                    f"For the rest, train a new run with --base {shlex.quote(str(run))}.",
                    place=group if key == "name" else f"{group}.{key}",
                )
    stated = {entry.key[-1] for entry in overrides if entry.key[0] == "train"}
    return open_and_train(config, stated, functools.partial(_existing_run, run, data, val, base), callbacks)


@contextmanager
def _existing_run(
    run: Path, data: Data | Several | None, val: Data | None, base: Path | None, config: Config, device: Device
) -> Iterator[WorkerSpec]:
    with folder.hold(run):
        manifest = RunFolder(run).manifest()
        start, damaged = checkpoints.latest_intact(run)
        step = start.step if start else 0
        job = Job(config, bases.moved(manifest["base"], base), run / "assets")
        stored, wanted = manifest["settings"]["train"], config.to_json()["train"]
        same_length = all(stored[key] == wanted[key] for key in ("steps", "epochs", "patience"))
        if manifest["status"] == "finished" and same_length and not damaged and start:
            if base:
                bases.require_unchanged(job.base, manifest["created"])
                folder.update_manifest(run, base=job.base)
            log.info("%s is finished, at step %d. To train further, give a new train.steps or train.epochs.", run, step)
            yield WorkerSpec(run, None)
            return

        bases.require_unchanged(job.base, manifest["created"])
        if "assets" in manifest and (not job.assets.is_dir() or files.hash_path(job.assets) != manifest["assets"]):
            raise UserError(f"{job.assets}: these files have changed since the run began. Restore them from a copy.")
        paths = [Path(path) for path in (manifest["data"]["path"], *manifest["data"].get("others", ()))]
        data = data or (Several(paths) if len(paths) > 1 else paths[0])
        if len(each(data)) != len(paths):
            raise UserError(f"--data: the run began with {len(paths)} of them. Give as many, in the same order.")
        val = val or (manifest["data"]["val"] and Path(manifest["data"]["val"]))
        if any(isinstance(path, Path) and str(path) in NAMES for path in (data, val)):
            raise UserError(
                "its data was given from Python, and the run holds no copy. "
                f"Pass the same again: {folder.resume_command(run)}",
                place=str(run),
            )
        prepared = changes.prepared_if_unchanged(run, job, data, val)
        if prepared is None:
            prepared = _read_again(run, job, data, val, manifest, device, step)
        manifest["data"] |= data_paths(data, val)
        if changed := changes.code_changes(run, job, manifest):
            listed = ", ".join(changed[:10]) + (", …" if len(changed) > 10 else "")
            log.warning("The code has changed since this run began: %s. Training goes on with the new code.", listed)
        per_epoch = Plan.of(cache.open_prepared(prepared)["train"], config.train).steps_per_epoch
        if (total := total_steps(config.train, per_epoch)) < step:
            raise UserError(f"train.steps: the run is at step {step}, beyond {total}. Give the whole new length.")

        for place in (run, run / "checkpoints", run / "media"):
            files.sweep(place)
        checkpoints.set_aside(damaged, start)
        folder.update_manifest(run, status="running", settings=config.to_json(), data=manifest["data"], base=job.base)
        log.info("Resuming %s from step %d.", run, step)
        spec = WorkerSpec(run, prepared, start.path if start else None)
        del start  # its open files would keep their disk space after the checkpoint is pruned
        try:
            yield spec
        except KeyboardInterrupt:
            say_how_to_resume(run)
            raise


def _read_again(
    run: Path, job: Job, data: Data | Several, val: Data | None, manifest: dict[str, Any], device: Device, step: int
) -> Path:
    for option, path in (*(("--data", own) for own in each(data)), ("--val", val)):
        if isinstance(path, Path) and not path.exists() and not find_shards(path):
            raise UserError(f"{path}: the run's data is not there. If it has moved, give its new path with {option}.")
    with files.scratch_folder() as scratch:
        fitted = job if job.assets.exists() else Job(job.config, job.base, run / folder.INHERITED)
        reading = preparation.read(fitted, data, val, scratch)
        stored = manifest["data"]
        if reading.fingerprint == stored["fingerprint"]:
            return prepare_run(run, job, reading, manifest, device)

        # A newer version may read the same files differently. The run must still be resumable.
        is_same_request = (
            stored | data_paths(data, val) == stored
            and job.config.settings["task"] == restore(manifest["settings"]).settings["task"]
        )
        is_same_data = is_same_request and changes.are_inputs_as_old_as(run, job, reading, manifest["created"])
        if not (is_same_data and changes.code_changes(run, job, manifest)):
            raise UserError(
                f"{data}: this data differs from what the run began with. Give the original with --data, "
                f"or train a new run on it with --base {shlex.quote(str(run))}."
            )
        if prepared := changes.last_prepared(run):
            log.warning("%s is now read differently. The run keeps its own examples, which are in the cache.", data)
            return prepared
        log.warning("%s is now read differently. The run goes on with the examples that it gives now.", data)
        stored |= {"fingerprint": reading.fingerprint, "examples": reading.counts, "read_anew_at": step}
        return prepare_run(run, job, reading, manifest, device)
