"""The format `onnx`: one graph from a sentence's tokens to its mel."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from graftwork import Exporter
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
"""The `length_scale` of the check. It is exact in binary, so that rounding cannot move a frame."""


def sample_sentences(task: Any) -> Iterator[Sentence]:
    """Sentences to check an export on. Their lengths differ from the traced example's, and one has the last speaker."""
    rows = list({symbol: row for row, symbol in enumerate(task.front_end.symbols) if row}.values())
    for length, speaker in ((1, 0), (6, 0), (13, max(0, len(task.speakers) - 1))):
        yield Sentence(with_blanks([rows[7 * number % len(rows)] for number in range(length)]), speaker)


def with_blanks(ids: list[int]) -> list[int]:
    """Put 0 before, between and after the ids."""
    return [0, *(each for symbol in ids for each in (symbol, 0))]


def run_graph(session: Any, **inputs: Sequence[Any]) -> list[np.ndarray]:
    """Run an onnxruntime session on those of the `inputs` that it takes, converted to the types that it declares."""
    dtypes = {"tensor(int64)": np.int64, "tensor(float)": np.float32}
    return session.run(
        None, {each.name: np.array(inputs[each.name], dtypes[each.type]) for each in session.get_inputs()}
    )


def mel_difference(
    run: Any, sentence: Sentence, steps: int | None, found: np.ndarray, pitch_shift: float = 0.0
) -> float:
    """The largest difference between `found` and the trained model's mel at temperature 0."""
    options = SynthesisOptions(steps=steps, temperature=0, length_scale=SAMPLE_SCALE, pitch_shift=pitch_shift)
    with run.inferring():
        (speech,) = synthesise(run.model, [sentence], options)
    expected = run.task.mel.denormalise(speech.mel).cpu().numpy()
    return np.abs(found - expected).max() if found.shape == expected.shape else np.inf


class Onnx(Exporter):
    Options = GraphOptions

    def write(self, run: Any, path: Path) -> None:
        task = run.task
        graph = Graph()
        graph.input("tokens", np.int64, "tokens")
        if len(task.speakers) > 1:
            graph.input("speaker", np.int64, 1)
        else:
            graph.constant("speaker", [0], np.int64)
        graph.input("steps", np.int64, 1)
        graph.input("temperature", np.float32, 1)
        graph.input("length_scale", np.float32, 1)
        add_synthesis(graph, run.merged(), task.mel, self.options.precision == "int8")
        about = {
            "version": FORMAT_VERSION,
            "front_end": task.front_end.kind,
            "language": task.front_end.language,
            "symbols": task.front_end.symbols,
            "speakers": task.speakers.names,
            "mel": asdict(task.mel),
        }
        graph.save(path, declared("mel", np.float32, "frames", task.mel.bins), {"graftwork": json.dumps(about)})

    def verify(self, run: Any, path: Path) -> float:
        self.tolerance = TOLERANCES[self.options.precision]
        session = onnx_session(path.read_bytes())
        differences = []
        for sentence, steps in zip(sample_sentences(run.task), (1, 3, 10), strict=True):
            (found,) = run_graph(
                session,
                tokens=sentence.tokens,
                speaker=[sentence.speaker],
                steps=[steps],
                temperature=[0],
                length_scale=[SAMPLE_SCALE],
            )
            differences.append(mel_difference(run, sentence, steps, found))
        return float(np.max(differences))
