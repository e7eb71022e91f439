import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from runs import TOY
from toy import offering

import graftwork
from graftwork import UserError

HOOK = "import graftwork\n@graftwork.hookimpl\n"
BAD = {
    "raises": ("raise RuntimeError('no luck')", "no luck"),
    "exits": ("import sys; sys.exit(3)", "SystemExit"),
    "misspelt": (HOOK + "def graftwork_taks(): return []", 'Did you mean "graftwork_tasks"'),
    "undecorated": ("def graftwork_tasks(): return []", "lacks the decorator"),
    "wrong_argument": (HOOK + "def graftwork_event(evnt): pass", "evnt"),
    "wrong_result": (HOOK + "def graftwork_tasks(): return ['x']", "must return"),
    "raising_hook": (HOOK + "def graftwork_tasks(): return 1 / 0", "ZeroDivisionError"),
    "wrong_class": (offering("task", "odd", "json:JSONDecoder"), "not a subclass of graftwork.Task"),
    "absent_target": (offering("task", "absent", "nowhere:Task"), "cannot be imported"),
    "clash": (offering("optimizer", "sgd", "json:loads"), "offered by"),
}


@pytest.fixture(autouse=True)
def _only_the_kernel(monkeypatch):
    from importlib.metadata import entry_points

    others = {point.dist.name for point in entry_points(group="graftwork")} - {"graftwork"}
    monkeypatch.setenv("GRAFTWORK_DISABLE", ",".join(others))


def test_doctor_names_each_bad_plugin_and_the_rest_goes_on(install, cli, tmp_path):
    install("good", offering("task", "words", "toy:Toy"))
    install("future", offering("task", "later", "toy:Toy"), requires="graftwork>=99")
    for name, (source, _) in BAD.items():
        install(name, source)
    result = cli("doctor")
    assert result.code == 2
    for name, (_, cause) in (BAD | {"future": ("", "needs graftwork>=99")}).items():
        assert any(f"{name}-plugin" in line and cause in line for line in result.out.splitlines()), name
    assert {"name": "words", "summary": "A test component", "distribution": "good-plugin"} in json.loads(
        cli("list", "tasks", "--json").out
    )
    assert cli("demo", "words", "--out", tmp_path / "run").code == 0


def test_a_clash_names_both_until_one_is_turned_off(install, monkeypatch):
    install("first", offering("task", "same", "toy:Toy"))
    install("second", offering("task", "same", "toy:Pairs"))
    with pytest.raises(UserError, match="first-plugin and second-plugin"):
        graftwork.component("task", "same")
    monkeypatch.setenv("GRAFTWORK_DISABLE", "First_Plugin")
    graftwork.registry.get_registry.cache_clear()
    assert graftwork.component("task", "same").__name__ == "Pairs"


def test_a_plugin_adds_a_kind_that_an_earlier_one_offers(install, cli):
    install("a_user", offering("colour", "red", "json:dumps"))
    spec = "import sys\n@graftwork.hookspec\ndef graftwork_colours(): ...\n"
    install("z_host", HOOK + "def graftwork_addhooks(manager): manager.add_hookspecs(sys.modules[__name__])\n" + spec)
    assert graftwork.component("colour", "red") is json.dumps
    assert "red" in cli("list", "colours").out


def test_a_plugins_command_gets_its_own_arguments_and_errors(install, cli):
    command = (
        "def greet(name: str, loud: bool = False):\n    if loud: raise graftwork.UserError('hush')\n    print(name)\n"
    )
    install("greeter", offering("command", "greet", "greeter:greet") + command)
    assert cli("greet", "a b").out == "a b\n"
    assert "--loud" in cli("greet", "--help").out
    result = cli("greet", "x", "--loud")
    assert (result.code, result.err) == (2, "Error: hush\n")


def test_observers_see_the_run_and_one_that_raises_is_dropped(install, capsys, tmp_path):
    install("watcher", HOOK + "def graftwork_event(event): seen.append((event.kind, event.step))\nseen = []")
    install("grumpy", HOOK + "def graftwork_event(event): raise OSError('no disk')")
    from toy import Toy, write_words

    graftwork.train(Toy, write_words(tmp_path / "w.jsonl"), out=tmp_path / "run", settings=["train.steps=2"])
    assert sys.modules["watcher"].seen == [
        ("started", 0),
        ("stepped", 1),
        ("stepped", 2),
        ("evaluated", 2),
        ("saved", 2),
        ("finished", 2),
    ]
    assert capsys.readouterr().err.count("no disk") == 1


def test_without_tasks_list_says_how_to_get_some(cli):
    result = cli("list", "tasks", "--json")
    assert json.loads(result.out) == []
    assert "graftwork install" in result.err


def test_a_run_never_loads_its_plugin_file_by_itself(cli, tmp_path):
    assert cli("demo", "toy", "--plugin", TOY, "--out", tmp_path / "run").code == 0
    graftwork.registry.get_registry.cache_clear()
    result = cli("predict", tmp_path / "run", "--text", "abc")
    assert result.code == 2
    assert "came from the file toy.py. Pass that file with --plugin" in result.err
    assert "toy.py" in cli("resume", tmp_path / "run").err
    assert "share" in cli("predict", tmp_path / "run", "--text", "abc", f"--plugin={TOY}").out


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["train", "--help"]])
def test_listing_and_help_import_nothing_heavy(arguments, monkeypatch):
    monkeypatch.delenv("GRAFTWORK_DISABLE")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "graftwork", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "hydra"}


def test_every_public_name_exists():
    stub = ast.parse(Path(graftwork.__file__).with_suffix(".pyi").read_text())
    assert ast.literal_eval(stub.body[-1].value) == graftwork.__all__  # what type checkers see
    assert all(getattr(graftwork, name) for name in graftwork.__all__)
