"""Real processes and real signals. 41 training examples in batches of 8 leave a last batch of one."""

import functools
import os
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import torch
from runs import TOY, assert_same_curve, assert_same_run, is_alive, started, wait_for_step, wait_until, weights

import graftwork
from graftwork import RunFolder, UserError
from graftwork.distributed import launchers

FIXED = ["task.dropout=0", "train.steps=8", "train.evaluate_every=4", "train.holdout=0.05", "optimizer.eps=1e-4"]


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        ("toy", ["train.processes=3", "train.micro_batch_size=2"]),
        ("pairs", ["train.processes=3", "train.micro_batch_size=2", "train.recompute=true"]),
        ("pairs", ["train.processes=3", "train.strategy=fsdp", "train.micro_batch_size=2"]),
    ],
    ids=["ddp", "ddp-coupled", "fsdp-coupled"],
)
def test_the_layout_changes_no_metric(train, task, layout):
    one, many = train("one", *FIXED, task=task), train("many", *FIXED, *layout, task=task)
    assert_same_curve(one, many)
    torch.testing.assert_close(weights(one), weights(many), atol=1e-3, rtol=1e-3)


def test_a_checkpoint_is_the_same_whatever_the_strategy(train):
    settings, pause = [*FIXED, "train.average=0.9", "train.micro_batch_size=3"], "train.minutes=1e-9"
    run = train("mixed", *settings, pause)
    graftwork.resume(run.path, settings=["train.processes=2", "train.strategy=fsdp", "train.steps=7"])
    graftwork.resume(run.path, settings=["train.processes=1", "train.steps=8"])
    whole = train("whole", *settings)
    for name in ("model", "average", "optimizer"):
        torch.testing.assert_close(weights(run, name), weights(whole, name), atol=1e-4, rtol=1e-3)


def test_three_processes_survive_a_term_and_a_kill_bit_for_bit(train, words, tmp_path):
    settings = ["train.processes=3", "train.steps=40", "train.checkpoint_every=7", "train.micro_batch_size=2"]
    run, slowly = tmp_path / "run", os.environ | {"TOY_FAULT": "slow:0.05"}
    with started("train", "pairs", "--plugin", TOY, "--data", words, "--out", run, *settings, env=slowly) as process:
        wait_for_step(run, 2, process)
        process.terminate()
        assert process.wait(120) == 143
        assert process.stderr.read().count(f"graftwork resume {run} --plugin {TOY}") == 1
    with started("resume", run, "--plugin", TOY, env=slowly) as process:
        wait_for_step(run, max(RunFolder(run).checkpoints()) + 8, process)
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert len(workers) == 3
        wait_until(lambda: not any(map(is_alive, workers)), seconds=30)
    assert_same_run(graftwork.resume(run), train("whole", *settings, task="pairs"))


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise:3:1", "the toy broke"), ("SIGKILL:3:1", "Process 1 was killed by SIGKILL")]
)
def test_a_worker_that_dies_ends_the_job_with_its_cause(fault, cause, words, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", fault)
    before = set(psutil.Process().children())
    result = cli("train", "toy", "--data", words, "--out", tmp_path / "run", "train.processes=2")
    assert (result.code, cause in result.err) == (1, True)
    assert set(psutil.Process().children()) <= before
    assert RunFolder(tmp_path / "run").manifest()["status"] == "failed"


def test_a_worker_that_crashes_after_delivering_its_result_costs_the_others_nothing():
    crashes = functools.partial(eval, "__import__('atexit').register(__import__('os')._exit, 134) and 'done'")
    assert graftwork.spawn(crashes, functools.partial(time.sleep, 2)) == ["done", None]


def test_torch_prints_no_warning_about_unused_parameters(train, capfd):
    train("run", "train.processes=2", "train.steps=2")
    assert "find_unused_parameters" not in capfd.readouterr().err


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_two_nodes_on_loopback_give_the_metrics_of_one_process(launcher, train, words, tmp_path):
    port, environment = (
        free_port(),
        {k: v for k, v in os.environ.items() if k != "GRAFTWORK_CACHE"} | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    with ExitStack() as stack:
        nodes = []
        for rank in range(2):
            torchrun = [
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--node-rank={rank}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            slurm = {
                "SLURM_NTASKS": "2",
                "SLURM_NNODES": "2",
                "SLURM_PROCID": str(rank),
                "SLURM_NODELIST": "127.0.0.1",
                "MASTER_PORT": str(port),
            }
            options = (
                {"launcher": torchrun, "env": environment} if launcher == "torchrun" else {"env": environment | slurm}
            )
            command = ["train", "pairs", "--plugin", TOY, "--data", words, "device=cpu", *FIXED]
            nodes.append(stack.enter_context(started(*command, cwd=tmp_path, **options)))
        messages = [node.communicate(timeout=400)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], messages
    (run,) = (tmp_path / "runs").iterdir()
    assert ("Data:" in messages[0], "Data:" in messages[1]) == (True, False)
    assert RunFolder(run).manifest()["settings"]["train"]["nodes"] == 2
    assert_same_curve(run, train("one", *FIXED, task="pairs"))


def test_a_launcher_must_match_the_settings(train, monkeypatch):
    with pytest.raises(UserError, match="need a launcher"):
        train("run", "train.nodes=2")
    for name, value in {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="the launcher started 2"):
        train("run", "train.processes=3")
    monkeypatch.setenv("ENVIRONMENT", "BATCH")  # the batch script itself, without srun
    assert launchers.outside_launcher() is None


@pytest.mark.parametrize("stage", [1, 2])
def test_deepspeed_gives_the_metrics_of_one_process_across_a_pause(stage, train):
    pytest.importorskip("deepspeed")
    settings = [*FIXED, "train.micro_batch_size=3", "optimizer.weight_decay=0.1"]  # two parameter groups
    zero = ["train.processes=2", "train.strategy=deepspeed", f"train.zero_stage={stage}"]
    many = graftwork.resume(train("many", *settings, *zero, "train.minutes=1e-9").path)
    one = train("one", *settings)
    assert_same_curve(many, one)
    for name in ("model", "optimizer"):
        torch.testing.assert_close(weights(many, name), weights(one, name), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("layout", ["ddp 2", "fsdp 2", "deepspeed 1", "deepspeed 2"])
def test_two_gpus_give_the_metrics_of_one(layout, train):
    strategy, stage = layout.split()
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if strategy == "deepspeed":
        pytest.importorskip("deepspeed")
    settings = [*FIXED, "device=cuda", "train.micro_batch_size=3"]
    many = train(
        "many",
        *settings,
        "train.processes=2",
        f"train.strategy={strategy}",
        f"train.zero_stage={stage}",
        "train.minutes=1e-9",
    )
    assert_same_curve(graftwork.resume(many.path), train("one", *settings))
