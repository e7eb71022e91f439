"""Wraps PEFT's layers so that they can replace a plain layer in any model, and merges them back into it."""

from __future__ import annotations

from typing import Any

import torch
from peft import IA3Config, LoraConfig
from peft.tuners.ia3 import layer as peft_ia3
from peft.tuners.lora import layer as peft_lora
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

_NAME = "default"
"""PEFT's layers can hold several adapters, each by name."""


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | Conv1D) and can_adapt(layer)


def can_adapt(layer: nn.Module) -> bool:
    """Whether an update can be merged into it. That rules out a custom `forward`, weight norm and groups."""
    if parametrize.is_parametrized(layer) or not isinstance(getattr(layer, "weight", None), nn.Parameter):
        return False
    if isinstance(layer, NonDynamicallyQuantizableLinear):  # torch's attention reads its weight, and never calls it
        return False
    if type(layer) in (nn.Conv1d, nn.Conv2d):  # PEFT builds its update from the same class, so no subclass will do
        return bool(layer.groups == 1)
    if getattr(layer, "max_norm", None) is not None:  # such an embedding rewrites its weight as it runs
        return False
    return any(type(layer).forward is kind.forward for kind in (nn.Linear, nn.Embedding, Conv1D))


def has_no_zero_rows(layer: Any) -> bool:
    """DoRA divides each output's weights by their length. A layer that starts at zero would give NaN."""
    if layer.weight.is_meta:  # the model is only being built to measure its size
        return True
    return bool(_outputs_first(layer).norm(dim=1).all())


def _outputs_first(layer: Any) -> Tensor:
    """The weight as a matrix with a row for each output."""
    return layer.weight.T if isinstance(layer, nn.Embedding | Conv1D) else layer.weight.flatten(1)


class Wrapper(nn.Module):
    """A mixin that is listed before a PEFT class, which supplies `base_layer`, `forward` and `merge`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # In eval mode torch's TransformerEncoderLayer bypasses its children, unless one of them has a hook.
        self.register_forward_pre_hook(_empty_hook)

    def __getattr__(self, name: str) -> Any:
        """Models ask their layers for `kernel_size` or `num_embeddings`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in ("base_layer", "parametrizations"):  # those are not the wrapper's
                raise
            return getattr(self.base_layer, name)

    def forward(self, input: Tensor) -> Tensor:
        # PEFT's scales broadcast wrongly over an input without a batch axis.
        if not isinstance(self.base_layer, nn.Embedding) and input.ndim < self.base_layer.weight.ndim:
            return super().forward(input[None])[0]
        return super().forward(input)

    @torch.no_grad()
    def fold(self) -> nn.Module:
        """The plain layer, with the update merged into new weights. A layer that was tied to it keeps the old ones."""
        plain: nn.Module = self.base_layer
        for name, parameter in list(plain.named_parameters(recurse=False)):
            setattr(plain, name, nn.Parameter(parameter.clone(), parameter.requires_grad))
        self.merge()
        return plain


def _empty_hook(*_: Any) -> None:
    pass


class _ChannelScale(nn.Module):
    """(IA)³ on the outputs of an embedding or a convolution; PEFT has none for the first, nor for Conv1d."""

    def __init__(self, base_layer: Any) -> None:
        super().__init__()
        self.base_layer = base_layer
        is_table = isinstance(base_layer, nn.Embedding)
        # Shaped to broadcast over the output: [width], or [channels, 1, ...].
        shape = [base_layer.embedding_dim] if is_table else [len(base_layer.weight), *[1] * len(base_layer.stride)]
        self.ia3_l = nn.Parameter(base_layer.weight.new_ones(shape))

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.base_layer(input)
        return (output * self.ia3_l).to(output.dtype)

    def merge(self) -> None:
        plain = self.base_layer
        plain.weight.mul_(self.ia3_l if isinstance(plain, nn.Embedding) else self.ia3_l[..., None])
        if getattr(plain, "bias", None) is not None:
            plain.bias.mul_(self.ia3_l.flatten())


class DoraLinear(Wrapper, peft_lora.Linear):
    pass


class DoraEmbedding(Wrapper, peft_lora.Embedding):
    pass


class DoraConv1d(Wrapper, peft_lora.Conv1d):
    pass


class DoraConv2d(Wrapper, peft_lora.Conv2d):
    pass


class Ia3Linear(Wrapper, peft_ia3.Linear):
    pass


class Ia3Channels(Wrapper, _ChannelScale):
    pass


def dora(layer: nn.Module, rank: int, alpha: float, dropout: float) -> Wrapper:
    config = LoraConfig(
        lora_dropout=dropout, use_dora=has_no_zero_rows(layer), fan_in_fan_out=isinstance(layer, Conv1D)
    )
    classes = {nn.Embedding: DoraEmbedding, nn.Conv1d: DoraConv1d, nn.Conv2d: DoraConv2d}
    wrapper = next((cls for kind, cls in classes.items() if isinstance(layer, kind)), DoraLinear)
    return wrapper(layer, _NAME, config=config, r=rank, lora_alpha=alpha)


def scaled_dora(layer: Any, share: float) -> dict[Tensor, Tensor]:
    """The parameters with which a DoRA layer's weight is (1 - share) W + share W', where W' is its weight now.

    A row of W' is gain (W + BA), with gain = magnitude / |W + BA|. The same row of the average is
    total W + share gain BA, with total = 1 - share + share gain. That is a DoRA row again, with B and the magnitude
    scaled.
    """
    if isinstance(layer, DoraEmbedding):
        down, up = layer.lora_embedding_A[_NAME], layer.lora_embedding_B[_NAME]
    else:
        down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
    if _NAME not in layer.lora_magnitude_vector:  # plain LoRA, for a weight that starts at zero
        return {down: down, up: share * up}

    magnitude = layer.lora_magnitude_vector[_NAME].weight
    weight = _outputs_first(layer.base_layer)
    update = layer.scaling[_NAME] * up.flatten(1) @ down.flatten(1)
    gain = magnitude.reshape(-1, 1) / (weight + update).norm(dim=1, keepdim=True)
    total = 1 - share + share * gain
    factor = share * gain / total
    new_up = factor * up.flatten(1)
    new_magnitude = total * (weight + factor * update).norm(dim=1, keepdim=True)
    return {down: down, up: new_up.view(up.shape), magnitude: new_magnitude.view(magnitude.shape)}


def ia3(layer: nn.Module, feed_forward: bool) -> Wrapper:
    if not is_linear(layer):
        return Ia3Channels(layer)
    config = IA3Config(fan_in_fan_out=isinstance(layer, Conv1D))
    return Ia3Linear(layer, _NAME, config=config, is_feedforward=feed_forward)
