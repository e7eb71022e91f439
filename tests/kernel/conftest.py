import importlib
import sys

import pytest
from toy import Pairs, Toy, write_words

import graftwork
from graftwork.registry import get_registry


@pytest.fixture(autouse=True)
def _fresh_registry():
    get_registry.cache_clear()
    yield
    get_registry.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(name, source)` puts a one-module distribution on the path, as pip would."""
    site, names = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def put(name, source, requires="graftwork"):
        (site / f"{name}.py").write_text(source)
        (info := site / f"{name}_plugin-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}-plugin\nVersion: 1.0\nRequires-Dist: {requires}\n"
        )
        (info / "entry_points.txt").write_text(f"[graftwork]\n{name} = {name}\n")
        names.append(name)
        importlib.invalidate_caches()
        get_registry.cache_clear()

    yield put
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def words(tmp_path):
    """Data for the tasks `toy` and `pairs`, which are offered from here on."""
    graftwork.register(Toy)
    graftwork.register(Pairs)
    return write_words(tmp_path / "words.jsonl")


@pytest.fixture
def train(words, tmp_path):
    """`train("name", "train.steps=3")` trains the toy into a folder of that name."""

    def run(name, *settings, task="toy", data=words, **options):
        return graftwork.train(task, data, out=tmp_path / name, settings=["device=cpu", *settings], **options)

    return run
