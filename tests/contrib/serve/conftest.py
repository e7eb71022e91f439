import functools
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import graftwork
from graftwork_serve.app import build_app
from graftwork_serve.limits import Limits
from graftwork_serve.listening import listen, resolve, url_of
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


@pytest.fixture
def serving(served_run):
    """Starts a real server on loopback, in a thread: of a kind of served_tasks.py, or of any run's path."""
    with ExitStack() as stack:

        def start(kind="echo", options=(), key=None, grace=60, **limits):
            run = graftwork.load(kind if isinstance(kind, Path) else served_run(kind))
            service = stack.enter_context(Service(run, options, Limits.of(run.task.output, **limits)))
            listener = stack.enter_context(listen(resolve("127.0.0.1", 0)))
            url, server = url_of(listener), Server(build_app(service, key, local_only=not key), service, grace)
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            if hasattr(run.task, "gate"):
                stack.callback(run.task.gate.set)
            # verify=False only spares loading certificates, which plain HTTP has no use for.
            client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60))
            address = listener.getsockname()
            return SimpleNamespace(url=url, http=client, run=run, task=run.task, address=address, uvicorn=server)

        yield start
