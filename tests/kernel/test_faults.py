import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from runs import TOY, assert_same_run, last_checkpoint, lines, snapshot, started, wait_until, weights
from torch import nn
from toy import Toy, write_words

import graftwork
from graftwork import RunFolder, UserError
from graftwork.run import folder
from graftwork.training.learner import Learner

EIGHT = ["train.steps=8", "train.checkpoint_every=2", "train.evaluate_every=3"]


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_finishes_the_step_saves_and_says_how_to_go_on(name, code, train, words, cli, tmp_path, monkeypatch):
    run = tmp_path / "my run"
    monkeypatch.setenv("TOY_FAULT", f"{name}:5")
    result = cli("train", "toy", "--data", words, "--out", run, *EIGHT)
    assert (result.code, last_checkpoint(run).name, RunFolder(run).manifest()["status"]) == (
        code,
        "step-00000005",
        "paused",
    )
    assert f"graftwork resume '{run}'" in result.err
    assert_same_run(graftwork.resume(run), monkeypatch.delenv("TOY_FAULT") or train("whole", *EIGHT))


def test_a_second_ctrl_c_leaves_at_once_and_a_run_in_use_is_refused(words, cli, tmp_path):
    run, hang = tmp_path / "run", os.environ | {"TOY_FAULT": "hang:4"}
    with started("train", "toy", "--plugin", TOY, "--data", words, "--out", run, *EIGHT, env=hang) as process:
        wait_until(lambda: 3 in RunFolder(run).checkpoints(), process)
        assert "another process is writing here (train)" in cli("resume", run).err
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in iter(process.stderr.readline, ""))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert graftwork.resume(run).manifest()["status"] == "finished"


def test_a_kill_before_any_change_to_the_disk_loses_nothing(train, words, tmp_path, monkeypatch):
    """The folder is copied before every rename, sync and deletion; each copy is what a kill there would leave."""
    settings = ["train.steps=3", "train.checkpoint_every=1", "train.keep=1", "train.evaluate_every=2"]
    run, copies = tmp_path / "whole", []

    def copying(function):
        def before(*arguments, **options):
            if run.exists():
                copies.append(shutil.copytree(run, tmp_path / f"killed-{len(copies)}"))
            return function(*arguments, **options)

        return before

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        train("whole", *settings)
    assert len(copies) > 15
    for copy in copies:
        resumed = graftwork.resume(copy) if (copy / "run.json").exists() else train(copy.name, *settings)
        assert_same_run(resumed, run)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
