"""A folder that both model2vec and sentence-transformers load."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer

from graftwork import Exporter, Run
from graftwork_hf import quiet, relative_error
from graftwork_retrieval import export
from graftwork_retrieval.export.card import model_card


class StaticExporter(Exporter):
    def __init__(self, format: str) -> None:
        """`format` is the library with which the export is checked."""
        self._format = format

    def write(self, run: Run, path: Path) -> None:
        export.require(self._format, self._format.replace("-", "_"))
        task: Any = run.task
        model: Any = run.merged()
        limit = task.recipe.towers["document"].max_length
        tokenizer = task.tokens["document"].backend
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.enable_truncation(limit)
        path.mkdir()
        tokenizer.save(str(path / "tokenizer.json"))
        safetensors.torch.save_file({"embeddings": model.table()}, path / "model.safetensors")
        config = {"model_type": "model2vec", "hidden_dim": model.width, "normalize": True, "max_length": limit}
        export.write_json(path / "config.json", config)
        export.write_module_list(path, {".": "StaticEmbedding", "1_Normalize": "Normalize"})
        (path / "README.md").write_text(model_card(run, model.width), encoding="utf-8")

    def verify(self, run: Run, path: Path) -> float:
        task: Any = run.task
        loaded: Any
        texts = export.TEXTS
        if self._format == "model2vec":
            from model2vec import StaticModel

            loaded = StaticModel.from_pretrained(str(path))
            texts = texts[:-1]  # model2vec truncates a long text by characters first, so leave that one out
        else:
            from sentence_transformers import SentenceTransformer

            with quiet():
                loaded = SentenceTransformer(str(path), device="cpu", local_files_only=True)
        return relative_error(torch.as_tensor(loaded.encode(texts)).float(), task.embed(run.model, texts, "document"))
