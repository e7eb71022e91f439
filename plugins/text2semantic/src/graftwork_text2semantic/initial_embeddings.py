"""Initial embeddings for the codes, derived from the codec's own."""

from __future__ import annotations

import torch
from torch import Tensor


def project(embeddings: Tensor, width: int) -> Tensor:
    """Project the codec's `embeddings` [..., codes, any] randomly to [..., codes, width], with mean 0 and variance 1.

    Similar codes then start close together. With independent random rows, the corpus would have to teach that.
    """
    centred = (embeddings - embeddings.mean(-2, keepdim=True)).to(torch.get_default_device())
    rows = centred @ torch.randn(embeddings.shape[-1], width)
    return rows / rows.square().mean().sqrt().clamp(min=1e-8)
