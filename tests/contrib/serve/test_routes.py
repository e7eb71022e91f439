"""Routes that a plugin adds."""

import asyncio
import base64
import re
import threading
import time
from pathlib import Path

import pytest
import torch
from starlette.requests import Request

import graftwork
from graftwork import UserError
from graftwork.registry import get_registry
from graftwork_serve import calls
from graftwork_serve.limits import Limits
from graftwork_serve.service import Service


@pytest.fixture
def documented_plugin(served_run, tmp_path, monkeypatch):
    for name in ("offers", "plugins", "unpackaged"):  # the servers of other tests must not get the route
        monkeypatch.setattr(get_registry(), name, list(getattr(get_registry(), name)))
    page = (Path(__file__).parents[3] / "docs/serve.md").read_text("utf-8")
    (tmp_path / "shouting.py").write_text(re.search(r'title="shouting.py"\n(.*?)```', page, re.DOTALL)[1])
    graftwork.register(tmp_path / "shouting.py")


def test_the_documented_route_predicts_refuses_and_needs_the_key(documented_plugin, serving):
    server = serving(key="secret")

    def shout(text, key="secret"):
        return server.http.get("/shout", params={"text": text}, headers={"Authorization": f"Bearer {key}"})

    (expected,) = server.run.predict("seven")
    assert shout("seven").json() == {name: str(value).upper() for name, value in expected.values.items()}
    assert shout("seven", key="wrong").status_code == 401
    for text, cause in (("SEVEN", "in capital letters already"), ("refused", "this text is refused")):
        refused = shout(text)
        assert refused.status_code == 422 and cause in refused.json()["error"]["message"]
    assert "/shout" in server.http.get("/openapi.json").json()["paths"]


def connected():
    return Request({"type": "http"}, asyncio.Event().wait)


def test_a_stream_that_is_displaced_and_started_again_repeats_no_piece(served_run, monkeypatch):
    monkeypatch.setattr(calls, "TURN_SECONDS", 0.005)
    run, starts, released = graftwork.load(served_run("echo")), [], threading.Event()

    def count(row, options, send):
        starts.append(row["text"])
        send(0)
        while not released.is_set():
            run.predictor(torch.ones(1))
            time.sleep(0.001)
        send(options.scale)

    async def collect(service, text):
        return [piece async for piece in service.stream(connected(), count, {"text": text}, {"scale": 2})]

    async def crowd(service):
        streams = [asyncio.ensure_future(collect(service, text)) for text in "abcd"]
        while len(starts) < calls.MAX_CALLS:
            await asyncio.sleep(0.01)
        await service.predict(connected(), ["short"], {"scale": 3})
        released.set()
        return await asyncio.gather(*streams)

    with Service(run, [], Limits()) as service:
        assert asyncio.run(asyncio.wait_for(crowd(service), 60)) == [[0, 2]] * 4
    assert starts == [*"abcd", "d"]


def test_a_stream_raises_the_error_of_its_work_after_the_earlier_pieces(served_run):
    pieces = []

    def fail(row, options, send):
        send("first")
        raise UserError("that is all.")

    async def collect(service):
        async for piece in service.stream(connected(), fail, {"text": "a"}, {}):
            pieces.append(piece)

    service = Service(graftwork.load(served_run("echo")), [], Limits())
    with service, pytest.raises(UserError, match="that is all"):
        asyncio.run(collect(service))
    assert pieces == ["first"]


def test_a_stream_takes_an_uploaded_file_and_deletes_it_afterwards(served_run):
    image = b"\x89PNG\r\n\x1a\n" + bytes(20)

    def read(row, options, send):
        path = Path(row["reference_clip"])
        send((path, path.read_bytes()))

    async def collect(service, clip):
        return [piece async for piece in service.stream(connected(), read, {"reference_clip": clip}, {})]

    with Service(graftwork.load(served_run("echo")), [], Limits()) as service:
        ((path, content),) = asyncio.run(collect(service, f"data:image/png;base64,{base64.b64encode(image).decode()}"))
        assert content == image and not path.exists()
        with pytest.raises(UserError, match="names a file"):
            asyncio.run(collect(service, str(path)))
