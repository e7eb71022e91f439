import asyncio
import functools
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import jobs
import pytest

import graftwork
from graftwork_serve.app import build_app
from graftwork_serve.limits import Limits
from graftwork_serve.listening import listen, resolve, url_of
from graftwork_serve.searching import SearchService
from graftwork_serve.server import Server
from graftwork_serve.service import Service


@pytest.fixture(scope="session")
def served_run(tmp_path_factory):
    """`served_run("echo")`: a run of one of served_tasks.py."""
    graftwork.register(Path(__file__).with_name("served_tasks.py"))

    @functools.cache
    def train(kind):
        folder = tmp_path_factory.mktemp(kind)
        (folder / "data.txt").write_text("a\nb\n")
        settings = {"train.steps": 0, "train.evaluate_every": 0, "train.holdout": 0}
        return graftwork.train(f"served_{kind}", folder / "data.txt", out=folder / "<b>&run", settings=settings).path

    return train


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    job, _ = jobs.arguments("rerank", folder := tmp_path_factory.mktemp("rerank"))
    return graftwork.train(**jobs.changed(job, {"train.steps": 1, "train.evaluate_every": 0}), out=folder / "run").path


@pytest.fixture
def serving(served_run, monkeypatch):
    """Starts a real server on loopback, in a thread: of a kind of served_tasks.py, a run or an index."""
    # uvicorn polls ten times a second, which would add up to 0.2 seconds to stopping each server.
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    monkeypatch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hurried))
    with ExitStack() as stack:

        def start(kind="echo", options=(), key=None, grace=60, rerank=None, **limits):
            path, run, task = kind if isinstance(kind, Path) else served_run(kind), None, None
            if (path / "index.json").exists():
                searcher = graftwork.component("searcher", "index")(path, device="cpu", precision="auto", rerank=rerank)
                service = SearchService(searcher, path, Limits(**limits), bool(rerank))
            else:
                task = (run := graftwork.load(path)).task
                service = Service(run, options, Limits.of(task.output, **limits))
            stack.enter_context(service)
            listener = stack.enter_context(listen(resolve("127.0.0.1", 0)))
            url, server = url_of(listener), Server(build_app(service, key, local_only=not key), service, grace)
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            if hasattr(task, "gate"):
                stack.callback(task.gate.set)
            # verify=False only spares loading certificates, which plain HTTP has no use for.
            client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60))
            address = listener.getsockname()
            return SimpleNamespace(url=url, http=client, run=run, task=task, address=address, uvicorn=server)

        yield start
