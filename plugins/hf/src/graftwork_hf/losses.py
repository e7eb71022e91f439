"""Cross-entropy where there is a label, a chunk of rows at a time, so that all logits never exist at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
"""Every chunk writes the head's whole gradient once, which a GPU's faster products hide less well."""
_BLOCK, _IN_CACHE = 2048, 2**19
"""Of `_InBlocks`: the classes in one product, and the logits in one softmax."""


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
    learning = torch.is_grad_enabled() and (states.requires_grad or bool(trained))
    # fp16 gradients are right only under the loss scale, which is not known before backward.
    scaled = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    if learning and not scaled:
        result: tuple[Tensor, Tensor]
        # A head with new rows under an adapter gives its frozen and its trained rows apart.
        if device == "cpu" and hasattr(head, "weight_parts") and head.bias is None and not head._forward_hooks:
            result = _InBlocks.apply(
                getattr(head, "product", F.linear), labels, rows, top, states, *head.weight_parts()
            )
        else:
            result = _GradientsInForward.apply(head, labels, rows, top, fused, states, *trained)
        return result

    def measure(part: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return _measure(_log_probabilities(head(part)), wanted, top)

    losses, hits = zip(*_in_chunks(measure, states, labels, rows), strict=True)
    return torch.stack(losses).sum(), torch.stack(hits).sum()


def label_log_probabilities(head: Any, states: Tensor, labels: Tensor) -> Tensor:
    """[N]. Each may get another weight in the loss, so backward computes each chunk's logits again."""

    def measure(part: Tensor, wanted: Tensor) -> Tensor:
        return _log_probabilities(head(part)).gather(1, wanted[:, None])[:, 0]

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


def _measure(log_probabilities: Tensor, labels: Tensor, top: int) -> tuple[Tensor, Tensor]:
    own = log_probabilities.gather(1, labels[:, None])
    hits = ((log_probabilities >= own).sum(1) <= top).sum() if top else labels.new_zeros(())
    return -own.sum(), hits


def _by_torch(logits: Tensor, labels: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, the hits, and the loss's gradient by the logits."""
    slope = _log_probabilities(logits)
    loss, hits = _measure(slope, labels, top)
    slope.exp_()[torch.arange(len(labels), device=labels.device), labels] -= 1
    return loss, hits, slope.to(logits.dtype)


def _by_kernel(fused: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        loss = fused(leaf, labels)
    return loss.detach().float(), labels.new_zeros(()), torch.autograd.grad(loss, leaf)[0]


class _GradientsInForward(torch.autograd.Function):
    """A sum's gradient is known up to one factor, so each chunk's is taken at once and nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, head: Any, labels: Tensor, rows: int, top: int, fused: Any, states: Tensor, *trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, hits, by_state = [], [], []
        by_parameter: list[Tensor] = []
        for part, wanted in zip(states.split(rows), labels.split(rows), strict=True):
            with torch.enable_grad():
                part = part.detach().requires_grad_()
                logits = head(part)
            loss, hit, slope = (
                _by_kernel(fused, logits, wanted) if fused and not top else _by_torch(logits, wanted, top)
            )
            first, *rest = torch.autograd.grad(logits, [part, *trained], slope, materialize_grads=True)
            if by_parameter:
                torch._foreach_add_(by_parameter, rest)
            else:
                by_parameter = rest
            del logits, slope, rest  # or two chunks would be held while the next is made
            losses.append(loss)
            hits.append(hit)
            by_state.append(first)
        ctx.save_for_backward(torch.cat(by_state), *by_parameter)
        ctx.mark_non_differentiable(total_hits := torch.stack(hits).sum())
        return torch.stack(losses).sum(), total_hits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, None, *(gradient * grads[0] for gradient in ctx.saved_tensors)


class _InBlocks(torch.autograd.Function):
    """As `_GradientsInForward`, for a matrix in parts. Autograd would hold three copies of a chunk's logits and three
    of the matrix's gradient. Here the logits turn into their gradient in place, and the matrix's adds up by blocks.
    """

    @staticmethod
    def forward(
        ctx: Any, product: Any, labels: Tensor, rows: int, top: int, states: Tensor, *parts: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else states.dtype
        learns = ctx.needs_input_grad[5:]
        by_part = [
            states.new_zeros(p.shape, dtype=p.dtype) if own else None for p, own in zip(parts, learns, strict=True)
        ]
        blocks, classes = [], 0  # each block's weights, gradient and columns
        for part, gradient in zip(parts, by_part, strict=True):
            for start in range(0, len(part), _BLOCK):
                own = slice(start, end := min(start + _BLOCK, len(part)))
                columns = slice(classes + start, classes + end)
                blocks.append((part.detach()[own], None if gradient is None else gradient[own], columns))
            classes += len(part)

        by_state, measures = torch.zeros_like(states), [(states.new_zeros(()), labels.new_zeros(()))]
        count = max(1, -(-len(states) // rows))  # of equal size, for each new shape compiles a kernel
        room = states.new_empty(-(-len(states) // count), classes, dtype=dtype)
        for chunk, wanted, by_chunk in zip(
            *(x.chunk(count) for x in (states.to(dtype), labels, by_state)), strict=True
        ):
            logits, few = room[: len(chunk)], max(1, _IN_CACHE // classes)
            for weight, _, columns in blocks:
                logits[:, columns] = product(chunk, weight)
            for some, their_labels in zip(logits.split(few), wanted.split(few), strict=True):
                slope = _log_probabilities(some)
                measures.append(_measure(slope, their_labels, top))
                slope.exp_()[torch.arange(len(some)), their_labels] -= 1
                some.copy_(slope)
            for weight, gradient, columns in blocks:
                slope = logits[:, columns]
                by_chunk += product(slope, weight.T)
                if gradient is not None:
                    gradient += product(slope.T, chunk.T)
        ctx.gradients = [by_state, *by_part]
        loss, hits = (torch.stack(each).sum() for each in zip(*measures, strict=True))
        ctx.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, so that autograd takes them as they are. A second backward would find none.
        gradients = vars(ctx).pop("gradients")
        return None, None, None, None, *(None if each is None else each.mul_(grads[0]) for each in gradients)
