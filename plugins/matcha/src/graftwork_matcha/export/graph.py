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
"""The highest versions that standalone Piper's onnxruntime 1.14 reads. They also suit phones and home servers."""


class _Part(nn.Module):
    """`torch.export` needs a module that holds the weights that `function` uses."""

    def __init__(self, function: Callable[..., Any], weights: nn.Module) -> None:
        super().__init__()
        self.weights = weights
        self._function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(*inputs)


def export_part(part: nn.Module, examples: tuple[Tensor, ...], name: str) -> Any:
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if example.numel() > 3 else None for example in examples)
    with _quiet(), torch.no_grad():
        program = torch.export.export(part.eval(), examples, dynamic_shapes=(shapes,), strict=False)
        exported: Any = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
    graph = exported.model_proto.graph
    _add_prefix(graph, f"{name}/")
    return graph


def _as_model(graph: Any) -> Any:
    from onnx import helper

    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, producer_name="graftwork", opset_imports=opsets, ir_version=_IR_VERSION)


def _quantize(graph: Any) -> Any:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "part.onnx")
        # `reduce_range` uses seven bits, because sums of 8-bit products overflow on processors without VNNI.
        quantize_dynamic(_as_model(graph), path, ["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(path).graph


class Graph:
    """Nodes in the order in which they are added. Values are known by their names."""

    def __init__(self) -> None:
        self._inputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, name: str, dtype: type, *shape: int | str) -> str:
        self._inputs.append(declared(name, dtype, *shape))
        return name

    def add(self, operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        from onnx import helper

        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, name: str, value: Any, dtype: type = np.float32) -> str:
        from onnx import numpy_helper

        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def call(
        self,
        function: Callable[..., Any],
        weights: nn.Module,
        inputs: Mapping[str, Tensor],
        *outputs: str,
        int8: bool = False,
    ) -> None:
        """Export `function` on these example `inputs`. Those that are longer than 3 may have any length.

        Its results get the names `outputs`. It may return fewer results than there are names.
        """
        graph = export_part(_Part(function, weights), tuple(inputs.values()), outputs[0])
        if int8:
            graph = _quantize(graph)
        for name, entry in zip(inputs, graph.input, strict=True):
            self.add("Identity", [name], entry.name)
        self._nodes += graph.node
        self._constants += graph.initializer
        for name, entry in zip(outputs, graph.output, strict=False):
            self.add("Identity", [entry.name], name)

    def finish(self, name: str, *outputs: Any) -> Any:
        from onnx import helper

        used = set(_inputs_of(self._nodes))  # runtimes warn of constants that the exporter left unused
        constants = [constant for constant in self._constants if constant.name in used]
        return helper.make_graph(self._nodes, name, self._inputs, outputs, constants)

    def save(self, path: Path, output: Any, metadata: Mapping[str, object]) -> None:
        from onnx import helper

        model = _as_model(self.finish("matcha", output))
        helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        path.write_bytes(model.SerializeToString())


def declared(name: str, dtype: type, *shape: int | str) -> Any:
    from onnx import helper

    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def add_synthesis(graph: Graph, model: MatchaModel, mel: Mel, int8: bool, pitch_shift: float = 0.0) -> None:
    """From `tokens` [T], and `speaker`, `steps`, `temperature` and `length_scale` [1], to `mel` [frames, bins].

    A model with explicit pitch also gives `pitch` [frames, 2].
    `int8` is for the decoder, which does most of the work. In the encoder it would change the durations.
    """

    def first_guess(tokens: Tensor, speaker: Tensor, length_scale: Tensor) -> Any:
        encoded = model.encode(tokens, OneClip(tokens.shape[0]), speaker)
        path = token_of_each_frame(to_durations(encoded.log_durations, length_scale))
        frames = OneClip(path.shape[0])
        pitch = model.pitch(encoded, path, frames, pitch_shift)
        guess = model.first_guess(encoded, path, frames, pitch)
        return guess if pitch is None else (guess, pitch)

    def euler_step(noisy: Tensor, guess: Tensor, speaker: Tensor, step: Tensor, steps: Tensor) -> Tensor:
        voices = model.speaker_embeddings(model.voices, speaker)
        return noisy + model.decoder(noisy, guess, OneClip(noisy.shape[0]), step / steps, voices) / steps

    speaker, frames = torch.tensor([0]), torch.zeros(11, mel.bins)
    examples = {"tokens": torch.tensor([0] * 9), "speaker": speaker, "length_scale": torch.ones(1)}
    graph.call(first_guess, model, examples, "guess", "pitch")
    graph.add("Mul", [graph.add("RandomNormalLike", ["guess"], "noise"), "temperature"], "start")

    # ONNX gives a loop's body the iteration, a condition and the carried value, and takes back the last two.
    body = Graph()
    body.input("step", np.int64)
    body.add("Identity", [body.input("goes_on", np.bool_)], "still_goes_on")
    body.input("noisy", np.float32, "frames", mel.bins)
    examples = {"noisy": frames, "guess": frames.clone(), "speaker": speaker}
    examples |= {"step": torch.tensor(0), "steps": torch.tensor([1])}
    body.call(euler_step, model, examples, "advanced", int8=int8)
    advanced = declared("advanced", np.float32, "frames", mel.bins)
    loop = body.finish("flow", declared("still_goes_on", np.bool_), advanced)
    result = graph.add("Loop", [graph.add("Squeeze", ["steps"], "count"), "", "start"], "flowed", body=loop)
    if contrast := model.contrast:
        graph.call(lambda mels: contrast(mels, OneClip(mels.shape[0])), contrast, {result: frames}, "contrasted")
        result = "contrasted"
    scaled = graph.add("Mul", [result, graph.constant("std", mel.std)], "scaled")
    graph.add("Add", [scaled, graph.constant("mean", mel.mean)], "mel")


def _inputs_of(nodes: Sequence[Any]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs_of(attribute.g.node)


def _add_prefix(graph: Any, prefix: str) -> None:
    """Give every value a name that no other part has, and drop the stack traces, which hold local file paths."""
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
                _add_prefix(attribute.g, prefix)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's messages about its internals. `verify` checks its result."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
