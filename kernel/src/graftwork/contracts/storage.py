"""What a way of storing frozen weights implements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Defer = Callable[[Tensor, Callable[[], Tensor]], Tensor]
"""Given a tensor of the right shape and a function that reads its values, returns a `LazyWeight`."""


class LazyWeight(Tensor):
    """A parameter that does not hold its values: they are still on disk, or are kept in fewer bits.

    A subclass makes torch's operations work on it. The kernel needs only these three methods.
    """

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, as a plain tensor."""
        raise NotImplementedError

    def placed(self, device: torch.device) -> Tensor:
        """The parameter that takes its place on `device`, in its final form."""
        raise NotImplementedError

    def read_from(self, read: Callable[[], Tensor]) -> None:
        """Replace the values, for example with those of a checkpoint."""
        raise NotImplementedError


class Storage:
    """A way to store frozen weights, chosen with `train.frozen`. This base class leaves the weights in fp32."""

    defer: Defer | None = None
    """If given, a loader may leave weights on disk, so that they are never all in memory in fp32."""

    def unavailable(self) -> str | None:
        """Why it cannot be used here, and the fix."""
        return None

    def compress(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Replace frozen parameters with `LazyWeight`s. The model is still on the CPU, and will go to `device`."""

    def round(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Give the fp32 weights the values that they have when they are compressed."""

    def size(self, model: nn.Module, blocks: Sequence[nn.Module]) -> int:
        """The bytes that the model's parameters and buffers take once they are compressed."""
        return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
