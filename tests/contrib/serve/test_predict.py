import base64
import contextlib
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import torch

from graftwork import UserError
from graftwork_serve import app, calls, connections, guard
from graftwork_serve.schemas import EmbeddingsRequest, PredictRequest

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


def test_large_requests_cannot_crowd_out_a_small_one(serving):
    server, codes = serving(body=10_000), []
    large = {"text": "a" * 9900}

    def ask_for_more():
        codes.append(server.http.post("/predict", json=large).status_code)
        with begun(server, "small"):
            until(lambda: waiting(server) == 25)

    assert {response.status_code for response in at_once(server, [large] * 24, ask_for_more)} == {200}
    assert codes == [429] and server.http.post("/predict", json=large).status_code == 200


def test_long_rows_make_smaller_batches_and_share_none_with_short_ones(serving):
    server = serving(batch=4, usual_chars=10)
    at_once(server, [{"rows": ["a" * 15, "b" * 15, "c" * 50]}, {"text": "d"}])
    assert server.task.batches[1:] == [["a" * 15, "b" * 15], ["d"], ["c" * 50]]


def test_a_long_text_is_spoken_a_few_sentences_at_a_time(serving):
    def batch_size(server, text, **options):
        (output,) = server.http.post("/predict", json={"text": text, "options": options}).json()["outputs"]
        return output["values"]["batch_size"]

    server, long = serving("speech", usual_chars=1), "a" * 9
    assert [batch_size(server, "a"), batch_size(server, long), batch_size(server, long, batch_size=99)] == [16, 2, 2]
    assert batch_size(serving("speech", ["batch_size=7"], usual_chars=1), long) == 7


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(calls, "TURN_SECONDS", 0.01)


def begun(server, text, **options):
    """A connection that has sent its request."""
    body, connection = json.dumps({"text": text, "options": options}).encode(), socket.create_connection(server.address)
    connection.settimeout(20)
    connection.sendall(head(len(body)) + body)
    return connection


