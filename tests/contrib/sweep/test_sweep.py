import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from graftwork import Interrupted, OutputFolder, RunFolder, UserError
from graftwork_sweep.axes import read_arguments
from graftwork_sweep.launcher import Failure, Launcher
from graftwork_sweep.ledger import FORMAT_VERSION
from graftwork_sweep.plan import Plan
from graftwork_sweep.search import propose

PLUGIN = Path(__file__).with_name("swept_task.py")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my ${sweep}, é"


@pytest.fixture
def command(tmp_path, out):
    (tmp_path / "data.txt").write_text("".join(f"{number}\n" for number in range(12)))
    return ["sweep", "swept", "--plugin", PLUGIN, "--data", tmp_path / "data.txt", "--out", out]


@pytest.fixture
def sweep(cli, command):
    return lambda *arguments: cli(*command, *arguments)


@pytest.fixture
def launched(monkeypatch, capsys):
    """Trials run in this process, to spare each an import of torch. The list holds their commands."""

    class Commands(list):
        stop_at = None

    def run(_, trial):
        if len(commands) == commands.stop_at:
            commands.stop_at = None
            raise Interrupted(signal.SIGTERM)
        commands.append(trial.func.__name__)
        try:
            trial()
        except (UserError, ValueError) as error:
            return Failure(str(error), "")
        finally:
            capsys.readouterr()

    commands = Commands()
    monkeypatch.setattr(Launcher, "run", run)
    return commands


def settings_of(entry):
    return RunFolder(entry["run"]).manifest()["settings"]


def test_a_grid_is_ranked_by_the_monitor_and_can_grow(sweep, launched, out):
    result = sweep("task.x=1,2.5", "optimizer.lr=1e-4", "train.seed=range(0,2)")
    assert [line.split() for line in result.out.splitlines()] == [
        ["rank", "score", "step", "status", "trial"],
        ["1", "-0.25000", "2", "finished", "task.x=2.5,train.seed=0"],
        ["2", "-0.25000", "2", "finished", "task.x=2.5,train.seed=1"],
        ["3", "-4.0000", "2", "finished", "task.x=1,train.seed=0"],
        ["4", "-4.0000", "2", "finished", "task.x=1,train.seed=1"],
    ]
    stored = RunFolder(out / "task.x=2.5,train.seed=1").manifest()["settings"]
    assert (stored["task"]["x"], stored["train"]["seed"], stored["optimizer"]["lr"]) == (2.5, 1, 1e-4)

    grown = json.loads(sweep("train.seed=choice(1)", "optimizer.lr=1e-4", "task.x=1,3", "--json").out)
    assert len(launched) == 5 and [entry["value"] for entry in grown] == [0, -4]
    other = sweep("task.x=1,2.5", "optimizer.lr=1e-3", "train.seed=range(0,2)")
    assert other.code == 2 and "another sweep, which differs in optimizer.lr." in other.err


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_sweep_of_each_version_goes_on(version, sweep, launched, out, tmp_path):
    stored = (Path(__file__).parents[2] / "formats" / f"sweep-{version}" / "sweep.json").read_text()
    out.mkdir()
    stored = stored.replace("4.782", "3.0")  # a point that a new search would not draw
    (out / "sweep.json").write_text(stored.replace('"data.txt"', json.dumps(str(tmp_path / "data.txt"))))
    ranking = json.loads(sweep("task.x=interval(0,5)", "train.seed=3", "--trials", "2", "--json").out)
    assert [settings_of(entry)["task"]["x"] for entry in ranking] == [3, 0.4536]


def test_text_stays_text_and_inside_the_folder(sweep, launched, out):
    notes = ["../../" + "é" * 300, "A, ${oc.env:HOME}", "a, ${oc.env:home}"]
    ranking = json.loads(sweep("task.note=" + ",".join(f"'{note}'" for note in notes), "--json").out)
    assert [settings_of(entry)["task"]["note"] for entry in ranking] == notes
    assert {Path(entry["run"]).parent for entry in ranking} == {out}
    assert len({entry["name"].lower() for entry in ranking}) == 3


