import base64
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from graftwork_serve import guard

JSON = {"Content-Type": "application/json"}


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def waiting(server):
    return server.http.get("/health").json()["waiting"]


def at_once(server, bodies, meanwhile=lambda: None):
    """Holds the model on a first request until all `bodies` wait, in order; returns their responses."""
    server.task.gate.clear()
    with ThreadPoolExecutor(len(bodies) + 1) as pool:
        try:
            pool.submit(server.http.post, "/predict", json={"text": "first"})
            until(lambda: ["first"] in server.task.batches)
            sent, rows = [], 0
            for body in bodies:
                sent.append(pool.submit(server.http.post, "/predict", json=body))
                rows += len(body.get("rows", "x"))
                until(lambda rows=rows: waiting(server) == rows)
            meanwhile()
        finally:
            server.task.gate.set()
        return [each.result() for each in sent]


def message(response):
    return response.json()["error"]["message"]


def test_values_and_files_come_back_and_text_stays_text(serving):
    server, text = serving(), '<script>"ü" ${HOME} a=b,c \U0001f600'
    response = server.http.post("/predict", json={"rows": [text, {"Text": "nan", "id": "x"}], "options": {"scale": 2}})
    first, second = response.json()["outputs"]
    assert first["values"] == {"said": text, "length": 2 * len(text), "id": "1"}
    assert base64.b64decode(first["files"][".txt"]).decode() == text
    assert second["values"] == {"said": "nan", "length": None, "id": "x"}
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-content-type-options"] == "nosniff"


def test_health_and_docs_describe_the_run(serving):
    server = serving()
    assert server.http.get("/health").json()["task"] == "served_echo"
    document = server.http.get("/openapi.json").json()
    assert set(document["paths"]) == {"/health", "/predict"}
    assert "`scale`" in document["info"]["description"] and "weights" not in document["info"]["description"]
    assert server.http.get("/docs").status_code == 200
    assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 404
    assert server.http.get("/predict").status_code == 405


def test_concurrent_requests_share_batches_and_answer_as_alone(serving):
    server = serving(batch=4)
    bodies = [{"text": "a" * n, "options": {"scale": 3} if n == 2 else {}} for n in range(1, 7)]
    together = [response.json() for response in at_once(server, bodies)]
    assert server.task.batches[1:] == [["a", "aaa", "aaaa", "aaaaa"], ["aa"], ["aaaaaa"]]
    assert together == [server.http.post("/predict", json=body).json() for body in bodies]


def test_a_long_request_takes_turns_with_short_ones(serving):
    server = serving(batch=2)
    long, _ = at_once(server, [{"rows": list("abcde")}, {"text": "short"}])
    assert server.task.batches[1:] == [["a", "b"], ["short", "c"], ["d", "e"]]
    assert [output["values"]["said"] for output in long.json()["outputs"]] == list("abcde")


def test_a_bad_row_fails_its_own_request_alone(serving):
    server = serving()
    bodies = [{"text": "a"}, {"rows": ["b", "refused", "c"]}, {"text": "crash"}, {"rows": ["d", "e"]}]
    good, refused, crashed, other = at_once(server, bodies)
    assert len(server.task.batches[1]) == 7
    assert [o["values"]["said"] for r in (good, other) for o in r.json()["outputs"]] == ["a", "d", "e"]
    assert (refused.status_code, message(refused)) == (422, "row 2: this text is refused.")
    assert crashed.status_code == 422 and "KeyError" in message(crashed) and "secret" not in crashed.text


def test_a_full_queue_gives_429_and_recovers(serving):
    server, over = serving(queue=3), []
    held = at_once(
        server, [{"rows": list("abc")}], lambda: over.append(server.http.post("/predict", json={"text": "d"}))
    )
    assert (over[0].status_code, over[0].headers["retry-after"]) == (429, "1")
    assert held[0].status_code == server.http.post("/predict", json={"text": "d"}).status_code == 200


def head(length):
    return (
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        % length
    )


def test_the_rows_of_a_client_that_left_are_not_predicted(serving):
    server, body = serving(), b'{"text": "gone"}'

    def come_and_go():
        with socket.create_connection(server.address) as connection:
            connection.sendall(head(len(body)) + body)
            until(lambda: waiting(server) == 2)
        until(lambda: waiting(server) == 1)

    at_once(server, [{"text": "stays"}], come_and_go)
    assert server.task.batches == [["first"], ["stays"]]


