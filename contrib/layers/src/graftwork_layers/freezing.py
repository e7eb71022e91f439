"""Parts of a model that do not learn."""

from __future__ import annotations

from typing import Any, Self

from torch import nn


def freeze(module: nn.Module) -> None:
    """Turn off the gradients of all parameters. To stop dropout and running statistics too, use `Frozen`."""
    module.requires_grad_(False)


class Frozen(nn.Module):
    """Wraps `module` and keeps it in eval mode, without gradients. With `frozen=False` it trains as usual."""

    def __init__(self, module: nn.Module, frozen: bool = True) -> None:
        super().__init__()
        self.module, self.frozen = module, frozen
        if frozen:
            freeze(module)
        self.train()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)
