import gc
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """The imported libraries hold a million objects, and each full garbage collection would walk through them all."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(items):
    """The files at the top have the longest tests. Started last, one of them would leave the other workers idle."""
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["GRAFTWORK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """`fsync` matters only if the power fails. Killing a process loses nothing without it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _own_messages():
    """Messages go to standard error, as they do for users: read them with `capsys`, or from `cli`."""
    from graftwork.progress import show_messages

    logging.getLogger("graftwork").handlers.clear()
    show_messages()


@pytest.fixture(autouse=True)
def _no_edited_modules(monkeypatch):
    """A process that has loaded a module and then edited it reuses no cache, and some tests do that."""
    monkeypatch.setattr("graftwork.prepared.code_stamps._first_seen", {})


@pytest.fixture(scope="session")
def shared_data():
    """`shared_data("digits")`: real data that lies beside the checkout. Skips where it is absent."""

    def find(name):
        path = Path(__file__).parents[2] / "shared" / "data" / name
        if not path.exists():
            pytest.skip(f"the data set {name} is not in ../shared/data")
        return path

    return find


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process: `cli("train", "x", "--data", path)`."""
    from graftwork.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of ids: a gzip header holds the time, and workers must collect the same ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def _no_whisper():
    """`evaluate` of a speech run goes on without word errors, as it does offline. Tests of those put it back."""
    from graftwork import UserError
    from graftwork_audio import judging

    def absent(name="the speaker encoder", device=None):
        raise UserError(f"the tests do not load {name}.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judging, "Transcriber", absent)
        patch.setattr(judging, "VoiceEncoder", absent)
        yield


@pytest.fixture(scope="session", autouse=True)
def _export_equal_parts_once():
    """Matcha's formats share the parts of their graphs, and each takes torch seconds to export."""
    import hashlib

    from graftwork_matcha.export import graph

    parts, export_part = {}, graph.export_part

    def remembering(part, examples, name):
        digest = hashlib.sha256(repr([name, part, [example.shape for example in examples]]).encode())
        for tensor in [*part.parameters(), *part.buffers()]:
            digest.update(tensor.detach().numpy().tobytes())
        if digest.digest() not in parts:
            parts[digest.digest()] = export_part(part, examples, name)
        return parts[digest.digest()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "export_part", remembering)
        yield
