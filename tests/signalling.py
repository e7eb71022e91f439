"""An observer, for --plugin, that sends a real signal at a chosen step: SIGNAL_AT=NAME:STEP:PID."""

import os
import signal
import time

import graftwork


@graftwork.hookimpl
def graftwork_event(event):
    name, step, pid = os.environ.get("SIGNAL_AT", "none:-1:0").split(":")
    if event.kind == "stepped" and event.step == int(step):
        os.kill(int(pid), getattr(signal, name))
        time.sleep(1)  # until a parent has passed it on, or its death is noticed
