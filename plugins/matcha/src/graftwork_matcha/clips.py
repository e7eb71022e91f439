"""Operations across the rows of packed clips: windows, norms and attention. None of them mixes two clips.

The model holds a batch as one matrix [N rows, C channels], without padding. A convolution is a linear
layer on each row's window, so it is one matrix product, and any adapter for linear layers supports it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork import Packing, attention

_MAX_PADDED_LENGTH = 128
"""On a CPU, clips up to this length attend in one padded batch. A call for each would cost more than the padding."""


class Clips:
    """Where each of B clips lies among N rows."""

    def __init__(self, lengths: Sequence[int], device: torch.device | str = "cpu") -> None:
        self.packing = Packing(lengths, device)
        offsets = self.packing.offsets.long()
        self.lengths = offsets.diff()  # [B]
        self.starts = offsets[:-1]  # [B]
        self.owners = self.packing.sequence  # [N]: each row's clip
        self.positions = self.packing.positions  # [N]: each row's position in its clip
        self._windows: dict[int, Tensor] = {}

    @functools.cached_property
    def halved(self) -> Clips:
        """The same clips, with their even rows only."""
        return Clips([(length + 1) // 2 for length in self.packing.lengths], self.packing.device)

    def spread(self, values: Tensor) -> Tensor:
        """[B, …] -> [N, …]: each row gets its clip's value."""
        return values.index_select(0, self.owners)

    def mean(self, rows: Tensor) -> Tensor:
        """[N, C] -> [B, C]"""
        return self.packing.sum(rows) / self.lengths[:, None]

    def windows(self, rows: Tensor, size: int = 3) -> Tensor:
        """[N, C] -> [N, size × C]: each row between its neighbours, with zeros beyond its clip."""
        return _take(rows, self._window_index(size)).flatten(1)

    def even_windows(self, rows: Tensor) -> Tensor:
        """The windows of a convolution with kernel 3 and stride 2, as rows of `halved`."""
        even = self.halved.spread(self.starts) + 2 * self.halved.positions
        return _take(rows, self._window_index(3)[even]).flatten(1)

    def overlap_add(self, taps: Tensor) -> Tensor:
        """Finish a transposed convolution: [rows of `halved`, 4 × C] -> [N, C]. Row i adds to 2i − 1 … 2i + 2."""
        near = self.positions // 2
        odd = self.positions - 2 * near
        sources = torch.stack([near, near + 2 * odd - 1], 1)  # [N, 2]
        index = self.halved._index(self.owners, sources)
        index = torch.where(index < 0, index, 4 * index + self.positions[:, None] + 1 - 2 * sources)
        return _take(taps.reshape(-1, taps.shape[1] // 4), index).sum(1)

    def group_norm(self, rows: Tensor, norm: nn.GroupNorm) -> Tensor:
        """`norm` over each clip's own rows."""
        groups = rows.float().reshape(-1, norm.num_groups, norm.num_channels // norm.num_groups)
        centred = groups - self.spread(self.mean(groups.mean(2)))[..., None]
        scale = (self.mean(centred.square().mean(2)) + norm.eps).rsqrt()
        return torch.addcmul(norm.bias, (centred * self.spread(scale)[..., None]).flatten(1), norm.weight)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
        """Each [N, heads, D] -> [N, heads × D]"""
        if query.is_cuda or max(self.packing.lengths) > _MAX_PADDED_LENGTH:
            return attention(query, key, value, self.packing, dropout=dropout).flatten(1)
        index, mask, cells = self._padded_grid
        stacked = (x.flatten(1).index_select(0, index) for x in (query, key, value))
        q, k, v = (x.view(len(mask), -1, *query.shape[1:]).transpose(1, 2) for x in stacked)  # [B, heads, T, D]
        with torch.autocast("cpu", enabled=False):
            attended = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, dropout)
        return attended.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, cells)

    @functools.cached_property
    def _padded_grid(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a [B, T] grid: the row in each cell, which cells are real, and each row's cell."""
        longest = max(self.packing.lengths)
        places = torch.arange(longest, device=self.owners.device)
        real = places < self.lengths[:, None]
        return (
            (self.starts[:, None] + places * real).flatten(),
            real[:, None, None],
            self.owners * longest + self.positions,
        )

    def _window_index(self, size: int) -> Tensor:
        if size not in self._windows:
            shifts = torch.arange(size, device=self.owners.device) - size // 2
            self._windows[size] = self._index(self.owners, self.positions[:, None] + shifts)
        return self._windows[size]

    def _index(self, owners: Tensor, positions: Tensor) -> Tensor:
        """The rows at `positions` [M, K] of the clips `owners` [M]; −1 outside the clip."""
        inside = (positions >= 0) & (positions < self.lengths[owners][:, None])
        return torch.where(inside, self.starts[owners][:, None] + positions, -1)


class OneClip(Clips):
    """A single clip, whose length may be symbolic: an exported graph serves any length, with few operations."""

    def __init__(self, length: int) -> None:
        self._length, self._windows = length, {}
        self.lengths, self.starts = torch.full([1], length), torch.zeros(1, dtype=torch.int64)
        self.positions, self.owners = torch.arange(length), torch.zeros(length, dtype=torch.int64)

    @functools.cached_property
    def halved(self) -> Clips:
        return OneClip((self._length + 1) // 2)

    def spread(self, values: Tensor) -> Tensor:
        return values.expand(self._length, *values.shape[1:])

    def mean(self, rows: Tensor) -> Tensor:
        return rows.mean(0, keepdim=True)

    def windows(self, rows: Tensor, size: int = 3) -> Tensor:
        padded = F.pad(rows, (0, 0, size // 2, size // 2))
        return torch.cat([padded.narrow(0, shift, self._length) for shift in range(size)], 1)

    def group_norm(self, rows: Tensor, norm: nn.GroupNorm) -> Tensor:
        groups = rows.unflatten(1, (norm.num_groups, -1))
        centred = groups - groups.mean((0, 2), keepdim=True)
        scale = ((centred * centred).mean((0, 2), keepdim=True) + norm.eps).rsqrt()
        return (centred * scale).flatten(1) * norm.weight + norm.bias

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
        weights = (query.transpose(0, 1) @ key.permute(1, 2, 0) * query.shape[2] ** -0.5).softmax(2)
        return (weights @ value.transpose(0, 1)).transpose(0, 1).flatten(1)


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """[N, C], [M, K] -> [M, K, C], with zeros where the index is −1."""
    with_zeros = torch.cat([torch.zeros_like(rows[:1]), rows])
    return with_zeros.index_select(0, index.flatten() + 1).view(-1, index.shape[1], rows.shape[1])
