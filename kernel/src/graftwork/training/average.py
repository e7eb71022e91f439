"""Weights to evaluate and use in place of the trained ones: their moving average, or a mean with their start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class Average:
    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self.decay = decay
        self.tensors: dict[str, Tensor] = {}
        self.include(parameters)

    def include(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = parameters
        known = self.tensors
        self.tensors = {name: known[name] if name in known else p.detach().clone() for name, p in parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The decay starts low, so that the average of a short run is not dominated by the initial weights.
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

    It adds a fraction of each update, so a resumed run does not need the initial weights.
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
