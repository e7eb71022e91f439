"""Weights to evaluate and use in place of the trained ones: their moving average, or a mean with their start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class Average:
    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self.decay, self.tensors = decay, dict[str, Tensor]()
        self.include(parameters)

    def include(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters, held = parameters, self.tensors
        self.tensors = {name: held[name] if name in held else p.detach().clone() for name, p in parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # A short memory at first, so that a run stopped early is not mostly its random start.
        decay = min(self.decay, step / (step + 9))
        torch._foreach_lerp_(list(self.tensors.values()), list(self.parameters.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self.parameters.items():
            held = parameter.detach().clone()
            parameter.copy_(self.tensors[name])
            self.tensors[name] = held


class MeanWithStart(Average):
    """`decay` times the weights at the start, plus the rest times the trained ones (WiSE-FT).

    It follows each update by its share, so that a resumed run needs nothing but this and the weights.
    An adapter's factors cannot be averaged one by one, so the learner replaces those (`Adapter.scaled_update`).
    """

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._previous: dict[str, Tensor] = {}
        super().__init__(parameters, decay)

    def include(self, parameters: Mapping[str, Tensor]) -> None:
        super().include(parameters)
        self._previous = {name: p.detach().clone() for name, p in parameters.items()} | self._previous

    @torch.no_grad()
    def update(self, step: int) -> None:
        for name, parameter in self.parameters.items():
            previous = self._previous[name]
            self.tensors[name].sub_(previous.sub_(parameter), alpha=1 - self.decay)
            previous.copy_(parameter)
