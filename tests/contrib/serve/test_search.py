import dataclasses
import shutil

import jobs
import pytest

import graftwork
from graftwork_retrieval import build_index
from graftwork_retrieval.rerank.scoring import Reranker

ROWS = [{"id": text, "text": text, "kind": len(text) % 2} for text in ("abc def", "gh", "abc", "ijk l", "mn op", "qr")]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    job, _ = jobs.arguments("rerank", folder := tmp_path_factory.mktemp("rerank"))
    return graftwork.train(**jobs.changed(job, {"train.steps": 1, "train.evaluate_every": 0}), out=folder / "run").path


@pytest.fixture
def index(reranker, tmp_path):
    return build_index(reranker.with_name("encoder"), ROWS, tmp_path / "index", hybrid=True)


def test_search_gives_the_indexs_hits_and_follows_an_update(serving, index):
    http = serving(index.path).http
    hits = http.post("/search", json={"query": "abc", "top": 2, "where": {"kind": [1]}}).json()["hits"]
    expected = index.search("abc", 2, where={"kind": 1})
    assert hits == [{"rank": rank, **dataclasses.asdict(hit)} for rank, hit in enumerate(expected, start=1)]
    build_index(None, [{"id": "new", "text": "abc"}], index.path, update=True)
    assert [hit["id"] for hit in http.post("/search", json={"query": "abc"}).json()["hits"]] == ["new"]
    assert http.get("/health").json()["status"] == "ok"


def test_the_guards_hold_for_an_index(serving, index, reranker):
    http = serving(index.path, key="secret", chars=50).http
    assert http.post("/search", json={"query": "abc"}).status_code == 401
    http.headers["Authorization"] = "Bearer secret"
    assert http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).status_code == 404
    for body, message in [
        ({"query": "a", "where": {"knd": 1}}, 'where knd: no document has this field. Did you mean "kind"?'),
        ({"query": "a" * 51}, "over the limit of 50"),
        ({"query": " "}, "is empty"),
        ({"query": "a", "top": 1001}, "top: it should be less than or equal to 1000"),
        ({"query": "a", "rerank": True}, "Start it with --rerank"),
        ({"query": "a", "rerank": str(reranker)}, "rerank: it should be a valid boolean"),
        ({"query": "a", "k": 1}, "k: there is no such field"),
    ]:
        answer = http.post("/search", json=body)
        assert (answer.status_code, message in answer.json()["error"]["message"]) == (422, True), answer.text


def test_a_reranker_orders_hits_and_documents(serving, index, reranker, cli):
    scores = Reranker(reranker, device="cpu").score(["abc"] * len(TEXTS), TEXTS).sigmoid().tolist()
    best = sorted(range(len(TEXTS)), key=lambda place: -scores[place])[:3]
    with_index = serving(index.path, rerank=str(reranker)).http
    for http in (serving(reranker).http, with_index):
        documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
        body = {"model": "any", "query": "abc", "documents": documents, "top_n": 3, "return_documents": True}
        assert http.post("/v1/rerank", json=body).json()["results"] == [
            {"index": i, "relevance_score": pytest.approx(scores[i], abs=1e-5), "document": {"text": TEXTS[i]}}
            for i in best
        ]
    hits = with_index.post("/search", json={"query": "abc", "top": 3}).json()["hits"]
    assert [(hit["text"], hit["score"]) for hit in hits] == [
        (TEXTS[i], pytest.approx(scores[i], abs=1e-5)) for i in best
    ]
    printed = cli("search", index.path, "abc", "-k", 3, "--rerank", reranker).out.splitlines()
    assert [line.rpartition("  ")[2] for line in printed] == [TEXTS[i] for i in best]


def test_what_does_not_fit_is_told_before_serving(index, reranker, cli):
    assert "is an index" in cli("serve", index.path, "top=3").err
    assert "is a run" in cli("serve", reranker, "--rerank", reranker).err
    shutil.rmtree(index.path / "bm25")
    assert "damaged" in cli("serve", index.path, "--port", 0).err
