"""Any task with any adapter and any optimizer."""

import json
import math

import jobs
import pytest
import torch
from runs import lines, weights

import graftwork
from graftwork.builtin import FROM_TORCH
from graftwork.registry import Registry

INSTALLED = Registry()


def offered(kind):
    return [offer.component.name for offer in INSTALLED.of_kind(kind)]


def test_every_task_has_a_tiny_job_and_no_plugin_is_broken(cli):
    assert offered("task") == jobs.TASKS
    assert [plugin.problems for plugin in INSTALLED.plugins if plugin.problems] == []
    assert {row["distribution"] for row in json.loads(cli("list", "adapters", "--json").out)} == {
        "graftwork-lora",
        "graftwork-peft",
    }


@pytest.fixture(scope="module", params=jobs.ADAPTABLE)
def job(request, tmp_path_factory):
    return jobs.arguments(request.param, tmp_path_factory.mktemp("job"), adapted=True)


@pytest.mark.parametrize("adapter", ["none", *offered("adapter")])
def test_every_task_trains_with_every_adapter_and_optimizer(job, adapter, tmp_path):
    job, rows = job
    job = jobs.changed(job, {"adapter": adapter, "train.evaluate_every": 0, "optimizer.lr": 1e-2, "schedule.warmup": 0})
    start = weights(graftwork.train(**jobs.changed(job, {"train.steps": 0}), out=tmp_path / "start"))
    for optimizer in (name for name in offered("optimizer") if name not in map(str.lower, FROM_TORCH)):  # as adam
        run = graftwork.train(**jobs.changed(job, {"optimizer": optimizer, "train.steps": 2}), out=tmp_path / optimizer)
        assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in lines(run))
        assert any(not torch.equal(tensor, start[name]) for name, tensor in weights(run).items())
    assert len(run.predict(rows[:1])) == 1

    # Merged, as a base, it is the model that was trained.
    again = graftwork.train(
        **jobs.changed(job, {"adapter": "none", "train.steps": 0}) | {"base": run.path}, out=tmp_path / "again"
    )
    assert again.evaluate(job["data"])["loss"] == pytest.approx(run.evaluate(job["data"])["loss"], rel=1e-3)


def test_every_task_trains_in_bf16(job, tmp_path):
    settings = {"train.steps": 1, "train.evaluate_every": 0, "task.dropout": 0}
    full, mixed = (
        lines(graftwork.train(**jobs.changed(job[0], settings | {"train.precision": p}), out=tmp_path / p))[0]
        for p in ("fp32", "bf16")
    )
    assert mixed["loss"] == pytest.approx(full["loss"], rel=0.1)
