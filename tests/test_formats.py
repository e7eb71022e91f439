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


@pytest.mark.parametrize("version", range(1, graftwork_retrieval.index.FORMAT_VERSION + 1))
def test_an_index_of_each_version_opens_with_its_run(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / f"index-{version}", tmp_path / "sample"))
    index = Index("index", device="cpu")
    for mode, scores in json.loads(Path("expected.json").read_text()).items():
        assert {hit.id: hit.score for hit in index.search("who bakes", mode=mode)} == pytest.approx(scores, abs=1e-4)
