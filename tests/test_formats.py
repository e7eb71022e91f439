"""What each format version stored must open in every later release. Never write these samples again."""

import json
import shutil
from pathlib import Path

import pytest
from runs import lines
from toy import Toy

import graftwork
import graftwork_retrieval.index
from graftwork.run.folder import FORMAT_VERSION
from graftwork_retrieval import Index

SAMPLES = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_each_version_opens_and_resumes(version, tmp_path):
    sample = shutil.copytree(SAMPLES / f"run-{version}", tmp_path / "sample")
    expected = json.loads((sample / "expected.json").read_text())  # by the release that wrote it, never stopped
    graftwork.register(Toy)
    assert graftwork.load(sample / "run", device="cpu").predict("abba")[0].values == pytest.approx(
        expected["paused"], rel=1e-4
    )
    run = graftwork.resume(sample / "run", data=sample / "words.jsonl")
    assert [line["loss"] for line in lines(run)] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("tasks-*/*/")), ids=lambda path: "/".join(path.parts[-2:]))
def test_each_tasks_assets_and_weights_mean_what_they_meant(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "sample"))
    expected, run = json.loads(Path("expected.json").read_text()), graftwork.load("run", device="cpu")
    assert run.evaluate(expected["data"], "all")["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert list(run.predict(expected["row"])[0].values) == expected["values"]


@pytest.mark.parametrize("version", range(1, graftwork_retrieval.index.FORMAT_VERSION + 1))
def test_an_index_of_each_version_opens_with_its_run(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / f"index-{version}", tmp_path / "sample"))
    index = Index("index", device="cpu")
    for mode, scores in json.loads(Path("expected.json").read_text()).items():
        assert {hit.id: hit.score for hit in index.search("who bakes", mode=mode)} == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("version", range(2, graftwork_retrieval.index.FORMAT_VERSION + 1))
def test_an_index_filters_and_is_updated_after_a_note_joins_its_model(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / f"index-{version}", tmp_path / "sample"))
    Path("base/notes.txt").write_text("Downloaded in May.")
    assert {hit.id for hit in Index("index", device="cpu").search("who bakes", where={"year": 2020})} == {"1", "3"}
    with Path("documents.jsonl").open("a") as file:
        file.write('{"id": "4", "text": "bo eats", "year": 2021}\n')
    updated = graftwork_retrieval.build_index(None, None, "index", update=True, device="cpu")
    assert {hit.id for hit in updated.search("who bakes", where={"year": 2021})} == {"2", "4"}
    assert {path.name[:2] for path in Path("index").glob("[0-9]*")} == {"2."}


def test_an_index_of_format_2_splits_queries_as_it_split_its_documents(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "index-2-scripts", tmp_path / "sample"))
    shutil.copytree(SAMPLES / "index-2" / "base", "base")
    index = Index("index", device="cpu")
    for query, scores in json.loads(Path("expected.json").read_text("utf-8")).items():
        assert {hit.id: hit.score for hit in index.search(query, mode="bm25")} == pytest.approx(scores, abs=1e-4)
    assert capsys.readouterr().err.count("`graftwork index --update` builds it again") == 1
    graftwork_retrieval.build_index(None, None, "index", update=True, device="cpu")
    found = index.search_many(["काम", "strasse", "file", "钥匙"], mode="bm25")
    assert [hit.id for (hit,) in found] == ["work", "street", "file", "key"]
