import json
import shutil

import numpy as np
import pytest
import torch

from graftwork_retrieval import Index, build_index
from graftwork_retrieval.evaluation.ranking import fuse
from graftwork_retrieval.index import vectors as neighbours
from graftwork_retrieval.task import Retrieval


@pytest.fixture(scope="module")
def run(train_shared, shared_beir):
    return train_shared(shared_beir, "task.query_prefix=q: ", "task.document_prefix=d: ", "task.matryoshka=8")


@pytest.mark.parametrize("dimensions", [None, 8])
def test_search_gives_the_highest_products(dimensions, run, beir, cli, tmp_path):
    flags = ["--dimensions", dimensions] if dimensions else []
    assert cli("index", run.path, "--data", beir / "corpus.jsonl", "--out", tmp_path / "index", *flags).code == 0
    hits = json.loads(cli("search", tmp_path / "index", "abc def", "--json", "-k", 99).out)
    rows = ["abc def", *({"document": hit["text"]} for hit in hits)]
    query, *documents = (
        np.array(output.values["embedding"]) for output in run.predict(rows, {"dimensions": dimensions})
    )
    assert len({hit["id"] for hit in hits}) == 40
    assert [hit["score"] for hit in hits] == pytest.approx(
        sorted((query @ d for d in documents), reverse=True), abs=1e-5
    )
    assert [hit["score"] for hit in hits] == pytest.approx([query @ document for document in documents], abs=1e-5)


def test_search_marks_a_title_that_it_shortens(run, cli, write, tmp_path):
    data = write("long.jsonl", [{"id": "a", "title": "abcde " * 11 + "end", "text": "abc"}])
    build_index(run.path, data, tmp_path / "index")
    assert f"[…e {'abcde ' * 9}end]  abc" in cli("search", tmp_path / "index", "abc").out


def test_hybrid_says_that_the_runs_validation_data_has_moved(train, beir, cli, tmp_path):
    run, moved = train(beir, "train.steps=0"), beir.rename(tmp_path / "moved")
    result = cli("index", run.path, "--data", moved, "--out", tmp_path / "index", "--hybrid")
    assert f"validation data, {beir}, is not available" in result.err and "equal weight" in result.err


def test_hybrid_and_faiss_and_a_file_of_queries(run, beir, cli, write, tmp_path):
    result = cli("index", run.path, "--data", beir, "--out", tmp_path / "index", "--hybrid", "--faiss")
    assert ("best on 6 queries" in result.err, "FAISS: recall@10 is" in result.err) == (True, True)
    index, word = Index(tmp_path / "index"), json.loads((beir / "corpus.jsonl").read_text().splitlines()[0])["text"][:3]
    assert all(word in hit.text for hit in index.search(word.upper(), mode="bm25"))
    assert word in index.search(word)[0].text
    assert index.search("zzz", mode="bm25") == []
    assert [hit.score for hit in index.search(word, mode="dense")] == pytest.approx(
        [hit.score for hit in index.search(word, mode="exact")], abs=1e-5
    )
    found = cli("search", index.path, "--input", write("q.txt", f"{word}\nzzz\n"), "--json").out.splitlines()
    assert [(row["query"], len(row["hits"])) for row in map(json.loads, found)] == [(word, 10), ("zzz", 10)]


def test_without_validation_data_the_hybrid_has_equal_weights(train, write, beir, tmp_path, capsys):
    run = train(write("a.csv", "query,positive\na,b\nc,d\n"), "train.holdout=0")
    assert len(build_index(run.path, beir, tmp_path / "index", hybrid=True, faiss=True)) == 40
    assert "equal weight" in capsys.readouterr().err


def test_fusion_follows_its_formula():
    assert fuse({1: 0.9, 2: 0.7, 3: 0.5}, {3: 8.0, 4: 2.0}, 0.6) == pytest.approx({1: 0.6, 3: 0.4, 2: 0.3, 4: 0.1})


def test_the_reported_recall_of_faiss_holds_for_other_queries():
    generator = np.random.default_rng(0)
    points = (
        generator.normal(size=(30, 16))[generator.integers(30, size=4200)] + generator.normal(size=(4200, 16))
    ).astype("f4")
    vectors, queries = points[:4000], torch.from_numpy(points[4000:])
    index, reported = neighbours.build_faiss(vectors, None)
    truth = np.argsort(-points[4000:] @ vectors.T)[:, :10]
    found = neighbours.approximate(index, vectors, queries, 10)
    assert index.nprobe < index.nlist
    assert reported == pytest.approx(
        np.mean([len(set(a) & set(b)) / 10 for a, b in zip(truth, found, strict=True)]), abs=0.03
    )


