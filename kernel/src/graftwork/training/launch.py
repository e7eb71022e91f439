"""Training an opened run: in this process, in workers of our own, or under torchrun or srun."""

from __future__ import annotations

import functools
import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from graftwork import host
from graftwork.contracts.device import Device, keeping_generators
from graftwork.contracts.world import World
from graftwork.distributed import launchers
from graftwork.distributed.spawning import spawn
from graftwork.distributed.stopping import Stopper
from graftwork.errors import Interrupted, UserError, WorkerError
from graftwork.events import Callback
from graftwork.model.job import Job, make_device
from graftwork.prepared import cache
from graftwork.registry import get_registry
from graftwork.run import checkpoints, files, folder
from graftwork.run.folder import RunFolder
from graftwork.settings.compose import Config, restore
from graftwork.training.learner import Learner
from graftwork.training.loop import Loop
from graftwork.training.request import resolve
from graftwork.unpackaged import is_in_a_file

log = logging.getLogger("graftwork")


@dataclass(frozen=True)
class WorkerSpec:
    """What a process needs in order to train a run that is already locked and prepared."""

    run: Path
    prepared: Path | None
    """`None` where there is nothing left to train."""
    checkpoint: Path | None = None


OpenRun = Callable[[Config, Device], AbstractContextManager[WorkerSpec]]


def open_and_train(config: Config, stated: set[str], open_run: OpenRun, callbacks: Sequence[Callback]) -> Path:
    """`open_run` locks the run and prepares its data. Under torchrun or srun, only process 0 calls it."""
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
    config = resolve(config, device)
    stopper = Stopper(quiet=host.is_worker)

    with stopper.listening(), ExitStack() as stack:
        world = stack.enter_context(launchers.join(process or launchers.ProcessInfo(), device, config.train.precision))
        stack.enter_context(keeping_generators(device))
        waiting = launchers.group_with_long_timeout(world)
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
    torch.cuda.empty_cache()  # the workers need the memory that this process used to prepare the data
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
    config = restore(RunFolder(spec.run).manifest()["settings"])
    device = make_device(config)
    stopper = Stopper(quiet=True)
    with stopper.listening(), launchers.join(process, device, config.train.precision) as world:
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
        loop.state.shared_epoch = -1  # the examples have changed, so `before_epoch` must run again
    return loop.train()
