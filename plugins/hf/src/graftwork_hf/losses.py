"""Cross-entropy computed a chunk of rows at a time, so that the logits are never all in memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
"""Every chunk writes the head's whole gradient once. That is a larger share of the time on a GPU, so it takes fewer."""
_CLASSES_IN_BLOCK = 2048
"""How many classes `_InBlocks` computes in one matrix product."""
_LOGITS_IN_CACHE = 2**19
"""How many logits `_InBlocks` takes into one softmax."""


def cross_entropy(
    head: Any, states: Tensor, labels: Tensor, top: int = 0, *, fused: Any = None
) -> tuple[Tensor, Tensor]:
    """The summed loss, and how many labels are among the `top` likeliest classes.

    `head` is any module with `out_features`, an adapted layer included: states [N, D] -> [N, out_features].
    Every one of `labels` [N] counts, so select the rows that have a label first.
    `fused(logits, labels)` is a kernel for the summed loss, used in training where `top` is 0.
    """
    device, rows = states.device.type, _rows_at_once(head, states)
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    needs_gradient = torch.is_grad_enabled() and (states.requires_grad or bool(trained))
    # fp16 gradients are right only under the loss scale, which is not known before backward.
    has_loss_scale = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    if needs_gradient and not has_loss_scale:
        # A head that has grown under an adapter offers its frozen and its trained rows separately.
        if device == "cpu" and hasattr(head, "weight_parts") and head.bias is None and not head._forward_hooks:
            return _InBlocks.apply(getattr(head, "product", F.linear), labels, rows, top, states, *head.weight_parts())
        return _GradientsInForward.apply(head, labels, rows, top, fused, states, *trained)

    def measure(part: Tensor, chunk_labels: Tensor) -> tuple[Tensor, Tensor]:
        return _loss_and_hits(_log_probabilities(head(part)), chunk_labels, top)

    return _totals(_in_chunks(measure, states, labels, rows))


def label_log_probabilities(head: Any, states: Tensor, labels: Tensor) -> Tensor:
    """[N]. The loss may weight each differently, so the backward pass recomputes each chunk's logits."""

    def measure(part: Tensor, chunk_labels: Tensor) -> Tensor:
        return _log_probabilities(head(part)).gather(1, chunk_labels[:, None])[:, 0]

    return torch.cat(_in_chunks(measure, states, labels, _rows_at_once(head, states)))


