"""A run stays usable while it trains, when it is paused, and when its base moves; and mishaps are one message."""

import errno
import io
import json
import shlex
import subprocess
import sys
import tempfile

import pytest
import torch
from runs import assert_same_run, lines, weights
from toy import Toy

import graftwork
from graftwork import Evaluation, Monitor, UserError
from graftwork.run import files


def test_a_loaded_run_outlives_the_pruning_of_its_checkpoint(train):
    run = train("run", "train.steps=1", "train.keep=1", "train.evaluate_every=0")
    expected, opened = run.predict("abc"), graftwork.load(run.path)
    graftwork.resume(run.path, settings=["train.steps=3"])
    assert list(opened.checkpoints()) == [3]
    assert (opened.step, opened.predict("abc")) == (1, expected)


@pytest.mark.parametrize(("mode", "used"), [("min", 3), ("max", 2)])
def test_a_paused_run_uses_what_it_trained_last_unless_that_is_worse(mode, used, train, tmp_path):
    class Improving(Toy):
        monitor = Monitor("size", mode)

        def penalty(self, model):
            return 1e6 * model.head.weight.square().sum()

        def evaluate(self, model, dataset, context):
            return Evaluation({"size": model.head.weight.abs().sum().item()})

    settings = ("train.steps=5", "train.evaluate_every=2")
    run = train("run", *settings, "train.minutes=1e-9", task=Improving).path
    for _ in range(2):
        paused = graftwork.resume(run, settings=["train.minutes=1e-9"])
    assert (max(paused.checkpoints()), paused.step) == (3, used)
    assert_same_run(graftwork.resume(run), train("whole", *settings, task=Improving))


def test_a_base_may_move_and_gain_notes(train, words, cli, tmp_path):
    (base := tmp_path / "model").mkdir()
    (base / "weights").write_text("1")
    (base / "README.md").write_text("old")
    run = train("run", "train.steps=1", base=base)
    expected = run.predict("abc")[0].values["share"]
    (base / "README.md").write_text("new")
    (base / "todo.txt").write_text("a note")
    moved = base.rename(tmp_path / "moved")

    result = cli("predict", run.path, "--text", "abc")
    assert (result.code, "Say where it is now with --base" in result.err) == (2, True)
    assert json.loads(cli("predict", run.path, "--text", "abc", "--base", moved).out)["share"] == expected
    assert cli("evaluate", run.path, "--data", words, "--base", moved).code == 0
    assert cli("resume", run.path, "--base", moved).code == 0
    assert graftwork.load(run.path).predict("abc")[0].values["share"] == expected  # the new place is remembered
    (moved / "weights").write_text("2")
    with pytest.raises(UserError, match="base model has changed"):
        graftwork.load(run.path).predict("abc")


@pytest.mark.parametrize(
    "settings",
    [
        ["adapter=lora", "adapter.rank=1000000000000"],
        ["adapter=lora", f"adapter.rank={10**30}"],
        [f"task.width={10**13}"],
        [f"task.width={2**62}"],
        [f"train.processes={10**12}"],
        [f"device.threads={10**12}"],
    ],
    ids=" ".join,
)
def test_an_absurd_size_is_one_message(settings, train, words, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork.training.launch._spawn_workers", lambda *_: pytest.fail("workers were started"))
    base = ["--base", train("base", "train.steps=0").path] if "adapter=lora" in settings else []
    result = cli("train", "toy", "--data", words, "--out", tmp_path / "run", *base, *settings)
    assert (result.code, result.err.count("Error: ")) == (2, 1)
    assert not (tmp_path / "run").exists()


def test_a_batch_larger_than_any_data_is_all_of_it(train):
    assert lines(train("run", f"train.batch_size={10**30}"), "train")[0]["examples"] == 41


def test_results_that_cannot_be_written_are_one_message(train, cli, monkeypatch):
    class Full(io.StringIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    run = train("run", "train.steps=0")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Full())
        result = cli("predict", run.path, "--text", "abc")
    assert (result.code, result.err[:51]) == (2, "Error: Writing the results: No space left on device")


def test_escapes_in_data_do_not_reach_the_terminal(words, cli, tmp_path):
    class Quoting(Toy):
        def read(self, source):
            records = source.records()
            records.report_unused(["text", "share"])
            for row in records:
                source.reject(row.place, f"{row['text']} is no word.")
            yield from ()

    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "\x1b[2J\x9b\r", "\x1b]0;title\x07": 1}))
    result = cli("check", graftwork.register(Quoting), "--data", data)
    assert r"\x1b[2J\x9b\r is no word" in result.err
    assert result.err.replace("\n", "").isprintable()


def test_a_hint_can_be_pasted_into_a_shell(words, cli, tmp_path):
    out = tmp_path / "my run's $HOME"
    said = cli("train", "toy", "--data", words, "--out", out, "train.minutes=1e-9").err
    assert shlex.split(said.partition("Continue with: ")[2].splitlines()[0]) == ["graftwork", "resume", str(out)]


def test_what_a_killed_process_left_is_cleared_by_the_next(tmp_path, monkeypatch):
    killed = (
        "import os, pathlib, sys, tempfile\n"
        "from graftwork.run import files\n"
        "tempfile.tempdir = sys.argv[1]\n"
        "with files.scratch_folder(), files.atomic(pathlib.Path(sys.argv[1], 'result')) as partial:\n"
        "    partial.touch()\n"
        "    os._exit(9)\n"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path], check=False)
    assert len(list(tmp_path.glob("*-*"))) == 2
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with files.scratch_folder(), files.atomic(tmp_path / "result") as partial:
        partial.touch()
    assert list(tmp_path.glob("*-*")) == []


def test_a_count_that_names_no_term_is_refused(train):
    class Misspelt(Toy):
        def counts(self, batch):
            return {"leters": len(batch[0])}

    with pytest.raises(UserError, match=r'"leters" names no term .* Did you mean "letters"'):
        train("run", task=Misspelt)


def test_an_error_has_its_place_and_its_bad_rows_as_fields(train):
    with pytest.raises(UserError) as refusal:
        train("run", data=[{"text": "ab", "share": 1}, {"text": "", "share": 1}])
    assert refusal.value.problems == [graftwork.Problem("<data>:2", "the text is empty. Fill it in.")]
    with pytest.raises(UserError) as refusal:
        graftwork.Record({"text": ["a"]}, "file:3").text("text")
    assert (refusal.value.place, refusal.value.cause) == ("file:3", '"text" holds a list, where one text belongs.')


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [torch.nn.utils.parametrizations.weight_norm, torch.nn.utils.weight_norm])
def test_lora_beside_a_weight_normed_layer(norm, train):
    class Normed(Toy):
        def build(self):
            model = super().build()
            norm(model.blocks[0].qkv)
            return model

    base = train("base", "train.steps=1", task=Normed)
    run = train("run", "train.steps=2", "adapter=lora", task=Normed, base=base.path)
    assert any("blocks.1.qkv" in name for name in weights(run))
    ids, packing = graftwork.pack([torch.tensor([0, 1, 2])])
    torch.testing.assert_close(run.merged()(ids, packing), run.model(ids, packing))


def test_a_mostly_empty_first_row_is_data_where_the_columns_are_stated(tmp_path, capsys):
    for separator in ",;\t":
        rows = [["1", "", "", "", "x"], *[[str(n), "a", "b", "c", "d"] for n in range(2, 9)]]
        (path := tmp_path / "table.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
        assert [list(row.values()) for row in graftwork.Source(path).records(columns="vwxyz")] == rows
        rows[0][-1] = ""
        path.write_text("".join(separator.join(row) + "\n" for row in rows))
        assert [list(row.values()) for row in graftwork.Source(path).records(columns="vwxyz")] == rows
    path.write_text("Sales of May,,\n1,a,b\n2,c,d\n3,e,f\n")
    assert [row["x"] for row in graftwork.Source(path).records(columns="xyz")] == ["1", "2", "3"]
    assert "what stands above line 2 is taken for a title" in capsys.readouterr().err
