"""`task.generator_url`, against a server on loopback."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from graftwork import UserError
from graftwork_retrieval.training import endpoint

TEXTS = ["abc def ghi", "jkl mno pqr", "stu vwx yza", "empty bcd efg"]


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It first plays its `script` of statuses, where 0 is too slow, and then asks about each passage's words."""
    state = SimpleNamespace(script=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((dict(self.headers), body))
            status = state.script.pop(0) if state.script else 200
            if not status:
                time.sleep(1.5)
                return
            passage = body["messages"][0]["content"].splitlines()[-1]
            text = None if "empty" in passage else f"<think>Is it so?</think>Question: Why {passage} {body['seed']}?"
            reply = {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": str(self.headers)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("GRAFTWORK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GRAFTWORK_GENERATOR_KEY", "sk-mine")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "elsewhere")
    monkeypatch.setattr(endpoint, "_SECONDS", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{http.server_port}/v1"
        state.settings = [
            "task.generator=tiny:1b",
            f"task.generator_url={url}",
            "task.made_up_queries=8",
            "train.holdout=0",
        ]
        yield state
        http.shutdown()


def test_queries_survive_limits_and_time_outs_and_are_asked_for_once(server, train, write, tmp_path):
    server.script = [429, 0, 503, 429]
    data = write("docs.jsonl", [{"text": text} for text in TEXTS])
    run = train(data, *server.settings, "train.cache=false")
    items = list(run.dataset(data, "train"))
    assert sorted(item["text"].rpartition(" ")[0] for item in items if item["generated"]) == sorted(
        f"Why {text}" for text in TEXTS[:3] * 2
    )
    assert len(server.requests) == 4 + 6 + 2 * 2  # an empty answer is tried twice, and then a span stands in
    assert {headers["authorization"] for headers, _ in server.requests} == {"Bearer sk-mine"}
    assert "elsewhere" not in str(server.requests)
    assert not any(b"sk-mine" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())

    again = train(data, *server.settings, "train.cache=false", name="again")
    assert again.identity == run.identity and len(server.requests) == 14
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="only training sends passages"):
        run.evaluate(data)


@pytest.mark.parametrize(
    ("status", "fix"), [(401, "Set GRAFTWORK_GENERATOR_KEY"), (404, "tiny:1b"), (429, "rate limit")]
)
def test_a_server_that_keeps_refusing_is_one_error_without_the_key(server, status, fix, train, write):
    server.script = [status] * 100
    with pytest.raises(UserError, match=f"task.generator_url=.*{fix}") as error:
        train(write("docs.jsonl", [{"text": text} for text in TEXTS]), *server.settings)
    assert "sk-mine" not in str(error.value)


def test_a_key_in_the_address_is_refused_and_not_repeated(train, write):
    with pytest.raises(UserError, match="GRAFTWORK_GENERATOR_KEY") as error:
        train(write("docs.txt", "abc"), "task.generator=m", "task.generator_url=http://me:sk-mine@127.0.0.1:9/v1")
    assert "sk-mine" not in str(error.value)
