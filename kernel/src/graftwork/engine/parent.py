"""The parent's work: validate, lock and prepare a run, then train it here or in workers."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from graftwork.compose import Config, Layer, compose, restore
from graftwork.data import cache
from graftwork.data.reading import Reading, require_path
from graftwork.engine import cluster, workers
from graftwork.engine.base import require_unchanged, resolve_base
from graftwork.engine.job import Job, make_device, settle
from graftwork.engine.loop import total_steps
from graftwork.engine.stopping import Stopper
from graftwork.engine.strategies import choose_strategy
from graftwork.engine.workers import Orders
from graftwork.errors import Interrupted, UserError, report
from graftwork.registry import component, get_registry
from graftwork.run import checkpoints, files, folder
from graftwork.run.assets import Assets
from graftwork.run.folder import RunFolder

log = logging.getLogger("graftwork")

_CHANGEABLE = (
    "steps epochs minutes micro_batch_size recompute compile processes nodes strategy zero_stage "
    "checkpoint_every checkpoint_minutes evaluate_every log_every log_grad_norms keep patience"
)
_PREPARE_DESPITE_PROBLEMS = 10_000
"""Up to so many examples, waiting for `prepare` to add its problems to the list costs little."""


@dataclass(frozen=True)
class Request:
    """The arguments that `train` and `check` share."""

    task: str
    data: Path
    val: Path | None
    base: str | None
    preset: str | None
    layers: list[Layer]
    skip_bad: bool

    def config(self, inherited: dict[str, Any] | None = None) -> Config:
        return compose(self.task, self.preset, self.layers, inherited)

    def require_paths(self) -> None:
        require_path("--data", self.data)
        if self.val:
            require_path("--val", self.val)

    def job(self, assets: Path) -> Job:
        """Resolve the base, leaving what it holds in the new folder `assets`."""
        assets.mkdir()
        task = component("task", self.task)
        if self.base is None:
            if task.needs_base:
                raise UserError(
                    f'--base is missing: "{self.task}" starts from a pretrained model. Give its hub name or folder.'
                )
            return Job(self.config(), None, assets)
        record, inherited = resolve_base(self.base, self.task, task, Assets(assets))
        return Job(self.config(inherited), record, assets)


@contextmanager
def listing_problems(reading: Reading, skip_bad: bool) -> Iterator[None]:
    """Bad rows may be why a later stage fails, so they are not lost behind its error."""
    try:
        yield
    except UserError as error:
        if skip_bad or not reading.problems or "bad row" in str(error):
            raise
        raise UserError(f"{report(reading.problems, skippable=True)}\n{error}") from error


def train(request: Request, out: Path | None) -> Path:
    config = request.config()
    layout = {"processes": config.train.processes, "nodes": config.train.nodes}
    given = {key for key, value in layout.items() if value > 1}
    return _lead(config, given, lambda changes: _new_run(request, out, changes))


def resume(run: Path, data: Path | None, val: Path | None, changes: Layer) -> Path:
    stored = RunFolder(run).manifest()["settings"]
    stored["train"]["minutes"] = None  # it paused that invocation alone
    before, config = restore(stored).to_json(), restore(stored, changes)
    for group, values in config.to_json().items():
        for key in {**(values or {}), **(before[group] or {})}:
            free = group == "device" or (group == "train" and key in _CHANGEABLE.split())
            if not free and (values or {}).get(key) != (before[group] or {}).get(key):
                raise UserError(
                    f"{group}{'' if key == 'name' else f'.{key}'}: resume cannot change it. "
                    f"It may change device.* and train.{{{', '.join(_CHANGEABLE.split())}}}. "
                    f"For the rest, train a new run with --base {run}."
                )
    given = {entry.key[-1] for entry in changes if entry.key[0] == "train"}
    if "nodes" not in given:
        config = config.with_train(nodes=1)
    return _lead(config, given, lambda layout: _old_run(run, config.with_train(**layout), data, val))


Opening = Callable[[dict[str, int]], AbstractContextManager[Orders]]


def _lead(config: Config, given: set[str], opening: Opening) -> Path:
    """`opening` validates, locks and prepares. Under torchrun or SLURM, process 0 does that for all."""
    seat, layout = cluster.outside_launcher(), {}
    if seat:
        layout = {"processes": seat.processes, "nodes": seat.nodes}
        for key in given & layout.keys():
            if getattr(config.train, key) != layout[key]:
                raise UserError(f"train.{key}: the launcher started {layout[key]}. Leave the setting out, or match it.")
    elif config.train.nodes > 1:
        raise UserError("train.nodes: several machines need a launcher. Start graftwork under torchrun or srun.")
    settings, device = config.with_train(**layout).train, make_device(config)
    precision = cluster.choose_precision(config, device)
    choose_strategy(settings, device, precision, component("task", config.names["task"]).coupled)

    stopper = Stopper()
    with stopper.listening(), ExitStack() as stack:
        if seat is None and settings.processes > 1:
            orders = stack.enter_context(opening(layout))
            signal = workers.spawn(orders, settings.processes, stopper) if orders.prepared else 0
        else:
            seat = seat or cluster.Seat()
            world = stack.enter_context(cluster.join(seat, device, config))
            try:
                opened: Orders | UserError | None = stack.enter_context(opening(layout)) if seat.rank == 0 else None
            except UserError as error:
                world.broadcast(UserError("Process 0 could not start the run; see its message."))
                raise error
            if not isinstance(opened := world.broadcast(opened), Orders):
                raise opened or RuntimeError("process 0 sent no orders")
            orders = opened
            signal = workers.work(orders, seat, world, device, stopper) if orders.prepared else 0
        if signal:
            raise Interrupted(signal)
    return Path(orders.run)


@contextmanager
def _new_run(request: Request, out: Path | None, layout: dict[str, int]) -> Iterator[Orders]:
    request.require_paths()
    run = out or _unused_name(request.task)
    folder.refuse_occupied(run)
    existed = os.path.isdir(run)
    with folder.hold(run):
        folder.refuse_occupied(run)  # another process may have come first
        try:
            with files.scratch_folder() as scratch:
                orders = _create(run, request, layout, scratch)
            yield orders
        except BaseException as error:
            # A mistake found before step 1 must not leave --out occupied. A stopped preparation resumes.
            stopped = isinstance(error, KeyboardInterrupt) and (run / "run.json").exists()
            if not stopped and not (run / "metrics.jsonl").exists():
                for entry in run.iterdir():
                    with suppress(UserError):
                        files.remove(entry)
                with suppress(OSError):
                    if not existed:
                        run.rmdir()
            elif stopped:
                _say_how_to_resume(run)
            raise


def _create(run: Path, request: Request, layout: dict[str, int], scratch: Path) -> Orders:
    job = request.job(scratch / "assets")
    if job.base and "sha256" in job.base and run.resolve().is_relative_to(Path(job.base["name"]).resolve()):
        raise UserError(f"--out {run}: it lies inside the base's folder, which must not change. Put it elsewhere.")
    reading = job.read(request.data, request.val, scratch)
    if not request.skip_bad and sum(reading.counts.values()) > _PREPARE_DESPITE_PROBLEMS:
        settle(reading.problems, skip_bad=False)
    if (run / folder.INHERITED).exists():
        files.remove(run / folder.INHERITED)
    with files.atomic(run / folder.INHERITED) as partial:
        shutil.copytree(job.assets, partial)
    config = job.config.with_train(**layout)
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
    with listing_problems(reading, request.skip_bad):
        return Orders(str(run), str(_prepare(run, Job(config, job.base, run / "assets"), reading, manifest)), None)


@contextmanager
def _old_run(run: Path, config: Config, data: Path | None, val: Path | None) -> Iterator[Orders]:
    with folder.hold(run):
        manifest = RunFolder(run).manifest()
        start, damaged = checkpoints.latest_whole(run)
        state = (start and folder.read_state(start)) or {"step": 0}
        stored, wanted = manifest["settings"]["train"], config.to_json()["train"]
        same_length = all(stored[key] == wanted[key] for key in ("steps", "epochs", "patience"))
        if manifest["status"] == "finished" and same_length and not damaged and start:
            log.info(
                "%s is finished, at step %d. To train on, give a new train.steps or train.epochs.", run, state["step"]
            )
            yield Orders(str(run), None, None)
            return

        job = Job(config, manifest["base"], run / "assets")
        require_unchanged(job.base)
        if "assets" in manifest and (not job.assets.is_dir() or files.hash_path(job.assets) != manifest["assets"]):
            raise UserError(f"{job.assets}: these files have changed since the run began. Restore them from a copy.")
        data, val = (
            data or Path(manifest["data"]["path"]),
            val or (manifest["data"]["val"] and Path(manifest["data"]["val"])),
        )
        for option, path in (("--data", data), ("--val", val)):
            if path and not path.exists():
                raise UserError(f"{path}: the run's data is not there. If it has moved, give its place with {option}.")
        with files.scratch_folder() as scratch:
            fitted = job if job.assets.exists() else Job(config, job.base, run / folder.INHERITED)
            reading = fitted.read(data, val, scratch)
            if reading.fingerprint != manifest["data"]["fingerprint"]:
                raise UserError(
                    f"{data}: this data differs from what the run began with. Give the original with --data, "
                    f"or train a new run on it with --base {run}."
                )
            prepared = _prepare(run, job, reading, manifest)
        examples = len(cache.open_prepared(prepared)["train"])
        if (total := total_steps(config.train, -(-examples // config.train.batch_size))) < state["step"]:
            raise UserError(
                f"train.steps: the run is at step {state['step']}, beyond {total}. Give the whole new length."
            )

        for place in (run, run / "checkpoints", run / "media"):
            files.sweep(place)
        checkpoints.set_aside(damaged, start)
        moved = manifest["data"] | _paths(data, val)
        folder.update_manifest(run, status="running", settings=config.to_json(), data=moved)
        log.info("Resuming %s from step %d.", run, state["step"])
        try:
            yield Orders(str(run), str(prepared), str(start) if start else None)
        except KeyboardInterrupt:
            _say_how_to_resume(run)
            raise


def _prepare(run: Path, job: Job, reading: Reading, manifest: dict[str, Any]) -> Path:
    """Each stage is atomic, and is passed over if an earlier invocation finished it."""
    if not job.assets.exists():
        job.fit(reading, run / folder.INHERITED, make_device(job.config))
    if "assets" not in manifest:
        folder.update_manifest(run, assets=files.hash_path(job.assets))
    if (run / folder.INHERITED).exists():
        files.remove(run / folder.INHERITED)
    # The run folder is the one place that all machines are sure to share.
    root = run / ".cache" if job.config.train.nodes > 1 and not os.environ.get("GRAFTWORK_CACHE") else None
    prepared, problems = job.prepare_for_training(reading, manifest["data"]["skip_bad"], root)
    if problems:
        with files.atomic(run / "skipped.txt") as partial:
            partial.write_text("".join(f"{problem}\n" for problem in problems), encoding="utf-8", errors="replace")
    return prepared


def _say_how_to_resume(run: Path) -> None:
    with suppress(UserError):
        if RunFolder(run).manifest()["status"] == "running":  # the loop says it where it paused itself
            folder.update_manifest(run, status="paused")
            log.info("Stopped. Continue with: %s", folder.resume_command(run))


def _paths(data: Path, val: Path | None) -> dict[str, str | None]:
    return {"path": os.path.abspath(data), "val": os.path.abspath(val) if val else None}


def _unused_name(task: str) -> Path:
    stem = f"{task}-{datetime.now():%Y%m%d-%H%M%S}"
    names = (Path("runs") / (f"{stem}-{number}" if number > 1 else stem) for number in range(1, 10_000))
    return next(path for path in names if not path.exists())
