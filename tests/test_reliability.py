"""Promises 1 and 2 for every task, with real processes and signals. CI runs one task per layout; `soak` runs all."""

import multiprocessing
import random
import signal
import time

import jobs
import pytest
from runs import assert_same_curve, assert_same_run, lines, train_or_resume

import graftwork
from graftwork import RunFolder


def cases(layouts, in_ci):
    return [
        pytest.param(task, layout, marks=() if in_ci.get(layout) == task else pytest.mark.soak)
        for task in jobs.TASKS
        for layout in layouts
    ]


def start(job, run, cache, signal_at=None):
    """Forked from a server that has done the imports, so that a kill falls in the work and not before it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["graftwork.api", "torch._dynamo", "transformers.modeling_utils"])
    process = context.Process(target=train_or_resume, args=(job, run, cache, signal_at))
    process.start()
    return process


def finish(process):
    process.join(500)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize(("task", "processes"), cases([1, 2, 3], {1: "retrieval", 2: "tabular"}))
def test_a_run_that_is_stopped_then_killed_ends_as_one_that_never_was(task, processes, tmp_path):
    job, _ = jobs.arguments(task, tmp_path / "job", adapted=True)
    settings = {"train.steps": 11, "train.batch_size": 5, "train.checkpoint_every": 3, "train.evaluate_every": 5}
    job = jobs.changed(job, settings | {"train.processes": processes, "adapter": "lora", "adapter.dropout": 0.1})
    run, cache = tmp_path / "run", tmp_path / "cache"

    assert finish(start(job, run, cache, "SIGTERM:2")) == 143
    assert max(RunFolder(run).checkpoints()) == 2
    assert finish(start(job, run, cache, "SIGKILL:8")) == -signal.SIGKILL
    assert max(RunFolder(run).checkpoints()) == 6
    assert_same_run(graftwork.resume(run), graftwork.train(**job, out=tmp_path / "whole"))


LAYOUTS = {
    "micro-batches": {"train.micro_batch_size": 2},
    "ddp-2": {"train.processes": 2},
    "ddp-3": {"train.processes": 3, "train.micro_batch_size": 2},
    "fsdp-2": {"train.processes": 2, "train.strategy": "fsdp", "adapter": "lora"},
    "fsdp-3": {"train.processes": 3, "train.strategy": "fsdp", "train.micro_batch_size": 2},
}


@pytest.mark.parametrize(
    ("task", "layout"), cases(LAYOUTS, {"micro-batches": "speech-lm", "ddp-2": "retrieval", "fsdp-2": "matcha"})
)
def test_the_layout_changes_no_loss_and_no_gradient_norm(task, layout, tmp_path):
    settings = LAYOUTS[layout]
    job, _ = jobs.arguments(task, tmp_path / "job", adapted="adapter" in settings)
    count = graftwork.check(**job, data_only=True)["examples"]["train"]
    size = next(size for size in (7, 5, 8, 10, 11, 13, count - 1) if count % size == 1)  # the last batch holds one
    fixed = {"task.dropout": 0, "train.batch_size": size, "train.steps": count // size + 2, "optimizer.eps": 1e-4}
    job = jobs.changed(job, fixed | {"adapter": settings.get("adapter")})

    one, divided = (
        graftwork.train(**job, out=tmp_path / "one"),
        graftwork.train(**jobs.changed(job, settings), out=tmp_path / "many"),
    )
    assert_same_curve(one, divided)
    pairs = list(zip(lines(one, "train"), lines(divided, "train"), strict=True))
    print(
        "largest relative difference:",
        max(abs(b[k] / a[k] - 1) for a, b in pairs for k in ("loss", "grad_norm") if a[k] > 1e-3),
    )


@pytest.mark.soak
@pytest.mark.parametrize("task", jobs.TASKS)
def test_twenty_kills_at_random_moments_lose_nothing(task, tmp_path):
    job, _ = jobs.arguments(task, tmp_path / "job")
    job = jobs.changed(job, {"train.steps": 24, "train.batch_size": 5, "train.checkpoint_every": 1, "train.keep": 1})
    finish(start(job, tmp_path / "warm-up", tmp_path / "warm-up-cache"))
    began = time.monotonic()
    assert finish(start(job, tmp_path / "whole", tmp_path / "cache")) == 0
    length, chance, kills, runs = time.monotonic() - began, random.Random(task), [], 0

    while len(kills) < 20:
        runs += 1
        run, code = tmp_path / f"run-{runs}", None
        while code != 0:
            saved, span = set(run.glob("checkpoints/*")), length
            process = start(job, run, tmp_path / f"cache-{runs}")
            if len(kills) % 2:  # starting takes most of a tiny run's time, so every other kill waits for a step
                while process.is_alive() and set(run.glob("checkpoints/*")) == saved:
                    process.join(0.01)
                span = 0.3
            process.join(chance.uniform(0, span) if len(kills) < 20 else 500)
            process.kill()
            if (code := finish(process)) != 0:
                assert code == -signal.SIGKILL
                saving = any((run / "checkpoints").glob(".partial*"))
                kills.append("saving" if saving else "training" if (run / "metrics.jsonl").exists() else "preparing")
        assert_same_run(run, tmp_path / "whole")
    print(f"{task}: {runs} runs; kills while", {moment: kills.count(moment) for moment in sorted(set(kills))})
