import contextlib
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from graftwork_serve import command


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("GRAFTWORK_API_KEY", raising=False)


def test_mistakes_get_one_message(cli, served_run, tmp_path):
    run = served_run("echo")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            (tmp_path,): "not a run",
            (run, "--port", taken.getsockname()[1]): "it is in use",
            (run, "--port", 0, "scal=1"): 'Did you mean "scale"',
            (run, "--api-key", ""): "not empty",
            (run, "--api-key", "a", "--no-auth"): "Keep one",
            (served_run("silent"), "--port", 0): "does not predict",
        }
        for arguments, cause in mistakes.items():
            result = cli("serve", *arguments)
            assert (result.code, result.out, result.err.count("\n")) == (2, "", 1) and cause in result.err


def test_an_open_address_needs_a_key_or_the_flag(cli, served_run, monkeypatch):
    bound, run = [], served_run("echo")
    monkeypatch.setattr(command, "listen", lambda address: sys.exit(bound.append(address.ip)))  # nothing is opened
    for host in ("0.0.0.0", "::", ""):
        assert "GRAFTWORK_API_KEY" in cli("serve", run, "--host", host).err
    assert not bound
    cli("serve", run)
    cli("serve", run, "--host", "0.0.0.0", "--no-auth")
    monkeypatch.setenv("GRAFTWORK_API_KEY", "sesame")
    cli("serve", run, "--host", "0.0.0.0")
    assert bound == ["127.0.0.1", "0.0.0.0", "0.0.0.0"]


@contextlib.contextmanager
def busy_server(run, go_on, grace):
    """A server in a process of its own, in the middle of a request that lasts until the file `go_on` exists."""
    plugin = Path(__file__).with_name("served_tasks.py")
    arguments = ["serve", run, "--port", "0", f"weights={go_on}", "--plugin", plugin, "--grace", str(grace)]
    with (
        subprocess.Popen([sys.executable, "-m", "graftwork", *arguments], stdout=-1, stderr=-1, text=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        try:
            http = httpx.Client(base_url=server.stdout.readline().strip(), trust_env=False, timeout=120)
            running = pool.submit(http.post, "/predict", json={"text": "slow"})
            while not go_on.with_suffix(".began").exists():
                assert not running.done()
                time.sleep(0.01)
            yield server, http, pool, running
            assert server.wait(60) == 143 and "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_sigterm_finishes_the_requests_in_flight(served_run, tmp_path):
    go_on = tmp_path / "go.on"
    with busy_server(served_run("echo"), go_on, grace=120) as (server, http, pool, running):
        queued = pool.submit(http.post, "/predict", json={"text": "queued"})
        while not http.get("/health").json()["waiting"]:
            assert not queued.done()
            time.sleep(0.01)
        server.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            while True:
                http.get("/health")
                time.sleep(0.02)
        go_on.touch()
        assert [r.result().json()["outputs"][0]["values"]["said"] for r in (running, queued)] == ["slow", "queued"]


def test_sigterm_ends_a_server_whose_task_never_returns(served_run, tmp_path):
    with busy_server(served_run("echo"), tmp_path / "never.made", grace=3) as (server, _, _, running):
        server.send_signal(signal.SIGTERM)
        assert running.result().status_code == 503
