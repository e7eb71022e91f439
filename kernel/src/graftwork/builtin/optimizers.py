"""torch's own optimizers."""

from __future__ import annotations

import inspect
from typing import Annotated, Any, Self

import pydantic
import torch

from graftwork import Optimizer, OptimizerSettings, UserError, setting
from graftwork.builtin import FROM_TORCH

Beta = Annotated[float, pydantic.Field(ge=0, lt=1)]
_NOT_SETTINGS = ("params", "lr", "weight_decay", "foreach", "fused", "capturable", "differentiable", "maximize")


def _can_fuse(groups: list[dict[str, Any]]) -> bool:
    return all(parameter.device.type in ("cpu", "cuda", "mps") for group in groups for parameter in group["params"])


class AdamSettings(OptimizerSettings):
    betas: tuple[Beta, Beta] = setting((0.9, 0.999), "Decay rates of the running means of the gradient and its square.")
    eps: float = setting(1e-8, "Added to the denominator for numerical stability.", gt=0)


class AdamWSettings(AdamSettings):
    weight_decay: float = setting(
        0.01, "Decoupled weight decay. It is not applied to biases and normalization layers.", ge=0
    )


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
    momentum: float = setting(0.0, "The momentum factor.", ge=0, lt=1)
    nesterov: bool = setting(False, "Use Nesterov momentum.")

    @pydantic.model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum; set optimizer.momentum=0.9")
        return self


class Sgd(Optimizer):
    Settings = SgdSettings

    def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.settings.momentum, nesterov=self.settings.nesterov)


def from_torch(name: str) -> type[Optimizer]:
    """Any other of `torch.optim`, with its own keywords as settings."""
    made, keywords = getattr(torch.optim, name), dict[str, Any]()
    for key, parameter in inspect.signature(made).parameters.items():
        if key not in _NOT_SETTINGS:
            default = parameter.default
            kind = tuple[float | None, float] if isinstance(default, tuple) else float
            keywords[key] = (bool if isinstance(default, bool) else kind, setting(default, f"See torch.optim.{name}."))

    class FromTorch(Optimizer):
        Settings = pydantic.create_model(f"{name}Settings", __base__=OptimizerSettings, **keywords)

        def build(self, groups: list[dict[str, Any]], model: torch.nn.Module) -> Any:
            if self.settings.weight_decay and "weight_decay" not in inspect.signature(made).parameters:
                raise UserError(f"optimizer.weight_decay: {name} has none. Set it to 0.")
            try:
                return made(groups, **self.settings.model_dump(include=set(keywords)))
            except ValueError as error:
                raise UserError(f"optimizer: {error}. See torch.optim.{name}.") from error

    return FromTorch


def __getattr__(name: str) -> type[Optimizer]:
    if name not in FROM_TORCH:
        raise AttributeError(name)
    return globals().setdefault(name, from_torch(name))
