"""An index's own copy of a BERT that encodes its queries. N tokens, D width.

With it, a search needs neither the run nor transformers, whose import takes far longer than the search.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from graftwork import Inference, Packing, UserError, attention, pack, to_device
from graftwork_retrieval.pretrained.pooling import pool_packed

if TYPE_CHECKING:
    from graftwork_retrieval.index.retriever import Retriever

_ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "camembert")
_OF_A_LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attended": "attention.output.dense",
    "attended_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm": "output.LayerNorm",
}
"""transformers' names."""
_QUERIES_AT_ONCE = 64
_CHARACTERS_PER_TOKEN = 64


class _Layer(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.attended = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.attended_norm, self.norm = nn.LayerNorm(width, epsilon), nn.LayerNorm(width, epsilon)

    def forward(self, states: Tensor, packing: Packing) -> Tensor:
        q, k, v = (layer(states).unflatten(1, (self.heads, -1)) for layer in (self.query, self.key, self.value))
        states = self.attended_norm(states + self.attended(attention(q, k, v, packing).flatten(1)))
        result: Tensor = self.norm(states + self.down(F.gelu(self.up(states))))
        return result


class _Bert(nn.Module):
    def __init__(self, weights: dict[str, Tensor], about: dict[str, Any]) -> None:
        super().__init__()
        inner, width = weights["layers.0.up.weight"].shape
        self.words, self.positions = (
            nn.Embedding.from_pretrained(weights[f"{n}.weight"]) for n in ("words", "positions")
        )
        with torch.device("meta"):
            self.norm = nn.LayerNorm(width, about["epsilon"])
            self.layers = nn.ModuleList(
                _Layer(width, inner, about["heads"], about["epsilon"]) for _ in range(about["layers"])
            )
        self.load_state_dict(weights, assign=True)

    def forward(self, ids: Tensor, packing: Packing) -> Tensor:
        """[N] -> [N, D]"""
        states: Tensor = self.norm(self.words(ids) + self.positions(packing.positions))
        for layer in self.layers:
            states = layer(states, packing)
        return states


class QueryEncoder:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        try:
            # Not memory-mapped: truncating the file would then crash a server.
            with safetensors.safe_open(path, "pt", backend="pread") as file:
                self._about = about = json.loads(file.metadata()["about"])
                weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: this file is damaged. Build the index again, or restore it.") from error
        self._tokenizer = Tokenizer.from_str(about.pop("tokenizer"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(about["max_length"])
        self._inference = Inference(device, precision)
        self._bert = self._inference.place(_Bert(weights, about))

    def embed(self, texts: Sequence[str], side: str, width: int) -> Tensor:
        """As `Retriever.embed`, for queries."""
        about, vectors = self._about, []
        prefix, longest = about["prefix"], about["max_length"] * _CHARACTERS_PER_TOKEN
        with self._inference.inferring():
            for start in range(0, len(texts), _QUERIES_AT_ONCE):
                part = [
                    prefix + text.removeprefix(prefix)[:longest] for text in texts[start : start + _QUERIES_AT_ONCE]
                ]
                rows = [np.array(each.ids, np.int64) for each in self._tokenizer.encode_batch(part)]
                ids, packing = to_device(pack(rows), self._inference.device)
                vectors.append(pool_packed(self._bert(ids, packing).float(), about["pooling"], packing, about["first"]))
        leading = torch.cat(vectors)[:, :width].cpu()
        return F.normalize(leading, dim=-1) if about["cosine"] else leading


def save_query_encoder(retriever: Retriever, path: Path) -> None:
    """Writes nothing for a model that it cannot follow, or where the copy gives other vectors."""
    from graftwork_retrieval.export import TEXTS

    model, tokens = retriever.plain(), retriever.task.tokens["query"]
    tower, recipe, tokenizer = model.tower("query"), tokens.recipe, tokens.tokenizer
    config, stored = tower.encoder.config, tower.encoder.state_dict()
    is_rounded = retriever.run and retriever.run.manifest()["settings"]["train"].get("frozen") == "nf4"
    is_plain = not (len(tower.stages) or len(tower.head) or recipe.chat or is_rounded)
    if not (config.model_type in _ARCHITECTURES and is_plain and tokenizer.is_fast and tokenizer("")["input_ids"]):
        return
    first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
    positions = stored["embeddings.position_embeddings.weight"][first_position:]
    weights = {
        "words.weight": stored["embeddings.word_embeddings.weight"],
        "positions.weight": positions + stored["embeddings.token_type_embeddings.weight"][0],
    }
    names = {"norm": "embeddings.LayerNorm"}
    for number in range(config.num_hidden_layers):
        names |= {f"layers.{number}.{ours}": f"encoder.layer.{number}.{theirs}" for ours, theirs in _OF_A_LAYER.items()}
    weights |= {
        f"{ours}.{end}": stored[f"{theirs}.{end}"] for ours, theirs in names.items() for end in ("weight", "bias")
    }
    about = {"layers": config.num_hidden_layers, "heads": config.num_attention_heads, "epsilon": config.layer_norm_eps}
    about |= {"pooling": tower.pooling, "first": model.unpooled["query"], "cosine": model.cosine}
    about |= {
        "prefix": recipe.prefix,
        "max_length": recipe.max_length,
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
    }
    safetensors.torch.save_file(weights, path, {"about": json.dumps(about)})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a server may be another user

    expected = model.encode(tokens(TEXTS)[0], "query")
    copied = QueryEncoder(path, "cpu", "fp32").embed(TEXTS, "query", model.width)
    if not ((copied - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all():
        path.unlink()
