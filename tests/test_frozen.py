"""`train.frozen`: the weights under an adapter, in bf16 and in NF4."""

import json
import re
import shutil
import weakref
from pathlib import Path

import jobs
import pytest
import safetensors.torch
import torch
from jobs.speech_lm import write_base
from runs import assert_same_curve, assert_same_run, lines, weights
from torch.utils._python_dispatch import TorchDispatchMode
from toy import Toy

import graftwork
from graftwork import LazyWeight, UserError
from graftwork_scale import nf4

SHORT = {"adapter": "lora", "train.steps": 2, "train.evaluate_every": 2, "train.batch_size": 4}


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory):
    job, _ = jobs.arguments("retrieval", tmp_path_factory.mktemp("retrieval"))
    return jobs.changed(job, SHORT | {"task.mine": 0, "optimizer.lr": 1e-2})


@pytest.mark.parametrize(
    ("task", "adapter", "form"),
    [
        *((task, "lora", "nf4") for task in jobs.ADAPTABLE),
        ("speech-lm", "dora", "bf16"),
        ("retrieval", "ia3", "nf4"),
        ("tabular", "dora", "nf4"),
    ],
)
def test_a_task_trains_resumes_exactly_and_predicts(task, adapter, form, tmp_path):
    job, rows = jobs.arguments(task, tmp_path / "job", adapted=True)
    job = jobs.changed(job, SHORT | {"adapter": adapter, "train.frozen": form})
    whole = graftwork.train(**job, out=tmp_path / "whole")
    graftwork.train(**jobs.changed(job, {"train.minutes": 1e-9}), out=tmp_path / "paused")
    run = graftwork.resume(tmp_path / "paused")
    assert_same_run(run, whole)
    assert len(run.predict(rows[:1])) == 1
    kept = {weight.fetch().dtype for weight in run.model.parameters() if isinstance(weight, LazyWeight)}
    assert {"bf16": torch.bfloat16, "nf4": torch.uint8}[form] in kept


def rounded(name, weight, form):
    if weight.ndim < 2:
        return weight
    if form == "bf16" or not name.startswith("encoder.layer"):
        return weight.bfloat16().float()
    library = nf4._bitsandbytes()
    blocks = weight.view(-1, 64)  # with AVX-512, bitsandbytes takes no block that spans two rows
    return library.dequantize_4bit(*library.quantize_4bit(blocks, blocksize=64, quant_type="nf4")).view_as(weight)


