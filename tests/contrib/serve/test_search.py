import dataclasses
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import graftwork
from graftwork_retrieval import build_index
from graftwork_retrieval.cross_encoder.scoring import Reranker

ROWS = [{"id": text, "text": text, "kind": len(text) % 2} for text in ("abc def", "gh", "abc", "ijk l", "mn op", "qr")]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture
def index(reranker, tmp_path):
    return build_index(reranker.with_name("encoder"), ROWS, tmp_path / "index", hybrid=True)


def test_search_gives_the_indexs_hits_and_follows_an_update(serving, index):
    http = serving(index.path).http
    hits = http.post("/search", json={"query": "abc", "top": 2, "where": {"kind": [1]}}).json()["hits"]
    expected = index.search("abc", 2, where={"kind": 1})
    assert hits == [{"rank": rank, **dataclasses.asdict(hit)} for rank, hit in enumerate(expected, start=1)]
    build_index(None, [{"id": "new", "text": "abc"}], index.path, update=True, allow_delete=True)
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


@pytest.fixture
def at_once(monkeypatch):
    """Sends requests that all wait together. Returns their answers, and how many queries each batch held."""
    searcher = graftwork.component("searcher", "index")

    def send(http, bodies):
        search, may_go_on, sizes = searcher.search, threading.Event(), []

        def held(self, queries, **options):
            sizes.append(len(queries))
            assert may_go_on.wait(60)
            return search(self, queries, **options)

        monkeypatch.setattr(searcher, "search", held)
        with ThreadPoolExecutor(len(bodies) + 1) as pool:
            sent = []
            for waiting, body in enumerate([{"query": "first"}, *bodies]):
                sent.append(pool.submit(http.post, "/search", json=body))
                while not sizes or http.get("/health").json()["waiting"] < waiting:
                    assert not sent[-1].done(), sent[-1].result().text
                    time.sleep(0.005)
            may_go_on.set()
        return [each.result().json() for each in sent[1:]], sizes[1:]

    return send


def test_filters_that_python_finds_equal_get_their_own_hits(serving, at_once, reranker, tmp_path):
    flags = [True, 1, False, 0]
    rows = [{"id": repr(flag), "text": text, "flag": flag} for flag, text in zip(flags, TEXTS, strict=False)]
    http = serving(build_index(reranker.with_name("encoder"), rows, tmp_path / "index").path).http
    asked = [*flags, [True], [1], True]
    answers, sizes = at_once(http, [{"query": "abc", "where": {"flag": flag}} for flag in asked])
    found = [hit["id"] for answer in answers for hit in answer["hits"]]
    assert found == ["True", "1", "False", "0", "True", "1", "True"] and max(sizes) == 2


def test_requests_for_many_hits_take_turns_one_at_a_time(serving, at_once, index):
    _, sizes = at_once(serving(index.path).http, [{"query": "abc", "top": 1000}] * 3 + [{"query": "abc"}] * 3)
    assert sizes == [1, 1, 1, 3]


def test_reranking_and_the_answer_of_a_search_are_bounded(serving, index, reranker):
    http = serving(index.path, rerank=str(reranker), answer=400).http
    for body, message in [
        ({"query": "abc " * 200, "top": 1, "rerank_depth": 1000}, "800 characters times 1,000 candidates"),
        ({"query": "abc", "top": 6}, "over the limit of 400 bytes"),
        ({"query": "abc " * 8193, "top": 1, "rerank": False}, "over the limit of 32,768"),
        ({"query": "abc", "where": {"kind": [1] * 1001}}, "where: it has over 1,000 entries"),
        ({"query": "abc", "where": dict.fromkeys(range(101), 1)}, "over 100 keys"),
    ]:
        answer = http.post("/search", json=body)
        assert (answer.status_code, message in answer.text) == (422, True), answer.text
    assert http.post("/search", json={"query": "abc " * 200, "top": 1}).status_code == 200
    largest = {"query": "abc " * 8000, "where": {"kind": [1] * 1000}, "top": 1, "rerank": False}
    assert http.post("/search", json=largest).status_code == 200


def test_health_follows_an_index_that_is_damaged_and_restored(serving, index, tmp_path):
    http = serving(index.path).http
    files = {file: file.read_bytes() for file in index.path.rglob("*") if file.is_file()}
    hits = http.post("/search", json={"query": "abc"}).json()
    for file in files:
        file.unlink()  # first, so that truncating cannot crash a test process that has the file mapped
        file.write_bytes(files[file][: len(files[file]) // 2])
    health, search = http.get("/health"), http.post("/search", json={"query": "abc"})
    assert (health.status_code, health.json()["status"], search.status_code) == (503, "unavailable", 503)
    assert "index.json" in health.json()["reason"] and tmp_path.name not in health.text + search.text

    for file, content in files.items():
        file.write_bytes(content)
    assert http.get("/health").json()["status"] == "ok"
    assert http.post("/search", json={"query": "abc"}).json() == hits


def test_a_searcher_needs_no_health_method(serving, index, monkeypatch):
    monkeypatch.delattr(graftwork.component("searcher", "index"), "health")
    assert serving(index.path).http.get("/health").json()["status"] == "ok"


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
    assert "is a run" in cli("serve", reranker, "--run", reranker).err
    assert "nowhere" in cli("serve", index.path, "--run", "nowhere", "--port", 0).err
    shutil.rmtree(index.path / "bm25")
    assert "damaged" in cli("serve", index.path, "--port", 0).err
