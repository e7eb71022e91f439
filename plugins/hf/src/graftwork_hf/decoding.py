"""The key-value cache for decoding. N rows, B sequences, H heads, G key heads, E head width, C capacity."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import Packing, attention, to_device

_MIN_CAPACITY = 256


def steps_between_reads(device: torch.device) -> int:
    """How many steps to decode before reading the tokens, since each read leaves an accelerator idle."""
    return 1 if device.type == "cpu" else 8


def compiled_step(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Compile a step that uses a `Cache(compiled=True)` into one graph. On CUDA it is replayed as a CUDA graph."""
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)
    return lambda *inputs: compiled(*inputs).clone()  # the next replay overwrites a CUDA graph's output


def rms_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """`F.rms_norm` of [N, D], for inference. On a CPU, where that is six operations, this takes half its time."""
    if not weight.is_cpu:
        return lambda states: F.rms_norm(states, weight.shape, weight, eps)
    gain, floor = weight * len(weight) ** 0.5, torch.tensor(eps * len(weight)).sqrt()
    return lambda states: (states / torch.linalg.vector_norm(states, dim=1, keepdim=True).hypot_(floor)).mul_(gain)


class Cache:
    """The keys and values of B sequences: first their prompts, packed, then one row of each at a time.

    Call `advance` before each step, and `attend` in each layer. On an accelerator, and for a compiled step, its tensors
    keep their shapes and addresses from step to step. They change only when the capacity doubles, or in `keep`.
    """

    def __init__(self, compiled: bool = False) -> None:
        self.lengths: list[int] = []
        self.is_prompt = True
        self._is_compiled, self._capacity = compiled, 0
        self._layers: dict[int, Tensor] = {}  # by layer, each [B, 2 G, C, E]
        self._mask: Tensor | None = None  # [B, 1, 1, C], added to the scores

    def advance(self, packing: Packing) -> Tensor:
        """Make room for the rows of `packing`, and return their positions."""
        self.is_prompt = not self.lengths
        self.lengths = packing.lengths if self.is_prompt else [length + 1 for length in self.lengths]
        longest = max(self.lengths)
        if longest >= self._capacity:
            self._grow(max(_MIN_CAPACITY, 1 << longest.bit_length()))
        # On a CPU, attending to empty positions would cost more than changing shapes does.
        self._visible = longest if packing.device.type == "cpu" and not self._is_compiled else self._capacity
        self._needs_mask = min(self.lengths) < self._visible
        if self.is_prompt:
            self._packing, self._rows, self._positions = packing, packing.sequence, packing.positions
        elif self._mask is None:
            self._start_steps(packing.device)
        else:
            self._positions += 1
            self._mask.scatter_(3, self._positions.view(-1, 1, 1, 1), 0.0)
        return self._positions

    def attend(self, layer: int, projected: Tensor, heads: int) -> Tensor:
        """Causal attention of the latest rows. Their queries, keys and values [N, H + 2 G, E] -> [N, H E]"""
        query, keys_values = projected.split_with_sizes((heads, projected.shape[1] - heads), 1)
        if self.is_prompt:
            self._layers[layer] = keys_values.new_zeros(
                len(self.lengths), keys_values.shape[1], self._capacity, keys_values.shape[2]
            )
            self._layers[layer][self._rows, :, self._positions] = keys_values
            key, value = keys_values.chunk(2, 1)
            return attention(query, key, value, self._packing, causal=True).flatten(1)
        cached, mask = self._layers[layer], None
        if self._needs_mask:
            assert self._mask is not None
            cached[self._rows, :, self._positions] = keys_values
            mask = self._mask.narrow(3, 0, self._visible)
        else:
            cached.select(2, self._visible - 1).copy_(keys_values)
        keys, values = cached.narrow(2, 0, self._visible).chunk(2, 1)
        # Heads that share a key head are treated as several queries of that head, so no key is copied.
        grouped = query.view(*keys.shape[:2], -1, keys.shape[3])  # [B, G, H / G, E]
        return F.scaled_dot_product_attention(grouped, keys, values, mask).flatten(1)

    def keep(self, rows: list[int], index: Tensor) -> None:
        """Keep only these sequences. `index` holds `rows` on the device."""
        self.lengths, self._mask = [self.lengths[row] for row in rows], None
        for layer, cached in self._layers.items():
            self._layers[layer] = cached[index]

    def _grow(self, capacity: int) -> None:
        for layer, cached in self._layers.items():
            self._layers[layer] = F.pad(cached, (0, 0, 0, capacity - self._capacity))
        self._capacity, self._mask = capacity, None

    def _start_steps(self, device: torch.device) -> None:
        self._rows = torch.arange(len(self.lengths), device=device)
        self._positions = to_device(torch.tensor(self.lengths) - 1, device)
        is_empty = torch.arange(self._capacity, device=device) > self._positions.view(-1, 1, 1, 1)
        self._mask = self._layers[0].new_zeros(is_empty.shape).masked_fill_(is_empty, -torch.inf)
        if self._is_compiled:
            for tensor in (self._rows, self._positions, self._mask, *self._layers.values()):
                torch._dynamo.mark_static_address(tensor)
