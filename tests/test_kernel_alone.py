"""The kernel without formats, CPU tuning and scaling; and those hooks, used from outside."""

import gzip
import re
import sys
from pathlib import Path

import pytest
from runs import assert_same_curve
from toy import Toy, write_words

import graftwork
from graftwork import Source, UserError
from graftwork.registry import get_registry

REFERENCE = (Path(__file__).parents[1] / "docs/plugin-reference.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def _own_registry():
    get_registry.cache_clear()
    yield
    get_registry.cache_clear()


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GRAFTWORK_DISABLE", "graftwork-formats,graftwork-cpu,graftwork-scale")
    for library in ("pyarrow", "chardet"):
        monkeypatch.setitem(sys.modules, library, None)


@pytest.fixture
def words(tmp_path):
    return write_words(tmp_path / "words.jsonl")


def test_it_trains_checks_and_resumes_from_json_lines_or_memory(alone, words, tmp_path):
    rows = [dict(record) for record in Source(words).records()]
    settings = {"train.steps": 2, "train.log_every": 1, "device": "cpu"}
    from_file = graftwork.train(Toy, words, out=tmp_path / "file", settings=settings)
    assert_same_curve(from_file, graftwork.train(Toy, rows, out=tmp_path / "memory", settings=settings))
    assert graftwork.resume(from_file.path, settings=["train.steps=3"]).checkpoints().keys() >= {3}
    assert graftwork.check(Toy, words)["needed_memory_bytes"] is None
    assert graftwork.component("device", "cpu") is graftwork.Cpu
    with pytest.raises(UserError, match="graftwork-cpu"):
        graftwork.load(from_file.path, precision="int8", device="cpu")


@pytest.mark.parametrize(
    "content",
    [b"text\nabc\n", b'[\n{"text": "a"}]', b"PAR1\0\0", gzip.compress(b'{"text": "a"}'), b'{"text": "caf\xe9"}', None],
    ids=["csv", "array", "parquet", "gzip", "code page", "folder"],
)
def test_a_file_that_needs_the_formats_names_them(content, alone, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(content) if content else path.mkdir()
    with pytest.raises(UserError, match="graftwork-formats"):
        list(Source(path).records())


@pytest.mark.parametrize("setting", ["strategy=fsdp", "strategy=deepspeed", "frozen=bf16", "frozen=nf4"])
def test_a_setting_that_needs_scaling_names_it(setting, alone, words, tmp_path):
    with pytest.raises(UserError, match="graftwork-scale"):
        graftwork.train(Toy, words, out=tmp_path / "run", settings=["adapter=lora", f"train.{setting}"])


def from_the_reference(name, folder):
    (folder / name).write_text(re.search(rf'```python title="{name}"\n(.*?)```', REFERENCE, re.DOTALL)[1])
    return graftwork.register(folder / name)


def test_the_references_file_format(tmp_path):
    from_the_reference("ini_format.py", tmp_path)
    (tmp_path / "a.ini").write_bytes("[one]\nText = Grüße\n[two]\nText = b\n".encode("utf-16"))
    assert [dict(record) for record in Source(tmp_path / "a.ini").records()] == [
        {"id": "one", "text": "Grüße"},
        {"id": "two", "text": "b"},
    ]


def test_the_references_strategy_agrees_with_one_process(words, tmp_path):
    strategy = from_the_reference("all_reduce.py", tmp_path)
    settings = {"train.steps": 3, "train.log_every": 1, "task.dropout": 0, "optimizer.eps": 1e-4, "device": "cpu"}
    one = graftwork.train(Toy, words, out=tmp_path / "one", settings=settings)
    settings |= {"train.processes": 2, "train.strategy": strategy}
    assert_same_curve(one, graftwork.train(Toy, words, out=tmp_path / "two", settings=settings))
