"""Wraps a model's layers in loralib's, and merges them back into plain layers."""

from __future__ import annotations

import math
from typing import Any

import loralib
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize


class Linear(loralib.Linear):
    product = staticmethod(F.linear)
    """A device may replace this with a faster matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        # This is loralib's formula, but it scales the low-rank activations, and adds inside the last product.
        # That saves two passes over the output, which cost as much as the update itself.
        rows = x.reshape(-1, x.shape[-1])
        result = self.product(rows, self.weight.T if self.fan_in_fan_out else self.weight, self.bias)
        low_rank = self.product(self.lora_dropout(rows), self.lora_A) * self.scaling
        return self.product(low_rank, self.lora_B, result).view(*x.shape[:-1], len(self.lora_B))

    def delta(self) -> Tensor:
        delta: Tensor = self.lora_B @ self.lora_A * self.scaling
        return delta.T if self.fan_in_fan_out else delta


class Embedding(loralib.Embedding):
    def delta(self) -> Tensor:
        return (self.lora_B @ self.lora_A).T * self.scaling


class _Convolution(nn.modules.conv._ConvNd, loralib.LoRALayer):
    """loralib's own Conv1d crashes for kernels above 1. A is [rank, in / groups * kernel], B is [out, rank]."""

    def add_update(self, r: int, lora_alpha: float, lora_dropout: float) -> None:
        loralib.LoRALayer.__init__(self, r, lora_alpha, lora_dropout, merge_weights=False)
        self.scaling = lora_alpha / r
        self.lora_A = nn.Parameter(torch.empty(r, self.weight[0].numel()))
        self.lora_B = nn.Parameter(torch.empty(self.out_channels, r))

    def forward(self, input: Tensor) -> Tensor:
        if self.training and isinstance(self.lora_dropout, nn.Dropout):
            update = self._conv_forward(self.lora_dropout(input), self.delta(), None)
            return self._conv_forward(input, self.weight, self.bias) + update
        return self._conv_forward(input, self.weight + self.delta(), self.bias)

    def delta(self) -> Tensor:
        return (self.lora_B @ self.lora_A).view_as(self.weight) * self.scaling


class Conv1d(_Convolution, nn.Conv1d):
    pass


class Conv2d(_Convolution, nn.Conv2d):
    pass


ADAPTED = (Linear, Embedding, Conv1d, Conv2d)
_CONVOLUTION = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


def _is_gpt2_linear(module: nn.Module) -> bool:
    """transformers' Conv1D: a linear layer that stores its weight as [in, out]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def can_adapt(module: nn.Module) -> bool:
    """A subclass's own `forward` would be lost, and `nn.MultiheadAttention` never calls its output projection."""
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    if parametrize.is_parametrized(module) or not isinstance(getattr(module, "weight", None), nn.Parameter):
        return False  # a weight that is computed (weight norm) has no place to merge an update into
    kinds = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d)
    return _is_gpt2_linear(module) or any(type(module).forward is kind.forward for kind in kinds)


def adapt(plain: Any, rank: int, alpha: float, dropout: float) -> nn.Module:
    """A LoRA layer that computes the same as `plain`. It holds the same parameter objects, so tied ones stay tied."""
    # Merging on `eval()`, loralib's default, would round the pretrained weights each time.
    options: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "merge_weights": False}
    layer: Any
    with torch.device("meta"):  # or the constructors would allocate and initialise a new base weight
        if isinstance(plain, nn.Embedding):
            copied = {
                name: getattr(plain, name) for name in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq")
            }
            layer = Embedding(*plain.weight.shape, **options, **copied)
        elif isinstance(plain, nn.Conv1d | nn.Conv2d):
            copied = {name: getattr(plain, name) for name in _CONVOLUTION}
            layer = (Conv1d if isinstance(plain, nn.Conv1d) else Conv2d)(**copied, bias=plain.bias is not None)
            layer.add_update(rank, alpha, dropout)
        else:
            transposed = _is_gpt2_linear(plain)
            shape = plain.weight.shape if transposed else plain.weight.shape[::-1]
            layer = Linear(
                *shape, **options, lora_dropout=dropout, fan_in_fan_out=transposed, bias=plain.bias is not None
            )
    layer.weight = plain.weight
    if getattr(plain, "bias", None) is not None:
        layer.bias = plain.bias
    layer.lora_A, layer.lora_B = (nn.Parameter(plain.weight.new_zeros(p.shape)) for p in (layer.lora_A, layer.lora_B))
    if isinstance(layer, Embedding):
        # With columns of about length 1, the same learning rate suits embeddings and the other layers.
        nn.init.normal_(layer.lora_B, std=plain.embedding_dim**-0.5)
    else:
        nn.init.kaiming_uniform_(layer.lora_A, a=math.sqrt(5))
    layer.__dict__["plain"] = plain  # not registered as a child, so that it stays out of the state dict
    return layer


@torch.no_grad()
def fold(layer: Any) -> nn.Module:
    """The original layer, with the update merged into a new weight. A layer that was tied to it keeps the old one."""
    plain: nn.Module = layer.plain
    plain.weight = nn.Parameter((layer.weight + layer.delta()).contiguous(), requires_grad=False)
    if getattr(layer, "bias", None) is not None:
        plain.bias = layer.bias
    return plain
