"""Lengths and masks of padded sequences, and periodic values. B batch, T steps, H features."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def token_lengths(ids: Tensor, padding_id: int) -> Tensor:
    """Count the ids in each row that are not `padding_id`: [B, T] -> [B]."""
    return (ids != padding_id).sum(-1)


def feature_lengths(states: Tensor) -> Tensor:
    """Count the steps in each sequence that have a non-zero feature: [B, T, H] -> [B]."""
    return (states != 0).any(-1).sum(-1)


def sequence_mask(lengths: Tensor, max_length: int | None = None, dtype: torch.dtype = torch.bool) -> Tensor:
    """A mask that is true within each sequence: [B] -> [B, max_length]. The default width is the longest length."""
    if max_length is None:
        max_length = int(lengths.max()) if lengths.numel() else 0
    return (torch.arange(max_length, device=lengths.device) < lengths[..., None]).to(dtype)


def periodic(values: Tensor, period: float | Tensor) -> Tensor:
    """Return cos(2π values / period). For the sine, call `periodic(values - period / 4, period)`."""
    return torch.cos(values % period * (2 * math.pi / period))  # the remainder first, or large values lose their phase
