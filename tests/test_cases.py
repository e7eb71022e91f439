"""Files in other projects' layouts: each is read as its clean twin is, or refused with the word that helps."""

import json
import shutil
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"
CASES = sorted([*SHARED.glob("cases/*/expected.json"), *SHARED.glob("reading-cases/chat-sharegpt/expected.json")])


@pytest.mark.skipif(not CASES, reason="there is no ../shared/cases")
@pytest.mark.parametrize("file", CASES, ids=[file.parent.name for file in CASES])
def test_a_case(file, cli, tmp_path, monkeypatch):
    case = json.loads(file.read_text("utf-8"))
    monkeypatch.chdir(shutil.copytree(file.parent, tmp_path / "case"))
    job, needs = [case["task"], "--data", case["data"], *case["args"]], case.get("needs", "")
    if needs.startswith("train"):
        assert cli("train", *job, "--out", "run").code == 0
        assert cli("export", "run", "--format", "sentence-transformers", "--out", "exported").code == 0
        return
    if needs and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    result = cli("check", *job, "--json", *([] if needs else ["--data-only"]))
    if "refused_naming" in case and (result.code or "either" not in case):
        assert result.code == 2 and case["refused_naming"] in result.err
        return
    assert result.code == 0, result.err
    found = json.loads(result.out)
    assert found["examples"]["total"] == case.get("examples", found["examples"]["total"])
    if "clean" in case:
        clean = cli("check", case["task"], "--data", case["clean"], "--json", "--data-only")
        assert found["fingerprint"] == json.loads(clean.out)["fingerprint"]
    for start in case.get("shown_starts", ()):
        assert any(start in shown for shown in found["shown"])
