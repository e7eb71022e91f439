"""The forward pass of Llama and its like for decoding, in a third of transformers' operations.

N rows, D width, H heads, G key heads, E head width.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing
from graftwork_hf.decoding import Cache, joined

_KINDS = ("llama", "mistral", "qwen2", "qwen3")


def is_llama(model: Any) -> bool:
    """Whether its blocks are Llama's, as transformers itself writes them."""
    is_known = model.config.model_type in _KINDS and type(model).__module__.startswith("transformers.")
    return is_known and model.config.hidden_act == "silu"


def suits(model: Any, longest: int) -> bool:
    """Whether `Decoder` computes what `model` does, for sequences of up to so many tokens."""
    if not is_llama(model) or model.training:
        return False
    # Hooks would not be called, and a norm that an adapter has wrapped is no longer its weight alone.
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            return False
        if name.endswith("norm") and not type(module).__name__.endswith("RMSNorm"):
            return False
    return longest <= (getattr(model.config, "sliding_window", None) or longest)


class Decoder:
    def __init__(self, model: Any, first_token: int) -> None:
        self._body, self._eps = model.base_model, model.config.rms_norm_eps
        self._blocks = [_Block(layer, model.config) for layer in self._body.layers]
        self._head = joined(model.get_output_embeddings(), first=first_token)

    def __call__(self, ids: Tensor, packing: Packing, cache: Cache) -> Tensor:
        """ids [N] -> each sequence's next logits, from `first_token` on."""
        states = self._body.embed_tokens(ids)
        cos, sin = (each[0, :, None] for each in self._body.rotary_emb(states, cache.advance(packing)[None]))
        half = sin.shape[2] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], 2)  # [N, 1, E]
        for block in self._blocks:
            states = block(states, cos, sin, cache)
        if len(states) > len(packing):
            states = states[packing.offsets[1:] - 1]
        return self._head(F.rms_norm(states, states.shape[1:], self._body.norm.weight, self._eps))


class _Block:
    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._heads, self._key_heads, self._eps = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.rms_norm_eps,
        )
        self._before_attention, self._before_mlp = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self._qkv, self._out = joined(attention.q_proj, attention.k_proj, attention.v_proj), joined(attention.o_proj)
        self._gate_and_up, self._down = joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)
        self._head_norms = None  # [H + G, E]
        if hasattr(attention, "q_norm"):
            norms = [attention.q_norm.weight] * self._heads + [attention.k_norm.weight] * self._key_heads
            self._head_norms = torch.stack(norms)

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, cache: Cache) -> Tensor:
        (rows, width), head_width = states.shape, cos.shape[2]
        projected = self._qkv(F.rms_norm(states, (width,), self._before_attention, self._eps))
        sizes = self._heads + self._key_heads, self._key_heads
        turning, value = projected.view(rows, -1, head_width).split_with_sizes(sizes, 1)
        if self._head_norms is not None:
            turning = F.rms_norm(turning.float(), (head_width,), None, self._eps) * self._head_norms
        turned = torch.addcmul(turning * cos, turning.roll(head_width // 2, 2), sin).to(value.dtype)
        query, key = turned.split_with_sizes((self._heads, self._key_heads), 1)
        states = states + self._out(cache.attend(self, query, key, value))
        gate, up = self._gate_and_up(F.rms_norm(states, (width,), self._before_mlp, self._eps)).chunk(2, 1)
        return states + self._down(F.silu(gate).mul_(up))
