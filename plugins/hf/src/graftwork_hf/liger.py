"""`task.liger`: Liger's fused Triton kernels for RMSNorm, SwiGLU, RoPE and cross-entropy, in training on a GPU."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork import UserError, first_line
from graftwork_hf.activations import replace_in_training, replace_norms_and_gates
from graftwork_hf.export import relative_error
from graftwork_hf.llama import has_llama_blocks

_TOLERANCE = 1e-3
_ROWS = 8
_TURN_IT_OFF = "Set task.liger=false."


def kernels() -> Any:
    return importlib.import_module("liger_kernel.transformers.functional")


def use_liger(model: Any) -> None:
    """Changes the model in place, for training only. A run therefore predicts and exports without Liger."""
    replace_norms_and_gates(model, _norm, _swiglu)
    for layer in model.base_model.layers:
        replace_in_training(layer.self_attn, _with_fused_rope(inspect.unwrap(type(layer.self_attn).forward)))
    model.fused_cross_entropy = _cross_entropy


def _norm(module: Any, states: Tensor) -> Any:
    return _rms_norm(states, module.weight, module.variance_epsilon)


def _swiglu(gate: Tensor, up: Tensor) -> Any:
    return kernels().liger_swiglu(gate, up)


def _with_fused_rope(forward: Any) -> Callable[..., Any]:
    """A copy of transformers' method that calls our function. Patching its module would change every model."""
    names = forward.__globals__ | {"apply_rotary_pos_emb": _rope}
    return types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)


def _rms_norm(states: Tensor, weight: Tensor, eps: float) -> Any:
    return kernels().liger_rms_norm(states, weight, eps, in_place=False)


def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return kernels().liger_rope(query, key, cos, sin)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Any:
    return kernels().liger_cross_entropy(logits, labels, reduction="sum")


def check_liger(config: Any, device: torch.device) -> None:
    """Raises `UserError` unless each kernel gives the plain layer's output and gradients, at this model's sizes."""
    if not has_llama_blocks(config):
        cause = f"it is for Llama, Mistral and Qwen models, not {config.model_type}."
        raise UserError(f"task.liger: {cause} {_TURN_IT_OFF}")
    try:
        kernels()
    except ImportError as error:
        raise UserError("task.liger: Liger is not installed. Run `graftwork install liger`, on Linux.") from error
    for name, (fused, plain, shapes) in _cases(config, device).items():
        try:
            results = [_with_gradients(function, shapes, device) for function in (fused, plain)]
        except Exception as error:
            raise UserError(
                f"task.liger: its {name} does not run on {device} ({first_line(error)}). It needs a GPU. {_TURN_IT_OFF}"
            ) from error
        if (difference := max(map(relative_error, *results))) > _TOLERANCE:
            raise UserError(f"task.liger: its {name} differs from the plain layer by {difference:.1e}. {_TURN_IT_OFF}")


def _cases(config: Any, device: torch.device) -> dict[str, Any]:
    """For each kernel: the fused function, the plain one, and the shapes of their inputs."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    width, eps = config.hidden_size, config.rms_norm_eps
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    angles = torch.arange(_ROWS * head_width // 2, device=device).view(1, _ROWS, -1).repeat(1, 1, 2)
    labels = torch.arange(_ROWS, device=device)

    def rotated(rope: Any, query: Tensor, key: Tensor) -> Tensor:
        return torch.cat(rope(query.transpose(1, 2), key.transpose(1, 2), angles.cos(), angles.sin()), 1)

    return {
        "RMSNorm": (
            lambda states, weight: _rms_norm(states, weight, eps),
            lambda states, weight: F.rms_norm(states, (width,), weight, eps),
            [(_ROWS, width), (width,)],
        ),
        "SwiGLU": (_swiglu, lambda gate, up: F.silu(gate) * up, [(_ROWS, config.intermediate_size)] * 2),
        "RoPE": (
            functools.partial(rotated, _rope),
            functools.partial(rotated, apply_rotary_pos_emb),
            [(1, _ROWS, heads, head_width) for heads in (config.num_attention_heads, config.num_key_value_heads)],
        ),
        "cross-entropy": (
            lambda logits: _cross_entropy(logits, labels),
            lambda logits: F.cross_entropy(logits, labels, reduction="sum"),
            [(_ROWS, config.vocab_size)],
        ),
    }


def _with_gradients(function: Any, shapes: list[tuple[int, ...]], device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]
    with torch.enable_grad():
        output = function(*(each.clone() for each in inputs))  # Liger overwrites some of its inputs
    direction = torch.randn(output.shape, generator=generator).to(device)
    return [output.detach().clone(), *torch.autograd.grad(output, inputs, direction)]
