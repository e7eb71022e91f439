"""A task whose score is known from its settings. Also a plugin file."""

import os
import time
from pathlib import Path

import torch

import graftwork
from graftwork import Evaluation, Example, Monitor, setting


class SweptSettings(graftwork.Settings):
    x: float = setting(0.0, "The score is highest at 3. At 13 the second step raises.")
    layers: int = setting(1, "A whole number.", ge=1)
    note: str = setting("", "Any text.")


class Swept(graftwork.Task):
    Settings = SweptSettings
    monitor = Monitor("score", "max")
    defaults = {"train.steps": 2, "train.batch_size": 2, "train.precision": "fp32", "train.holdout": 0.3}

    def read(self, source):
        return [Example({"value": float(line)}, place) for place, line in source.lines()]

    def build(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        if self.settings.x == 13 and step.number == 2:
            raise ValueError("thirteen is unlucky")
        if (marker := os.environ.get("SWEPT_SLOWLY")) and step.number:
            Path(marker).write_text(str(os.getpid()))
            time.sleep(0.2)
        return model(batch["value"][:, None])[:, 0].square()

    def evaluate(self, model, dataset, context):
        return Evaluation({"score": -((self.settings.x - 3) ** 2)})
