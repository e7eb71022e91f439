"""Lengths and masks of padded sequences, and periodic values. B batch, T steps, H features."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def token_lengths(ids: Tensor, padding_id: int) -> Tensor:
    """How many ids are not padding: [B, T] -> [B]. Vocabularies differ, so there is no default id."""
    return (ids != padding_id).sum(-1)


def feature_lengths(states: Tensor) -> Tensor:
    """How many steps have a feature that is not zero: [B, T, H] -> [B]."""
    return (states != 0).any(-1).sum(-1)


def sequence_mask(lengths: Tensor, max_length: int | None = None, dtype: torch.dtype = torch.bool) -> Tensor:
    """True where a position lies within its sequence: [B] -> [B, max_length], by default the longest."""
    if max_length is None:
        max_length = int(lengths.max()) if lengths.numel() else 0
    return (torch.arange(max_length, device=lengths.device) < lengths[..., None]).to(dtype)


def periodic(values: Tensor, period: float | Tensor) -> Tensor:
    """cos(2π values / period). Its sine is `periodic(values - period / 4, period)`."""
    return torch.cos(values % period * (2 * math.pi / period))  # the remainder first, or large values lose their phase
