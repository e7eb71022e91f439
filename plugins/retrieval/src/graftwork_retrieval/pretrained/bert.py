"""A minimal BERT, which also runs RoBERTa and needs no transformers. N tokens, D width."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "camembert")
_LAYER_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attended": "attention.output.dense",
    "attended_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm": "output.LayerNorm",
}
"""Maps the name of each part of a layer to its name in transformers."""


class _Layer(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.attended = (nn.Linear(width, width) for _ in range(4))
        self.up = nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)
        self.attended_norm = nn.LayerNorm(width, epsilon)
        self.norm = nn.LayerNorm(width, epsilon)

    def forward(self, states: Tensor, packing: Packing) -> Tensor:
        q, k, v = (layer(states).unflatten(1, (self.heads, -1)) for layer in (self.query, self.key, self.value))
        states = self.attended_norm(states + self.attended(attention(q, k, v, packing).flatten(1)))
        return self.norm(states + self.down(F.gelu(self.up(states))))


class Bert(nn.Module):
    def __init__(self, weights: dict[str, Tensor], sizes: dict[str, Any]) -> None:
        super().__init__()
        inner, width = weights["layers.0.up.weight"].shape
        self.words = nn.Embedding.from_pretrained(weights["words.weight"])
        self.positions = nn.Embedding.from_pretrained(weights["positions.weight"])
        with torch.device("meta"):
            self.norm = nn.LayerNorm(width, sizes["epsilon"])
            self.layers = nn.ModuleList(
                _Layer(width, inner, sizes["heads"], sizes["epsilon"]) for _ in range(sizes["layers"])
            )
        self.load_state_dict(weights, assign=True)

    def forward(self, ids: Tensor, packing: Packing) -> Tensor:
        """[N] -> [N, D]"""
        states: Tensor = self.norm(self.words(ids) + self.positions(packing.positions))
        for layer in self.layers:
            states = layer(states, packing)
        return states


def bert_weights(encoder: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Convert a transformers model to the arguments of `Bert`."""
    config = encoder.config
    stored = encoder.state_dict()
    first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
    positions = stored["embeddings.position_embeddings.weight"][first_position:]
    weights = {
        "words.weight": stored["embeddings.word_embeddings.weight"],
        "positions.weight": positions + stored["embeddings.token_type_embeddings.weight"][0],
    }
    names = {"norm": "embeddings.LayerNorm"}
    for number in range(config.num_hidden_layers):
        names |= {
            f"layers.{number}.{ours}": f"encoder.layer.{number}.{theirs}" for ours, theirs in _LAYER_NAMES.items()
        }
    weights |= {
        f"{ours}.{end}": stored[f"{theirs}.{end}"] for ours, theirs in names.items() for end in ("weight", "bias")
    }
    sizes = {"layers": config.num_hidden_layers, "heads": config.num_attention_heads, "epsilon": config.layer_norm_eps}
    return weights, sizes
