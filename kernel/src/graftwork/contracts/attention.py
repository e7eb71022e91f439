"""Attention within packed sequences, and the operator that stands for it in a compiled graph."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from graftwork.contracts.device import device_of
from graftwork.packing import Packing


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Attend within each packed sequence; with `window`, only to rows that are fewer than `window` positions away.

    N rows, H heads, G key heads (a divisor of H), D head width. query [N, H, D], key and value [N, G, D] -> [N, H, D]
    """
    if not torch.compiler.is_compiling():
        return device_of(query).attention(query, key, value, packing, causal, dropout, scale, window)
    if torch.is_autocast_enabled(query.device.type):  # a compiled graph runs without autocast
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    seed = torch.randint(2**62, ()) if dropout else None
    attended: Tensor = _operator(query, key, value, packing.host_offsets, seed, causal, dropout, scale, window)
    return attended


# The lengths enter the graph as a tensor, so that it is not tied to them, and the device still chooses the kernel.
# Its backward pass runs the kernel again, because an operator cannot keep what an unknown kernel has saved.


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    device = query.device
    packing = _packing_of(tuple(offsets.diff().tolist()), device)
    with torch.random.fork_rng([] if query.is_cpu else [device], enabled=seed is not None, device_type=device.type):
        if seed is not None:
            torch.default_generator.manual_seed(int(seed))
        if seed is not None and not query.is_cpu:
            torch.get_device_module(device).manual_seed(int(seed))
        return device_of(query).attention(query, key, value, packing, causal, dropout, scale, window).contiguous()


_packing_of = functools.lru_cache(maxsize=4)(Packing)  # so that a step's layers share one upload of its offsets
_operator = torch.library.custom_op("graftwork::attention", _attend, mutates_args=())


@torch.library.custom_op("graftwork::attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    inputs: list[Tensor],
    offsets: Tensor,
    seed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> list[Tensor]:
    with_autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with with_autograd, torch.enable_grad():  # inside an operator, torch turns it off
        query, key, value = (x.detach().requires_grad_() for x in inputs)
        attended = _attend(query, key, value, offsets, seed, causal, dropout, scale, window)
        gradients = torch.autograd.grad(attended, (query, key, value), gradient)
    return [each.contiguous() for each in gradients]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, offsets, seed = ctx.saved_tensors
    return *_gradients(gradient, inputs, offsets, seed, *ctx.options), *[None] * 6


_operator.register_autograd(_backward, setup_context=_remember)
_operator.register_fake(lambda query, *_: query.new_empty(query.shape))
_gradients.register_fake(lambda gradient, inputs, *_: [x.new_empty(x.shape) for x in inputs])
