"""The settings, and which weights are hidden matrices."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any

import pydantic
import torch
from torch import nn

from graftwork import Optimizer, OptimizerSettings, UserError, setting, suggest
from graftwork_muon.update import MuonWithAdamW

log = logging.getLogger("graftwork")

Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]

# The rows of an embedding or an output layer are used independently of each other.
_NOT_HIDDEN_TYPES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_NOT_HIDDEN_NAMES = ("*embed*", "*head", "*heads", "classifier")


class MuonSettings(OptimizerSettings):
    weight_decay: float = setting(0.01, "Decoupled weight decay. It is not applied to biases and norms.", ge=0)
    momentum: Decay = setting(0.95, "Muon's momentum.")
    nesterov: bool = setting(True, "Whether Muon uses Nesterov momentum.")
    iterations: int = setting(
        5, "How many Newton-Schulz iterations Muon uses to orthogonalise each update.", ge=1, lt=100
    )
    betas: tuple[Decay, Decay] = setting(
        (0.9, 0.999), "AdamW's decay factors for the running means of the gradient and its square."
    )
    eps: float = setting(1e-8, "The term that AdamW adds to its denominator for numerical stability.", gt=0)
    exclude: list[str] = setting(
        [], "More layers or weights that AdamW should update. Give names, parts of names, or patterns with *."
    )


class Muon(Optimizer):
    Settings = MuonSettings

    def build(self, groups: list[dict[str, Any]], model: nn.Module) -> torch.optim.Optimizer:
        settings = self.settings
        hidden = hidden_matrices(model, settings.exclude)
        muon = {"momentum": settings.momentum, "nesterov": settings.nesterov, "ns_steps": settings.iterations}
        adamw = {"betas": settings.betas, "eps": settings.eps}
        split = []
        tensors: Counter[bool] = Counter()
        for group in groups:
            for is_muon, options in ((True, muon), (False, adamw)):
                if parameters := [p for p in group["params"] if (p in hidden) == is_muon]:
                    split.append(group | options | {"muon": is_muon, "params": parameters})
                    tensors[is_muon] += len(parameters)
        if tensors[True]:
            log.info("Muon updates %d weight matrices, and AdamW the other %d tensors.", tensors[True], tensors[False])
        else:
            log.warning("optimizer=muon: no hidden matrix is trained, so AdamW updates everything.")
        return MuonWithAdamW(split)


def hidden_matrices(model: nn.Module, exclude: Sequence[str]) -> set[nn.Parameter]:
    """Matrices and convolution kernels, except embeddings, heads and whatever is tied to one."""
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in exclude:
        if not any(_matches(name, pattern) for name, _ in named):
            layers = (name.rpartition(".")[0] or name for name, _ in named)
            raise UserError(f'optimizer.exclude: "{pattern}" matches no layer or weight. {suggest(pattern, layers)}')
    others = {p for module in model.modules() if isinstance(module, _NOT_HIDDEN_TYPES) for p in module.parameters()}
    for name, parameter in named:
        has_usual_name = any(fnmatchcase(part, pattern) for part in name.split(".") for pattern in _NOT_HIDDEN_NAMES)
        if has_usual_name or any(_matches(name, pattern) for pattern in exclude):
            others.add(parameter)
    # A single row or column, such as a scale of shape [n, 1], is a vector.
    return {p for _, p in named if p.ndim >= 2 and 1 < len(p) < p.numel()} - others


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
