"""The page in headless Chromium, driven over the DevTools protocol on a pair of pipes."""

import json
import os
import shutil
import subprocess

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --remote-debugging-pipe --autoplay-policy=no-user-gesture-required --mute-audio"
)
HOSTILE = "<img src=x onerror=\"document.title='hit'\"><script>document.title='hit'<∕script>&amp; é"

pytestmark = pytest.mark.skipif(not CHROMIUM or os.name == "nt", reason="needs Chromium on the PATH, and a POSIX shell")


class Browser:
    def __init__(self, process):
        self.process, self.events, self.session = process, [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def receive(self):
        message = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "Chromium has ended"
            message += byte
        return json.loads(message)

    def call(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        self.process.stdin.flush()
        while "id" not in (message := self.receive()):
            self.events.append(message)
        return message["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, file):
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self.receive())

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def point_at(self, selector, across=0.5):
        box = self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")
        x, y = box["x"] + across * box["width"], box["y"] + box["height"] / 2
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def assert_quiet(self, file):
        requested = {sent["request"]["url"] for sent in self.seen("Network.requestWillBeSent")}
        assert [url for url in requested if not url.startswith("data:")] == [file.as_uri()]
        assert not self.seen("Log.entryAdded") and not self.seen("Runtime.exceptionThrown")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it does not start as root otherwise
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


def test_one_run(browser, train):
    note = HOSTILE.replace("∕", "/")
    run = train(f"task.note={note}", name=HOSTILE)
    browser.open(run.path / "report.html")
    assert browser.evaluate("[document.title, document.querySelector('h1').innerText]") == [
        f"{HOSTILE} · graftwork",
        HOSTILE,
    ]
    assert browser.evaluate("document.body.innerText").count(note) == 2  # the setting and the transcript
    assert browser.evaluate("[...document.images].map(image => image.naturalWidth)") == [40] * 3

    visible = "[...document.querySelectorAll('section')].filter(s => s.offsetHeight).map(s => s.firstChild.textContent)"
    assert browser.evaluate(visible) == [f"step {run.best()[0]} (best)"] != ["step 2 (best)"]
    browser.evaluate("document.querySelector('button').click()")
    assert browser.evaluate(visible) == ["step 2"]
    assert (
        browser.evaluate("(audio => audio.play().then(() => audio.duration))(document.querySelector('audio'))") == 0.5
    )

    browser.point_at("svg[data-axis]", across=0.95)
    last = list(run.metrics())[-1]
    assert browser.evaluate("readout.innerText") == f"● validation: {last['hits@1']:.5g} at step 6"
    browser.assert_quiet(run.path / "report.html")


def test_several_runs_on_a_phone(browser, write_run, cli, tmp_path):
    rows = [{"step": step, "split": "train", HOSTILE: 1 / step} for step in (1, 2)]
    runs = [write_run(HOSTILE, rows, lr=HOSTILE), write_run("plain", rows, lr=1)]
    cli("report", *runs, "--out", tmp_path / "both.html")
    browser.call("Emulation.setDeviceMetricsOverride", width=360, height=800, deviceScaleFactor=1, mobile=False)
    browser.open(tmp_path / "both.html")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    browser.point_at(".run", across=0.1)
    assert browser.evaluate("[...document.querySelectorAll('.dimmed')].map(line => line.dataset.label)") == ["plain"]
    browser.point_at("svg[data-axis]", across=0.95)
    assert f"{HOSTILE}: 0.5 at step 2" in browser.evaluate("readout.innerText")
    assert browser.evaluate("[document.images.length, document.scripts.length]") == [0, 1]
    browser.assert_quiet(tmp_path / "both.html")
