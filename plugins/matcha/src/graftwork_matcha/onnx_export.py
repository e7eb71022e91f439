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
_INPUTS = ("tokens", "speaker", "steps", "temperature", "length_scale")


class _Parts(nn.Module):
    """What is traced: all that comes before the flow, and one step of it."""

    def __init__(self, model: MatchaModel) -> None:
        super().__init__()
        self.model = model

    def aligned_means(self, tokens: Tensor, speaker: Tensor, length_scale: Tensor) -> Tensor:
        means, log_durations, _ = self.model.encode(tokens, _clip_of(tokens), speaker)
        return means.index_select(0, token_of_each_frame(to_durations(log_durations, length_scale)))

    def velocity(self, mel: Tensor, means: Tensor, speaker: Tensor, time: Tensor) -> Tensor:
        voices = None if self.model.voices is None else self.model.voices(speaker)
        return self.model.decoder(mel, means, _clip_of(mel[:, 0]), time, voices)


class _Graph(nn.Module):
    """What is scripted, so that the flow stays a loop: the decoder is in the file once, and steps are an input."""

    def __init__(self, parts: nn.Module, mel: Mel) -> None:
        super().__init__()
        self.parts: Any = parts
        self.mean, self.std = mel.mean, mel.std

    def forward(
        self, tokens: Tensor, speaker: Tensor, steps: Tensor, temperature: Tensor, length_scale: Tensor
    ) -> Tensor:
        means = self.parts.aligned_means(tokens, speaker, length_scale)
        mel, time = torch.randn_like(means) * temperature, torch.zeros(1)
        for _ in range(int(steps[0])):
            mel = mel + self.parts.velocity(mel, means, speaker, time) / steps.float()
            time = time + 1 / steps.float()
        return mel * self.std + self.mean


def _clip_of(rows: Tensor) -> OneClip:
    return OneClip(torch.ones_like(rows, dtype=torch.int64).sum())


def _example(task: Any, length: int, speaker: int, steps: int) -> tuple[Tensor, ...]:
    """`length` symbols with their blanks, without noise. The scale is exact in binary, so no rounding moves a frame."""
    tokens = torch.zeros(2 * length + 1, dtype=torch.int64)
    tokens[1::2] = 1 + 7 * torch.arange(length) % (len(task.front_end.symbols) - 1)
    return tokens, torch.tensor([speaker]), torch.tensor([steps]), torch.tensor([0.0]), torch.tensor([1.25])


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
            tokens, speaker, _, zero, length_scale = inputs = _example(task, 4, 0, 2)
            mel = torch.zeros(11, task.mel.bins)
            examples = {"aligned_means": (tokens, speaker, length_scale), "velocity": (mel, mel + 1, speaker, zero)}
            parts = torch.jit.trace_module(_Parts(merged).eval(), examples, check_trace=False)
            torch.onnx.export(
                torch.jit.script(_Graph(parts, task.mel).eval()),
                inputs,
                str(path),
                input_names=list(_INPUTS),
                output_names=["mel"],
                dynamic_axes={"tokens": {0: "tokens"}, "mel": {0: "frames"}},
                opset_version=17,
                dynamo=False,
            )
        about = {
            "version": FORMAT_VERSION,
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
        for length, speaker, steps in ((1, 0, 1), (6, 0, 3), (13, max(0, len(task.speakers) - 1), 10)):
            inputs = _example(task, length, speaker, steps)
            feed = {name: value.numpy() for name, value in zip(_INPUTS, inputs, strict=True) if name in wanted}
            options = SynthesisOptions(steps=steps, temperature=0, length_scale=float(inputs[-1]))
            with run.inferring():
                (speech,) = synthesise(model, [Sentence(inputs[0].tolist(), speaker)], options)
            expected, (found,) = task.mel.denormalise(speech.mel).cpu().numpy(), session.run(None, feed)
            differences.append(np.abs(found - expected).max() if found.shape == expected.shape else np.inf)
        return float(np.max(differences))
