"""A host program that makes each public call, and prints what that has changed of its own state."""

import csv
import gc
import json
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

changes = {}


def state():
    loggers = {name: logging.getLogger(name) for name in ("", "graftwork")}
    backends = torch.backends
    return {
        "generators": pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()]),
        **{f"logger {name}": (it.level, it.propagate, it.handlers[:], it.filters[:]) for name, it in loggers.items()},
        **{f"${name}": value for name, value in os.environ.items()},
        **{f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()},
        "csv": csv.field_size_limit(),
        "threads": [thread.name for thread in threading.enumerate()],
        "streams": (sys.stdout, sys.stderr, sys.excepthook, sys.stdout.encoding, warnings.showwarning),
        "python": (os.getcwd(), sys.path[:], sys.getrecursionlimit(), sys.getswitchinterval(), gc.get_threshold()),
        "torch threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()),
        "determinism": (torch.are_deterministic_algorithms_enabled(), backends.cudnn.benchmark),
        "precision": (backends.fp32_precision, backends.mkldnn.matmul.fp32_precision, backends.mkldnn.enabled),
        "denormals": (torch.tensor(1e-40) * 1).item(),
        "operators": [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "addmm", "native_dropout")],
        "process group": torch.distributed.is_initialized(),
    }


@contextmanager
def watching(call):
    before = state()
    yield
    after = state()
    changes[call] = [name for name in before | after if before.get(name) != after.get(name)]


torch.set_num_threads(2)
with watching("import"):
    import graftwork
with watching("every public name"):
    for name in graftwork.__all__:
        getattr(graftwork, name)

from toy import Toy, write_words  # noqa: E402


class Drawing(Toy):
    """Each of its methods that runs on the host's thread draws, as a task may."""

    def read(self, source):
        random.random()
        return super().read(source)

    def prepare(self, examples):
        np.random.random()
        return super().prepare(examples)

    def exporters(self):
        return {"empty": Empty()}


class Empty(graftwork.Exporter):
    def write(self, run, path):
        path.touch()

    def verify(self, run, path):
        return torch.randn(()).item() * 0


words, settings = write_words(Path("words.jsonl")), ["device=cpu", "device.threads=1", "adapter=lora"]
Path("words.csv").write_text("text,share\nabc,0.3\nba,0.5\n")
Path("hydra.yaml").write_text("defaults: [_self_]\ntrain: {steps: 2}\n")
with watching("resolve_settings"):
    graftwork.resolve_settings(Drawing, config="hydra.yaml")
with watching("check"):
    graftwork.check(Drawing, "words.csv", settings=settings[:2])
with watching("train"):
    graftwork.train(Drawing, words, out="base", config="hydra.yaml", settings=settings[:2])
with watching("train from a run"):
    graftwork.train(Drawing, words, out="run", base="base", config="hydra.yaml", settings=settings)
with watching("resume"):
    graftwork.resume("run", settings=["train.steps=3"])
with watching("a refusal"), suppress(graftwork.UserError):
    graftwork.train(Drawing, [{"text": "", "share": 1}], out="refused")
with watching("load"):
    run = graftwork.load("run")
for name, call in {
    "model": lambda: run.model,
    "predict": lambda: run.predict("abc"),
    "evaluate": lambda: run.evaluate(words),
    "dataset": lambda: run.dataset("words.csv"),
    "merged": run.merged,
    "export": lambda: run.export("empty", "exported"),
}.items():
    with watching(name):
        call()
print(json.dumps(changes))
