"""Small inputs cost little, and a damaged index gives an error instead of a crash."""

import os
import resource
import sys
from contextlib import contextmanager

import psutil
import pytest

from graftwork import UserError
from graftwork_retrieval import Index, build_index
from graftwork_retrieval.index.serving import IndexSearcher

pytestmark = [pytest.mark.timeout(120), pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's limits")]
COUNT = 4000


@contextmanager
def within_megabytes(count):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + count * 10**6, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture(scope="module")
def large(base, tmp_path_factory):
    rows = [{"text": f"a {number}", "kind": "x", "note": "n" * 2000} for number in range(COUNT)]
    return build_index(base, rows, tmp_path_factory.mktemp("large") / "index", hybrid=True, max_length=4, device="cpu")


def test_repeated_values_and_words_cost_nothing_more(large):
    once = large.search("a", mode="bm25", where={"kind": "x"})
    with within_megabytes(200):
        hits = large.search("a " * 50_000, mode="bm25", where={"kind": ["x"] * 200_000})
    assert [hit.score for hit in hits] == pytest.approx([50_000 * hit.score for hit in once])
    with pytest.raises(UserError, match="limit of 100,000"):
        large.search("a " * 50_001)
    with pytest.raises(UserError, match="limit of 100"):
        large.search("a", where={str(number): 1 for number in range(101)})


def test_a_rows_fields_are_stored_once_for_all_its_passages(base, write, tmp_path):
    fields = {"notes": "n" * 400_000, "tags": list(range(5000))}
    table = write("docs/faq.jsonl", [{"text": "Bo eats jam. " * 2000} | fields])
    build_index(base, table.parent, out := tmp_path / "index")
    hits = Index(out).search("jam", top=1000, where={"tags": 4999})
    assert len(hits) == len(Index(out)) > 100
    assert all(hit.fields == fields | {"source": "faq.jsonl"} for hit in hits)
    assert sum(path.stat().st_size for path in out.iterdir()) < 3 * table.stat().st_size


def test_opening_reads_a_small_part_of_the_index(large):
    before = psutil.Process().io_counters().read_chars
    Index(large.path)
    read = psutil.Process().io_counters().read_chars - before
    assert read < (large.path / "documents.jsonl").stat().st_size / 4


@pytest.mark.parametrize("name", ["vectors.f32", "documents.jsonl", "fields.i64", "bm25/data.csc.index.npy"])
def test_a_file_that_is_truncated_during_a_search_is_reported(name, large, monkeypatch):
    searcher = IndexSearcher(large.path, device="cpu", precision="auto", rerank=None)
    hits, content, find = searcher.search(["a 7"], where={"kind": "x"}), (large.path / name).read_bytes(), Index._find

    def truncating(*arguments):
        os.truncate(large.path / name, 0)
        return find(*arguments)

    try:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=f"damaged; {name}"):
            patch.setattr(Index, "_find", truncating)
            searcher.search(["a 7"], where={"kind": "x"})
        assert name in searcher.health()
    finally:
        (large.path / name).write_bytes(content)
    assert (searcher.health(), searcher.search(["a 7"], where={"kind": "x"})) == (None, hits)


def test_a_half_copied_manifest_leaves_the_open_index_searchable(base, tmp_path):
    index = build_index(base, [{"text": "Bo eats."}], tmp_path / "index")
    os.truncate(index.path / "index.json", 100)
    assert (index.health(), index.search("eats")[0].text) == (None, "Bo eats.")
    with pytest.raises(UserError, match="damaged"):
        Index(index.path)
