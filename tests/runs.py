"""Reading runs, and driving the real program, in tests."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch

import graftwork
from graftwork import RunFolder

TOY = Path(__file__).with_name("toy.py")


def last_checkpoint(run):
    return list(RunFolder(getattr(run, "path", run)).checkpoints().values())[-1]


def weights(run, name="model"):
    return safetensors.torch.load_file(last_checkpoint(run) / f"{name}.safetensors")


def lines(run, split=None):
    """metrics.jsonl, less the clock."""
    every = RunFolder(getattr(run, "path", run)).metrics()
    return [{k: v for k, v in line.items() if k != "seconds"} for line in every if split in (None, line["split"])]


def assert_same_run(first, second):
    assert lines(first) == lines(second)
    assert last_checkpoint(first).name == last_checkpoint(second).name
    first, second = ((last_checkpoint(run) / "model.safetensors").read_bytes() for run in (first, second))
    assert first == second


def assert_same_curve(first, second, tolerance=1e-3):
    assert len(lines(first)) == len(lines(second)) > 0
    for ours, theirs in zip(lines(first), lines(second), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, rel=tolerance, abs=1e-6)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@contextlib.contextmanager
def started(*arguments, launcher=(), **options):
    """The program as a process, which does not outlive the block."""
    command = [sys.executable, *launcher, "-m", "graftwork", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        process.kill()
        process.communicate()


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def wait_for_step(run, step, process):
    wait_until(lambda: any(line["step"] >= step for line in RunFolder(run).metrics()), process)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def train_or_resume(job, run, cache, signal_at):
    """What a user does after any stop, as the body of a process."""
    os.environ["GRAFTWORK_CACHE"] = str(cache)
    if signal_at:
        os.environ["SIGNAL_AT"] = f"{signal_at}:{os.getpid()}"
        graftwork.register(TOY.with_name("signalling.py"))
    try:
        graftwork.resume(run) if (run / "run.json").exists() else graftwork.train(**job, out=run)
    except graftwork.Interrupted as stop:
        sys.exit(128 + stop.signal)
