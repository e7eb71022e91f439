"""ONNX graphs from token ids to embeddings, with their tokenizers."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from graftwork import Exporter, Run, Settings, UserError, setting
from graftwork_hf import relative_error
from graftwork_retrieval import export
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.pretrained.recipe import SIDES, Side

log = logging.getLogger("graftwork")

FORMAT_VERSION = 1
_INT8_TOLERANCE = 0.2
"""As a share of the mean distance between different texts.

all-MiniLM-L6-v2 gives 0.16, e5-small-v2 0.12 and paraphrase-multilingual-MiniLM-L12-v2 0.08. With shuffled weights,
each gives over 1. all-mpnet-base-v2 gives 0.73, and so is refused.
"""


class OnnxOptions(Settings):
    precision: Literal["fp32", "int8"] = setting(
        "fp32", "int8 quantization makes the graph smaller and faster, and changes the embeddings slightly."
    )


class _Graph(nn.Module):
    def __init__(self, model: BiEncoder, side: Side) -> None:
        super().__init__()
        self.tower, self.first, self.cosine = model.tower(side), model.unpooled[side], model.cosine

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        vectors = self.tower.padded(input_ids, attention_mask, self.first)
        return nn.functional.normalize(vectors, dim=-1) if self.cosine else vectors


class OnnxExporter(Exporter):
    """A folder; or, where the path ends in .onnx and one graph serves both sides, that graph alone."""

    Options = OnnxOptions

    def write(self, run: Run, path: Path) -> None:
        export.require("onnx", "onnxruntime", "onnxscript")
        is_int8 = self.options.precision == "int8"
        task: Any = run.task
        model: Any = run.merged()
        shared = not task.recipe.separate and len(set(model.unpooled.values())) == 1
        if path.suffix == ".onnx":
            if not shared:
                raise UserError("--out: this run needs a graph for queries and one for documents. Name a folder.")
            _write_graph(_Graph(model, "query"), path, is_int8)
            return
        if any(tower.chat for tower in task.recipe.towers.values()):
            raise UserError(
                "--format onnx: this run's texts go through a chat template, which the export cannot store. Use "
                "--format sentence-transformers; or write the graph alone with --out NAME.onnx."
            )
        path.mkdir()
        sides: dict[str, dict[str, Any]] = {}
        for side in SIDES:
            graph, tokenizer = (
                ("model.onnx", "tokenizer.json") if shared else (f"{side}.onnx", f"{side}-tokenizer.json")
            )
            if not (path / graph).exists():
                _write_graph(_Graph(model, side), path / graph, is_int8)
                task.tokens[side].tokenizer.backend_tokenizer.save(str(path / tokenizer))
            tower = task.recipe.towers[side]
            sides[side] = {"graph": graph, "tokenizer": tokenizer}
            sides[side] |= {"prefix": tower.prefix, "max_length": tower.max_length}
            sides[side]["lower_case"] = False  # where the base model asks for it, the tokenizer does it
            sides[side]["truncation_side"] = task.tokens[side].tokenizer.truncation_side
        about = {"format_version": FORMAT_VERSION, "dimensions": model.width, "similarity": "dot", **sides}
        (path / "retrieval.json").write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")

    def verify(self, run: Run, path: Path) -> float:
        import onnxruntime

        task: Any = run.task
        is_int8 = self.options.precision == "int8"
        if is_int8:
            self.tolerance = _INT8_TOLERANCE
        measure = _share_of_spread if is_int8 else export.difference
        differences = []
        for side in SIDES:
            graph, rows = (path, task.tokens[side](export.TEXTS)[0]) if path.is_file() else _as_a_user_would(path, side)
            mask = (np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]).astype(np.int64)
            ids = np.zeros_like(mask)
            ids[mask == 1] = np.concatenate(rows)
            session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
            vectors = session.run(None, {"input_ids": ids, "attention_mask": mask})[0]
            differences.append(measure(run, side, torch.from_numpy(vectors)))
        if is_int8 and max(differences) > _INT8_TOLERANCE:
            log.warning("int8 quantization changes this model's embeddings too much. Export without precision=int8.")
        return max(differences)


def _share_of_spread(run: Run, side: Side, exported: Tensor) -> float:
    """Some models put all texts close together, and there a small error already changes the ranking."""
    trained = export.trained_embeddings(run, side)
    length = trained.norm(dim=1).mean()
    return relative_error(exported, trained) * float(length / torch.pdist(trained).mean())


def _as_a_user_would(folder: Path, side: Side) -> tuple[Path, list[Any]]:
    from tokenizers import Tokenizer

    about = json.loads((folder / "retrieval.json").read_text(encoding="utf-8"))[side]
    tokenizer = Tokenizer.from_file(str(folder / about["tokenizer"]))
    tokenizer.no_padding()
    tokenizer.enable_truncation(about["max_length"], direction=about["truncation_side"])
    return folder / about["graph"], [tokenizer.encode(about["prefix"] + text).ids for text in export.TEXTS]


def _write_graph(graph: _Graph, path: Path, is_int8: bool) -> None:
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    graph.tower.encoder.config._attn_implementation = "eager"
    ids, mask = torch.full((2, 7), 5), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    axes = {0: "batch", 1: "tokens"}
    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program = torch.onnx.export(
                graph.eval(), (ids, mask), output_names=["sentence_embedding"], dynamic_shapes=(axes, axes), dynamo=True
            )
    finally:
        chatter.setLevel(level)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    if not is_int8:
        program.save(path)
        return
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        program.save(exact := Path(folder, "model.onnx"))
        # Seven bits: without VNNI, sums of eight would overflow.
        quantize_dynamic(exact, path, ["MatMul"], per_channel=True, reduce_range=True)
