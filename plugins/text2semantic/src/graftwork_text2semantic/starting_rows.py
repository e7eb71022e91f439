"""Initial embeddings for the codes, derived from the codec's own."""

from __future__ import annotations

import torch
from torch import Tensor


def project(vectors: Tensor, width: int) -> Tensor:
    """A random linear image of `vectors` [..., codes, any] -> [..., codes, width], with mean 0 and variance 1.

    Independent random rows would make a small corpus teach each code's place among the others one by one.
    """
    centred = (vectors - vectors.mean(-2, keepdim=True)).to(torch.get_default_device())
    rows = centred @ torch.randn(vectors.shape[-1], width)
    return rows / rows.square().mean().sqrt().clamp(min=1e-8)
