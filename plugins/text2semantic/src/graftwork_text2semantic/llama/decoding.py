"""Runs a `Stack` with a key-value cache, in as few operations as possible. N rows, D width."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing
from graftwork_hf import Cache, compiled_step, join_layers, joined, rms_norm
from graftwork_text2semantic.llama.blocks import Stack, rotate, rotations


def join_projections(stack: Stack) -> None:
    layer: Any
    for layer in stack.layers:
        join_layers(layer.attention, "wqkv")
        join_layers(layer.attention, "wo")
        join_layers(layer.feed_forward, "w1", "w3")
        join_layers(layer.feed_forward, "w2")


class Decoder:
    """Call it with the prompts, and then with one row of each sequence at a time."""

    def __init__(self, stack: Stack, compile: bool = False) -> None:
        self._shape = stack.shape
        self._norm = rms_norm(stack.norm.weight, stack.shape.norm_eps)
        self._rotations = torch.empty(0)  # RoPE's rotation for each position, extended as needed
        self._blocks = [_Block(layer, number) for number, layer in enumerate(stack.layers)]
        self._step = compiled_step(self.step, stack.norm.weight.device) if compile else self.step
        self.cache = Cache(compiled=compile)

    def __call__(self, states: Tensor, packing: Packing) -> Tensor:
        """[N, D] -> [N, D]"""
        positions = self.cache.advance(packing)
        if (longest := max(self.cache.lengths)) > len(self._rotations):
            self._rotations = rotations(torch.arange(2 * longest, device=states.device), self._shape)
        rotation = self._rotations.index_select(0, positions)
        return self.step(states, rotation) if self.cache.is_prompt else self._step(states, rotation)

    def step(self, states: Tensor, rotation: Tensor) -> Tensor:
        for block in self._blocks:
            states = block(states, rotation, self.cache)
        return self._norm(states)


class _Block:
    def __init__(self, layer: Any, number: int) -> None:
        attention, mlp = layer.attention, layer.feed_forward
        self._number, self._shape = number, attention.shape
        self._before_attention = rms_norm(layer.attention_norm.weight, self._shape.norm_eps)
        self._before_mlp = rms_norm(layer.ffn_norm.weight, self._shape.norm_eps)
        self._qkv, self._out = joined(attention.wqkv), joined(attention.wo)
        self._gate_and_up, self._down = joined(mlp.w1, mlp.w3), joined(mlp.w2)

    def __call__(self, states: Tensor, rotation: Tensor, cache: Cache) -> Tensor:
        shape = self._shape
        projected = self._qkv(self._before_attention(states))
        projected = projected.view(states.shape[0], -1, shape.head_width)
        rotated = projected[:, : shape.heads + shape.kv_heads]
        if projected.dtype == torch.float32 and not torch.compiler.is_compiling():
            rotated.view(torch.complex64).mul_(torch.view_as_complex(rotation))
        else:
            rotated.copy_(rotate(rotated, rotation))
        states = states + self._out(cache.attend(self._number, projected, shape.heads))
        gate, up = self._gate_and_up(self._before_mlp(states)).chunk(2, 1)
        return states + self._down(F.silu(gate).mul_(up))
