"""Called from Python, graftwork leaves its host as it found it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toy import Toy

import graftwork
from graftwork import progress


def test_each_public_call_leaves_the_host_as_it_was(tmp_path):
    """In a process of its own, so that the first import and the first use of each library count."""
    script = Path(__file__).with_name("host_state.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(script.parents[1]), *sys.path])}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    changes = json.loads(done.stdout)
    assert len(changes) > 10
    assert {call: changed for call, changed in changes.items() if changed} == {}


def test_a_second_ctrl_c_is_the_hosts_to_handle(train):
    class Impatient(Toy):
        def loss(self, model, batch, step):
            if step.number == 2:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            return super().loss(model, batch, step)

    with pytest.raises(KeyboardInterrupt) as stop:
        train("run", task=Impatient)
    assert not isinstance(stop.value, graftwork.Interrupted)


def on_screen(written):
    """What is left to see, where a carriage return starts to overwrite its line."""
    shown = []
    for line in written.split("\n"):
        text = ""
        for part in line.split("\r"):
            text = part + text[len(part) :]
        shown.append(text.rstrip())
    return shown


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_the_bar_is_one_line_that_makes_way_for_messages(place, train, monkeypatch):
    written, streams = [], []

    class Stream:
        __module__ = "ipykernel.iostream" if place == "notebook" else __name__
        write, flush, isatty = written.append, list, lambda _: place == "terminal"

    class Debugged(Toy):
        def loss(self, model, batch, step):
            streams.append((sys.stdout, sys.stderr))
            return super().loss(model, batch, step)

    monkeypatch.setattr(sys, "stderr", Stream())
    train("run", "train.steps=4", "train.evaluate_every=2", task=Debugged)
    text = "".join(written)
    assert re.search(r"\rTraining \[####------------\] 1/4  loss", text)
    assert "\x1b" not in text
    assert set(streams) == {(sys.stdout, sys.stderr)}  # a debugger talks to the real ones
    shown = on_screen(text)
    assert [line for line in shown if "[#" in line or "examples/s" in line] == []
    assert [line[:17] for line in shown if "validation" in line] == ["step 2 validation", "step 4 validation"]
    assert progress.log.filters == []
