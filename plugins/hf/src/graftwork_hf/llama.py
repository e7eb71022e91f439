"""A forward pass for decoding with Llama-style models, which takes a third as many operations as transformers' own.

N rows, D width, H heads, G key heads, E head width.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing
from graftwork_hf.decoding import Cache, compiled_step, rms_norm
from graftwork_hf.joining import has_hooks, join_layers, joined

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def is_llama(model: Any) -> bool:
    """Whether its blocks are Llama's, as transformers itself writes them."""
    return has_llama_blocks(model.config) and type(model).__module__.startswith("transformers.")


def has_llama_blocks(config: Any) -> bool:
    return config.model_type in _MODEL_TYPES and config.hidden_act == "silu"


def suits(model: Any, longest: int) -> bool:
    """Whether `Decoder` computes what `model` does, for sequences of up to `longest` tokens."""
    if not is_llama(model) or model.training:
        return False
    # `Decoder` calls no hooks, and reads the weights of norms directly, which would skip an adapter around one.
    for name, module in model.named_modules():
        if has_hooks(module) or (name.endswith("norm") and not type(module).__name__.endswith("RMSNorm")):
            return False
    return longest <= (getattr(model.config, "sliding_window", None) or longest)


def join_projections(model: Any) -> None:
    """Changes a model that only predicts, in place, so that each block takes four matrix products."""
    if not is_llama(model):
        return
    for layer in model.base_model.layers:
        join_layers(layer.self_attn, "q_proj", "k_proj", "v_proj")
        join_layers(layer.self_attn, "o_proj")
        join_layers(layer.mlp, "gate_proj", "up_proj")
        join_layers(layer.mlp, "down_proj")
    join_layers(model, "lm_head")


class Decoder:
    def __init__(self, model: Any, first_token: int, compile: bool = False) -> None:
        self._backbone = model.base_model
        self._norm = rms_norm(self._backbone.norm.weight, model.config.rms_norm_eps)
        self._blocks = [_Block(layer, number, model.config) for number, layer in enumerate(self._backbone.layers)]
        self._head = joined(model.get_output_embeddings(), first=first_token)
        self._step = compiled_step(self.step, model.device) if compile else self.step
        self.cache = Cache(compiled=compile)

    def __call__(self, ids: Tensor, packing: Packing) -> Tensor:
        """ids [N] -> each sequence's next logits, from `first_token` on."""
        states = self._backbone.embed_tokens(ids)
        # Outside the step, because some kinds of RoPE branch on the positions.
        cos, sin = (each[0, :, None] for each in self._backbone.rotary_emb(states, self.cache.advance(packing)[None]))
        sin[..., : sin.shape[2] // 2].neg_()  # [N, 1, E]
        if self.cache.is_prompt:
            return self.step(states, cos, sin, last_rows=packing.offsets[1:] - 1)
        return self._step(states, cos, sin)

    def step(self, states: Tensor, cos: Tensor, sin: Tensor, last_rows: Tensor | None = None) -> Tensor:
        """After the prompts, no shape depends on the sequences' lengths, and nothing is read from the device."""
        for block in self._blocks:
            states = block(states, cos, sin, self.cache)
        return self._head(self._norm(states if last_rows is None else states[last_rows]))


class _Block:
    def __init__(self, layer: Any, number: int, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._number, self._eps, self._silu = number, config.rms_norm_eps, mlp.act_fn
        self._heads, self._key_heads = config.num_attention_heads, config.num_key_value_heads
        self._before_attention = rms_norm(layer.input_layernorm.weight, self._eps)
        self._before_mlp = rms_norm(layer.post_attention_layernorm.weight, self._eps)
        self._qkv, self._out = joined(attention.q_proj, attention.k_proj, attention.v_proj), joined(attention.o_proj)
        self._gate_and_up, self._down = joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)
        self._head_norms = None  # [H + G, E]
        if hasattr(attention, "q_norm"):
            norms = [attention.q_norm.weight] * self._heads + [attention.k_norm.weight] * self._key_heads
            self._head_norms = torch.stack(norms)

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, cache: Cache) -> Tensor:
        head_width = cos.shape[2]
        projected = self._qkv(self._before_attention(states)).view(states.shape[0], -1, head_width)
        # Queries and keys are rotated in place, so that keys stay beside their values and enter the cache in one write.
        rotated = projected[:, : self._heads + self._key_heads]
        if self._head_norms is not None:
            rotated.copy_(F.rms_norm(rotated.float(), (head_width,), None, self._eps) * self._head_norms)
        swapped = rotated.roll(head_width // 2, 2)
        rotated.mul_(cos).addcmul_(swapped, sin)
        states = states + self._out(cache.attend(self._number, projected, self._heads))
        gate, up = self._gate_and_up(self._before_mlp(states)).chunk(2, 1)
        # A server can pause a long prompt only where it calls a module.
        gate = self._silu(gate) if cache.is_prompt else F.silu(gate)
        return states + self._down(gate.mul_(up))
