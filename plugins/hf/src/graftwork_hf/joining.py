"""Several linear layers as one matrix product, for inference. N rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import LazyWeight

Linear = Callable[[Tensor], Tensor]

_MOST_LOST = 0.05
"""Rounding a merged weight to 16 bits may change the adapter's effect on the layer's output by this share."""
_PROBES = 16


def join_layers(owner: nn.Module, *names: str) -> None:
    """For `Task.speed_up_predict`: keep these linear layers of `owner` in one matrix, in the precision of autocast.

    Each becomes a plain layer on its part of that matrix, so no memory is added. An adapter's update is merged in.
    The layers stay as they are if they are quantized, or if rounding would lose too much of the update.
    """
    layers = tuple(getattr(owner, name) for name in names)
    if not all(isinstance(layer, nn.Linear) for layer in layers) or _int8_of(layers[0]):
        return
    kind = layers[0].weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    if not all(_is_unquantized(layer, dtype) and _survives_rounding(layer, dtype) for layer in layers):
        return
    if (affine := _as_one(layers, 0)) is None:
        return
    weight, bias = (None if each is None else each.to(dtype) for each in affine)
    assert weight is not None
    start = 0
    for name, layer in zip(names, layers, strict=True):
        rows = slice(start, start := start + layer.out_features)
        part = _Part(layer.in_features, layer.out_features, bias is not None, device="meta")
        part.weight = nn.Parameter(weight[rows], requires_grad=False)
        part.bias = None if bias is None else nn.Parameter(bias[rows], requires_grad=False)  # type: ignore[assignment]
        part.product, part.whole = getattr(layer, "product", F.linear), (weight, bias)
        setattr(owner, name, part.eval())


class _Part(nn.Linear):
    product: Callable[..., Tensor]
    whole: tuple[Tensor, Tensor | None]

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.weight, self.bias)


def joined(*layers: Any, first: int = 0) -> Linear:
    """The outputs of linear layers side by side, from column `first` on. [N, in] -> [N, out]

    That is one product after `join_layers`, and under `--precision int8`. Otherwise the layers run one by one.
    """
    leader = layers[0]
    if isinstance(leader, _Part) and sum(layer.out_features for layer in layers) == len(leader.whole[0]):
        weight, bias = leader.whole
        return functools.partial(leader.product, weight=weight[first:], bias=None if bias is None else bias[first:])
    if prepare := _int8_of(leader):
        kept = vars(leader).setdefault("_joined", {})
        if (key := (*layers[1:], first)) not in kept:
            affine = _as_one(layers, first)
            kept[key] = prepare(*affine) if affine else functools.partial(_each, layers, first)
        linear: Linear = kept[key]
        return linear
    if first and (affine := _as_one(layers, first)):  # a part of a head
        return functools.partial(F.linear, weight=affine[0].float(), bias=affine[1])
    return functools.partial(_each, layers, first) if first or len(layers) > 1 else leader


def _int8_of(layer: Any) -> Any:
    return getattr(getattr(layer, "product", None), "prepare", None)


def _each(layers: tuple[Any, ...], first: int, rows: Tensor) -> Tensor:
    return torch.cat([layer(rows) for layer in layers], 1)[:, first:]


def _is_unquantized(layer: Any, dtype: torch.dtype) -> bool:
    """Whether its weight is stored in at least as many bits as `dtype` has."""
    return not isinstance(layer.weight, LazyWeight) or (dtype.itemsize == 2 and layer.weight.whole().dtype == dtype)


def _survives_rounding(layer: Any, dtype: torch.dtype) -> bool:
    """Compares the merged layer with the unmerged one, on the inputs that the adapter responds to most."""
    if not hasattr(layer, "delta") or dtype == torch.float32:
        return True
    with torch.autocast(layer.weight.device.type, enabled=False):
        delta = layer.delta()
        inputs = delta[:: max(1, len(delta) // _PROBES)]
        kept = (layer.weight + delta).to(dtype).float() - layer.weight.to(dtype).float()
        unmerged, merged = F.linear(inputs, delta), F.linear(inputs, kept)
        return bool((merged - unmerged).norm() <= _MOST_LOST * unmerged.norm())


def _as_one(layers: tuple[Any, ...], first: int) -> tuple[Tensor, Tensor | None] | None:
    """A weight and a bias that do what the layers do; `None` where an adapter does more than add its `delta()`."""
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return None
    # Where gradients are enabled, a layer multiplies exactly, whatever the precision.
    with torch.autocast(layers[0].weight.device.type, enabled=False), torch.enable_grad():
        weights = [layer.weight + layer.delta() if hasattr(layer, "delta") else layer.weight for layer in layers]
        # A single plain matrix is not copied: a head may share its memory with the embedding.
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        weight = (weight.whole() if isinstance(weight, LazyWeight) else weight)[first:].detach()
        bias = None if layers[0].bias is None else torch.cat([layer.bias[first:] for layer in layers]).detach()
        probe = torch.arange(weight.shape[1], dtype=torch.float32, device=weight.device).cos()[None]
        expected = _each(layers, first, probe)
        is_same = (F.linear(probe, weight.float(), bias) - expected).abs().max() <= 1e-4 * expected.abs().max()
    return (weight, bias) if is_same else None
