"""Starting and resuming: validate, lock and prepare a run, then train it here or in workers."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from graftwork import host
from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.event import Callback
from graftwork.data import cache
from graftwork.data.batches import Plan
from graftwork.data.in_memory import NAMES, Data, Several, each, recorded
from graftwork.data.reading import Reading
from graftwork.data.shards import find_shards
from graftwork.distributed import launchers
from graftwork.distributed.spawning import spawn
from graftwork.distributed.stopping import Stopper
from graftwork.distributed.world import World
from graftwork.errors import Interrupted, UserError, WorkerError
from graftwork.model import base as bases
from graftwork.model.job import Job, make_device
from graftwork.registry import get_registry
from graftwork.run import checkpoints, files, folder
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import Config, restore
from graftwork.settings.layers import Layer
from graftwork.settings.schema import marked
from graftwork.training import changes, preparation
from graftwork.training.learner import Learner, total_steps
from graftwork.training.loop import Loop
from graftwork.training.request import Request, resolve
from graftwork.unpackaged import is_in_a_file

log = logging.getLogger("graftwork")

_CHANGEABLE = (
    *("steps", "epochs", "minutes", "micro_batch_size", "precision", "recompute", "compile", "cache", "follow_links"),
    *("processes", "nodes", "strategy", "zero_stage", "keep", "patience"),
    *("checkpoint_every", "checkpoint_minutes", "evaluate_every", "log_every", "log_grad_norms"),
)
_PREPARE_DESPITE_PROBLEMS = 10_000
"""Up to so many examples, waiting for `prepare` to add its problems to the list costs little."""


@dataclass(frozen=True)
class WorkerSpec:
    """All that a process needs to train an opened run."""

    run: Path
    prepared: Path | None
    """`None` where there is nothing left to train."""
    checkpoint: Path | None = None


OpenRun = Callable[[Config, Device], AbstractContextManager[WorkerSpec]]


def train(request: Request, out: Path | None, callbacks: Sequence[Callback] = ()) -> Path:
    config = request.config()
    stated = {key for key in ("processes", "nodes") if getattr(config.train, key) > 1}
    return _open_and_train(config, stated, functools.partial(_new_run, request, out), callbacks)


def resume(
    run: Path,
    data: Data | Several | None,
    val: Data | None,
    base: Path | None,
    overrides: Layer,
    callbacks: Sequence[Callback] = (),
) -> Path:
    stored = RunFolder(run).manifest()["settings"]
    stored["train"] |= {"minutes": None, "nodes": 1}  # these belong to one invocation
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
    return _open_and_train(config, stated, functools.partial(_old_run, run, data, val, base), callbacks)


def _open_and_train(config: Config, stated: set[str], open_run: OpenRun, callbacks: Sequence[Callback]) -> Path:
    """`open_run` locks and prepares. Under torchrun or srun, process 0 does that for all."""
    if process := launchers.outside_launcher():
        layout = {"processes": process.size // process.nodes, "nodes": process.nodes}
        for key in stated & layout.keys():
            if getattr(config.train, key) != layout[key]:
                raise UserError(f"train.{key}: the launcher started {layout[key]}. Leave the setting out, or match it.")
        config = config.with_train(**layout)
    elif config.train.nodes > 1:
        raise UserError("train.nodes: several machines need a launcher. Start graftwork under torchrun or srun.")
    elif config.train.processes > 1:
        _require_importable(config)
    device = make_device(config)
    config, stopper = resolve(config, device), Stopper(quiet=host.is_worker)

    with stopper.listening(), ExitStack() as stack:
        world = stack.enter_context(launchers.join(process or launchers.ProcessInfo(), device, config.train.precision))
        stack.enter_context(keeping_generators(device))
        waiting = launchers.patient_group(world)
        try:
            opened = stack.enter_context(open_run(config, device)) if world.rank == 0 else None
        except UserError:
            world.broadcast(None, waiting)
            raise
        if (spec := world.broadcast(opened, waiting)) is None:
            raise UserError("Process 0 could not start the run; see its message.")
        if spec.prepared is None:
            return spec.run
        if process is None and config.train.processes > 1:
            signal = _spawn_workers(spec, config.train.processes, callbacks)
        else:
            signal = _work(spec, world, device, stopper, callbacks)
        if signal:
            raise Interrupted(signal)
    return spec.run


def _require_importable(config: Config) -> None:
    for kind, name in config.names.items():
        cls = get_registry().find(kind, name).ready
        if cls and not is_in_a_file(cls):
            raise UserError(
                f"other processes cannot import {cls.__name__}, which is defined in a notebook or a function. "
                "Move it to the top level of a .py file.",
                place=f"train.processes={config.train.processes}",
            )


def _spawn_workers(spec: WorkerSpec, count: int, callbacks: Sequence[Callback]) -> int:
    """Fabric's launcher would run the command line again, and kill the others when one exits on a signal."""
    import cloudpickle  # pickle would only name a function, which a worker cannot import from a script or a notebook

    try:
        packed = cloudpickle.dumps(callbacks)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(f"callbacks: they cannot be sent to other processes ({error}). Use one process.") from error
    with files.scratch_folder() as scratch:
        processes = [launchers.ProcessInfo(rank, count, rank, 1, (scratch / "store").as_uri()) for rank in range(count)]
        try:
            return max(spawn(*(functools.partial(_worker, spec, process, packed) for process in processes)))
        except (UserError, WorkerError) as error:
            with suppress(UserError):
                folder.update_manifest(spec.run, status="failed")
            if isinstance(error, WorkerError) and RunFolder(spec.run).checkpoints():
                raise WorkerError(f"{error}\nContinue with: {folder.resume_command(spec.run)}") from None
            raise


