"""Activations by name, and those that torch lacks. All work over the last axis."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import component


def activation(name: str | None) -> nn.Module:
    """Create the activation that a plugin has registered as `name`. `None` gives the identity."""
    module: nn.Module = nn.Identity() if name is None else component("activation", name)()
    return module


def softmax() -> nn.Module:
    return nn.Softmax(dim=-1)


class _GatedUnit(nn.Module):
    """Splits the last axis into halves `a, b`, and returns `function(a) * b`."""

    function: Callable[[Tensor], Tensor]

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] % 2:
            raise ValueError(f"A gated unit halves the last axis, whose width {inputs.shape[-1]} is odd. Make it even.")
        gate, value = inputs.chunk(2, dim=-1)
        return self.function(gate) * value


class SwiGLU(_GatedUnit):
    function = staticmethod(F.silu)


class GeGLU(_GatedUnit):
    function = staticmethod(F.gelu)


class ReGLU(_GatedUnit):
    function = staticmethod(F.relu)


class Sparsemax(nn.Module):
    """max(z - τ, 0), with the τ that makes the sum 1."""

    def forward(self, inputs: Tensor) -> Tensor:
        scores = _shifted_scores(inputs)
        ordered, sizes = _sorted_with_ranks(scores)
        thresholds = (ordered.cumsum(-1) - 1) / sizes  # τ, if only the k largest were above it
        threshold = thresholds.gather(-1, _last_in_support(ordered, thresholds))
        return F.relu(scores - threshold).to(inputs.dtype)


class Entmax15(nn.Module):
    """max(z / 2 - τ, 0)², with the τ that makes the sum 1."""

    def forward(self, inputs: Tensor) -> Tensor:
        scores = _shifted_scores(inputs) / 2
        ordered, sizes = _sorted_with_ranks(scores)
        # Over the k largest, Σ(z - τ)² = 1 gives τ = mean - sqrt(1 / k - variance).
        means = ordered.cumsum(-1) / sizes
        squares = (1 - ordered.square().cumsum(-1)) / sizes + means.square()
        last = _last_in_support(ordered, means - squares.clamp(min=0).sqrt())
        # Take the square root again, only for the chosen k: where another k's is 0, its gradient would be NaN.
        threshold = means.gather(-1, last) - squares.gather(-1, last).sqrt()
        return F.relu(scores - threshold).square().to(inputs.dtype)


def _shifted_scores(inputs: Tensor) -> Tensor:
    """Scores in at least fp32, with the maximum at 0. Those below -2 get no weight, so -inf can safely be clamped."""
    scores = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    return (scores - scores.detach().amax(-1, keepdim=True)).clamp(min=-4)


def _sorted_with_ranks(scores: Tensor) -> tuple[Tensor, Tensor]:
    sizes = torch.arange(1, scores.shape[-1] + 1, dtype=scores.dtype, device=scores.device)
    return scores.sort(-1, descending=True).values, sizes


def _last_in_support(ordered: Tensor, thresholds: Tensor) -> Tensor:
    return ((ordered > thresholds).sum(-1, keepdim=True) - 1).clamp(min=0)  # NaN scores give NaN, not a bad index
