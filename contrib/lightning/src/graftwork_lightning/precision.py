"""The Trainer's precision plugin, through which every backward pass and every optimizer step goes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.call import _call_lightning_module_hook
from torch import Tensor

from graftwork import UserError


class _NotFinite(Exception):
    """Raised inside the closure to abort `optimizer.step` before any weight has changed."""


class CheckedPrecision(Precision):
    """Mixed precision that measures the step's losses and gradients, and skips an update that is not finite."""

    device = torch.device("cpu")
    loss_scale: Tensor | None = None
    """In fp16, what the kernel's GradScaler multiplies this step's losses by."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision = {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(precision, "32-true")  # type: ignore[assignment]
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        self.begin_step()

    def begin_step(self) -> None:
        self.losses: list[Tensor] = []
        self.norms: dict[Tensor, Tensor] = {}
        """The norm of each weight's gradient, before clipping."""
        self.learning_rates: dict[torch.optim.Optimizer, float] = {}

    def forward_context(self) -> AbstractContextManager[Any]:
        # With manual optimization the weights change within this context, so their casts must not be cached.
        return torch.autocast(self.device.type, self._dtype, enabled=self._dtype is not None, cache_enabled=False)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if module.automatic_optimization and (tensor.numel() != 1 or not tensor.requires_grad):
            raise UserError(
                'it must return None, or the loss: one number with a gradient, alone or under "loss" in a dict.',
                place=f"{type(module).__name__}.training_step",
            )
        self.losses.append(tensor.detach().float().sum())
        super().pre_backward(tensor, module)
        return tensor if self.loss_scale is None else tensor * self.loss_scale

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().optimizer_step(optimizer, model, functools.partial(self._run, closure, optimizer), **kwargs)
        except _NotFinite:
            return None

    def _run(self, closure: Callable[[], Any], optimizer: torch.optim.Optimizer) -> Any:
        loss = closure()
        self.learning_rates.setdefault(optimizer, learning_rate(optimizer))
        gradients = {weight: weight.grad for weight in self.main_params(optimizer) if weight.grad is not None}
        if not gradients:
            return loss
        if self.loss_scale is not None:
            torch._foreach_div_(list(gradients.values()), self.loss_scale)
        norms = torch._foreach_norm(list(gradients.values()))
        self.norms.update(zip(gradients, norms, strict=True))
        if not torch.stack([*norms, *self.losses]).isfinite().all():
            raise _NotFinite
        return loss

    def _clip_gradients(
        self, model: Any, optimizer: Any, clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """The base class would silently skip this for a module of `pytorch_lightning`."""
        if model.automatic_optimization:
            options = {"gradient_clip_val": clip_val, "gradient_clip_algorithm": gradient_clip_algorithm}
            _call_lightning_module_hook(model.trainer, "configure_gradient_clipping", optimizer, **options)


def learning_rate(optimizer: torch.optim.Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr") or 0)