def _worker(spec: WorkerSpec, process: launchers.ProcessInfo, packed_callbacks: bytes) -> int:
    callbacks = pickle.loads(packed_callbacks)
    config, stopper = restore(RunFolder(spec.run).manifest()["settings"]), Stopper(quiet=True)
    with stopper.listening(), launchers.join(process, device := make_device(config), config.train.precision) as world:
        return _work(spec, world, device, stopper, callbacks)


def _work(spec: WorkerSpec, world: World, device: Device, stopper: Stopper, callbacks: Sequence[Callback]) -> int:
    """This process's part of the training. Returns the signal that paused the run, or 0."""
    assert spec.prepared is not None
    manifest = RunFolder(spec.run).manifest()
    start = checkpoints.Checkpoint(spec.checkpoint) if spec.checkpoint else None
    job = Job(restore(manifest["settings"]), manifest["base"], spec.run / "assets")
    learner = Learner(job, device, cache.open_prepared(spec.prepared)["train"], world, start)
    if learner.settings != job.config.train and world.rank == 0:  # the micro-batch size that `auto` has found
        folder.update_manifest(spec.run, settings=job.config.with_train(**dict(learner.settings)).to_json())
    loop = Loop(spec.run, job.config, learner, start, stopper, callbacks)
    if manifest["data"].get("read_anew_at") == loop.state.step:
        loop.state.shared_epoch = -1  # what `before_epoch` gave was for other examples
    return loop.train()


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
                _say_how_to_resume(run)
            elif not (run / "metrics.jsonl").exists():
                RunFolder(run).discard()
            raise


def _create(run: Path, request: Request, resolved: Config, device: Device, scratch: Path) -> Path:
    job = request.job(scratch / "assets")
    if job.base and "sha256" in job.base and run.resolve().is_relative_to(Path(job.base["name"]).resolve()):
        raise UserError(f"--out {run}: it lies inside the base's folder, which must not change. Put it elsewhere.")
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
        "data": _paths(request.data, request.val) | data,
        "versions": get_registry().versions(config.names),
    }
    files.write_json(run / "run.json", manifest)
    changes.remember_code(run, job)
    with preparation.listing_bad_rows(reading, request.skip_bad):
        prepared = _prepare(run, Job(config, job.base, run / "assets"), reading, manifest, device)
    changes.remember_code(run, job)  # again, with what `fit` and `prepare` have imported
    return prepared


