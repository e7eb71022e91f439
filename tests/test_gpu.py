"""Every task on a CUDA device. test_pretend_cuda.py runs these where there is none."""

import contextlib
import json
import traceback
import warnings
from collections import Counter

import jobs
import pytest
import torch
from runs import lines, weights
from tiny_codecs import write_codec
from torch.optim.optimizer import register_optimizer_step_post_hook
from toy import Pairs, write_words

import graftwork

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "train.precision": "auto", "train.evaluate_every": 2, "train.steps": 4}


@pytest.fixture(scope="module", params=jobs.ADAPTABLE)
def job(request, tmp_path_factory):
    job, rows = jobs.arguments(request.param, tmp_path_factory.mktemp("job"), adapted=True)
    return jobs.changed(job, ON_GPU), rows


def test_static_trains_and_gives_the_embeddings_of_the_cpu(tmp_path):
    job, rows = jobs.arguments("static", tmp_path / "job")
    run = graftwork.train(**jobs.changed(job, ON_GPU | {"train.precision": "fp32"}), out=tmp_path / "run")
    ours, on_cpu = (each.predict(rows)[0].values["embedding"] for each in (run, graftwork.load(run.path, device="cpu")))
    assert next(run.model.parameters()).is_cuda and ours == pytest.approx(on_cpu, abs=1e-4)


@contextlib.contextmanager
def counting_waits():
    """Yields a count, by line of ours, of the times that the host waited for the device."""
    places = Counter()

    def count(message, *_):
        if "synchronizing CUDA operation" in str(message):
            *_, ours = (
                frame for frame in traceback.extract_stack() if "graftwork" in frame.filename.split("/src/")[-1]
            )
            places[f"{ours.filename.split('/src/')[-1]}:{ours.lineno}"] += 1

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_task_gives_the_metrics_of_the_cpu(job, tmp_path):
    job = jobs.changed(job[0], {"train.precision": "fp32", "task.dropout": 0, "train.steps": 2})
    run = graftwork.train(**job, out=tmp_path / "run")
    assert next(run.model.parameters()).is_cuda
    on_cpu = graftwork.load(run.path, device="cpu").evaluate(job["data"])
    assert run.evaluate(job["data"])["loss"] == pytest.approx(on_cpu["loss"], rel=5e-3)


@pytest.mark.parametrize("form", ["full", "lora"])
def test_a_task_trains_validates_resumes_predicts_and_exports(job, form, tmp_path):
    job, rows = job
    job = jobs.changed(job, {"adapter": "none" if form == "full" else "lora", "device.deterministic": True})
    whole = graftwork.train(**job, out=tmp_path / "whole")
    graftwork.train(**jobs.changed(job, {"train.minutes": 1e-9}), out=tmp_path / "paused")
    run = graftwork.resume(tmp_path / "paused")
    stored = run.manifest()["settings"]["train"]
    assert (stored["precision"], stored["frozen"]) == ("bf16", "fp32" if form == "full" else "bf16")
    assert lines(run, "train") == lines(whole, "train") and lines(run, "val")
    torch.testing.assert_close(weights(run), weights(whole), rtol=0, atol=0)
    assert len(run.predict(rows)) == len(rows)
    if form == "lora":
        for format, exporter in run.task.exporters().items():
            is_slow_graph = format in ("onnx", "piper", "sherpa-onnx") and job["task"] != "tabular"
            if not is_slow_graph and (job["task"], format) != ("rerank", "peft"):  # that base has no head
                assert run.export(format, tmp_path / format) <= exporter.tolerance


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_step_waits_for_the_device_once(job, adapter, tmp_path):
    job = jobs.changed(job[0], {"adapter": adapter, "train.evaluate_every": 0, "train.steps": 2, "train.batch_size": 6})
    seen = []
    with counting_waits() as places:
        hook = register_optimizer_step_post_hook(lambda *_: seen.append(places.copy()))
        with hook:
            graftwork.train(**job, out=tmp_path / "run")
    between = seen[1] - seen[0]
    assert between.total() == (2 if job["task"] == "matcha" else 1), between  # Matcha aligns on the CPU


@pytest.mark.parametrize("task", ["speech-lm", "text2semantic"])
@pytest.mark.parametrize("codec", ["kmeans", "mimi"])
def test_generation_waits_once_in_eight_tokens(task, codec, tmp_path):
    job, rows = jobs.arguments(task, tmp_path / "job")
    if codec == "mimi":
        write_codec(tmp_path / "mimi", "mimi")
        job = jobs.changed(job, {"task.codec": str(tmp_path / "mimi"), "task.codebook_size": 64})
    job = jobs.changed(job, {"task.max_length": 128, "train.evaluate_every": 0, "train.cache": False})
    base = graftwork.train(**jobs.changed(job, {"train.steps": 10}), out=tmp_path / "base")  # learns not to end at once
    run = graftwork.train(**jobs.changed(job, ON_GPU | {"train.steps": 1}) | {"base": base.path}, out=tmp_path / "run")
    options = ({"max_frames": 11, "seed": seed} for seed in range(60))
    long = next(chosen for chosen in options if run.predict(rows[:1], chosen)[0].values["frames"] == 11)
    assert codec != "mimi" or run.task.codec.model.device.type == "cuda"
    waited = {}
    for frames in (3, 11):
        with counting_waits() as waited[frames]:
            run.predict(rows[:1], long | {"max_frames": frames})
    tokens_per_frame = 2 if task == "speech-lm" else 1
    assert 0 < waited[11].total() - waited[3].total() <= tokens_per_frame, waited[11]


@pytest.mark.parametrize("recompute", [False, True])
def test_chunks_and_recomputed_blocks_draw_the_same_dropout_again(recompute, tmp_path, monkeypatch):
    """Or the gradient is that of another function: the device has a generator of its own to restore."""
    graftwork.register(Pairs)
    settings = {"device": "cuda", "task.dropout": 0.5, "train.steps": 1, "train.micro_batch_size": 3}
    data = write_words(tmp_path / "words.jsonl")
    again = graftwork.train("pairs", data, out=tmp_path / "again", settings=settings | {"train.recompute": recompute})
    monkeypatch.setattr("graftwork.contracts.step.recomputed", lambda device, where, function, chunk: function(chunk))
    kept = graftwork.train("pairs", data, out=tmp_path / "kept", settings=settings)
    assert lines(again)[0]["grad_norm"] == pytest.approx(lines(kept)[0]["grad_norm"], rel=1e-4)


def test_an_index_is_built_and_searched_on_the_gpu(cli, tmp_path):
    job, _ = jobs.arguments("retrieval", tmp_path / "job")
    run = graftwork.train(**jobs.changed(job, ON_GPU | {"train.steps": 1}), out=tmp_path / "run")
    texts = ["abc def", "ghi jkl abc", "lll"]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"id": text, "text": text}) + "\n" for text in texts))
    built = cli("index", run.path, "--data", tmp_path / "corpus.jsonl", "--out", tmp_path / "ix", "--device", "cuda")
    assert built.code == 0, built.err
    assert "ghi jkl abc" in cli("search", tmp_path / "ix", "ghi jkl abc", "--device", "cuda").out
