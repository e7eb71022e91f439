"""Several linear layers as one matrix product, for inference. N rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import LazyWeight

Linear = Callable[[Tensor], Tensor]

_MAX_ROUNDING_ERROR = 0.05
"""Rounding a merged weight to 16 bits may change the adapter's effect on the layer's output by this fraction."""
_PROBES = 16


def join_layers(owner: nn.Module, *names: str) -> None:
    """For `Task.speed_up_predict`: keep these linear layers of `owner` in one matrix, in the precision of autocast.

    Each becomes a plain layer on its part of that matrix, so no memory is added. An adapter's update is merged in.
    The layers stay as they are if they are quantized or have hooks, or if rounding would lose too much of the update.
    """
    layers = [getattr(owner, name) for name in names]
    if not _are_plain(layers) or _int8_preparer(layers[0]):
        return
    device = layers[0].weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    if any(_is_quantized(layer, dtype) for layer in layers) or not (merged := _merge(layers, 0, dtype)):
        return
    weight, bias = merged
    start = 0
    for name, layer in zip(names, layers, strict=True):
        rows = slice(start, start + layer.out_features)
        part = _Part(layer.in_features, layer.out_features, bias=False, device="meta")
        part.weight = nn.Parameter(weight[rows], requires_grad=False)
        if bias is not None:
            part.bias = nn.Parameter(bias[rows], requires_grad=False)
        part.product = getattr(layer, "product", F.linear)
        part.whole = merged
        setattr(owner, name, part.eval())
        start = rows.stop


class _Part(nn.Linear):
    """A linear layer whose weight and bias are some rows of `whole`."""

    product: Callable[..., Tensor]
    whole: tuple[Tensor, Tensor | None]

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.weight, self.bias)


def joined(*layers: Any, first: int = 0) -> Linear:
    """The outputs of linear layers side by side, from column `first` on. [N, in] -> [N, out]

    That is one product after `join_layers`, and under `--precision int8`. Otherwise the layers run one by one.
    """
    leader = layers[0]
    one_by_one = functools.partial(_run_each, layers, first) if first or len(layers) > 1 else leader
    if not _are_plain(layers):
        return one_by_one
    if isinstance(leader, _Part) and sum(layer.out_features for layer in layers) == len(leader.whole[0]):
        weight, bias = leader.whole
        return functools.partial(leader.product, weight=weight[first:], bias=None if bias is None else bias[first:])
    if prepare := _int8_preparer(leader):
        cache = vars(leader).setdefault("_joined", {})
        if (key := (*layers[1:], first)) not in cache:
            merged = _merge(layers, first)
            cache[key] = prepare(*merged) if merged else one_by_one
        return cache[key]
    if first and (merged := _merge(layers, first)):  # only the last rows of an output head are needed
        return functools.partial(F.linear, weight=merged[0], bias=merged[1])
    return one_by_one


def has_hooks(module: nn.Module) -> bool:
    """Whether it has forward hooks that must run, so that its `forward` cannot be bypassed."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all(getattr(hook, "may_be_skipped", False) for hook in hooks)


def _are_plain(layers: Sequence[Any]) -> bool:
    return all(isinstance(layer, nn.Linear) and not has_hooks(layer) for layer in layers)


def _int8_preparer(layer: Any) -> Any:
    return getattr(getattr(layer, "product", None), "prepare", None)


def _run_each(layers: Sequence[Any], first: int, rows: Tensor) -> Tensor:
    return torch.cat([layer(rows) for layer in layers], 1)[:, first:]


def _is_quantized(layer: Any, dtype: torch.dtype) -> bool:
    """Whether its weight is stored in fewer bits than `dtype` has."""
    return isinstance(layer.weight, LazyWeight) and (dtype.itemsize != 2 or layer.weight.whole().dtype != dtype)


def _survives_rounding(weight: Tensor, delta: Tensor, dtype: torch.dtype) -> bool:
    """Compares the merged layer with the unmerged one, on the inputs that the adapter responds to most."""
    inputs = delta[:: max(1, len(delta) // _PROBES)]
    rounded_delta = (weight + delta).to(dtype).float() - weight.to(dtype).float()
    unmerged, merged = F.linear(inputs, delta), F.linear(inputs, rounded_delta)
    return bool((merged - unmerged).norm() <= _MAX_ROUNDING_ERROR * unmerged.norm())


def _merge(
    layers: Sequence[Any], first: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor | None] | None:
    """One weight and bias that compute the layers' outputs from column `first` on.

    Returns `None` if an adapter does more than add its `delta()`, or if `dtype` is too coarse for that update.
    """
    # With gradients enabled, a layer computes in full precision, even under int8.
    with torch.autocast(layers[0].weight.device.type, enabled=False), torch.enable_grad():
        weights = []
        for layer in layers:
            weight = layer.weight
            if hasattr(layer, "delta"):
                delta = layer.delta()
                if dtype != torch.float32 and not _survives_rounding(weight, delta, dtype):
                    return None
                weight = weight + delta
            weights.append(weight)
        # A single plain matrix is not copied: a head may share its memory with the embedding.
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        weight = (weight.whole() if isinstance(weight, LazyWeight) else weight)[first:].detach()
        bias = None
        if any(layer.bias is not None for layer in layers):  # some models have one on q and v, but not on k
            biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
            bias = torch.cat(biases)[first:].detach()
        probe = torch.arange(weight.shape[1], dtype=torch.float32, device=weight.device).cos()[None]
        expected = _run_each(layers, first, probe)
        if not (F.linear(probe, weight.float(), bias) - expected).abs().max() <= 1e-4 * expected.abs().max():
            return None
    return weight.to(dtype), None if bias is None else bias.to(dtype)
