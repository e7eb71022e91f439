"""After an edit or an upgrade the cache is not used, and `resume` says so."""

import importlib
import json
import os
import shutil
import sys

import pytest
from runs import lines

import graftwork
from graftwork import UserError
from graftwork.prepared import code_stamps
from graftwork.registry import get_registry

PLUGIN = """
import pathlib, toy
class Shifted(toy.Toy):
    def read(self, source):
        import shift_helper
        return list(super().read(source))[shift_helper.SKIPPED:]
    def prepare(self, examples):
        import shift_helper
        shift = shift_helper.SHIFT + float(pathlib.Path(__file__).with_name("shift.txt").read_text())
        return [item | {"share": item["share"] + shift} for item in super().prepare(examples)]
"""


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Writes files, and loads the plugin as a new process would."""
    monkeypatch.syspath_prepend(site := tmp_path / "site")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path / "cache"))
    (site / "shifted").mkdir(parents=True)

    def forget():
        for name in ("shifted", "shift_helper"):
            sys.modules.pop(name, None)

    def load(files):
        for name, text in files.items():
            (site / name).write_text(text)
        forget()
        importlib.invalidate_caches()
        get_registry.cache_clear()
        monkeypatch.setattr(code_stamps, "_first_seen", {})
        graftwork.register(importlib.import_module("shifted").Shifted)

    load({"shifted/__init__.py": PLUGIN, "shifted/shift.txt": "0", "shift_helper.py": "SHIFT = SKIPPED = 0"})
    yield load
    forget()


@pytest.mark.parametrize("edit", [{"shift_helper.py": "SHIFT, SKIPPED = 5, 0"}, {"shifted/shift.txt": "5.0"}])
def test_the_cache_is_not_used_after_an_edit_to_what_prepare_uses(edit, train, restart, capsys):
    first = train("first", "train.steps=1", task="shifted")
    restart({})
    train("second", "train.steps=1", task="shifted")
    assert "Reusing" in capsys.readouterr().err
    restart(edit)
    assert lines(train("third", "train.steps=1", task="shifted"))[0]["loss"] > lines(first)[0]["loss"] + 10


def test_data_prepared_by_code_that_was_edited_meanwhile_is_not_reused(train, restart, tmp_path):
    first = train("first", "train.steps=1", task="shifted")
    (tmp_path / "site/shift_helper.py").write_text("SHIFT, SKIPPED = 5, 0")
    train("still-the-old-code", "train.steps=1", task="shifted")
    restart({})
    assert lines(train("third", "train.steps=1", task="shifted"))[0]["loss"] > lines(first)[0]["loss"] + 10


def test_resume_names_the_code_that_has_changed(train, restart, capsys):
    run = train("run", "train.steps=1", task="shifted")
    restart({})
    graftwork.resume(run.path, settings=["train.steps=2"])
    assert "shift_helper" not in capsys.readouterr().err
    restart({"shift_helper.py": "SHIFT, SKIPPED = 5, 0"})
    manifest = run.manifest()
    manifest["versions"]["graftwork"] = "0.0.9"
    (run.path / "run.json").write_text(json.dumps(manifest))
    graftwork.resume(run.path, settings=["train.steps=3"])
    said = capsys.readouterr().err
    assert "code has changed" in said and "shift_helper.py" in said and "graftwork (0.0.9 to " in said


@pytest.mark.parametrize(("is_cached", "examples"), [(True, 41), (False, 31)])
def test_a_run_goes_on_when_an_upgrade_reads_its_files_differently(is_cached, examples, train, restart, tmp_path):
    run = train("run", "train.steps=1", task="shifted")
    restart({"shift_helper.py": "SHIFT, SKIPPED = 0, 10"})
    if not is_cached:
        shutil.rmtree(tmp_path / "cache")
    for steps in (2, 3):
        assert graftwork.resume(run.path, settings=[f"train.steps={steps}"]).manifest()["status"] == "finished"
    assert run.manifest()["data"]["examples"]["train"] == examples


def test_changed_data_is_still_refused_after_an_upgrade(train, restart, words):
    run = train("run", "train.steps=1", task="shifted")
    restart({"shift_helper.py": "SHIFT, SKIPPED = 0, 10"})
    words.write_text(words.read_text().replace("b", "c"))
    os.utime(words, (later := words.stat().st_mtime + 60, later))
    with pytest.raises(UserError, match="differs from what the run began with"):
        graftwork.resume(run.path, settings=["train.steps=2"])
