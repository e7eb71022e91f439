"""Prepared data is reused where nothing has changed, and only there."""

import os
import shutil
from collections import Counter

import pytest
from runs import assert_same_run, lines
from toy import Toy, ToySettings, write_words

import graftwork
from graftwork import UserError

calls = Counter()


class CountedSettings(ToySettings):
    column: str = graftwork.setting("text", "The column of the words.", reading=True)


class Counted(Toy):
    Settings = CountedSettings

    def read(self, source):
        calls["read"] += 1
        for row in source.records(known=["text", "share"]):
            yield graftwork.Example({"text": row.text(self.settings.column), "share": float(row["share"])}, row.place)

    def prepare(self, examples):
        calls["prepared"] += len(examples)
        return super().prepare(examples)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path / "cache"))
    calls.clear()
    return tmp_path / "cache"


def test_reuse_is_said_and_can_be_turned_off(train, capsys):
    train("first", "train.steps=1", task=Counted)
    assert "Reusing" not in capsys.readouterr().err
    train("second", "train.steps=1", task=Counted)
    assert (calls["prepared"], "Reusing the prepared data" in capsys.readouterr().err) == (43, True)
    train("third", "train.steps=1", "train.cache=false", task=Counted)
    assert calls["prepared"] == 86


def test_a_class_of_a_notebook_may_depend_on_anything(train):
    offset = 0

    class Cell(Toy):
        def prepare(self, examples):
            return [item | {"share": item["share"] + offset} for item in super().prepare(examples)]

    first = train("first", "train.steps=1", task=Cell)
    offset = 5
    assert lines(train("second", "train.steps=1", task=Cell))[0]["loss"] > lines(first)[0]["loss"] + 10


@pytest.mark.parametrize("name", ["0.values", "0.offsets", "layout.json", "index.json"])
def test_a_zeroed_file_is_found_and_made_again(name, train, cache):
    whole, run = train("whole", "train.steps=3"), train("run", "train.steps=1")
    for file in cache.rglob(name):
        file.write_bytes(bytes(file.stat().st_size))
    assert_same_run(train("again", "train.steps=3"), whole)
    for file in cache.rglob(name):
        file.write_bytes(bytes(file.stat().st_size))
    graftwork.resume(run.path, settings=["train.steps=3"])
    assert lines(run, "train") == lines(whole, "train")


def test_past_its_size_what_was_used_longest_ago_goes(train, cache, tmp_path, monkeypatch):
    def prepared_by(seed):
        calls.clear()
        graftwork.check(Counted, write_words(tmp_path / "words.jsonl", 400, seed))
        return calls["prepared"]

    assert prepared_by(0) == 400
    entry = sum(path.stat().st_size for path in (cache / "prepared").rglob("*"))
    monkeypatch.setenv("GRAFTWORK_CACHE_GB", str(2.5 * entry / 1e9))
    assert [prepared_by(seed) for seed in (1, 0, 2, 0, 1)] == [400, 0, 400, 0, 400]
    assert len(list(cache.glob("prepared/*/data"))) == 2


def test_a_cache_that_cannot_be_written_is_one_message(words, cli, cache):
    cache.write_text("a file")
    result = cli("check", "toy", "--data", words)
    assert (result.code, "cannot write the cache" in result.err) == (2, True)


def test_resume_reads_unchanged_files_no_more(train, words, tmp_path):
    run = train("run", "train.steps=1", task=Counted).path
    calls.clear()
    graftwork.resume(run, settings=["train.steps=2"])
    assert calls == {}

    moved = shutil.move(words, tmp_path / "moved.jsonl")
    graftwork.resume(run, data=moved, settings=["train.steps=3"])
    graftwork.resume(run, settings=["train.steps=4"])
    assert calls == {"read": 1}

    before = moved.stat()
    moved.write_text(moved.read_text().replace("b", "c"))
    os.utime(moved, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date, as after `cp -p`
    with pytest.raises(UserError, match="differs from what the run began with"):
        graftwork.resume(run, settings=["train.steps=5"])


def test_resume_may_change_how_data_is_read_only_if_the_examples_stay(train, tmp_path):
    (data := tmp_path / "words.csv").write_text("text,copy,other,share\nabc,abc,cba,0.3\nba,ba,ab,0.5\nca,ca,ac,0.5\n")
    whole = train("whole", "train.steps=3", task=Counted, data=data)
    run = train("run", "train.steps=1", task=Counted, data=data)
    with pytest.raises(UserError, match="differs from what the run began with"):
        graftwork.resume(run.path, settings=["train.steps=3", "task.column=other"])
    with pytest.raises(UserError, match=r"task\.noise: resume cannot change it"):
        graftwork.resume(run.path, settings=["train.steps=3", "task.noise=0"])
    assert run.manifest()["settings"]["task"]["column"] == "text"
    graftwork.resume(run.path, settings=["train.steps=3", "task.column=copy"])
    assert run.manifest()["settings"]["task"]["column"] == "copy"
    assert lines(run, "train") == lines(whole, "train")
