"""`train.keep_base` with an adapter gives the average of the merged weights and the base model's."""

import pytest
import torch
import toy

import graftwork
from graftwork_lora.adapter import Lora


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    graftwork.register(toy.Toy)
    folder = tmp_path_factory.mktemp("keep-base")
    data = toy.write_words(folder / "words.jsonl")
    base = graftwork.train("toy", data, out=folder / "base", settings={"train.steps": 1, "device": "cpu"})
    return {"task": "toy", "data": data, "base": base.path}


def train(job, out, *settings):
    common = ["device=cpu", "train.steps=4", "train.evaluate_every=4", "optimizer.lr=0.05"]
    return graftwork.train(**job, out=out, settings=[*common, *settings])


@pytest.mark.parametrize("adapter", [["adapter=lora", "adapter.bias=all"], ["adapter=dora"], ["adapter=ia3"]], ids=str)
def test_keep_base_scales_the_adapters_update_and_resumes_exactly(adapter, job, tmp_path):
    settings = [*adapter, "adapter.targets=[qkv,embed,head]"]
    base = graftwork.load(job["base"]).merged().state_dict()
    trained = graftwork.load(train(job, tmp_path / "plain", *settings).path, checkpoint="last").merged().state_dict()
    kept = train(job, tmp_path / "kept", *settings, "train.keep_base=0.75")
    last = graftwork.load(kept.path, checkpoint="last")  # the best may be the base
    torch.testing.assert_close(last.merged().state_dict(), {n: 0.75 * base[n] + 0.25 * trained[n] for n in base})
    assert kept.best()[1] == pytest.approx(kept.evaluate(job["data"], split="val")["loss"], rel=1e-5)

    paused = train(job, tmp_path / "paused", *settings, "train.keep_base=0.75", "train.minutes=1e-9")
    resumed = graftwork.resume(paused.path)
    torch.testing.assert_close(resumed.model.state_dict(), kept.model.state_dict(), rtol=0, atol=0)


def test_an_adapter_that_cannot_scale_its_update_is_refused_before_step_1(job, tmp_path, monkeypatch):
    monkeypatch.delattr(Lora, "scaled_update", raising=False)
    monkeypatch.setattr(toy.Toy, "loss", lambda *_: pytest.fail("a step was taken"))
    with pytest.raises(graftwork.UserError, match=r"cannot scale its update.*train\.keep_base=0"):
        train(job, tmp_path / "run", "adapter=lora", "train.keep_base=0.5")