@pytest.mark.parametrize("harm", ["truncate", "alter", "delete"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(file, harm, train, tmp_path, capsys):
    whole = train("whole", *EIGHT)
    run = shutil.copytree(whole.path, tmp_path / "run")
    content = (path := last_checkpoint(run) / file).read_bytes()
    altered = content.replace(b'"examples": ', b'"examples": 1') if file == "state.json" else content[:-1] + b"x"
    path.unlink() if harm == "delete" else path.write_bytes(content[:-9] if harm == "truncate" else altered)
    if file != "optimizer.safetensors":
        with pytest.raises(UserError, match="is damaged"):
            graftwork.load(run, checkpoint="last").predict("abc")
    assert_same_run(graftwork.resume(run), whole)
    assert "Falling back to step-00000006" in capsys.readouterr().err
    assert (run / "checkpoints/damaged-step-00000008").exists()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_is_named_and_the_last_checkpoint_stays(number, train, cli, monkeypatch):
    run = train("run", *EIGHT, "train.minutes=1e-9")

    def refuse(path, *_):
        Path(path).write_bytes(b"half")
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr("graftwork.run.tensor_file.write", refuse)
        result = cli("resume", run.path)
    assert (result.code, os.strerror(number) in result.err, str(run.path) in result.err) == (2, True, True)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-00000001"]
    assert_same_run(graftwork.resume(run.path), train("whole", *EIGHT))


def poisoned(steps, where):
    class Poisoned(Toy):
        def build(self):
            model = super().build()
            model.watch = nn.BatchNorm1d(1, affine=False)
            return model

        def loss(self, model, batch, step):
            terms = super().loss(model, batch, step)
            if step.number in steps and where == "loss":
                terms["error"] = terms["error"] * torch.nan
                model.watch(terms["error"].detach()[:, None].repeat(2, 1))
            elif step.number in steps:
                terms["error"].register_hook(lambda grad: grad * torch.inf)
            return terms

    return Poisoned


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(where, train):
    before, run = (
        train("before", "train.steps=2", task=poisoned([], where)),
        train("run", "train.steps=3", task=poisoned([3], where)),
    )
    torch.testing.assert_close(weights(run), weights(before), rtol=0, atol=0)
    assert lines(run, "train")[-1]["skipped"] == 1


def test_several_in_a_row_stop_the_run_naming_step_and_term(train, tmp_path):
    with pytest.raises(UserError, match='Step 7: the loss term "error" is not finite'):
        train("run", *EIGHT, "train.batch_size=4", task=poisoned(range(3, 9), "loss"))
    assert RunFolder(tmp_path / "run").manifest()["status"] == "failed"
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


class Greedy(Toy):
    def loss(self, model, batch, step):
        if len(batch[1]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(model, batch, step)


def test_running_out_of_memory_names_the_setting_that_fixes_it(train, tmp_path):
    with pytest.raises(UserError, match=r"Lower train\.micro_batch_size \(to 4"):
        train("run", task=Greedy)
    assert graftwork.resume(tmp_path / "run", settings=["train.micro_batch_size=2"]).manifest()["status"] == "finished"


def test_the_search_for_a_micro_batch_halves_until_it_fits(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "_choose_micro_batch_size", lambda learner: learner._try_batch([*range(14)]))
        run = train("run", "train.steps=1", "train.micro_batch_size=auto", "train.holdout=0", task=Greedy)
    assert run.manifest()["settings"]["train"]["micro_batch_size"] == 3
    assert train("auto", "train.micro_batch_size=auto").manifest()["settings"]["train"]["micro_batch_size"] == 8


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_auto_records_a_micro_batch_that_fits_on_cuda(train):
    run = train("run", "device=cuda", "train.micro_batch_size=auto", task=Greedy)
    assert run.manifest()["settings"]["train"]["micro_batch_size"] == 2


def test_what_changed_under_a_run_is_refused_and_nothing_is_touched(train, words, cli, tmp_path):
    (base := tmp_path / "model").mkdir()
    (base / "weights").write_text("1")
    run = train("run", *EIGHT, "train.minutes=1e-9", base=base).path

    def refused(message, *arguments):
        before, result = snapshot(run), cli("resume", run, *arguments)
        return result.code == 2 and message in result.err and snapshot(run) == before

    assert refused("differs from what the run began with", "--data", write_words(tmp_path / "other.jsonl", seed=1))
    moved = words.rename(tmp_path / "moved.jsonl")
    assert refused("give its new path with --data")
    (base / "weights").write_text("2")
    assert refused("base model has changed", "--data", moved)
    (base / "weights").write_text("1")
    (run / "assets/extra.json").write_text("1")
    assert refused("have changed", "--data", moved)
    (run / "assets/extra.json").unlink()
    manifest = RunFolder(run).manifest()
    (run / "run.json").write_text(json.dumps(manifest | {"format_version": folder.FORMAT_VERSION + 1}))
    assert refused("Upgrade graftwork")
    (run / "run.json").write_text(json.dumps(manifest).replace('"adamw"', '"os:system"'))
    assert refused('no optimizer "os:system"')
    (run / "run.json").write_text(json.dumps(manifest))
    assert_same_run(graftwork.resume(run, data=moved), train("whole", *EIGHT, data=moved, base=base))


def test_a_signal_while_preparing_leaves_a_run_that_resumes(train, words, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Toy, "fit", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        result = cli("train", "toy", "--data", words, "--out", tmp_path / "run", *EIGHT)
    assert (result.code, "graftwork resume" in result.err) == (143, True)
    assert_same_run(graftwork.resume(tmp_path / "run"), train("whole", *EIGHT))


def test_a_run_holds_only_safetensors_and_json(train):
    run = train("run", "train.average=0.9", task="pairs", base=train("base", task="pairs").path)
    assert {path.suffix for path in snapshot(run.path)} <= {"", ".json", ".jsonl", ".safetensors", ".html"}
