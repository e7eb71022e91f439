"""One ONNX graph from a sentence's tokens to its mel."""

from __future__ import annotations

import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork import Exporter, Run, UserError
from graftwork_audio.mels import Mel
from graftwork_matcha.alignment import token_of_each_frame
from graftwork_matcha.clips import OneClip
from graftwork_matcha.model import MatchaModel, to_durations
from graftwork_matcha.settings import SynthesisOptions
from graftwork_matcha.synthesis import Sentence, synthesise

FORMAT_VERSION = 1
STEPS = 10
_INPUTS = ("tokens", "speaker", "temperature", "length_scale")


class _Graph(nn.Module):
    def __init__(self, model: MatchaModel, mel: Mel) -> None:
        super().__init__()
        self.model, self.mel = model, mel

    def forward(self, tokens: Tensor, speaker: Tensor, temperature: Tensor, length_scale: Tensor) -> Tensor:
        means, log_durations, voices = self.model.encode(tokens, _clip_of(tokens), speaker)
        path = token_of_each_frame(to_durations(log_durations, length_scale))
        aligned = means.index_select(0, path)
        noise = torch.randn_like(aligned) * temperature
        return self.mel.denormalise(self.model.flow(noise, aligned, _clip_of(path), voices, STEPS))


def _clip_of(rows: Tensor) -> OneClip:
    return OneClip(torch.ones_like(rows).sum())


def _example(task: Any, length: int, speaker: int) -> tuple[Tensor, ...]:
    """`length` symbols with their blanks, without noise. The scale is exact in binary, so no rounding moves a frame."""
    tokens = torch.zeros(2 * length + 1, dtype=torch.int64)
    tokens[1::2] = 1 + 7 * torch.arange(length) % (len(task.front_end.symbols) - 1)
    return tokens, torch.tensor([speaker]), torch.tensor([0.0]), torch.tensor([1.25])


class OnnxExporter(Exporter):
    tolerance = 5e-3  # in log-mel, after ten passes through the decoder

    def write(self, run: Run, path: Path) -> None:
        try:
            import onnx
            import onnxruntime  # noqa: F401  (its absence should be told before the work)
        except ImportError as error:
            raise UserError("--format onnx needs an extra: pip install 'graftwork-matcha[onnx]'") from error
        task: Any = run.task
        merged: Any = run.merged()
        with warnings.catch_warnings(), torch.no_grad():
            # The tracer warns of every Python number, and `verify` shows that none depends on the length.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                _Graph(merged, task.mel).eval(),
                _example(task, 4, 0),
                str(path),
                input_names=_INPUTS,
                output_names=["mel"],
                dynamic_axes={"tokens": {0: "tokens"}, "mel": {0: "frames"}},
                opset_version=17,
                dynamo=False,
            )
        about = {
            "version": FORMAT_VERSION,
            "steps": STEPS,
            "front_end": task.front_end.kind,
            "symbols": task.front_end.symbols,
            "speakers": task.speakers.names,
            "mel": asdict(task.mel),
        }
        graph = onnx.load(path, format="protobuf")
        onnx.helper.set_model_props(graph, {"graftwork": json.dumps(about)})
        onnx.save(graph, path, format="protobuf")

    def verify(self, run: Run, path: Path) -> float:
        import onnxruntime

        task: Any = run.task
        model: Any = run.model
        session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        wanted = {entry.name for entry in session.get_inputs()}  # one speaker needs no input
        differences = []
        for length, speaker in ((1, 0), (6, 0), (13, max(0, len(task.speakers) - 1))):
            inputs = _example(task, length, speaker)
            feed = {name: value.numpy() for name, value in zip(_INPUTS, inputs, strict=True) if name in wanted}
            options = SynthesisOptions(steps=STEPS, temperature=0, length_scale=float(inputs[3]))
            with run.inferring():
                (speech,) = synthesise(model, [Sentence(inputs[0].tolist(), speaker)], options)
            expected, (found,) = task.mel.denormalise(speech.mel).cpu().numpy(), session.run(None, feed)
            differences.append(np.abs(found - expected).max() if found.shape == expected.shape else np.inf)
        return float(np.max(differences))
