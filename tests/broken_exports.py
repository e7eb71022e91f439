"""Ways to break an export in place, for proving that its check notices."""

from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

_WEIGHT_FAULTS = {
    "shuffled": lambda weight: np.random.default_rng(0).permutation(weight.ravel()).reshape(weight.shape),
    "zeroed": np.zeros_like,
    "nan": lambda weight: np.full_like(weight, np.nan) if weight.dtype.kind == "f" else weight,
}


def break_weights(file, fault, chosen=lambda name: True):
    """Change each chosen weight matrix of an ONNX or safetensors file."""

    def changed(name, weight):
        is_matrix = weight.dtype in (np.float32, np.int8) and weight.squeeze().ndim >= 2
        return _WEIGHT_FAULTS[fault](weight) if is_matrix and chosen(name) else weight

    if file.suffix == ".safetensors":
        weights = safetensors.numpy.load(file.read_bytes())
        weights = {name: changed(name, weight) for name, weight in weights.items()}
        file.write_bytes(safetensors.numpy.save(weights, {"format": "pt"}))
        return
    model = onnx.load(file)
    for tensor in initializers(model.graph):
        tensor.CopyFrom(numpy_helper.from_array(changed(tensor.name, numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, file)


def initializers(graph):
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from initializers(attribute.g)


def break_output(file, fault):
    """Make an ONNX graph's output silent, half as loud, NaN, or one value shorter along its last axis."""
    model = onnx.load(file)
    graph, output = model.graph, model.graph.output[0]
    operator, operands = {
        "silent": ("Mul", [np.float32(0)]),
        "halved": ("Mul", [np.float32(0.5)]),
        "nan": ("Mul", [np.float32("nan")]),
        "short": ("Slice", [np.array([0]), np.array([-1]), np.array([-1])]),
    }[fault]
    names = [f"operand{number}" for number in range(len(operands))]
    graph.initializer.extend(numpy_helper.from_array(np.asarray(o), n) for o, n in zip(operands, names, strict=True))
    for node in graph.node:
        node.output[:] = ["intact" if name == output.name else name for name in node.output]
    graph.node.append(helper.make_node(operator, ["intact", *names], [output.name]))
    output.type.tensor_type.ClearField("shape")
    onnx.save(model, file)


def assert_check_notices(run, format, export, file, faults, options=None):
    """Breaks one file of an export in each way, and restores it."""
    exporters = (run.adapter.exporters() if run.adapter else {}) | run.task.exporters()
    exporter, intact = exporters[format], file.read_bytes()
    exporter.out, exporter.options = export, exporter.Options(**options or {})
    assert exporter.verify(run, export) <= exporter.tolerance
    for fault in faults:
        (break_weights if fault in _WEIGHT_FAULTS else break_output)(file, fault)
        assert not exporter.verify(run, export) <= exporter.tolerance, fault
        file.write_bytes(intact)


def assert_no_paths(export, *folders):
    """Of the given folders, or of the installed libraries."""
    for file in [export] if export.is_file() else filter(Path.is_file, export.rglob("*")):
        content = file.read_bytes()
        assert not [path for path in ("site-packages", *map(str, folders)) if path.encode() in content], file
