import io
import json
import wave
from pathlib import Path

import pytest
import torch
from PIL import Image

import graftwork
from graftwork import Evaluation, Example, Monitor


def picture(shade):
    out = io.BytesIO()
    Image.new("L", (40, 10), shade).save(out, "PNG")
    return out.getvalue()


def sound(frames):
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(b"\x00\x10" * frames)
    return out.getvalue()


class ReportedSettings(graftwork.Settings):
    note: str = graftwork.setting("", "Any text.")


class Reported(graftwork.Task):
    """Two terms, a metric to maximise, a picture, a sound and a transcript."""

    Settings = ReportedSettings
    monitor = Monitor("hits@1", "max")
    defaults = {"train.steps": 6, "train.batch_size": 4, "train.log_every": 1, "train.evaluate_every": 2}
    defaults |= {"train.holdout": 0.3, "train.precision": "fp32", "optimizer.lr": 0.05}
    fail_at = None

    def read(self, source):
        return [Example({"x": float(line)}, place) for place, line in source.lines()]

    def build(self):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.ones_(model.weight)  # so that the metric improves with every step, and with the learning rate
        return model

    def loss(self, model, batch, step):
        if step.number == Reported.fail_at:
            raise ValueError("a crash")
        out = model(batch["x"][:, None])[:, 0]
        return {"square": out.square(), "distance": out.abs()}

    def evaluate(self, model, dataset, context):
        media = {"mel-0.png": picture(9), "said-0.wav": sound(4000), "text-0.txt": self.settings.note.encode()}
        return Evaluation({"hits@1": -model.weight.abs().item()}, media)


@pytest.fixture(autouse=True)
def _no_loggers(monkeypatch):
    monkeypatch.delenv("GRAFTWORK_LOGGERS", raising=False)


@pytest.fixture
def reported():
    return Reported


@pytest.fixture
def train(tmp_path):
    def run(*settings, name="run"):
        (tmp_path / "data.txt").write_text("".join(f"{number / 10}\n" for number in range(20)))
        return graftwork.train(Reported, tmp_path / "data.txt", out=tmp_path / name, settings=settings)

    return run


@pytest.fixture
def write_run(tmp_path):
    """A run in progress, without training: its manifest and any lines of metrics."""

    def write(name, rows=(), **settings) -> Path:
        (run := tmp_path / name).mkdir(parents=True)
        manifest = {"format_version": 1, "status": "running", "base": None, "data": {}, "versions": {"torch": "2.9"}}
        manifest["settings"] = {"task": {"name": "written"}, "adapter": None, "optimizer": {"name": "sgd", **settings}}
        (run / "run.json").write_text(json.dumps(manifest))
        with (run / "metrics.jsonl").open("w") as file:
            file.writelines(row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows)
        return run

    return write
