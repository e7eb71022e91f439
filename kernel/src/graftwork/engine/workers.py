"""Training a prepared run: in this process, or in workers that cannot outlive their parent."""

from __future__ import annotations

import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from graftwork.compose import restore
from graftwork.data import cache
from graftwork.device import Device
from graftwork.engine import cluster
from graftwork.engine.job import Job, make_device
from graftwork.engine.loop import Loop
from graftwork.engine.step import Learner
from graftwork.engine.stopping import Stopper
from graftwork.engine.world import World
from graftwork.errors import UserError, WorkerError
from graftwork.progress import show_messages
from graftwork.registry import get_registry, register
from graftwork.run.folder import RunFolder, resume_command, update_manifest

log = logging.getLogger("graftwork")

_IN_WORKER = "GRAFTWORK_WORKER"


@dataclass(frozen=True)
class Orders:
    run: str
    prepared: str | None
    """`None` where there is nothing left to train."""
    checkpoint: str | None


def work(orders: Orders, seat: cluster.Seat, world: World, device: Device, stopper: Stopper) -> int:
    """This process's part. Returns the signal that paused the run, or 0."""
    assert orders.prepared is not None
    run, start = Path(orders.run), Path(orders.checkpoint) if orders.checkpoint else None
    manifest = RunFolder(run).manifest()
    config = restore(manifest["settings"])
    task = Job(config, manifest["base"], run / "assets").task()
    learner = Learner(config, task, device, cache.open_prepared(Path(orders.prepared))["train"], seat, world, start)
    if config.train.micro_batch_size == "auto" and world.rank == 0:
        if learner.at_once * world.size < config.train.batch_size:
            log.info("Micro-batch size: %d", learner.micro_batch_size)
        update_manifest(run, settings=config.with_train(micro_batch_size=learner.micro_batch_size).to_json())
    return Loop(run, config, learner, start, stopper).train()


def spawn(orders: Orders, processes: int, stopper: Stopper) -> int:
    """Start workers, pass signals on, and end them all as soon as one fails."""
    if os.environ.get(_IN_WORKER):
        raise UserError(
            'A worker imported a file that starts training. Put that call under `if __name__ == "__main__":`.'
        )
    stopper.deferring = True
    with tempfile.TemporaryDirectory(prefix="graftwork-") as name:
        meeting = Path(name)
        brief = {"orders": asdict(orders), "plugins": get_registry().unpackaged, "path": sys.path, "level": log.level}
        (meeting / "brief.json").write_text(json.dumps(brief), encoding="utf-8")
        workers: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(processes):
                command = [sys.executable, "-P", "-m", __name__, name, str(rank), str(processes)]
                # In a session of their own, so that the terminal's Ctrl-C reaches the parent alone.
                environment = os.environ | {_IN_WORKER: "1"}
                workers.append(
                    subprocess.Popen(command, 0, stdin=subprocess.PIPE, env=environment, start_new_session=True)
                )
            codes = _watch(workers, stopper)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.communicate()
        if any(codes):
            raise _failure(Path(orders.run), meeting, codes)
        return int((meeting / "signal").read_text())


def _watch(workers: list[subprocess.Popen[bytes]], stopper: Stopper) -> list[int | None]:
    told = False
    while True:
        codes = [worker.poll() for worker in workers]
        if any(codes) or None not in codes:
            return codes
        if stopper.signal and not told:
            told = True
            for worker in workers:
                with suppress(OSError):
                    assert worker.stdin is not None
                    worker.stdin.write(bytes([stopper.signal]))
        time.sleep(0.05)


def _failure(run: Path, meeting: Path, codes: list[int | None]) -> Exception:
    """The first cause. The other workers fail too, only because their peer is gone."""
    with suppress(UserError):
        update_manifest(run, status="failed")
    reports = sorted((json.loads(file.read_text()) for file in meeting.glob("*.error")), key=lambda r: r["time"])
    silent = [(rank, code) for rank, code in enumerate(codes) if code and rank not in {r["rank"] for r in reports}]
    if silent:
        rank, code = silent[0]
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        memory = " If memory ran out, lower train.micro_batch_size." * (code == -9)
        return WorkerError(f"Process {rank} {cause}.{memory} Continue with: {resume_command(run)}")
    if reports[0]["user"]:
        return UserError(reports[0]["text"])
    return WorkerError(f"Process {reports[0]['rank']} failed:\n{reports[0]['text']}")


def _follow_parent(stopper: Stopper) -> None:
    """A byte is a signal passed on. The end of the pipe means that the parent is dead, and its lock free."""
    while byte := os.read(0, 1):
        stopper.signal = stopper.signal or byte[0]
    os._exit(1)


def _main(meeting: Path, rank: int, processes: int, stopper: Stopper) -> None:
    brief = json.loads((meeting / "brief.json").read_text(encoding="utf-8"))
    sys.path[:] = brief["path"]
    show_messages()
    log.setLevel(brief["level"])
    for plugin in brief["plugins"]:
        register(plugin if os.path.isfile(plugin) else pkgutil.resolve_name(plugin))
    orders = Orders(**brief["orders"])
    seat = cluster.Seat(rank, processes, rank, 1, (meeting / "store").as_uri())
    config = restore(RunFolder(orders.run).manifest()["settings"])
    with cluster.join(seat, device := make_device(config), config) as world:
        stopped_by = work(orders, seat, world, device, stopper)
    if rank == 0:
        (meeting / "signal").write_text(str(stopped_by))


def _run_as_worker() -> None:
    meeting, rank, processes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    stopper = Stopper()
    stopper.deferring = True
    threading.Thread(target=_follow_parent, args=[stopper], daemon=True).start()
    try:
        with stopper.listening():
            _main(meeting, rank, processes, stopper)
    except Exception as error:
        user = isinstance(error, UserError)
        text = str(error) if user else traceback.format_exc()
        partial = meeting / f"{rank}.partial"
        partial.write_text(json.dumps({"rank": rank, "time": time.time(), "user": user, "text": text}))
        partial.replace(meeting / f"{rank}.error")
        os._exit(1)  # an orderly exit would wait for the peers


if __name__ == "__main__":
    _run_as_worker()
