"""Sequences laid end to end, and attention that keeps them apart. No work goes to padding."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import itertools
import logging
import os
from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor

from graftwork.cpu.attention import attend as attend_on_cpu
from graftwork.errors import UserError, first_line

log = logging.getLogger("graftwork")

T = TypeVar("T")


def to_device(value: T, device: torch.device | str) -> T:
    """Move what has a method `to`, in any nest of containers and dataclasses. An upload does not wait for the GPU."""
    device = torch.device(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_cpu and device.type == "cuda":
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
        return self._send(torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32))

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


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attend within each sequence. N rows, H heads, G key heads (a divisor of H), D head width.

    query [N, H, D], key and value [N, G, D] -> [N, H, D]
    """
    if torch.compiler.is_compiling():  # a graph would be tied to these very lengths
        uncompiled = torch.compiler.disable(attention)
        return uncompiled(query, key, value, packing, causal=causal, dropout=dropout, scale=scale)
    if query.is_cuda:
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (x.to(torch.get_autocast_dtype("cuda")) for x in (query, key, value))
        if (result := _varlen(query, key, value, packing, causal, dropout, scale)) is not None:
            return result
    # Neighbours of equal length make one call.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(packing.lengths) if length]
    sizes = [length * count for length, count in runs]
    parts = zip(runs, *(x.split_with_sizes(sizes) for x in (query, key, value)), strict=True)
    results = []
    for (length, count), *inputs in parts:
        q, k, v = (x.unflatten(0, (count, length)).transpose(1, 2) for x in inputs)  # [count, H, length, D]
        if q.device.type == "cpu":
            attended = attend_on_cpu(q, k, v, causal, dropout, scale)
        else:
            attended = _sdpa(q, k, v, causal, dropout, scale)
        results.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(results) if results else query


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=grouped)


def _varlen(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, causal: bool, dropout: float, scale: float | None
) -> Tensor | None:
    """One CUDA kernel for all sequences, or `None` where none applies."""
    if q.dtype not in (torch.float16, torch.bfloat16) or q.shape[-1] > 256 or q.shape[-1] % 8:
        return None
    bounds = (packing.offsets, packing.offsets, max(packing.lengths), max(packing.lengths))
    if flash := flash_kernel():
        return flash(q, k, v, *bounds, dropout_p=dropout, softmax_scale=scale, causal=causal)
    if not dropout and (own := _torch_kernel()):
        window = (-1, 0) if causal else (-1, -1)
        return own(q, k, v, *bounds, scale=scale, window_size=window, enable_gqa=q.shape[1] != k.shape[1])
    return None


def _tried(module: str, name: str) -> Callable[..., Tensor]:
    """A varlen kernel, after one real call: a broken build can import well."""
    kernel: Callable[..., Tensor] = getattr(importlib.import_module(module), name)
    rows = torch.ones(4, 1, 16, dtype=torch.float16, device="cuda")
    offsets = torch.tensor([0, 1, 4], dtype=torch.int32, device="cuda")
    torch.testing.assert_close(kernel(rows, rows, rows, offsets, offsets, 3, 3), rows)
    return kernel


@functools.cache
def flash_kernel() -> Callable[..., Tensor] | None:
    """flash-attn's kernel, if it works here. GRAFTWORK_FLASH=1 demands it; 0 turns it off."""
    wanted = os.environ.get("GRAFTWORK_FLASH")
    if wanted == "0":
        return None
    try:
        return _tried("flash_attn", "flash_attn_varlen_func")
    except Exception as error:
        if wanted == "1":
            raise UserError(
                f"GRAFTWORK_FLASH=1: flash-attn does not work here ({first_line(error)}). "
                "Run `pip install --no-build-isolation flash-attn`, or unset the variable."
            ) from error
        log.info("Using torch's own attention: flash-attn does not work here (%s).", first_line(error))
        return None


@functools.cache
def _torch_kernel() -> Callable[..., Tensor] | None:
    try:
        return _tried("torch.nn.attention.varlen", "varlen_attn")
    except Exception as error:
        log.info("Attending one sequence at a time: torch's varlen kernel does not work here (%s).", first_line(error))
        return None