def test_a_component_s_setting_goes_to_the_trials_that_have_it(sweep, launched):
    ranking = json.loads(sweep("optimizer=adamw,sgd", "optimizer.momentum=0.5,0.9", "--json").out)
    chosen = [settings_of(entry)["optimizer"] for entry in ranking]
    assert [(each["name"], each.get("momentum")) for each in chosen] == [("adamw", None), ("sgd", 0.5), ("sgd", 0.9)]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("task.layers=1,2,0", "trial task.layers=0"),
        ("task.x=1,2 optimizer.lrr=1", 'Did you mean "optimizer.lr"'),
        ("optimizer=adamw,sgd optimizer.momentun=0.5", "no such setting"),
        ("optimizer=adamw,sdg", 'no optimizer "sdg"'),
        ("task.x=1", "No setting varies"),
        ("task.x=interval(0,1)", "--trials"),
        ("task.x=range(0,50) task.layers=range(1,50)", "2,450 trials"),
        ("task.layers=interval(0,4) --trials 3", "task.layers=0"),
        ("task.x=1,2 --val missing.txt", "no such file"),
    ],
)
def test_everything_is_validated_before_any_trial(sweep, launched, out, arguments, cause):
    result = sweep(*arguments.split())
    assert result.code == 2 and cause in result.err
    assert not launched and not out.exists()


def test_a_folder_that_is_occupied_held_or_damaged_is_refused(sweep, launched, out):
    out.mkdir()
    with OutputFolder(out, "sweep"):
        assert "another process is writing" in sweep("task.x=1,2").err
    for name, content, cause in [
        ("notes.txt", "mine", "not empty"),
        ("sweep.json", "{", "damaged"),
        ("sweep.json", '{"format_version": 99}', "Upgrade"),
    ]:
        (out / name).write_text(content)
        assert cause in sweep("task.x=1,2").err and (out / name).read_text() == content
    assert not launched


def test_a_log_of_the_users_is_neither_replaced_nor_deleted(sweep, launched, out):
    sweep("task.x=choice(13)")
    mine = [out / f"task.x={x}.log" for x in (13, 2)]  # the first is the sweep's, edited
    for file in mine:
        file.write_text("my notes")
    assert sweep("task.x=13,2").code == 0 and launched == ["train", "resume", "train"]
    assert [file.read_text() for file in mine] == ["my notes"] * 2


def test_the_log_of_a_failure_goes_once_the_trial_succeeds(sweep, launched, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "run", lambda *_: Failure("no memory", "the messages"))
        sweep("task.x=choice(1)")
    assert (out / "task.x=1.log").read_text() == "the messages"
    assert sweep("task.x=choice(1)").code == 0 and not (out / "task.x=1.log").exists()


def test_an_edited_ledger_and_a_foreign_run_are_left_alone(sweep, launched, out):
    sweep("task.x=choice(1)")
    shutil.copytree(out / "task.x=1", out / "task.x=2")
    assert "is not the sweep's" in sweep("task.x=1,2").err

    edited = json.dumps(json.loads((out / "sweep.json").read_text()) | {"note": "mine"})
    (out / "sweep.json").write_text(edited)
    assert "it was edited" in sweep("task.x=1,3").err
    (out / ".graftwork-sweep").unlink()  # as in a sweep of the first release
    assert "it was edited" in sweep("task.x=1,3").err
    assert (out / "sweep.json").read_text() == edited

    (out / "sweep.json").unlink()
    assert sweep("task.x=1,3").code == 2 and launched == ["train"]


def test_follow_links_reaches_the_trials_and_can_be_added_later(sweep, launched):
    sweep("task.x=choice(1)")
    ranking = json.loads(sweep("task.x=1,2", "--follow-links", "--json").out)
    assert [settings_of(entry)["train"]["follow_links"] for entry in ranking] == [True, False]


def test_a_sweep_whose_every_trial_failed_exits_2_and_tries_them_again(sweep, launched):
    assert [sweep("task.x=choice(13)").code for _ in range(2)] == [2, 2]
    assert launched == ["train", "resume"]


def test_without_evaluations_the_training_loss_ranks(sweep, launched):
    ranking = json.loads(sweep("train.seed=0,1", "train.evaluate_every=0", "--json").out)
    losses = [list(RunFolder(entry["run"]).metrics())[-1]["loss"] for entry in ranking]
    assert [entry["value"] for entry in ranking] == losses == sorted(losses)
    assert ranking[0]["monitor"] == "training loss"


