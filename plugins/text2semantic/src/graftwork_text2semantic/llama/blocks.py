"""Llama's blocks over packed sequences. N rows, B sequences, D width, H heads, G key heads, E head width."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention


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
    """[N] -> [N, 1, E / 2, 2]: the cosine and sine of RoPE's angle for each adjacent pair of features."""
    exponents = torch.arange(0, shape.head_width, 2, device=positions.device) / shape.head_width
    angles = positions[:, None, None] * (1 / shape.rope_base**exponents)
    rotation = torch.stack([angles.cos(), angles.sin()], -1)
    return rotation.bfloat16().float() if shape.rounded_rope else rotation


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """[N, any, E], in fp32."""
    pairs = heads.float().unflatten(2, (-1, 2))
    if torch.compiler.is_compiling():  # it generates no code for complex numbers
        (x, y), (cos, sin) = pairs.unbind(3), rotation.unbind(3)
        return torch.stack([x * cos - y * sin, x * sin + y * cos], 3).flatten(2)
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation)).flatten(2)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.wqkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_width, bias=False)
        self.wo = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, states: Tensor, rotation: Tensor, packing: Packing) -> Tensor:
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        projected = self.wqkv(states).unflatten(1, (-1, self.shape.head_width))
        query_and_key, value = projected.split([heads + kv_heads, kv_heads], 1)
        query, key = rotate(query_and_key, rotation).to(value.dtype).split([heads, kv_heads], 1)
        return self.wo(attention(query, key, value, packing, causal=True).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w3 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w2 = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(states)) * self.w3(states))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.feed_forward = FeedForward(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, states: Tensor, rotation: Tensor, packing: Packing) -> Tensor:
        states = states + self.dropout(self.attention(self.attention_norm(states), rotation, packing))
        return states + self.dropout(self.feed_forward(self.ffn_norm(states)))


class Stack(nn.Module):
    """Causal blocks and their final norm: [N, D] -> [N, D]."""

    def __init__(self, layers: int, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(Block(shape) for _ in range(layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # the residual stream keeps its scale whatever the depth
                is_output = name.endswith(("wo.weight", "w2.weight"))
                nn.init.normal_(weight, std=0.6 * (weight.shape[1] * (2 * layers if is_output else 1)) ** -0.5)

    def forward(self, states: Tensor, packing: Packing) -> Tensor:
        rotation = rotations(packing.positions, self.shape)
        for layer in self.layers:
            states = layer(states, rotation, packing)
        return self.norm(states)
