"""What makes a step of decoding cheap in any model: a cache that is written in place, and joined linear layers.

N rows, B sequences, H heads, G key heads, E head width.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention, to_device

_GROWTH = 128

Linear = Callable[[Tensor], Tensor]


class Cache:
    """The keys and values of B sequences: first their prompts, packed, then one row of each at a time."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._held: dict[Hashable, Tensor] = {}  # each [B, 2 G, capacity, E]

    def advance(self, packing: Packing) -> Tensor:
        """Make room for the rows of `packing`, and return their positions."""
        self._is_prompt, self._packing = not self.lengths, packing
        self._positions = (
            packing.positions if self._is_prompt else to_device(torch.tensor(self.lengths), packing.device)
        )
        self.lengths = packing.lengths if self._is_prompt else [length + 1 for length in self.lengths]
        self._longest, self._visible = max(self.lengths), None
        if not self._is_prompt and min(self.lengths) < self._longest:
            self._visible = torch.arange(self._longest, device=packing.device) <= self._positions[:, None, None, None]
        return self._positions

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention of the latest rows. query [N, H, E], key and value [N, G, E] -> [N, H E]"""
        both, longest = torch.cat([key, value], 1), self._longest
        held = self._held.get(layer)
        if held is None or held.shape[2] < longest:
            held = both.new_zeros(len(self.lengths), both.shape[1], 0, both.shape[2]) if held is None else held
            held = self._held[layer] = F.pad(held, (0, 0, 0, longest - held.shape[2] + _GROWTH))
        if self._is_prompt or self._visible is not None:
            held[self._packing.sequence, :, self._positions] = both
        else:
            held.select(2, longest - 1).copy_(both)
        if self._is_prompt:
            return attention(query, key, value, self._packing, causal=True).flatten(1)
        keys, values = held.narrow(2, 0, longest).chunk(2, 1)
        # The heads that share a key head stand where its queries would, so no key is copied.
        grouped = query.view(len(query), key.shape[1], -1, key.shape[2])  # [B, G, H / G, E]
        return F.scaled_dot_product_attention(grouped, keys, values, self._visible).flatten(1)

    def keep(self, rows: list[int], index: Tensor) -> None:
        """Go on with these sequences alone. `index` is `rows` on the device."""
        self.lengths = [self.lengths[row] for row in rows]
        self._held = {layer: held[index] for layer, held in self._held.items()}


def joined(*layers: Any, first: int = 0) -> Linear:
    """The outputs of linear layers side by side, from column `first` on, for inference. [N, in] -> [N, out]

    Under `--precision int8` that is one product, with a LoRA update merged in, and is kept with the first layer.
    Otherwise a joined copy would double the weights' memory for little gain, so the layers run as they are.
    """
    prepare = getattr(getattr(layers[0], "product", None), "prepare", None)
    if prepare is None:
        return _as_they_are(layers, first)
    kept = vars(layers[0]).setdefault("_joined", {})
    if (key := (*layers[1:], first)) not in kept:
        affine = _as_one(layers, first)
        kept[key] = prepare(*affine) if affine else functools.partial(_each, layers, first)
    linear: Linear = kept[key]
    return linear


def _as_they_are(layers: tuple[Any, ...], first: int) -> Linear:
    if first and (affine := _as_one(layers, first)):  # a part of a head
        return functools.partial(F.linear, weight=affine[0], bias=affine[1])
    return functools.partial(_each, layers, first) if first or len(layers) > 1 else layers[0]


def _each(layers: tuple[Any, ...], first: int, rows: Tensor) -> Tensor:
    return torch.cat([layer(rows) for layer in layers], 1)[:, first:]


def _as_one(layers: tuple[Any, ...], first: int) -> tuple[Tensor, Tensor | None] | None:
    """A weight and a bias that do what the layers do; `None` where an adapter does more than add its `delta()`."""
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return None
    # Where gradients are enabled, a layer multiplies exactly, whatever the precision.
    with torch.autocast(layers[0].weight.device.type, enabled=False), torch.enable_grad():
        weights = [layer.weight + layer.delta() if hasattr(layer, "delta") else layer.weight for layer in layers]
        weight, bias = torch.cat([own[first:] for own in weights]).detach(), None
        if layers[0].bias is not None:
            bias = torch.cat([layer.bias[first:] for layer in layers]).detach()
        probe = torch.arange(weight.shape[1], dtype=weight.dtype, device=weight.device).cos()[None]
        expected = _each(layers, first, probe)
        is_same = (F.linear(probe, weight, bias) - expected).abs().max() <= 1e-4 * expected.abs().max()
    return (weight, bias) if is_same else None
