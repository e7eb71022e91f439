"""`train.frozen`: the matrices under an adapter, kept in bf16 or in NF4 (QLoRA)."""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from graftwork.contracts.lazy import LazyWeight
from graftwork.contracts.weights import Holders, holders, replace_parameters
from graftwork.errors import UserError
from graftwork.packing import transient

_BLOCK = 64
"""NF4 keeps four bits for each weight, and one fp32 scale for so many."""
_AT_ONCE = 2**18
"""Weights in one call of bitsandbytes on a CPU, where quantising needs many times their memory."""
BYTES = {"fp32": 4, "bf16": 2, "nf4": 0.5 + 4 / _BLOCK}


def require_library(form: str) -> None:
    if form == "nf4" and importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("train.frozen=nf4: this needs bitsandbytes. Run `pip install 'graftwork[nf4]'`.")


def forms(model: nn.Module, blocks: Iterable[nn.Module], form: str) -> dict[int, str]:
    """Of each matrix that is not kept in fp32, by its `id`. Embeddings and heads lose too much in NF4."""
    if form == "fp32":
        return {}
    in_blocks, chosen = {module for block in blocks for module in block.modules()}, {}
    for weight, places in holders(model).items():
        modules = [module for module, _ in places]
        needs_memory = any(isinstance(m, nn.RNNBase) or getattr(m, "max_norm", None) for m in modules)  # of its own
        if weight.requires_grad or weight.ndim < 2 or weight.dtype != torch.float32 or needs_memory:
            continue
        is_inner = all((m in in_blocks or not in_blocks) and not isinstance(m, nn.Embedding) for m in modules)
        chosen[id(weight)] = form if is_inner and weight.numel() % _BLOCK == 0 else "bf16"
    return chosen


def total_bytes(model: nn.Module, forms: dict[int, str]) -> int:
    tensors = [*model.parameters(), *model.buffers()]
    return round(sum(t.numel() * BYTES[forms[id(t)]] if id(t) in forms else t.nbytes for t in tensors))


def compress(model: nn.Module, blocks: Iterable[nn.Module], form: str, device: torch.device) -> None:
    """A weight that is still on disk is converted when the model is placed, so they are never all there in fp32."""
    require_library(form)
    chosen = forms(model, blocks, form)

    def compressed(weight: Tensor, _: Holders) -> Tensor:
        if (own := chosen.pop(id(weight), None)) is None:
            return weight
        encode = functools.partial(_to_nf4, device=device) if own == "nf4" else _to_bf16
        decode = functools.partial(_from_nf4, shape=weight.shape) if own == "nf4" else None
        if isinstance(weight, LazyWeight):
            return LazyWeight(weight, lambda: encode(weight.whole()), decode)
        stored = encode(weight.detach()).cpu()
        return LazyWeight(weight, lambda: stored, decode)

    replace_parameters(model, compressed)


@torch.no_grad()
def round_as_stored(model: nn.Module, blocks: Iterable[nn.Module], form: str) -> None:
    """Leave the weights in fp32, with the values that they have when they are kept in `form`."""
    require_library(form)
    chosen = forms(model, blocks, form)
    for weight in model.parameters():
        if chosen.get(id(weight)) == "nf4":
            weight.copy_(_from_nf4(_to_nf4(weight, weight.device), weight.dtype, weight.shape))
        elif id(weight) in chosen:
            weight.copy_(_to_bf16(weight))


def _to_bf16(values: Tensor) -> Tensor:
    return values.to(torch.bfloat16, copy=True)


def _to_nf4(values: Tensor, device: torch.device) -> Tensor:
    """The codes' bytes, then those of the scales."""
    library = _bitsandbytes()
    at_once = _AT_ONCE if device.type == "cpu" else values.numel()
    parts = [
        library.quantize_4bit(part.float(), blocksize=_BLOCK, quant_type="nf4")
        for part in values.to(device).flatten().split(at_once)
    ]
    return torch.cat([codes.flatten() for codes, _ in parts] + [state.absmax.view(torch.uint8) for _, state in parts])


def _from_nf4(stored: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    count = shape.numel()
    codes, scales = stored[: count // 2, None], stored[count // 2 :].view(torch.float32)
    if not stored.is_cpu:
        return _dequantized(codes, scales, dtype).view(shape)
    values = transient.empty((count // _BLOCK, _BLOCK), dtype, stored.device)
    blocks = _AT_ONCE // _BLOCK
    parts = zip(values.split(blocks), codes.split(_AT_ONCE // 2), scales.split(blocks), strict=True)
    for rows, own_codes, own_scales in parts:
        rows.copy_(_dequantized(own_codes, own_scales, dtype))
    return values.view(shape)


def _dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    library, shape = _bitsandbytes(), (len(scales), _BLOCK)
    state = library.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    values: Tensor = library.dequantize_4bit(codes, state)
    return values.view(shape)


@functools.cache
def _bitsandbytes() -> Any:
    """Where it can import `kernels`, importing it downloads code from the hub and runs it."""
    logger, hidden = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden
