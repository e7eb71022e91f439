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
from torch.nn.utils.rnn import pad_sequence

from graftwork import Exporter, Run, Settings, UserError, setting
from graftwork_hf import relative_error
from graftwork_retrieval import export
from graftwork_retrieval.model import BiEncoder
from graftwork_retrieval.pretrained.recipe import SIDES, Side

log = logging.getLogger("graftwork")

FORMAT_VERSION = 1
_INT8_TOLERANCE = 0.2
"""The largest accepted error, as a share of the mean distance between different texts.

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
        self.tower = model.tower(side)
        self.first = model.skipped_tokens[side]
        self.cosine = model.cosine

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        embeddings = self.tower.padded(input_ids, attention_mask, self.first)
        return nn.functional.normalize(embeddings, dim=-1) if self.cosine else embeddings


class OnnxExporter(Exporter):
    """Writes a folder. If the path ends in .onnx and queries and documents share a graph, writes only that graph."""

    Options = OnnxOptions

    def write(self, run: Run, path: Path) -> None:
        export.require("onnx", "onnxruntime", "onnxscript")
        is_int8 = self.options.precision == "int8"
        task: Any = run.task
        model: Any = run.merged()
        shared = not task.recipe.separate and len(set(model.skipped_tokens.values())) == 1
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
            sides[side] = {
                "graph": graph,
                "tokenizer": tokenizer,
                "prefix": tower.prefix,
                "max_length": tower.max_length,
                "lower_case": False,  # if the base model needs lower case, the saved tokenizer applies it
                "truncation_side": task.tokens[side].tokenizer.truncation_side,
            }
        config = {"format_version": FORMAT_VERSION, "dimensions": model.width, "similarity": "dot", **sides}
        export.write_json(path / "retrieval.json", config)

    def verify(self, run: Run, path: Path) -> float:
        import onnxruntime

        task: Any = run.task
        is_int8 = self.options.precision == "int8"
        if is_int8:
            self.tolerance = _INT8_TOLERANCE
        measure = _share_of_spread if is_int8 else export.difference
        differences = []
        for side in SIDES:
            graph, rows = (
                (path, task.tokens[side](export.TEXTS)[0]) if path.is_file() else _tokenize_from_export(path, side)
            )
            ids = pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True, padding_value=-1).numpy()
            session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
            embeddings = session.run(None, {"input_ids": ids.clip(0), "attention_mask": (ids >= 0).astype(np.int64)})[0]
            differences.append(measure(run, side, torch.from_numpy(embeddings)))
        if is_int8 and max(differences) > _INT8_TOLERANCE:
            log.warning("int8 quantization changes this model's embeddings too much. Export without precision=int8.")
        return max(differences)


def _share_of_spread(run: Run, side: Side, exported: Tensor) -> float:
    """The error relative to the distance between texts. If all texts are close, a small error changes the ranking."""
    trained = export.trained_embeddings(run, side)
    length = trained.norm(dim=1).mean()
    return relative_error(exported, trained) * float(length / torch.pdist(trained).mean())


def _tokenize_from_export(folder: Path, side: Side) -> tuple[Path, list[Any]]:
    from tokenizers import Tokenizer

    config = json.loads((folder / "retrieval.json").read_text(encoding="utf-8"))[side]
    tokenizer = Tokenizer.from_file(str(folder / config["tokenizer"]))
    tokenizer.no_padding()
    tokenizer.enable_truncation(config["max_length"], direction=config["truncation_side"])
    return folder / config["graph"], [tokenizer.encode(config["prefix"] + text).ids for text in export.TEXTS]


def _write_graph(graph: _Graph, path: Path, is_int8: bool) -> None:
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    graph.tower.encoder.config._attn_implementation = "eager"
    ids = torch.full((2, 7), 5)
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    axes = {0: "batch", 1: "tokens"}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program = torch.onnx.export(
                graph.eval(), (ids, mask), output_names=["sentence_embedding"], dynamic_shapes=(axes, axes), dynamo=True
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # removes stack traces, which contain local paths
    if not is_int8:
        program.save(path)
        return
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        program.save(exact := Path(folder, "model.onnx"))
        # Use 7-bit weights, because sums of 8-bit products can overflow on processors without VNNI.
        quantize_dynamic(exact, path, ["MatMul"], per_channel=True, reduce_range=True)
