"""The one rule for writing, and the kernel's commands that follow it."""

import os
import shutil
from pathlib import Path

import pytest
from toy import Toy, write_words

import graftwork
from graftwork import Output, OutputFolder, UserError, write_output


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_text("latin-1") for p in folder.rglob("[!.]*") if p.is_file()}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(out, files, owner="export"):
    with write_output(out, owner) as partial:
        partial.mkdir()
        put(partial, files)


def test_a_folder_is_replaced_but_for_what_the_user_added_or_changed(tmp_path):
    export(out := tmp_path / "out", {"a": "1", "old/b": "1", "edited": "1"})
    put(out, {"notes": "mine", "edited": "mine"})
    export(out, {"a": "2", "new/c": "2"})
    assert contents(out) == {"a": "2", "new/c": "2", "notes": "mine", "edited": "mine"}
    assert not (out / "old").exists()


@pytest.mark.parametrize("name", ["a", "notes"])
def test_one_file_of_the_users_stops_all_from_being_replaced(name, tmp_path):
    export(out := tmp_path / "out", {"0": "1", "a": "1"})
    put(out, {name: "mine"})
    before = contents(out)
    with pytest.raises(UserError, match=f"{name}: it .* so it is not overwritten"):
        export(out, {"0": "2", "a": "2", "notes": "2"})
    assert contents(out) == before


def test_another_commands_output_is_not_ours_and_a_copy_of_ours_is(tmp_path):
    export(tmp_path / "out", {"a": "1"})
    with pytest.raises(UserError, match="not empty, and evaluate did not write it"):
        export(tmp_path / "out", {"a": "2"}, "evaluate")
    export(copy := shutil.copytree(tmp_path / "out", tmp_path / "copy"), {"a": "2"})
    assert contents(copy) == {"a": "2"}


def test_a_link_of_the_users_is_never_replaced_or_written_through(tmp_path):
    export(out := tmp_path / "out", {"a": "1"})
    (out / "a").rename(tmp_path / "kept")
    (out / "a").symlink_to(tmp_path / "kept")
    with pytest.raises(UserError, match="not overwritten"):
        export(out, {"a": "2"})
    export(out, {"b": "2"})
    assert (out / "a").is_symlink() and (tmp_path / "kept").read_text() == "1"


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    put(tmp_path, {"mine": "1"})
    export(out := tmp_path / "out", {"a": "1"})
    (record,) = out.glob(".*")
    record.write_text(record.read_text().replace('"a"', '"../mine"'))
    export(out, {"b": "2"})
    assert (tmp_path / "mine").read_text() == "1"


@pytest.mark.parametrize("moves", range(3))
def test_a_stop_among_the_renames_leaves_whole_files_and_the_same_command_works(moves, tmp_path, monkeypatch):
    export(out := tmp_path / "out", dict.fromkeys("abc", "1"))
    allowed, replace = iter(range(moves)), Path.replace
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="StopIteration"):
        patch.setattr(Path, "replace", lambda *paths: (next(allowed), replace(*paths)))
        export(out, dict.fromkeys("abc", "2"))
    assert "".join(sorted(contents(out).values())) == "1" * (3 - moves) + "2" * moves
    export(out, dict.fromkeys("abc", "3"))
    assert contents(out) == dict.fromkeys("abc", "3")


def test_every_path_to_a_folder_takes_the_same_lock_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with OutputFolder(tmp_path / "out", "index"), pytest.raises(UserError, match="another process"):  # noqa: SIM117
        with OutputFolder(tmp_path / "link", "index"):
            pass
    assert os.listdir(tmp_path) == ["link"]


class Speaker(Toy):
    def predict(self, model, rows, options):
        if any(row.text("text") == "fail" for row in rows):
            raise UserError("it broke")
        return [Output({"text": row.text("text")}, {".wav": row.text("text").encode()}) for row in rows]


@pytest.fixture
def speaker(train):
    return train("run", "train.steps=0", task=Speaker).path


