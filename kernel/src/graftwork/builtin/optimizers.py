"""torch's own optimizers."""

from __future__ import annotations

from typing import Annotated, Any, Self

import pydantic
import torch

from graftwork import Optimizer, OptimizerSettings, setting

Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]


def _can_fuse(groups: list[dict[str, Any]]) -> bool:
    return all(parameter.device.type in ("cpu", "cuda", "mps") for group in groups for parameter in group["params"])


class AdamSettings(OptimizerSettings):
    betas: tuple[Beta, Beta] = setting((0.9, 0.999), "Decay of the gradient's mean, and of its square's.")
    eps: float = setting(1e-8, "Added to the denominator.", gt=0)


class AdamWSettings(AdamSettings):
    weight_decay: float = setting(0.01, "Decoupled weight decay; biases and norms get none.", ge=0)


class Adam(Optimizer):
    Settings = AdamSettings

    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, betas=self.settings.betas, eps=self.settings.eps, fused=_can_fuse(groups))


class AdamW(Optimizer):
    Settings = AdamWSettings

    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=self.settings.betas, eps=self.settings.eps, fused=_can_fuse(groups))


class RAdam(Optimizer):
    Settings = AdamWSettings

    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.RAdam(groups, betas=self.settings.betas, eps=self.settings.eps, decoupled_weight_decay=True)


class SgdSettings(OptimizerSettings):
    momentum: float = setting(0.0, "Share of the last update that is kept.", ge=0, lt=1)
    nesterov: bool = setting(False, "Look ahead along the momentum.")

    @pydantic.model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum; set optimizer.momentum=0.9")
        return self


class Sgd(Optimizer):
    Settings = SgdSettings

    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.settings.momentum, nesterov=self.settings.nesterov)
