"""`check` says whether a job fits before any weight is loaded."""

import re
from types import SimpleNamespace

import jobs
import pytest
import torch
from jobs.speech_lm import byte_tokenizer
from runs import weights

import graftwork
from graftwork import UserError
from graftwork.builtin.devices import Cpu

GIGABYTE = 10**9
SIZES = {"vocab_size": 259, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
MATRICES = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
"""The weights in the blocks of Llama 3's 8 billion."""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its base has no weights to load."""
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("large")
    LlamaConfig(**SIZES).save_pretrained(folder / "llama")
    byte_tokenizer().save_pretrained(folder / "llama")
    return jobs.arguments("speech-lm", folder)[0] | {"base": folder / "llama"}


@pytest.mark.parametrize(
    ("gigabytes", "settings", "bytes_a_weight", "advice"),
    [
        (24, {}, 16, "with adapter=lora train.frozen=bf16"),
        (12, {"adapter": "lora"}, 4, "GB with train.frozen=nf4"),
        (2, {"adapter": "lora", "train.frozen": "bf16"}, 2, "No setting makes it fit"),
    ],
)
def test_a_job_that_cannot_fit_is_told_what_would(large, gigabytes, settings, bytes_a_weight, advice, monkeypatch):
    monkeypatch.setattr(Cpu, "memory", lambda _: gigabytes * GIGABYTE)
    with pytest.raises(UserError, match=f"The job cannot fit.*{advice}") as refusal:
        graftwork.check(**jobs.changed(large, settings))
    needed = float(re.search(r"need ([\d.]+) GB of", str(refusal.value))[1])
    assert needed == pytest.approx(bytes_a_weight * MATRICES / GIGABYTE, rel=0.06)


@pytest.mark.gpu
def test_more_gpus_are_offered_where_one_is_too_small(large, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(total_memory=24 * GIGABYTE))
    with pytest.raises(UserError, match=r"or 14[.\d]* GB with train\.strategy=fsdp train\.processes=8"):
        graftwork.check(**jobs.changed(large, {"device": "cuda"}))


def test_a_job_that_fits_only_in_shards_is_not_tried_whole(large, monkeypatch):
    monkeypatch.setattr(Cpu, "memory", lambda _: 24 * GIGABYTE)
    found = graftwork.check(**jobs.changed(large, {"train.strategy": "fsdp", "train.nodes": 8}))
    assert found["needed_memory_bytes"] == pytest.approx(16 * MATRICES / 8, rel=0.01) and found["loss"] is None


@pytest.mark.parametrize("task", jobs.TASKS)
def test_the_estimate_is_what_a_run_holds(task, tmp_path):
    job = jobs.changed(jobs.arguments(task, tmp_path / "job")[0], {"train.steps": 1, "train.evaluate_every": 0})
    run = graftwork.train(**job, out=tmp_path / "run")
    held = [*run.model.parameters(), *run.model.buffers(), *weights(run, "optimizer").values()]
    held += [parameter for parameter in run.model.parameters() if parameter.requires_grad]  # for their gradients
    if run.manifest()["settings"]["train"]["average"]:
        held += weights(run, "average").values()
    assert graftwork.check(**job)["needed_memory_bytes"] == pytest.approx(sum(t.nbytes for t in held), rel=0.02)