def test_predict_never_overwrites_a_recording(speaker, cli, tmp_path):
    put(wavs := tmp_path / "wavs", {"2.wav": "a recording"})
    result = cli("predict", speaker, "--text", "one", "--text", "two", "--out", wavs)
    assert (result.code, "2.wav: it exists already" in result.err) == (2, True)
    assert os.listdir(wavs) == ["2.wav"] and contents(wavs) == {"2.wav": "a recording"}


def test_predict_replaces_its_own_output_but_not_its_input(speaker, cli, tmp_path):
    out = tmp_path / "out"
    for text in ("one", "two"):
        assert cli("predict", speaker, "--text", text, "--out", out).out == f"{out / '1.wav'}\n"
    before = contents(out)
    assert before["1.wav"] == "two"
    result = cli("predict", speaker, "--input", out / "predictions.jsonl", "--out", out)
    assert (result.code, "this is the --input" in result.err, contents(out)) == (2, True, before)


@pytest.mark.parametrize("stop", [UserError("it broke"), KeyboardInterrupt()])
def test_a_predict_that_stops_keeps_the_earlier_output(stop, speaker, cli, tmp_path, monkeypatch):
    cli("predict", speaker, "--text", "old", "--out", out := tmp_path / "out")
    before, predictions = contents(out), graftwork.Run._predictions

    def stopping(*arguments):
        yield from predictions(*arguments)
        raise stop

    monkeypatch.setattr(graftwork.Run, "_predictions", stopping)
    assert cli("predict", speaker, "--text", "new", "--text", "more", "--out", out).code in (2, 130)
    rescued = {"2.wav": "more"} if isinstance(stop, KeyboardInterrupt) else {}
    assert contents(out) == before | rescued


def test_discarding_a_run_deletes_only_its_own_files_and_never_a_checkpoint(train, tmp_path, monkeypatch):
    def other_job(event):
        put(tmp_path / "run", {"other/results.txt": "theirs"})

    monkeypatch.setenv("TOY_FAULT", "raise:1")
    with pytest.raises(ValueError, match="the toy broke"):
        train("run", callbacks=[other_job])
    graftwork.RunFolder(tmp_path / "run").discard()
    assert contents(tmp_path / "run") == {"other/results.txt": "theirs"}
    monkeypatch.delenv("TOY_FAULT")
    with pytest.raises(UserError, match="has checkpoints"):
        train("trained", "train.steps=1").discard()


def test_a_checkpoint_that_holds_a_users_file_is_not_pruned(train):
    run = train("run", "train.steps=1", "train.keep=1", "train.checkpoint_every=1", "train.evaluate_every=0")
    put(run.checkpoints()[1], {"notes.txt": "mine"})
    graftwork.resume(run.path, settings=["train.steps=3"])
    assert list(run.checkpoints()) == [1, 3]


def test_the_cache_and_demo_delete_only_their_own_files(words, cli, tmp_path, monkeypatch):
    mine = {"unpacked/photos/1.jpg": "a", f"unpacked/ab/{'ab' * 32}.wav": "b", "prepared/x/data/c": "c"}
    mine |= {f"prepared/{'0' * 32}/data/index.json": "{}", "samples/toy/words.jsonl": "d"}
    put(cache := tmp_path / "cache", mine)
    monkeypatch.setenv("GRAFTWORK_CACHE", str(cache))
    monkeypatch.setenv("GRAFTWORK_CACHE_GB", "0.000000001")
    own = graftwork.Source(words).as_file(b"a cell", ".wav")
    graftwork.check("toy", write_words(tmp_path / "other.jsonl", seed=1))
    for number in range(2):
        assert cli("demo", "toy", "--out", tmp_path / f"demo-{number}", "train.steps=1").code == 0
    assert contents(cache).items() >= mine.items()
    assert not own.exists() and sorted(os.listdir(cache / "samples")) == ["toy", "toy-2"]
