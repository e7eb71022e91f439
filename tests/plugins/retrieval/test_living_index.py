import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from jobs.retrieval import pairs
from sentence_transformers import SentenceTransformer

from graftwork import UserError
from graftwork_retrieval import Index, build_index
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.task import Retrieval

TEXTS = list(dict.fromkeys(row["pos"][0] for row in pairs(40)))


def rows(texts=TEXTS):
    return [
        {"id": text, "text": text, "year": 2000 + n % 3, "tags": ["a", f"t{n % 2}"], "open": n < 4}
        for n, text in enumerate(texts)
    ]


def contents(index, **options):
    return {hit.id: round(hit.score, 4) for hit in index.search(TEXTS[0], top=99, **options)}


@pytest.fixture
def encoded(monkeypatch):
    seen, embed = [], Retrieval.embed

    def watched(self, model, texts, *rest):
        seen.extend(texts)
        return embed(self, model, texts, *rest)

    monkeypatch.setattr(Retrieval, "embed", watched)
    return seen


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "mpnet"])
def test_a_models_folder_gives_the_similarities_of_sentence_transformers(architecture, cli, write, tmp_path):
    model, data = tiny.encoder_folder(tmp_path / "model", architecture), write("a.jsonl", rows())
    assert cli("index", model, "--data", data, "--out", tmp_path / "index", "task.query_prefix=q: ").code == 0
    query, *documents = SentenceTransformer(str(model), device="cpu").encode(
        ["q: abc", *TEXTS], normalize_embeddings=True
    )
    expected = pytest.approx({text: query @ vector for text, vector in zip(TEXTS, documents, strict=True)}, abs=1e-5)
    moved = shutil.move(model, tmp_path / "moved")
    searching = ["search", tmp_path / "index", "abc", "--json", "-k", 99]
    if architecture == "mpnet":  # of the others, the index has a copy
        assert "--run" in cli(*searching).err
        searching += ["--run", moved]
    assert {hit["id"]: hit["score"] for hit in json.loads(cli(*searching).out)} == expected


def test_an_update_encodes_what_changed_and_equals_a_new_index(base, cli, write, encoded, tmp_path):
    data, out = write("a.jsonl", rows()), tmp_path / "index"
    opened = build_index(base, data, out, hybrid=True, faiss=True)
    changed = rows(["new one", *TEXTS[3:], "new two"])
    changed[5] |= {"text": "changed"}
    changed[6] |= {"id": "renamed"}
    write("a.jsonl", changed)
    encoded.clear()
    assert "encoded 3, dropped 4" in cli("index", "--out", out, "--update").err
    assert encoded == ["new one", "changed", "new two"]
    fresh = build_index(base, data, tmp_path / "fresh", hybrid=True)
    for options in ({"mode": "dense"}, {"mode": "bm25"}, {"where": {"year": 2001}}):
        assert contents(opened, **options) == pytest.approx(contents(fresh, **options), abs=2e-3)
    assert len(list(out.glob("[!.]*"))) == 8

    before = (out / "index.json").read_bytes()
    assert "up to date" in cli("index", base, "--data", data, "--out", out, "--update").err
    other = tiny.encoder_folder(tmp_path / "other", seed=1)
    for arguments, message in {
        (other,): "another model",
        ("--dimensions", 8): "built with a different value",
        ("--data", write("empty/.keep", "").parent): "there is no document",
        ("--data", write("bad.jsonl", '{"text": "a"}\n{"text": \n')): "--skip-bad",
    }.items():
        result = cli("index", "--out", out, "--update", *arguments)
        assert (result.code, message in result.err) == (2, True), result.err
    assert ((out / "index.json").read_bytes(), list(tmp_path.glob(".*"))) == (before, [])