def test_a_body_is_bounded_in_size_and_time(serving, monkeypatch):
    server = serving(body=100)
    exact = json.dumps({"text": "a" * 88}).encode()
    assert len(exact) == 100
    assert server.http.post("/predict", content=exact, headers=JSON).status_code == 200
    assert server.http.post("/predict", content=exact + b" ", headers=JSON).status_code == 413
    assert server.http.post("/predict", content=iter([exact, b" "]), headers=JSON).status_code == 413  # no length
    assert server.http.post("/predict", content=b" " * 20_000_000, headers=JSON).status_code == 413
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.05)
    with socket.create_connection(server.address) as connection:
        connection.sendall(head(50) + b"{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


BAD_BODIES = {
    b"": "not valid JSON",
    b'{"text": "a"': "not valid JSON",
    b'{"text": "\xff"}': "not valid JSON",
    b'{"text": "\\ud800"}': "not valid JSON",
    b'{"rows": [{"x": NaN}]}': "not valid JSON",
    b"[" * 100_000: "not valid JSON",
    b'{"rows": [{"x": %s}]}' % (b"9" * 5000): "not valid JSON",
    b'{"rows": [{"x": 1e999}]}': "too large",
    b'{"rows": [{"x": %s}]}' % (b"[" * 30 + b"]" * 30): "nested",
    b"null": "the body",
    b'["a"]': "the body",
    b"{}": '"text" or "rows"',
    b'{"text": "a", "rows": ["b"]}': '"text" or "rows"',
    b'{"text": 1}': "text: it should be a valid string",
    b'{"text": " "}': "empty",
    b'{"rows": [{}]}': "empty",
    b'{"rows": []}': "1 to 5 rows",
    b'{"rows": ["a", "a", "a", "a", "a", "a"]}': "1 to 5 rows",
    b'{"rows": ["a", 1]}': "rows.1",
    b'{"rows": ["a", "%s"]}' % (b"a" * 51): 'row 2: "text" has 51 characters',
    b'{"rows": [{"x": ["%s", "%s"]}]}' % (b"a" * 30, b"a" * 30): "60 characters",
    b'{"rows": [{"text": ["a"]}]}': "holds a list",
    b'{"rows": [{"text": "a", "id": {}}]}': "holds a dict",
    b'{"rows": [{"text": "a", "TEXT": "b"}]}': "letter case",
    b'{"text": "a", "scale": 2}': 'go in "options"',
    b'{"text": "a", "options": {"scal": 2}}': 'Did you mean "scale"',
    b'{"text": "a", "options": {"scale": 0}}': "greater than 0",
    b'{"text": "a", "options": {"scale": "inf"}}': "finite",
    b'{"text": "a", "options": {"scale": 1e9}}': "at most 10",
    b'{"text": "a", "options": {"scale": [1]}}': "options.scale",
    b'{"text": "a", "options": {"side": "left"}}': "options.side",
}


def test_bad_input_gives_422_and_its_cause(serving):
    server = serving(chars=50, queue=5)
    for body, cause in BAD_BODIES.items():
        response = server.http.post("/predict", content=body, headers=JSON)
        assert response.status_code == 422 and cause in message(response), (body[:60], response.text)
    assert "Content-Type" in message(server.http.post("/predict", content=b'{"text": "a"}'))
    assert server.http.post("/predict", json={"text": "a" * 50, "options": {"seed": 2**40}}).status_code == 200
    assert server.http.post("/predict", content=b'\xef\xbb\xbf{"text": "a"}', headers=JSON).status_code == 200


def test_only_the_operator_can_name_a_file(serving, tmp_path):
    file = str(tmp_path / "file")
    server = serving(options=[f"weights={file}", "prefix=a, b=${c} ", "scale=3"])
    bodies = [
        {"text": "a", "options": {name: file}} for name in ("weights", "extras", "prefix", "weights.x", "+weights")
    ]
    bodies += [{"rows": [{"text": "a", name: file}]} for name in ("reference_clip", " Reference-Clip")]
    assert [server.http.post("/predict", json=body).status_code for body in bodies] == [422] * 7
    assert not server.task.batches
    (output,) = server.http.post("/predict", json={"text": "x", "options": {"side": "query"}}).json()["outputs"]
    assert output["values"] == {"said": "a, b=${c} x", "length": 3, "id": "1"}


@pytest.mark.parametrize("kind, path", [("echo", "/predict"), ("embedding", "/v1/embeddings")])
def test_a_key_guards_all_but_health_and_docs(serving, kind, path):
    server, body = serving(kind, key="sesame"), {"text" if kind == "echo" else "input": "a"}
    tokens = [b"", b"Bearer ", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9", b"Bearer sesame"]
    codes = [server.http.post(path, json=body, headers={b"Authorization": t.strip()}).status_code for t in tokens]
    assert codes == [401] * 5 + [200]
    assert [server.http.get(p).status_code for p in ("/health", "/openapi.json", "/v1/models")] == [200, 200, 401]


def test_without_a_key_only_local_names_are_answered(serving):
    server = serving()
    hosts = ["localhost:8000", "[::1]:8000", "127.0.0.1", "elsewhere.test"]
    assert [server.http.get("/health", headers={"Host": host}).status_code for host in hosts] == [200, 200, 200, 403]
