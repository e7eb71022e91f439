"""transformers models and quantised weights on several processes."""

import jobs
import pytest
import torch
from runs import assert_same_curve, weights
from toy import Toy, write_words

import graftwork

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