def test_a_kill_at_any_moment_leaves_the_old_index_or_the_new(base, tmp_path, monkeypatch):
    """The folder as it stands before each change to it is what a kill would leave."""
    home, states = tmp_path / "home", []
    old = contents(build_index(base, rows(), home / "index", hybrid=True))
    copying = threading.Lock()

    def after_a_copy(function):
        def call(*arguments, **keywords):
            if copying.acquire(blocking=False):
                states.append(shutil.copytree(home, tmp_path / str(len(states))) / "index")
                copying.release()
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        new = contents(build_index(None, rows([*TEXTS[2:], "new"]), home / "index", update=True))
    found = [contents(Index(state)) for state in states]
    assert [each for each, _ in itertools.groupby(found)] == [old, new]
    switch = found.index(new)
    for state in (states[switch // 2], states[switch - 1], states[switch]):
        assert contents(build_index(base, rows([*TEXTS[2:], "new"]), state, update=True)) == new
        assert sorted(os.listdir(state)) == sorted(os.listdir(home / "index"))


def test_a_search_that_an_update_overtakes_gives_the_new_index(base, tmp_path, monkeypatch):
    opened, find = build_index(base, rows(), tmp_path / "index", hybrid=True), Index._find

    def overtaken(*arguments):
        monkeypatch.setattr(Index, "_find", find)
        build_index(None, rows(["new"]), tmp_path / "index", update=True, allow_delete=True)
        return find(*arguments)

    monkeypatch.setattr(Index, "_find", overtaken)
    assert [hit.id for hit in opened.search("new")] == ["new"]


def test_an_index_of_format_1_gains_fields_and_keeps_its_embeddings(encoded, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "formats" / "index-1", tmp_path / "sample"))
    with pytest.raises(UserError, match="--update"):
        Index("index").search("who bakes", where={"source": "a"})
    documents = [json.loads(line) | {"kind": "x"} for line in Path("index/documents.jsonl").read_text().splitlines()]
    hits = build_index(None, documents, "index", update=True).search("who bakes", mode="exact", where={"kind": "x"})
    assert not set(encoded) & {document["text"] for document in documents}
    expected = json.loads(Path("expected.json").read_text())["exact"]
    assert {hit.id: hit.score for hit in hits} == pytest.approx(expected, abs=1e-4)


def test_filters_apply_before_the_cut(base, cli, write, tmp_path):
    index = build_index(base, write("a.jsonl", rows()), tmp_path / "index", hybrid=True, faiss=True)
    by_id, query = {row["id"]: row for row in rows()}, " ".join(TEXTS[:12])
    plain = {hit.id: hit.score for hit in index.search(query, 99, "exact")}
    for conditions, admits in {
        ("year=2001",): lambda row: row["year"] == 2001,
        ("Year=2001", "Year=2002", "tags=t0"): lambda row: row["year"] > 2000 and "t0" in row["tags"],
        ("open=true", "source=a.jsonl"): lambda row: row["open"],
        ("year=1999",): lambda row: False,
    }.items():
        flags = [word for condition in conditions for word in ("--where", condition)]
        for mode in ("exact", "dense", "bm25", "hybrid"):
            hits = json.loads(cli("search", index.path, query, "--json", "-k", 3, "--mode", mode, *flags).out)
            admitted = [hit for hit in index.search(query, 99, mode) if admits(by_id[hit.id])][:3]
            assert (len(hits), all(admits(hit["fields"]) for hit in hits)) == (len(admitted), True)
            if mode != "hybrid":  # whose scores are scaled over the candidates
                assert [hit["score"] for hit in hits] == pytest.approx([hit.score for hit in admitted], abs=1e-5)
            similarities = [None if mode == "bm25" else plain[hit["id"]] for hit in hits]
            assert [hit["similarity"] for hit in hits] == pytest.approx(similarities, abs=1e-5)
    assert 'no document has this field. Did you mean "year"?' in cli("search", index.path, "a", "--where", "yaer=1").err
    assert "write FIELD=VALUE" in cli("search", index.path, "a", "--where", "year").err


def test_faiss_keeps_its_recall_under_a_filter(monkeypatch):
    monkeypatch.setattr(neighbours, "_FEW", 0)
    generator = np.random.default_rng(0)
    topics = generator.integers(30, size=4100)
    points = (generator.normal(size=(30, 16))[topics] + generator.normal(size=(4100, 16))).astype("f4")
    vectors, queries = points[:4000], points[4000:]
    index, _ = neighbours.build_faiss(vectors, None)
    for among in (np.arange(0, 4000, 3), np.flatnonzero(topics[:4000] < 10)):
        found = neighbours.approximate(index, vectors, torch.from_numpy(queries), 10, among)
        truth = among[np.argsort(-queries @ vectors[among].T)[:, :10]]
        assert np.mean([len(set(a) & set(b)) / 10 for a, b in zip(truth, found, strict=True)]) > 0.95


def test_a_folder_is_followed_and_its_hits_cite_their_source(base, cli, write, encoded, tmp_path):
    write("docs/minutes.md", "# Keys\n\nIn the shed.\n\n# Bread\n\nAna bakes.\n")
    gone = write("docs/old/notes.txt", "Bo eats.")
    building = ["index", base, "--data", tmp_path / "docs", "--out", tmp_path / "docs" / "index", "--update"]
    assert cli(*building).code == 0
    write("docs/minutes.md", "# Keys\n\nUnder the mat.\n\n# Bread\n\nAna bakes.\n")
    gone.unlink()
    encoded.clear()
    assert cli(*building).code == 0
    assert ["Under the mat." in text for text in encoded] == [True]
    hits = Index(tmp_path / "docs" / "index").search("key")
    assert sorted((hit.title, hit.fields["source"]) for hit in hits) == [
        ("Bread", "minutes.md"),
        ("Keys", "minutes.md"),
    ]


def test_a_search_and_a_check_of_data_import_neither_transformers_nor_fabric(base, write, tmp_path):
    data = write("pairs.csv", "query,positive\nWho bakes?,Ana bakes.\n")
    build_index(base, write("corpus.txt", "Ana bakes.\nBo eats.\n"), tmp_path / "index")
    program = f"""
import sys, graftwork, graftwork_retrieval
graftwork.check("retrieval", {str(data)!r}, data_only=True)
assert graftwork_retrieval.Index({str(tmp_path / "index")!r}).search("Ana bakes.")[0].text == "Ana bakes."
print(sorted({{"transformers", "lightning_fabric"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
