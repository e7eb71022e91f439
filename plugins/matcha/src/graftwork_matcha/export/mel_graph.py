"""The format `onnx`: one graph from a sentence's tokens to its mel."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Exporter, Run
from graftwork_audio.runtime import onnx_session
from graftwork_matcha.export.graph import Graph, add_synthesis, declared
from graftwork_matcha.settings import GraphOptions, SynthesisOptions
from graftwork_matcha.synthesis import Sentence, synthesise

FORMAT_VERSION = 1
TOLERANCES = {"fp32": 5e-3, "int8": 0.5}
"""The largest error of any log-mel bin.

A briefly trained `small` voice had 0.000003 in fp32 and 0.055 in int8. With its int8 weights shuffled, it had 1.4.
"""
SAMPLE_SCALE = 1.25
"""Exact in binary, so that no rounding moves a frame."""


def sample_sentences(task: Any) -> Iterator[Sentence]:
    """Of other lengths than the export saw, and by the last speaker too."""
    rows = list({symbol: row for row, symbol in enumerate(task.front_end.symbols) if row}.values())
    for length, speaker in ((1, 0), (6, 0), (13, max(0, len(task.speakers) - 1))):
        tokens = [0] * (2 * length + 1)
        tokens[1::2] = [rows[7 * number % len(rows)] for number in range(length)]
        yield Sentence(tokens, speaker)


def mel_difference(run: Run, sentence: Sentence, steps: int, found: np.ndarray, pitch_shift: float = 0.0) -> float:
    """From the trained model's mel, without noise."""
    task: Any = run.task
    model: Any = run.model
    options = SynthesisOptions(steps=steps, temperature=0, length_scale=SAMPLE_SCALE, pitch_shift=pitch_shift)
    with run.inferring():
        (speech,) = synthesise(model, [sentence], options)
    expected = task.mel.denormalise(speech.mel).cpu().numpy()
    return float(np.abs(found - expected).max()) if found.shape == expected.shape else np.inf


class Onnx(Exporter):
    Options = GraphOptions

    def write(self, run: Run, path: Path) -> None:
        task: Any = run.task
        model: Any = run.merged()
        graph, inputs = Graph(), [declared("tokens", np.int64, ["tokens"])]
        if len(task.speakers) > 1:
            inputs.append(declared("speaker", np.int64, [1]))
        else:
            graph.constant("speaker", [0], np.int64)
        inputs.append(declared("steps", np.int64, [1]))
        inputs += [declared(name, np.float32, [1]) for name in ("temperature", "length_scale")]
        add_synthesis(graph, model, task.mel, self.options.precision == "int8")
        about = {
            "version": FORMAT_VERSION,
            "front_end": task.front_end.kind,
            "language": task.front_end.language,
            "symbols": task.front_end.symbols,
            "speakers": task.speakers.names,
            "mel": asdict(task.mel),
        }
        output = declared("mel", np.float32, ["frames", task.mel.bins])
        path.write_bytes(graph.model(inputs, output, {"graftwork": json.dumps(about)}).SerializeToString())

    def verify(self, run: Run, path: Path) -> float:
        import onnx

        self.tolerance = TOLERANCES[self.options.precision]
        session, differences = onnx_session(onnx.load(path, format="protobuf").SerializeToString()), []
        for sentence, steps in zip(sample_sentences(run.task), (1, 3, 10), strict=True):
            feed = {"tokens": np.array(sentence.tokens, np.int64), "speaker": np.array([sentence.speaker], np.int64)}
            feed |= {
                "steps": np.array([steps], np.int64),
                "temperature": np.array([0], np.float32),
                "length_scale": np.array([SAMPLE_SCALE], np.float32),
            }
            (found,) = session.run(None, {entry.name: feed[entry.name] for entry in session.get_inputs()})
            differences.append(mel_difference(run, sentence, steps, found))
        return float(np.max(differences))
