"""The losses: multi-label noise-contrastive estimation, CoSENT, and distillation."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def multi_label_nce(positive: Tensor, scores: Tensor, is_negative: Tensor) -> Tensor:
    """-log(e^p / (e^p + Σ e^negative)) for each pair, so a query's positives never compete. B pairs, P passages.

    positive [B], scores [B, P], is_negative [B, P] -> [B]
    """
    # Finite, so that a pair without negatives gets a loss and a gradient of 0 rather than NaN.
    negatives = scores.masked_fill(~is_negative, torch.finfo(scores.dtype).min).logsumexp(dim=1)
    return F.softplus(negatives - positive)


def cosent(scores: Tensor, targets: Tensor) -> Tensor:
    """log(1 + Σ e^(s_j - s_i)) over all pairs i that should score higher than j. scores [B], targets [B] -> []"""
    should_lead = targets[:, None] > targets[None]  # never where a target is NaN
    lags = (scores[None] - scores[:, None]).masked_fill(~should_lead, torch.finfo(scores.dtype).min)
    return F.softplus(lags.flatten().logsumexp(0))


def divergence(scores: Tensor, teacher: Tensor) -> Tensor:
    """KL(softmax(teacher) ‖ softmax(scores)) over the passages that the teacher has scored. [B, G], [B, G] -> [B]"""
    unscored, lowest = teacher.isnan(), -1e9  # finite, so that a row without scores costs 0
    ours, theirs = (each.masked_fill(unscored, lowest).log_softmax(1) for each in (scores, teacher))
    return (theirs.exp() * (theirs - ours)).sum(1)


def first_occurrences(keys: Tensor) -> Tensor:
    """[P] -> [P], true where a key has not been seen before."""
    ordered, order = keys.sort(stable=True)
    first = torch.ones_like(keys, dtype=torch.bool)
    first[order[1:]] = ordered[1:] != ordered[:-1]
    return first


def is_among(keys: Tensor, known: Tensor) -> Tensor:
    """keys [P], known [B, K] with sorted rows -> [B, P]. `torch.isin` would wait for the device."""
    asked = keys.expand(len(known), -1).contiguous()
    return known.gather(1, torch.searchsorted(known, asked).clamp(max=known.shape[1] - 1)) == asked