@pytest.mark.parametrize("form", ["bf16", "nf4"])
def test_it_trains_as_a_base_that_was_rounded_beforehand(form, retrieval, tmp_path, monkeypatch):
    monkeypatch.setattr(nf4, "_AT_ONCE", 256)  # several parts to a matrix, as in a large model
    file = shutil.copytree(retrieval["base"], tmp_path / "rounded") / "model.safetensors"
    stored = {name: rounded(name, weight.clone(), form) for name, weight in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(stored, file, metadata={"format": "pt"})
    expected = graftwork.train(**retrieval | {"base": file.parent}, out=tmp_path / "expected")
    run = graftwork.train(**jobs.changed(retrieval, {"train.frozen": form}), out=tmp_path / "run")
    assert_same_curve(run, expected, tolerance=1e-5)


def test_an_export_holds_the_original_weights_and_says_what_rounding_changed(retrieval, tmp_path, capsys):
    job = jobs.changed(retrieval, {"train.frozen": "nf4", "adapter.targets": ["query"], "adapter.rank": 2})
    run = graftwork.load(graftwork.train(**job, out=tmp_path / "run").path, checkpoint="last")
    assert run.export("sentence-transformers", tmp_path / "export") < 1e-5
    said = re.search(r"With those in nf4, as in training, outputs differ by (\S+)\.", capsys.readouterr().err)
    assert 1e-3 < float(said[1]) < 0.5

    original = safetensors.torch.load_file(Path(job["base"], "model.safetensors"))
    exported, trained = safetensors.torch.load_file(tmp_path / "export/model.safetensors"), weights(run)
    layer = "encoder.layer.1.attention.self"
    down, up = (next(v for k, v in trained.items() if k.endswith(f"{layer}.query.lora_{end}")) for end in "AB")
    assert up.any() and torch.equal(exported[f"{layer}.key.weight"], original[f"{layer}.key.weight"])
    torch.testing.assert_close(exported[f"{layer}.query.weight"], original[f"{layer}.query.weight"] + 2 * up @ down)


def test_as_a_base_a_run_on_nf4_weights_is_the_model_that_was_trained(retrieval, tmp_path):
    run = graftwork.train(**jobs.changed(retrieval, {"train.frozen": "nf4"}), out=tmp_path / "run")
    job = jobs.changed(retrieval, {"adapter": "none", "train.steps": 0}) | {"base": run.path}
    again = graftwork.train(**job, out=tmp_path / "again")
    expected, found = (each.predict("abc def")[0].values["embedding"] for each in (run, again))
    assert found == pytest.approx(expected, abs=1e-5)


class LiveMatrices(TorchDispatchMode):
    """The most fp32 tensors of `size` entries that were in memory at once."""

    def __init__(self, size):
        super().__init__()
        self.size, self.live, self.most = size, weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if (
            type(result) is torch.Tensor
            and result.is_cpu
            and (result.dtype, result.numel()) == (torch.float32, self.size)
        ):
            self.live.add(result.untyped_storage())
            self.most = max(self.most, len(self.live))
        return result


@pytest.mark.parametrize(("form", "fewest", "most"), [("fp32", 18, 38), ("bf16", 1, 3), ("nf4", 1, 3)])
def test_the_weights_are_never_all_in_fp32(form, fewest, most, tmp_path, monkeypatch):
    """Six layers have 18 feed-forward matrices. The file is in bf16, so each fp32 copy is made by an operator."""
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a dispatch mode holds in one thread
    monkeypatch.setattr(nf4, "_AT_ONCE", 64 * 32)
    job, rows = jobs.arguments("speech-lm", tmp_path / "job")
    base = write_base(tmp_path / "base", num_hidden_layers=6, intermediate_size=4 * 53, dtype="bfloat16")
    job = jobs.changed(
        job, SHORT | {"train.frozen": form, "train.steps": 1, "train.evaluate_every": 0, "adapter.rank": 2}
    )
    with LiveMatrices(16 * 4 * 53) as matrices:
        graftwork.train(**job | {"base": base}, out=tmp_path / "run").predict(rows[:1], {"max_frames": 1})
    assert fewest <= matrices.most <= most


def test_a_run_from_before_the_setting_stays_in_fp32_even_under_bf16_precision(tmp_path):
    graftwork.register(Toy)
    sample = shutil.copytree(Path(__file__).with_name("formats") / "run-1", tmp_path / "sample")
    settings = ["device=cpu", "adapter=lora", "train.precision=bf16", "train.steps=2"]
    job = {"task": "toy", "data": sample / "words.jsonl", "base": sample / "run"}
    automatic = graftwork.train(**job, out=tmp_path / "automatic", settings=settings)
    assert automatic.manifest()["settings"]["train"]["frozen"] == "bf16"

    plain = graftwork.train(**job, out=tmp_path / "plain", settings=[*settings, "train.frozen=fp32"])
    old = graftwork.train(**job, out=tmp_path / "old", settings=[*settings, "train.frozen=fp32", "train.minutes=1e-9"])
    manifest = json.loads((old.path / "run.json").read_text()) | {"format_version": 1}
    del manifest["settings"]["train"]["frozen"]
    (old.path / "run.json").write_text(json.dumps(manifest))
    assert lines(graftwork.resume(old.path)) == lines(plain) != lines(automatic)


def test_the_form_needs_an_adapter_and_cannot_change_on_resume(retrieval, tmp_path):
    with pytest.raises(UserError, match=r"train\.frozen=nf4: without an adapter.*adapter=lora"):
        graftwork.train(**jobs.changed(retrieval, {"adapter": "none", "train.frozen": "nf4"}), out=tmp_path / "run")
    run = graftwork.train(**jobs.changed(retrieval, {"train.steps": 0}), out=tmp_path / "run")
    with pytest.raises(UserError, match=r"train\.frozen: resume cannot change it"):
        graftwork.resume(run.path, settings={"train.frozen": "nf4"})


@pytest.mark.gpu
def test_nf4_on_a_gpu_gives_the_metrics_of_the_cpu(retrieval, tmp_path, monkeypatch):
    if torch.version.cuda is None:  # on the pretend device, bitsandbytes must load its kernels for the CPU
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            nf4._bitsandbytes()
    job = jobs.changed(retrieval, {"train.frozen": "nf4", "task.dropout": 0})
    run = graftwork.train(**jobs.changed(job, {"device": "cuda"}), out=tmp_path / "gpu")
    assert all(weight.fetch().is_cuda for weight in run.model.parameters() if isinstance(weight, LazyWeight))
    assert_same_curve(run, graftwork.train(**job, out=tmp_path / "cpu"), tolerance=1e-2)
