"""`train.frozen`: the matrices under an adapter, kept in bf16 or in NF4 (QLoRA)."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graftwork import Storage, replace_parameters
from graftwork_scale import nf4
from graftwork_scale.lazy import Lazy, on_disk


class Bf16(Storage):
    defer = staticmethod(on_disk)

    def compress(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """A weight that is still on disk is converted when the model is placed."""
        in_nf4 = {id(weight): is_nf4 for weight, is_nf4 in self._matrices(model, blocks)}

        def compressed(weight: Tensor, _: Any) -> Tensor:
            if (is_nf4 := in_nf4.pop(id(weight), None)) is None:
                return weight
            encode = functools.partial(nf4.encode, device=device) if is_nf4 else _to_bf16
            decode = functools.partial(nf4.decode, shape=weight.shape) if is_nf4 else None
            if isinstance(weight, Lazy):
                return Lazy(weight, lambda: encode(weight.whole()), decode)
            stored = encode(weight.detach()).cpu()
            return Lazy(weight, lambda: stored, decode)

        replace_parameters(model, compressed)

    @torch.no_grad()
    def round(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        for weight, is_nf4 in self._matrices(model, blocks):
            if is_nf4:
                weight.copy_(nf4.decode(nf4.encode(weight, weight.device), weight.dtype, weight.shape))
            else:
                weight.copy_(_to_bf16(weight))

    def size(self, model: nn.Module, blocks: Sequence[nn.Module]) -> int:
        total: float = super().size(model, blocks)
        for weight, is_nf4 in self._matrices(model, blocks):
            total -= weight.nbytes - weight.numel() * (0.5 + 4 / nf4.BLOCK if is_nf4 else 2)
        return round(total)

    def _matrices(self, model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[tuple[Tensor, bool]]:
        """Each frozen matrix that is compressed, and whether in NF4. Embeddings and heads lose too much in that."""
        in_blocks = {module for block in blocks for module in block.modules()}
        holders: dict[Tensor, list[nn.Module]] = {}
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                holders.setdefault(parameter, []).append(module)
        for weight, modules in holders.items():
            needs_memory = any(isinstance(m, nn.RNNBase) or getattr(m, "max_norm", None) for m in modules)  # of its own
            if weight.requires_grad or weight.ndim < 2 or weight.dtype != torch.float32 or needs_memory:
                continue
            is_inner = all((m in in_blocks or not in_blocks) and not isinstance(m, nn.Embedding) for m in modules)
            yield weight, isinstance(self, Nf4) and is_inner and weight.numel() % nf4.BLOCK == 0


class Nf4(Bf16):
    def unavailable(self) -> str | None:
        if importlib.util.find_spec("bitsandbytes") is None:
            return "this needs bitsandbytes. Run `graftwork install nf4`"
        return None


def _to_bf16(values: Tensor) -> Tensor:
    return values.to(torch.bfloat16, copy=True)