def test_minutes_give_every_trial_as_many_turns(sweep, launched, out):
    def steps():
        sweep("task.x=1,2", "train.steps=9", "train.minutes=1e-12")
        return [max(RunFolder(out / name).checkpoints(), default=0) for name in ("task.x=1", "task.x=2")]

    launched.stop_at = 1
    assert [steps() for _ in range(3)] == [[1, 0], [1, 1], [2, 2]]


def test_an_interrupted_search_goes_on_with_the_same_trials(sweep, launched, out):
    search = ["task.x=interval(0,6)", "task.layers=interval(1,9)", "--trials", 2, "--json"]
    launched.stop_at = 1
    assert sweep(*search).code == 143
    ranking = json.loads(sweep(*search).out)
    assert len(launched) == 2
    assert [e["value"] for e in ranking] == sorted(
        (-((settings_of(e)["task"]["x"] - 3) ** 2) for e in ranking), reverse=True
    )
    out.rename(out.with_name("first"))
    assert json.loads(sweep(*search).out) == ranking


def plan_of(*arguments, seed=0):
    return Plan("", Path(), None, None, None, None, False, *read_arguments(arguments), seed)


def test_the_search_closes_in_and_avoids_failures():
    plan, history = plan_of("optimizer.lr=tag(log,interval(1e-8,1))"), []
    for _ in range(30):
        point = propose(plan, history)
        power = math.log10(float(point["optimizer.lr"]))
        history.append((point, math.inf if power > -2 else abs(power + 6)))
    assert statistics.median(cost for _, cost in history[15:]) < 1  # drawn at random, the median is 2
    assert propose(plan_of("a.x=interval(0,1)", seed=1), []) != propose(plan_of("a.x=interval(0,1)"), [])


def test_a_search_tries_nothing_twice():
    plan, history = plan_of("a.x=p,q", "a.y=range(1,5)"), []
    while point := propose(plan, history):
        history.append((point, float(point["a.y"])))
    assert sorted((point["a.x"], point["a.y"]) for point, _ in history) == [(x, y) for x in "pq" for y in "1234"]


def wait_for(marker):
    deadline = time.monotonic() + 300
    while not marker.exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_real_processes_fail_alone_and_save_on_sigterm(sweep, out, tmp_path, monkeypatch):
    marker, arguments = tmp_path / "stepping", ["task.x=13,2", "train.steps=500", "--json"]
    monkeypatch.setenv("SWEPT_SLOWLY", str(marker))

    def interrupt_the_second_trial():
        wait_for(out / "task.x=2" / "metrics.jsonl")
        marker.unlink()
        wait_for(marker)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt_the_second_trial, daemon=True).start()
    stopped = sweep(*arguments)
    assert stopped.code == 143 and "The same command continues" in stopped.err
    assert "failed: ValueError: thirteen is unlucky" in stopped.err
    assert "Traceback" in (out / "task.x=13.log").read_text()
    run = RunFolder(out / "task.x=2")
    assert run.manifest()["status"] == "paused" and 0 < max(run.checkpoints()) < 500


def test_a_killed_sweep_takes_its_trial_with_it_and_continues(sweep, command, launched, out, tmp_path):
    marker, arguments = tmp_path / "stepping", ["task.x=2,13", "train.steps=100", "--json"]
    environment = os.environ | {"SWEPT_SLOWLY": str(marker)}
    with subprocess.Popen([sys.executable, "-m", "graftwork", *command, *arguments], env=environment) as process:
        try:
            wait_for(marker)
        finally:
            process.kill()
    result = sweep(*arguments)
    assert result.code == 0 and launched == ["resume", "train"]
    assert [(e["rank"], e["status"], e["error"]) for e in json.loads(result.out)] == [
        (1, "finished", None),
        (None, "failed", "thirteen is unlucky"),
    ]
    logged = [row["step"] for row in RunFolder(out / "task.x=2").metrics() if row["split"] == "train"]
    assert logged == list(range(10, 101, 10))
