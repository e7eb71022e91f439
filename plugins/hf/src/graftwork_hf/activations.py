"""RMSNorm and SwiGLU for Llama-style models that save fewer activations, which take most of a step's memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork_hf.llama import is_llama


def save_fewer_activations(model: Any) -> None:
    """Changes the model in place, if it has Llama's blocks."""
    if is_llama(model):
        replace_norms_and_gates(model, _norm, _Gate.apply)


def replace_norms_and_gates(model: Any, norm: Callable[..., Tensor], swiglu: Callable[..., Tensor]) -> None:
    """Train each block with `norm(module, states)` and `swiglu(gate, up)`."""
    for layer in model.base_model.layers:
        replace_in_training(layer.input_layernorm, norm)
        replace_in_training(layer.post_attention_layernorm, norm)
        replace_in_training(layer.mlp, functools.partial(_mlp, swiglu))


def replace_in_training(module: Any, forward: Callable[..., Any]) -> None:
    """The original `forward` still runs outside training, and under the compiler, which fuses operations itself."""
    module.forward = functools.partial(_dispatch, forward, module)


def _dispatch(forward: Callable[..., Any], module: Any, *arguments: Any, **keywords: Any) -> Any:
    if not module.training or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        forward = type(module).forward
    return forward(module, *arguments, **keywords)


def _norm(module: Any, states: Tensor) -> Any:
    # The output has the dtype of the matrix products that follow, so that they share one copy of it.
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    weight = module.weight * 1  # this gathers a sharded weight
    return _Norm.apply(states, weight, module.variance_epsilon, dtype)


def _mlp(swiglu: Callable[..., Tensor], module: Any, states: Tensor) -> Any:
    return module.down_proj(swiglu(module.gate_proj(states), module.up_proj(states)))


class _Norm(torch.autograd.Function):
    """RMSNorm. It saves the normalised states in the output's dtype, instead of its fp32 input."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        states = states.to(torch.promote_types(states.dtype, weight.dtype))
        scale = states.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        unit = states * scale
        ctx.save_for_backward(unit.to(dtype), scale, weight)
        return (unit * weight).to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, weight = ctx.saved_tensors
        unit, grad = unit.to(scale.dtype), grad.to(scale.dtype)
        weight_grad = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        unit_grad = grad * weight
        projection = (unit_grad * unit).mean(-1, keepdim=True)
        return unit_grad.addcmul_(unit, projection, value=-1).mul_(scale), weight_grad, None, None


class _Gate(torch.autograd.Function):
    """SiLU(gate) times up. The backward pass recomputes the SiLU instead of saving it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