def answer_on(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


def said(server, text):
    return server.http.post("/predict", json={"text": text}).json()["outputs"][0]["values"]["said"]


def test_short_requests_are_answered_in_the_middle_of_a_long_row(serving, short_turns):
    server = serving()
    long = begun(server, "long")
    until(lambda: server.task.looping)
    assert [said(server, text) for text in "ab"] == ["a", "b"]
    assert server.http.get("/health").json()["running"] == 1
    server.task.released.add("long")
    assert answer_on(long)[1]["outputs"][0]["values"]["said"] == "long"
    assert server.task.batches == [["long"], ["a"], ["b"]]  # it was paused, not begun again


def test_more_long_requests_than_threads_hold_up_no_short_one_and_all_end(serving, short_turns):
    server, texts = serving(), [f"long {number}" for number in range(calls.MAX_CALLS + 2)]
    longs = []
    for seed, text in enumerate(texts):
        longs.append(begun(server, text, seed=seed + 1))
        until(lambda text=text: [text] in server.task.batches)
        assert len(server.task.looping) <= calls.MAX_CALLS
    assert said(server, "a") == "a"
    server.task.released.update(texts)
    assert [answer_on(long)[1]["outputs"][0]["values"]["said"] for long in longs] == texts


def test_a_pause_changes_no_random_draw(serving, short_turns):
    server, generator = serving("noise"), torch.Generator().manual_seed(7)
    long = begun(server, "long", seed=7)
    until(lambda: server.task.looping)
    assert server.http.post("/predict", json={"text": "a"}).status_code == 200
    server.task.released.add("long")
    expected = [torch.rand((), generator=generator).item() for _ in range(2)]
    assert answer_on(long)[1]["outputs"][0]["values"]["draws"] == expected


def test_a_row_in_progress_is_dropped_with_its_client(serving, short_turns):
    server = serving()
    with begun(server, "long"):
        until(lambda: server.task.looping)
    until(lambda: not server.task.looping)
    assert said(server, "a") == "a" and server.task.batches == [["long"], ["a"]]


def test_the_work_and_the_answer_of_a_request_are_bounded(serving, short_turns):
    server = serving(seconds=0.05)
    assert "limit of 0.05 seconds" in message(server.http.post("/predict", json={"text": "long"}))
    until(lambda: not server.task.looping)
    server = serving(answer=5, batch=1)
    assert "limit of 5 bytes" in message(server.http.post("/predict", json={"rows": ["abc", "def", "never"]}))
    assert server.task.batches == [["abc"], ["def"]]


def test_a_tasks_message_names_no_folder_of_the_server(serving):
    def refuse(row, text, options):
        raise UserError("/home/ann/my voices/vocoder.pt: it is missing.")

    server = serving()
    server.task.answer = refuse
    assert message(server.http.post("/predict", json={"text": "a"})) == "…/vocoder.pt: it is missing."


def test_health_tells_of_a_task_that_cannot_be_paused(serving, monkeypatch):
    server = serving()
    monkeypatch.setattr(app, "STALLED_SECONDS", 0.01)
    at_once(server, [], lambda: until(lambda: server.http.get("/health").status_code == 503))
    assert server.http.get("/health").json()["status"] == "ok"


def test_stopping_refuses_what_outlasts_the_grace_time(serving, short_turns):
    server = serving(grace=1)
    long = begun(server, "long")
    with socket.create_connection(server.address) as stalled:
        stalled.sendall(head(50) + b"{")
        until(lambda: server.task.looping)
        server.uvicorn.should_exit = True
        status, answer = answer_on(long)
        assert status == 503 and "shutting down" in answer["error"]["message"]
        assert is_closed(stalled)
    until(lambda: not server.task.looping)


def is_closed(connection):
    """Waits for the server to close it."""
    connection.settimeout(20)
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.fixture
def stall():
    with contextlib.ExitStack() as stack:

        def send_only(server, start):
            connection = stack.enter_context(socket.create_connection(server.address))
            connection.sendall(start)
            return connection

        yield send_only


def test_stalled_uploads_lock_nobody_out(serving, stall):
    server = serving(queue=2, batch=1)
    stalled = [stall(server, head(13) + b'{"text"') for _ in range(10)]
    assert said(server, "a") == "a"
    stalled[0].sendall(b': "b"}')
    assert answer_on(stalled[0])[0] == 200


@pytest.mark.parametrize("short_of", ["memory", "handles"])
def test_the_longest_silent_upload_makes_way(serving, stall, monkeypatch, short_of):
    if short_of == "handles":
        monkeypatch.setattr(connections, "max_connections", lambda: 10)
    server = serving(body=1000 if short_of == "memory" else None)
    stalled = []
    for _ in range(30):
        stalled.append(stall(server, head(1000) + b'{"text": "' + b"a" * 988))
        assert said(server, "a") == "a"
    assert is_closed(stalled[0])
    stalled[-1].sendall(b'"}')
    assert answer_on(stalled[-1])[0] == 200


def test_answers_do_not_wait_for_nagles_algorithm(serving):
    server = serving()
    said(server, "a")
    (connection,) = server.uvicorn.server_state.connections
    assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_half_a_header_is_closed(serving, stall, monkeypatch):
    server = serving()
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.2)
    silent, half = stall(server, b""), stall(server, b"POST /predict HTTP/1.1\r\nHo")
    assert is_closed(silent) and is_closed(half)


def test_a_large_answer_arrives_whole_and_is_not_kept_for_a_client_that_does_not_read(serving, stall, monkeypatch):
    server, rows = serving(body=2**25, chars=2**25), [letter * 2**22 for letter in "abc"]
    outputs = server.http.post("/predict", json={"rows": rows}).json()["outputs"]
    assert [base64.b64decode(output["files"][".txt"]).decode() for output in outputs] == rows
    monkeypatch.setattr(connections, "READING_SECONDS", 0.05)
    body = json.dumps({"rows": rows}).encode()
    stall(server, head(len(body)) + body)
    until(lambda: len(server.task.batches) == 6 and not server.uvicorn.server_state.tasks)


def test_a_body_of_many_mistakes_is_refused_at_its_first():
    many = range(10_000)
    for schema, body in [
        (PredictRequest, {"rows": [1 for _ in many]}),
        (PredictRequest, {f"field{number}": 1 for number in many}),
        (PredictRequest, {"text": "a", "options": {f"option{number}": [] for number in many}}),
        (EmbeddingsRequest, {"input": [{} for _ in many]}),
    ]:
        with pytest.raises(pydantic.ValidationError) as refusal:
            schema.model_validate(body)
        assert refusal.value.error_count() <= 2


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
    b'{"rows": [{"x": [%s1]}]}' % (b"[]," * 270_000): "values in all",
    json.dumps({"rows": [dict.fromkeys(range(40_000), 1)]}).encode(): "values in all",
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
    b'{"rows": null}': '"text" or "rows"',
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