def test_an_interrupted_build_leaves_no_index_and_continues(run, beir, tmp_path, monkeypatch):
    monkeypatch.setattr("graftwork_retrieval.index.draft.CHUNK", 8)
    whole, embed, encoded = build_index(run.path, beir, tmp_path / "whole"), Retrieval.embed, []

    def stopping(self, model, texts, *rest):
        if len(encoded) == 16 and texts and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        encoded.extend(texts)
        return embed(self, model, texts, *rest)

    monkeypatch.setattr(Retrieval, "embed", stopping)
    with pytest.raises(KeyboardInterrupt):
        build_index(run.path, beir, tmp_path / "index")
    assert not list((tmp_path / "index").glob("[!.]*"))
    resumed = build_index(run.path, beir, tmp_path / "index")
    assert len(encoded) == 40
    assert resumed.search("abc", top=40) == whole.search("abc", top=40)
    assert [path.name for path in tmp_path.glob("index/.*")] == [".graftwork-index"]
    assert not list(tmp_path.glob(".*"))


def test_an_index_that_needs_its_run_follows_it_and_refuses_another(train, beir, cli, tmp_path):
    run = train(beir, "task.layer_norm=true")
    build_index(run.path, beir, tmp_path / "index")
    moved = shutil.move(run.path, tmp_path / "moved")
    assert "--run" in cli("search", tmp_path / "index", "abc").err
    assert cli("search", tmp_path / "index", "abc", "--run", moved).code == 0
    train(beir, "train.seed=1")
    result = cli("search", tmp_path / "index", "abc")
    assert (result.code, "another model" in result.err) == (2, True)


def test_each_mistake_gets_one_clear_error(run, beir, cli, write, tmp_path):
    def error(*arguments):
        result = cli(*arguments)
        assert (result.code, result.out) == (2, "")
        return result.err

    building = ["index", run.path, "--out", index := tmp_path / "index", "--data"]
    assert 'a.csv:3: duplicate id "1"' in error(*building, write("a.csv", "id,text\n1,a\n1,b\n"))
    assert "the corpus is empty" in error(*building, write("b.csv", "id,text\n"))
    assert "columns.text=NAME" in error(*building, write("c.csv", "id,words\n1,a\n"))
    assert "not an index" in error("search", index, "abc")
    assert not list(tmp_path.glob(".*"))
    assert cli(*building, tmp_path / "c.csv", "columns.text=words").code == 0
    assert "--allow-delete" in error(*building, beir)
    assert "is empty" in error("search", index, " ")
    assert "--hybrid" in error("search", index, "abc", "--mode", "bm25")
    for file in index.glob("[!.]*"):
        content = file.read_bytes()
        file.write_bytes(content[:-3] + b"xxx")
        assert "damaged" in error("search", index, "abc")
        file.write_bytes(content)
    (index / "index.json").write_text('{"format_version": 99}')
    assert "Upgrade" in error("search", index, "abc")


def test_cut_documents_are_counted_and_the_length_can_be_raised(train, beir, write, cli, tmp_path):
    run, whole = (train(beir, "train.steps=0", f"task.max_length={n}", name=str(n)) for n in (10, 40))
    corpus = write("documents.tsv", f"1\tnone\t{'a ' * 38}\n2\tnone\t{'b ' * 8}\n")
    building = ["index", run.path, "--data", corpus, "--header", "id,-,text", "--out"]
    said = cli(*building, tmp_path / "short").err
    assert "1 of 2 documents are cut at 10 tokens, so 40% of all tokens are embedded" in said
    assert "--max-length 40" in said
    assert "are cut" not in cli(*building, tmp_path / "long", "--max-length", 40).err
    query, document = (np.array(o.values["embedding"]) for o in whole.predict(["c", {"document": "a " * 38}]))
    scores = {hit.id: hit.score for hit in Index(tmp_path / "long").search("c")}
    assert scores["1"] == pytest.approx(query @ document, abs=1e-5)
    assert "only 96 positions" in cli(*building, tmp_path / "longer", "--max-length", 97).err


def test_what_training_appended_to_documents_is_appended_in_the_index(train, write, tmp_path):
    documents = [{"id": text, "text": text, "metadata": {"definition": "def"}} for text in "ab"]
    data = write("a.jsonl", [{"question": each["text"], "positive_ctxs": [each]} for each in documents])
    run = train(data, "train.holdout=0", "task.columns.document_extra=metadata.definition")
    index = build_index(run.path, write("documents.jsonl", documents), tmp_path / "index")
    assert sorted(hit.text for hit in index.search("a")) == ["a def", "b def"]
    by_field, joined = run.predict([documents[0], "a def"], {"side": "document"})
    assert by_field.values["embedding"] == pytest.approx(joined.values["embedding"], abs=1e-6)
