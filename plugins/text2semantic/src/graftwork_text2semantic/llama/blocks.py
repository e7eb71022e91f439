"""Llama's blocks over packed sequences. N rows, B sequences, D width, H heads, G key heads, E head width."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention
from graftwork_hf import Cache, joined


@dataclass(frozen=True)
class Shape:
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    rope_base: float
    norm_eps: float
    dropout: float
    rounded_rope: bool = False
    """fish-speech keeps its rotations in bfloat16, and its weights have learned those."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def rotations(positions: Tensor, shape: Shape) -> Tensor:
    """[N] -> [N, 1, E / 2], complex: RoPE's turn of each adjacent pair of features."""
    exponents = torch.arange(0, shape.head_width, 2, device=positions.device) / shape.head_width
    angles = positions[:, None, None] * (1 / shape.rope_base**exponents)
    turns = torch.stack([angles.cos(), angles.sin()], -1)
    return torch.view_as_complex(turns.bfloat16().float() if shape.rounded_rope else turns)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.wqkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_width, bias=False)
        self.wo = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, states: Tensor, turns: Tensor, packing: Packing, cache: Cache | None) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        wqkv, wo = (self.wqkv, self.wo) if cache is None else (joined(self.wqkv), joined(self.wo))
        projected = wqkv(states).unflatten(1, (-1, self.shape.head_width))
        turning, value = projected.split([heads + kv_heads, kv_heads], 1)
        pairs = torch.view_as_complex(turning.float().unflatten(2, (-1, 2)))
        query, key = torch.view_as_real(pairs * turns).flatten(2).to(value.dtype).split([heads, kv_heads], 1)
        if cache is None:
            attended = attention(query, key, value, packing, causal=True)
        else:
            attended = cache.attend(self, query, key, value)
        result: Tensor = wo(attended.flatten(1))
        return result


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w3 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w2 = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, states: Tensor, is_decoding: bool = False) -> Tensor:
        if is_decoding:
            gate, up = joined(self.w1, self.w3)(states).chunk(2, 1)
            return joined(self.w2)(F.silu(gate).mul_(up))
        result: Tensor = self.w2(F.silu(self.w1(states)) * self.w3(states))
        return result


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(shape.width, shape.norm_eps), Attention(shape)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(shape.width, shape.norm_eps), FeedForward(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, turns: Tensor, packing: Packing, cache: Cache | None) -> Tensor:
        states = states + self.dropout(self.attention(self.attention_norm(states), turns, packing, cache))
        result: Tensor = states + self.dropout(self.feed_forward(self.ffn_norm(states), cache is not None))
        return result


class Stack(nn.Module):
    """Causal blocks and their final norm: [N, D] -> [N, D]."""

    def __init__(self, layers: int, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(Block(shape) for _ in range(layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # the residual stream keeps its scale whatever the depth
                writes = name.endswith(("wo.weight", "w2.weight"))
                nn.init.normal_(weight, std=0.6 * (weight.shape[1] * (2 * layers if writes else 1)) ** -0.5)

    def forward(self, states: Tensor, packing: Packing, cache: Cache | None = None) -> Tensor:
        turns = rotations(packing.positions if cache is None else cache.advance(packing), self.shape)
        for layer in self.layers:
            states = layer(states, turns, packing, cache)
        result: Tensor = self.norm(states)
        return result
