"""transformers models and quantised weights on several processes."""

import shutil

import jobs
import pytest
import torch
from runs import assert_same_curve, assert_same_run, weights
from sharded_task import Awkward, Disordered
from toy import Toy, write_words

import graftwork
from graftwork.run.folder import update_manifest

STEADY = {"task.dropout": 0, "optimizer.eps": 1e-4, "train.steps": 3, "train.evaluate_every": 3}


def assert_same_training(one, many):
    assert_same_curve(one, many)
    torch.testing.assert_close(weights(one), weights(many), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "settings"),
    [("speech-lm", {}), ("retrieval", {"adapter": "lora", "train.frozen": "nf4", "train.recompute": True})],
    ids=["speech-lm", "retrieval-nf4"],
)
def test_fsdp_agrees_with_one_process_where_processes_call_blocks_unequally(task, settings, tmp_path):
    """Of five examples, one process takes two micro-batches and the other one. Only the first generates."""
    job, _ = jobs.arguments(task, tmp_path / "job")
    job = jobs.changed(job, STEADY | settings | {"train.batch_size": 5, "train.micro_batch_size": 2})
    sharded = jobs.changed(job, {"train.processes": 2, "train.strategy": "fsdp"})
    assert_same_training(graftwork.train(**job, out=tmp_path / "one"), graftwork.train(**sharded, out=tmp_path / "two"))


def test_ddp_agrees_with_one_process_on_nf4(tmp_path):
    graftwork.register(Toy)
    job = {"task": "toy", "data": write_words(tmp_path / "words.jsonl"), "settings": STEADY | {"device": "cpu"}}
    job["base"] = graftwork.train(**job, out=tmp_path / "base").path
    job = jobs.changed(job, {"adapter": "lora", "train.frozen": "nf4"})
    two = graftwork.train(**jobs.changed(job, {"train.processes": 2}), out=tmp_path / "two")
    assert_same_training(graftwork.train(**job, out=tmp_path / "one"), two)


@pytest.mark.parametrize("adapted", [{}, {"adapter": "lora", "train.frozen": "bf16"}], ids=["full", "lora-bf16"])
def test_fsdp_with_unused_weights_uneven_shares_and_generation_resumes_exactly(adapted, tmp_path):
    """Five examples are two micro-batches and one. A layer and a parameter serve a single example."""
    settings = {"device": "cpu", "device.threads": 1, "train.precision": "fp32", "optimizer.eps": 1e-4} | adapted
    settings |= {"optimizer.lr": 0.01, "train.steps": 4, "train.evaluate_every": 2, "train.log_every": 1}
    settings |= {"train.batch_size": 5, "train.micro_batch_size": 2, "train.checkpoint_every": 2, "train.keep": 4}
    one = graftwork.train(Awkward, [0], out=tmp_path / "one", settings=settings)
    sharded = settings | {"train.processes": 2, "train.strategy": "fsdp"}
    two = graftwork.train(Awkward, [0], out=tmp_path / "two", settings=sharded)
    assert_same_training(one, two)
    if adapted:
        again = shutil.copytree(two.path, tmp_path / "again")
        shutil.rmtree(graftwork.RunFolder(again).checkpoints()[4])
        update_manifest(again, status="paused")
        assert_same_run(two, graftwork.resume(again, data=[0]))


def test_fsdp_refuses_processes_that_call_blocks_in_different_orders(tmp_path):
    settings = {"device": "cpu", "train.processes": 2, "train.strategy": "fsdp", "train.steps": 1}
    with pytest.raises(graftwork.UserError, match="in different orders"):
        graftwork.train(Disordered, [0], out=tmp_path / "run", settings=settings)
