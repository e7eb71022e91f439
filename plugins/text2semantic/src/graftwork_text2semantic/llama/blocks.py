"""Llama's blocks over packed sequences. N rows, B sequences, D width, H heads, G key heads, E head width."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention, to_device

_CACHE_GROWTH = 128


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


class Cache:
    """The keys and values of B sequences: first their prompts, packed, then one row of each at a time."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._held: dict[nn.Module, Tensor] = {}  # each [2, B, G, capacity, E]

    def advance(self, packing: Packing) -> Tensor:
        """Make room for the rows of `packing`, and return their positions."""
        self._is_prompt = not self.lengths
        self._positions = (
            packing.positions if self._is_prompt else to_device(torch.tensor(self.lengths), packing.device)
        )
        self.lengths = packing.lengths if self._is_prompt else [length + 1 for length in self.lengths]
        return self._positions

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, packing: Packing) -> Tensor:
        longest = max(self.lengths)
        held = self._held.get(layer, key.new_zeros(2, len(packing), key.shape[1], 0, key.shape[2]))
        if held.shape[3] < longest:
            held = self._held[layer] = F.pad(held, (0, 0, 0, longest - held.shape[3] + _CACHE_GROWTH))
        held[0, packing.sequence, :, self._positions] = key
        held[1, packing.sequence, :, self._positions] = value
        if self._is_prompt:
            return attention(query, key, value, packing, causal=True)
        visible = torch.arange(longest, device=key.device) <= self._positions[:, None]  # [B, longest]
        keys, values = held[:, :, :, :longest]
        # The heads that share a key head stand where its queries would, so no key is copied.
        grouped = query.unflatten(1, (key.shape[1], -1))  # [B, G, H / G, E]
        return F.scaled_dot_product_attention(grouped, keys, values, visible[:, None, None]).flatten(1, 2)

    def keep(self, rows: list[int], index: Tensor) -> None:
        """`index` is `rows` on the device."""
        self.lengths = [self.lengths[row] for row in rows]
        self._held = {layer: held[:, index] for layer, held in self._held.items()}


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
        projected = self.wqkv(states).unflatten(1, (-1, self.shape.head_width))
        turning, value = projected.split([heads + kv_heads, kv_heads], 1)
        pairs = torch.view_as_complex(turning.float().unflatten(2, (-1, 2)))
        query, key = torch.view_as_real(pairs * turns).flatten(2).to(value.dtype).split([heads, kv_heads], 1)
        if cache is None:
            attended = attention(query, key, value, packing, causal=True)
        else:
            attended = cache.attend(self, query, key, value, packing)
        result: Tensor = self.wo(attended.flatten(1))
        return result


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w3 = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.w2 = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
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
        result: Tensor = states + self.dropout(self.feed_forward(self.ffn_norm(states)))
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