@contextmanager
def _old_run(
    run: Path, data: Data | Several | None, val: Data | None, base: Path | None, config: Config, device: Device
) -> Iterator[WorkerSpec]:
    with folder.hold(run):
        manifest = RunFolder(run).manifest()
        start, damaged = checkpoints.latest_intact(run)
        step, job = start.step if start else 0, Job(config, bases.moved(manifest["base"], base), run / "assets")
        stored, wanted = manifest["settings"]["train"], config.to_json()["train"]
        same_length = all(stored[key] == wanted[key] for key in ("steps", "epochs", "patience"))
        if manifest["status"] == "finished" and same_length and not damaged and start:
            if base:
                bases.require_unchanged(job.base, manifest["created"])
                folder.update_manifest(run, base=job.base)
            log.info("%s is finished, at step %d. To train on, give a new train.steps or train.epochs.", run, step)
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
        prepared = changes.recall(run, job, data, val) or _read_again(run, job, data, val, manifest, device, step)
        manifest["data"] |= _paths(data, val)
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
        spec, start = WorkerSpec(run, prepared, start.path if start else None), None  # open files would outlast pruning
        try:
            yield spec
        except KeyboardInterrupt:
            _say_how_to_resume(run)
            raise


def _read_again(
    run: Path, job: Job, data: Data | Several, val: Data | None, manifest: dict[str, Any], device: Device, step: int
) -> Path:
    for option, path in (*(("--data", own) for own in each(data)), ("--val", val)):
        if isinstance(path, Path) and not path.exists() and not find_shards(path):
            raise UserError(f"{path}: the run's data is not there. If it has moved, give its place with {option}.")
    with files.scratch_folder() as scratch:
        fitted = job if job.assets.exists() else Job(job.config, job.base, run / folder.INHERITED)
        reading = preparation.read(fitted, data, val, scratch)
        stored = manifest["data"]
        if reading.fingerprint == stored["fingerprint"]:
            return _prepare(run, job, reading, manifest, device)

        # An upgrade may read the same files better. That must not cost the run.
        is_same_request = (
            stored | _paths(data, val) == stored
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
        return _prepare(run, job, reading, manifest, device)


def _prepare(run: Path, job: Job, reading: Reading, manifest: dict[str, Any], device: Device) -> Path:
    """Each stage is atomic, and is passed over if an earlier invocation finished it."""
    if not job.assets.exists():
        preparation.fit(job, reading, run / folder.INHERITED, device)
    if "assets" not in manifest:
        folder.update_manifest(run, assets=files.hash_path(job.assets))
    if (run / folder.INHERITED).exists():
        files.remove(run / folder.INHERITED)
    # The run folder is the one place that all machines are sure to share.
    root = run / ".cache" if job.config.train.nodes > 1 and not os.environ.get("GRAFTWORK_CACHE") else None
    data = manifest["data"]
    with device.session(0, 1, job.config.train.precision):  # its end frees what a codec has taken of the device
        prepared, problems = preparation.prepare_for_training(job, reading, data["skip_bad"], device, root)
    if problems:
        with files.atomic(run / folder.SKIPPED) as partial:
            partial.write_text("".join(f"{problem}\n" for problem in problems), encoding="utf-8", errors="replace")
    groups = {name: reading.tables[name].groups() for name in ("train", "val") if name in reading.tables}
    with files.atomic(run / folder.GROUPS) as partial:
        partial.write_bytes(safetensors.numpy.save({name: np.unique(hashes) for name, hashes in groups.items()}))
    changes.remember_inputs(run, job, reading, prepared)
    return prepared


def _say_how_to_resume(run: Path) -> None:
    with suppress(UserError):
        if RunFolder(run).manifest()["status"] == "running":  # the loop says it where it paused itself
            folder.update_manifest(run, status="paused")
            log.info("Stopped. Continue with: %s", folder.resume_command(run))


def _paths(data: Data | Several, val: Data | None) -> dict[str, Any]:
    first, *others = map(recorded, each(data))
    return {"path": first, "val": recorded(val) if val else None} | ({"others": others} if others else {})


def _unused_name(task: str) -> Path:
    stem = f"{task}-{datetime.now():%Y%m%d-%H%M%S}"
    names = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in names if not path.exists())
