"""Packed sequences, and moving batches to a device."""

from __future__ import annotations

import copy
import dataclasses
import functools
from abc import ABC
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

T = TypeVar("T")


def to_device(value: T, device: torch.device | str) -> T:
    """Move everything that has a `to` method, in any nesting of containers and dataclasses, without blocking."""
    device = torch.device(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_cpu and device.type == "cuda":
            if 0 in leaf.stride():  # `pin_memory` refuses an expanded tensor
                leaf = leaf.contiguous()
            return leaf.pin_memory().to(device, non_blocking=True)
        if isinstance(leaf, range | bytes):  # sequences that cannot be made from a list of their entries
            return leaf
        if hasattr(leaf, "to"):
            return leaf.to(device)
        moved = copy.copy(leaf)  # the library refuses a frozen dataclass
        for field in dataclasses.fields(leaf):
            object.__setattr__(moved, field.name, to_device(getattr(leaf, field.name), device))
        return moved

    moved: T = apply_to_collection(value, (_Movable, range, bytes), move)
    return moved


class _Movable(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return callable(getattr(other, "to", None)) or dataclasses.is_dataclass(other)


class Packing:
    """Where each of B sequences lies among N packed rows. Lengths stay on the host, so nothing waits for them."""

    def __init__(self, lengths: Sequence[int], device: torch.device | str = "cpu") -> None:
        self.lengths = [int(length) for length in lengths]
        self.device = torch.device(device)
        self.host_offsets = torch.from_numpy(np.cumsum([0, *self.lengths], dtype=np.int32))
        """`offsets` on the CPU. It is made here, so that compiled code can read it without reading `lengths`."""

    def __len__(self) -> int:
        return len(self.lengths)

    def to(self, device: torch.device | str) -> Packing:
        return Packing(self.lengths, device)

    @functools.cached_property
    def total(self) -> int:
        return sum(self.lengths)

    @functools.cached_property
    def offsets(self) -> Tensor:
        """[B + 1], int32: where each sequence starts, then N."""
        return self._send(self.host_offsets)

    @functools.cached_property
    def sequence(self) -> Tensor:
        """[N]: the sequence that each row belongs to."""
        return self._send(torch.from_numpy(np.repeat(np.arange(len(self)), self.lengths)))

    @functools.cached_property
    def positions(self) -> Tensor:
        """[N]: each row's place in its sequence."""
        return torch.arange(self.total, device=self.device) - self.offsets[self.sequence]

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """[N, …] -> B views."""
        return rows.split_with_sizes(self.lengths)

    def sum(self, rows: Tensor) -> Tensor:
        """[N, …] -> [B, …], in fp32 at least."""
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return rows.new_zeros(len(self), *rows.shape[1:]).index_add(0, self.sequence, rows)

    def mean(self, rows: Tensor) -> Tensor:
        """[N, …] -> [B, …]; an empty sequence gives zeros."""
        return self.sum(rows) / self.offsets.diff().clamp(min=1).view(-1, *[1] * (rows.ndim - 1))

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor if self.device.type == "cpu" else to_device(tensor, self.device)


def pack(sequences: Sequence[np.ndarray | Tensor]) -> tuple[Tensor, Packing]:
    """Join sequences on their first axis."""
    packing = Packing([len(sequence) for sequence in sequences])
    if isinstance(sequences[0], Tensor):
        rows = torch.cat([torch.as_tensor(sequence) for sequence in sequences])
        return rows, packing.to(rows.device)
    return torch.from_numpy(np.concatenate(sequences)), packing
