"""One ONNX graph from several exported modules, so that the flow stays a loop and the decoder is in the file once."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graftwork_audio.mels import Mel
from graftwork_matcha.alignment import token_of_each_frame
from graftwork_matcha.clips import OneClip
from graftwork_matcha.model import MatchaModel, to_durations

_OPSET, _IR_VERSION = 18, 8
"""Low enough for the runtimes in phones and home servers. The standalone Piper's onnxruntime 1.14 ends at these."""


class _Part(nn.Module):
    def __init__(self, function: Callable[..., Tensor], weights: nn.Module | None) -> None:
        super().__init__()
        self.weights, self._function = weights, [function]  # in a list, or a module would be registered twice

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function[0](*inputs)


def export_part(part: nn.Module, examples: tuple[Tensor, ...], name: str) -> Any:
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if len(example) > 3 else None for example in examples)
    with _quiet(), torch.no_grad():
        program = torch.export.export(part.eval(), examples, dynamic_shapes=(shapes,), strict=False)
        exported: Any = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
    graph = exported.model_proto.graph
    _make_own(graph, f"{name}/")
    return graph


def _in_int8(graph: Any) -> Any:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])
    with tempfile.TemporaryDirectory() as folder:
        # Seven bits: without VNNI, sums of eight would overflow.
        quantize_dynamic(model, path := Path(folder, "part.onnx"), ["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(path).graph


class Graph:
    """Nodes in the order in which they are added. Values are known by their names."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        from onnx import helper

        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, name: str, value: Any, dtype: type = np.float32) -> str:
        from onnx import numpy_helper

        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def call(
        self,
        function: Callable[..., Tensor],
        inputs: Mapping[str, Tensor],
        output: str,
        weights: nn.Module | None = None,
        int8: bool = False,
    ) -> None:
        """Export `function` on these example `inputs`. Those that are longer than 3 may have any length."""
        graph = export_part(_Part(function, weights), tuple(inputs.values()), output)
        graph = _in_int8(graph) if int8 else graph
        for name, entry in zip(inputs, graph.input, strict=True):
            self.add("Identity", [name], entry.name)
        self.nodes += graph.node
        self.constants += graph.initializer
        self.add("Identity", [graph.output[0].name], output)

    def model(self, inputs: Sequence[Any], output: Any, metadata: Mapping[str, object]) -> Any:
        from onnx import helper

        used = set(_inputs_of(self.nodes))  # runtimes warn of the exporter's leftovers
        constants = [constant for constant in self.constants if constant.name in used]
        graph = helper.make_graph(self.nodes, "matcha", inputs, [output], constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, producer_name="graftwork", opset_imports=opsets, ir_version=_IR_VERSION)
        helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        return model


def declared(name: str, dtype: type, shape: Sequence[int | str]) -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def add_synthesis(graph: Graph, model: MatchaModel, mel: Mel, int8: bool, pitch_shift: float = 0.0) -> None:
    """From `tokens` [T], and `speaker`, `steps`, `temperature` and `length_scale` [1], to `mel` [frames, bins].

    A model with explicit pitch also gives `pitch` [frames, 2].
    `int8` is for the decoder, which does most of the work. In the encoder it would change the durations.
    """
    from onnx import TensorProto, helper

    def first_guess(tokens: Tensor, speaker: Tensor, length_scale: Tensor) -> Tensor:
        encoded = model.encode(tokens, OneClip(tokens.shape[0]), speaker)
        path = token_of_each_frame(to_durations(encoded.log_durations, length_scale))
        frames = OneClip(path.shape[0])
        pitch = model.pitch(encoded, path, frames, pitch_shift)
        guess = model.first_guess(encoded, path, frames, pitch)
        return guess if pitch is None else torch.cat([guess, pitch], 1)

    def advance(noisy: Tensor, guess: Tensor, speaker: Tensor, step: Tensor, steps: Tensor) -> Tensor:
        voices = model.vectors(model.voices, speaker)
        velocity: Tensor = model.decoder(noisy, guess, OneClip(noisy.shape[0]), step / steps, voices)
        return noisy + velocity / steps

    def one(dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(1, dtype=dtype)

    examples = {"tokens": torch.zeros(9, dtype=torch.int64), "speaker": one(), "length_scale": one(torch.float32) + 1}
    if model.prosody is None:
        graph.call(first_guess, examples, "guess", model)
    else:
        graph.call(first_guess, examples, "guess_and_pitch", model)
        widths = graph.constant("widths", [mel.bins, 2], np.int64)
        graph.nodes.append(helper.make_node("Split", ["guess_and_pitch", widths], ["guess", "pitch"], axis=1))
    graph.add("Mul", [graph.add("RandomNormalLike", ["guess"], "noise"), "temperature"], "start")

    body = Graph()
    body.add("Reshape", ["iteration", body.constant("one_value", [1], np.int64)], "step")
    frames = {name: torch.zeros(11, mel.bins) for name in ("noisy", "guess")}
    body.call(advance, frames | {"speaker": one(), "step": one(), "steps": one() + 1}, "advanced", model, int8)
    body.add("Identity", ["goes_on"], "still_goes_on")
    shape: list[int | str] = ["frames", mel.bins]
    carried = [
        declared("iteration", np.int64, []),
        declared("goes_on", np.bool_, []),
        declared("noisy", np.float32, shape),
    ]
    results = [declared("still_goes_on", np.bool_, []), declared("advanced", np.float32, shape)]
    loop = helper.make_graph(body.nodes, "flow", carried, results, body.constants)
    count = graph.add("Cast", [graph.add("Squeeze", ["steps"], "count")], "trips", to=TensorProto.INT64)
    graph.add("Loop", [count, graph.constant("always", True, np.bool_), "start"], "flowed", body=loop)
    if (contrast := model.contrast) is None:
        graph.add("Identity", ["flowed"], "normalised")
    else:
        flowed = {"flowed": torch.zeros(11, mel.bins)}
        graph.call(lambda mels: contrast(mels, OneClip(mels.shape[0])), flowed, "normalised", contrast)
    scaled = graph.add("Mul", ["normalised", graph.constant("std", mel.std)], "scaled")
    graph.add("Add", [scaled, graph.constant("mean", mel.mean)], "mel")


def _inputs_of(nodes: Sequence[Any]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs_of(attribute.g.node)


def _make_own(graph: Any, prefix: str) -> None:
    """Give every value a name that no other part has, and drop the stack traces, which hold this machine's paths."""
    del graph.value_info[:]
    for value in [*graph.input, *graph.output, *graph.initializer]:
        value.name = prefix + value.name
    for node in graph.node:
        del node.metadata_props[:]
        node.name = prefix + node.name
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]  # "" is an input that is left out
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _make_own(attribute.g, prefix)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's messages about its internals. `verify` checks its result."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
