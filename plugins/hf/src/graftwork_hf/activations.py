"""Norms and gates of Llama and its like that keep less for backward, where most of a step's memory goes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from graftwork_hf.llama import is_llama


def keep_less(model: Any) -> None:
    """In place. Outside training, and for the compiler, the layers do what they did."""
    for layer in model.base_model.layers if is_llama(model) else ():
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = functools.partial(_norm, norm)
        layer.mlp.forward = functools.partial(_mlp, layer.mlp)


def _is_learning(module: Any) -> bool:
    return module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _norm(module: Any, states: Tensor) -> Any:
    if not _is_learning(module):
        return type(module).forward(module, states)
    # In the dtype of the products that follow, which then share one copy.
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    return _Norm.apply(states, module.weight * 1, module.variance_epsilon, dtype)  # times 1: a shard becomes whole


def _mlp(module: Any, states: Tensor) -> Any:
    if not _is_learning(module):
        return type(module).forward(module, states)
    return module.down_proj(_Gate.apply(module.gate_proj(states), module.up_proj(states)))


class _Norm(torch.autograd.Function):
    """RMSNorm. It keeps its unit vectors in the output's dtype, and not its fp32 input."""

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
        by_weight = (grad * unit).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        by_unit = grad * weight
        along = (by_unit * unit).mean(-1, keepdim=True)
        return by_unit.addcmul_(unit, along, value=-1).mul_(scale), by_weight, None, None


class _Gate(torch.autograd.Function):
    """SiLU(gate) times up. The SiLU is computed again, and not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
