"""A base module with auxiliary losses and a known output shape."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """A module with auxiliary losses. A subclass defines `input_shape`, and `input_dtype` if that is not float32."""

    _marker: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_marker", torch.empty(0), persistent=False)
        self._losses: dict[str, Tensor] = {}
        self.register_forward_pre_hook(_forget_losses)

    @property
    def device(self) -> torch.device:
        """The device that the layer is on, even if it has no parameters."""
        return self._marker.device

    @property
    def input_shape(self) -> Sequence[int]:
        """The shape of one example's input, without the batch axis."""
        raise NotImplementedError(f"{type(self).__name__} must define input_shape for its output shape to be found.")

    @property
    def input_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def output_shape(self) -> torch.Size:
        """The shape of one example's output. Each access runs the layer to find it."""
        return output_shape(self, self.input_shape, self.input_dtype)

    def before_training(self) -> None:
        """Override this for set-up that needs the whole model. The task that builds the model must call it."""

    def record_loss(self, key: str, loss: Tensor) -> None:
        """Call this in `forward` to keep an auxiliary loss until it is collected or the layer runs again."""
        self._losses[key] = loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_losses": {}}  # a tensor inside a graph cannot be copied


def _forget_losses(layer: Any, _: Any) -> None:
    layer._losses = {}


def collect_losses(module: nn.Module) -> dict[str, Tensor]:
    """Remove and return the losses recorded inside `module`, named `path.key`, with parents before children."""
    losses: dict[str, Tensor] = {}
    for path, layer in module.named_modules():
        if isinstance(layer, Layer):
            losses |= {f"{path}.{key}" if path else key: loss for key, loss in layer._losses.items()}
            layer._losses = {}
    return losses


def output_shape(module: nn.Module, input_shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Size:
    """Find the output shape for one example. Modes, statistics, losses and random generators are left unchanged."""
    any_tensor = next(itertools.chain(module.parameters(), module.buffers()), None)
    device = torch.device("cpu") if any_tensor is None else any_tensor.device
    modes = {inner: inner.training for inner in module.modules()}
    losses = {inner: inner._losses for inner in modes if isinstance(inner, Layer)}
    accelerators = [device] if device.type == "cuda" else []
    try:
        module.eval()
        for layer in losses:
            layer._losses = {}
        with torch.random.fork_rng(accelerators), torch.no_grad():
            # A batch of two shows if the batch axis gets squeezed. As integers the inputs are 0, a valid id anywhere.
            output = module(torch.rand(2, *input_shape).to(device, dtype))
    finally:
        for inner, training in modes.items():
            inner.training = training
        for layer, recorded in losses.items():
            layer._losses = recorded
    tensor = output.get("encoder_output") if isinstance(output, Mapping) else output
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{type(module).__name__} returned a {type(output).__name__}, whose shape is unknown. "
            'Return a tensor, or a dict with one as "encoder_output".'
        )
    return tensor.shape[1:]
