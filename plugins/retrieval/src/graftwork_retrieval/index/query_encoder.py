"""An index's own copy of a BERT that encodes its queries.

With it, a search needs neither the run nor transformers, whose import takes far longer than the search.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from graftwork import Inference, UserError, pack, to_device
from graftwork_retrieval.pretrained.bert import ARCHITECTURES, Bert, bert_weights
from graftwork_retrieval.pretrained.pooling import pool_packed
from graftwork_retrieval.pretrained.recipe import CHARACTERS_PER_TOKEN

if TYPE_CHECKING:
    from graftwork_retrieval.index.retriever import Retriever

_QUERIES_AT_ONCE = 64


class QueryEncoder:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        try:
            # Not memory-mapped: truncating the file would then crash a server.
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                self._config = config = json.loads(file.metadata()["about"])
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: this file is damaged. Build the index again, or restore it.") from error
        self._tokenizer = Tokenizer.from_str(config.pop("tokenizer"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(config["max_length"])
        self._inference = Inference(device, precision)
        self._bert = self._inference.place(Bert(weights, config))

    def embed(self, texts: Sequence[str], side: str, width: int) -> Tensor:
        """Like `Retriever.embed`, but only for queries."""
        config = self._config
        embeddings = []
        prefix = config["prefix"]
        longest = config["max_length"] * CHARACTERS_PER_TOKEN
        with self._inference.inferring():
            for start in range(0, len(texts), _QUERIES_AT_ONCE):
                part = [
                    prefix + text.removeprefix(prefix)[:longest] for text in texts[start : start + _QUERIES_AT_ONCE]
                ]
                rows = [np.array(each.ids, np.int64) for each in self._tokenizer.encode_batch(part)]
                ids, packing = to_device(pack(rows), self._inference.device)
                embeddings.append(
                    pool_packed(self._bert(ids, packing).float(), config["pooling"], packing, config["first"])
                )
        leading = torch.cat(embeddings)[:, :width].cpu()
        return F.normalize(leading, dim=-1) if config["cosine"] else leading


def save_query_encoder(retriever: Retriever, path: Path) -> None:
    """Save the model's query encoder. Nothing is written if `Bert` cannot reproduce the model's embeddings."""
    from graftwork_retrieval.export import TEXTS

    if not hasattr(retriever.model, "tower"):
        return
    model = retriever.load_copy()
    tokens = retriever.task.tokens["query"]
    tower = model.tower("query")
    recipe = tokens.recipe
    tokenizer = tokens.tokenizer
    is_quantized = retriever.run and retriever.run.manifest()["settings"]["train"].get("frozen") == "nf4"
    is_plain = not (len(tower.stages) or len(tower.head) or recipe.chat or is_quantized)
    if not (
        tower.encoder.config.model_type in ARCHITECTURES
        and is_plain
        and tokenizer.is_fast
        and tokenizer("")["input_ids"]
    ):
        return
    weights, config = bert_weights(tower.encoder)
    config |= {
        "pooling": tower.pooling,
        "first": model.skipped_tokens["query"],
        "cosine": model.cosine,
        "prefix": recipe.prefix,
        "max_length": recipe.max_length,
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
    }
    safetensors.torch.save_file(weights, path, {"about": json.dumps(config)})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a server may be another user

    expected = model.encode(tokens(TEXTS)[0], "query")
    copied = QueryEncoder(path, "cpu", "fp32").embed(TEXTS, "query", model.width)
    if not ((copied - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all():
        path.unlink()
