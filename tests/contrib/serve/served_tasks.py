"""Tasks of each kind of output, whose answers can be worked out by hand. Also a plugin file."""

import io
import math
import threading
import time
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
import torch

import graftwork
from graftwork import Example, Output, UserError, setting

RATE = 22050
PITCHES = {"ann": 440, "nova": 660, "": 220}


class Options(graftwork.Settings):
    side: Literal["query", "document"] = setting("document", "Which side.")
    scale: float = setting(1.0, "Multiplies the answer.", gt=0)
    seed: int = setting(0, "Unused.")
    prefix: str = setting("", "Any text.")
    weights: Path | None = setting(None, "A file.")
    extras: list[Path] = setting([], "Files.")


class ServedSilent(graftwork.Task):
    def read(self, source):
        return [Example({"x": 1.0}, place) for place, _ in source.lines()]

    def build(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return model(batch["x"][:, None])[:, 0].square()


class ServedEcho(ServedSilent):
    PredictOptions = Options
    file_fields = ("reference_clip",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches, self.gate = [], threading.Event()
        self.gate.set()
        self.looping, self.released = [], set()

    def predict(self, model, rows, options):
        self.batches.append([row.text("text") for row in rows])
        assert self.gate.wait(60)
        for row in rows:
            text = row.text("text")
            if text == "refused":
                raise UserError(f"{row.place}: this text is refused.")
            if text == "crash":
                raise KeyError("/secret/path")
            if text == "slow":  # until the test, in another process, has made the file
                options.weights.with_suffix(".began").touch()
                while not options.weights.exists():
                    time.sleep(0.01)
            if text.startswith("long"):
                self.loop(model, text)
            yield self.answer(row, text, options)

    def loop(self, model, text):
        """As a solver does, until the test releases this text."""
        self.looping.append(text)
        try:
            while text not in self.released:
                model(torch.zeros(1))
                time.sleep(0.001)
        finally:
            self.looping.remove(text)

    def answer(self, row, text, options):
        length = math.nan if text == "nan" else np.float32(len(text) * options.scale)
        return Output({"said": options.prefix + text, "length": length, "id": row.text("id")}, {".txt": text.encode()})


class ServedEmbedding(ServedEcho):
    output = "embedding"

    def answer(self, row, text, options):
        vector = [len(text) / 4, text.count("a"), -1.5 if options.side == "query" else 1.5]
        return Output({"embedding": vector, "tokens": len(text.split())})


class ServedNoise(ServedEcho):
    """Draws from torch's global generator, before and after its long work."""

    def predict(self, model, rows, options):
        for row in rows:
            torch.manual_seed(options.seed)
            draws = [torch.rand(()).item()]
            if row.text("text") == "long":
                self.loop(model, "long")
            yield Output({"draws": [*draws, torch.rand(()).item()]})


class SpeechOptions(graftwork.Settings):
    speaker: str | None = setting(None, "Who speaks.")
    batch_size: int = setting(16, "Sentences at once.", ge=1)
    length_scale: float = setting(1.0, "Slower above 1.", gt=0)


class ServedSpeech(ServedEcho):
    """A tone at the speaker's pitch, a tenth of a second for each character."""

    output = "audio"
    PredictOptions = SpeechOptions

    def answer(self, row, text, options):
        speaker = row.text("speaker") or options.speaker or ""
        if speaker not in PITCHES:
            raise UserError(f'{row.place}: the speaker "{speaker}" is unknown.')
        seconds, wav = np.arange(round(RATE * len(text) * options.length_scale / 10)) / RATE, io.BytesIO()
        soundfile.write(wav, 0.5 * np.sin(2 * np.pi * PITCHES[speaker] * seconds), RATE, format="WAV")
        return Output({"batch_size": options.batch_size}, {".wav": wav.getvalue()})