def _rows_at_once(head: Any, states: Tensor) -> int:
    return max(1, LOGITS_AT_ONCE.get(states.device.type, LOGITS_AT_ONCE["cpu"]) // int(head.out_features))


def _in_chunks(measure: Callable[[Tensor, Tensor], Any], states: Tensor, labels: Tensor, rows: int) -> list[Any]:
    chunks = zip(states.split(rows), labels.split(rows), strict=True)
    if torch.is_grad_enabled():
        return [checkpoint(measure, *chunk, use_reentrant=False) for chunk in chunks]
    return [measure(*chunk) for chunk in chunks]


def _log_probabilities(logits: Tensor) -> Tensor:
    return F.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _loss_and_hits(log_probabilities: Tensor, labels: Tensor, top: int) -> tuple[Tensor, Tensor]:
    own = log_probabilities.gather(1, labels[:, None])
    hits = ((log_probabilities >= own).sum(1) <= top).sum() if top else labels.new_zeros(())
    return -own.sum(), hits


def _totals(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    losses, hits = zip(*results, strict=True)
    return torch.stack(losses).sum(), torch.stack(hits).sum()


def _loss_and_gradient(logits: Tensor, labels: Tensor, top: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The summed loss and the hits, and the loss's gradient with respect to the logits, in fp32."""
    values = _log_probabilities(logits)
    result = _loss_and_hits(values, labels, top)
    values.exp_()[torch.arange(len(labels), device=labels.device), labels] -= 1
    return result, values


def _fused_loss_and_gradient(fused: Any, logits: Tensor, labels: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        loss = fused(leaf, labels)
    return (loss.detach().float(), labels.new_zeros(())), torch.autograd.grad(loss, leaf)[0]


class _GradientsInForward(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. For a summed loss, backward only has to scale them."""

    @staticmethod
    def forward(
        ctx: Any, head: Any, labels: Tensor, rows: int, top: int, fused: Any, states: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        results, state_grads = [], []
        parameter_grads: list[Tensor] = []
        for part, chunk_labels in zip(states.split(rows), labels.split(rows), strict=True):
            with torch.enable_grad():
                part = part.detach().requires_grad_()
                logits = head(part)
            if fused and not top:
                result, logits_grad = _fused_loss_and_gradient(fused, logits, chunk_labels)
            else:
                result, logits_grad = _loss_and_gradient(logits, chunk_labels, top)
            logits_grad = logits_grad.to(logits.dtype)
            first, *rest = torch.autograd.grad(logits, [part, *trained], logits_grad, materialize_grads=True)
            if parameter_grads:
                torch._foreach_add_(parameter_grads, rest)
            else:
                parameter_grads = rest
            del logits, logits_grad, rest  # or they would still be in memory while the next chunk is computed
            results.append(result)
            state_grads.append(first)
        ctx.save_for_backward(torch.cat(state_grads), *parameter_grads)
        return _totals(results)  # the hits are integers, so autograd ignores them

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, None, *(gradient * grads[0] for gradient in ctx.saved_tensors)


class _InBlocks(torch.autograd.Function):
    """Like `_GradientsInForward`, for a weight that comes in several parts.

    Autograd would hold three copies of a chunk's logits and three of the weight's gradient. Here the logits are
    overwritten with their gradient, and the weight's gradient is accumulated a block of classes at a time.
    """

    @staticmethod
    def forward(
        ctx: Any, product: Any, labels: Tensor, rows: int, top: int, states: Tensor, *parts: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else states.dtype
        state_grads = torch.zeros_like(states)
        ctx.gradients = [state_grads]
        blocks, classes = [], 0  # each block's weight, its gradient, and its columns among the logits
        for part, is_trained in zip(parts, ctx.needs_input_grad[5:], strict=True):
            gradient = states.new_zeros(part.shape, dtype=part.dtype) if is_trained else None
            ctx.gradients.append(gradient)
            for start in range(0, len(part), _CLASSES_IN_BLOCK):
                block = slice(start, start + _CLASSES_IN_BLOCK)
                weight = part.detach()[block]
                columns = slice(classes, classes + len(weight))
                blocks.append((weight, None if gradient is None else gradient[block], columns))
                classes = columns.stop

        results = [(states.new_zeros(()), labels.new_zeros(()))]
        # The chunks have equal sizes, because each new shape compiles a kernel.
        count = max(1, math.ceil(len(states) / rows))
        buffer = states.new_empty(math.ceil(len(states) / count), classes, dtype=dtype)
        softmax_rows = max(1, _LOGITS_IN_CACHE // classes)
        chunks = zip(states.to(dtype).chunk(count), labels.chunk(count), state_grads.chunk(count), strict=True)
        for chunk, chunk_labels, chunk_grad in chunks:
            logits = buffer[: len(chunk)]
            for weight, _, columns in blocks:
                logits[:, columns] = product(chunk, weight)
            pieces = zip(logits.split(softmax_rows), chunk_labels.split(softmax_rows), strict=True)
            for some_logits, some_labels in pieces:
                result, logits_grad = _loss_and_gradient(some_logits, some_labels, top)
                results.append(result)
                some_logits.copy_(logits_grad)
            for weight, gradient, columns in blocks:
                logits_grad = logits[:, columns]
                chunk_grad += product(logits_grad, weight.T)
                if gradient is not None:
                    gradient += product(logits_grad.T, chunk.T)
        return _totals(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place and released, so that autograd need not copy them. Backward can run only once.
        gradients = vars(ctx).pop("gradients")
        return None, None, None, None, *(None if each is None else each.mul_(grads[0]) for each in gradients)
